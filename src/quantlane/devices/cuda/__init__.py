"""The CUDA backend, on cuda-bindings and NVRTC. It requires the driver, but no CUDA toolkit."""

from quantlane.devices.cuda.device import CudaDevice as open_adapter
from quantlane.devices.cuda.driver import find_adapters

__all__ = ["find_adapters", "open_adapter"]
