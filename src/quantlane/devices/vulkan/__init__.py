"""The Vulkan backend. It generates SPIR-V directly, so it requires only the GPU driver."""

from quantlane.devices.vulkan.adapters import find_adapters
from quantlane.devices.vulkan.device import VulkanDevice as open_adapter

__all__ = ["find_adapters", "open_adapter"]
