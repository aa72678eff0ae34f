"""The objects that users hold: `Model`, `Generation` and their outputs."""
