"""The WebGPU backend, on wgpu, which runs on Vulkan, Metal and DirectX 12."""

from quantlane.devices.webgpu.adapters import find_adapters
from quantlane.devices.webgpu.device import WebGpuDevice as open_adapter

__all__ = ["find_adapters", "open_adapter"]
