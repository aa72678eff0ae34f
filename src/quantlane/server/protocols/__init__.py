"""The HTTP routes, with one module or package for each API."""
