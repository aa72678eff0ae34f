"""Mixture of experts: top-k routing and the fused forward pass."""
