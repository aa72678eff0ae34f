"""GGUF conversion, quantization mixes, importance matrices, calibration and perplexity."""
