"""GPU matmul backends: the portable kernels, CUDA tensor cores and generic matrix tiles."""
