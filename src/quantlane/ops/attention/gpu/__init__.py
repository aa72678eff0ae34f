"""GPU attention kernels."""
