"""Device kernels for logits processing, token sampling and log-probabilities."""
