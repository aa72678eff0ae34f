"""NumPy reference implementations of the operations."""
