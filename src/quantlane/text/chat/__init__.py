"""Chat template rendering and message normalization."""
