"""Model architectures, the layers that they share, and weight loading."""
