"""Matmuls and look-ups on weights that are offloaded to CPU memory or to disk."""
