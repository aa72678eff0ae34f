"""The GPU backends of the kernel language: CUDA C, OpenCL C, WGSL and SPIR-V."""
