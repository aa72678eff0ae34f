"""Direct cffi calls to Vulkan. The `vulkan` package's wrappers cost tens of microseconds each."""

import os
from collections.abc import Callable
from typing import Any

from quantlane.errors import DeviceError
from quantlane.process import register_finalizer

try:
    import vulkan as vk
except OSError as error:
    raise DeviceError("the Vulkan loader was not found: install the GPU driver") from error

__all__ = [
    "NULL",
    "VulkanError",
    "check_result",
    "create_object",
    "ffi",
    "lib",
    "register_release",
    "vk",
]

ffi = vk.ffi
lib = vk.lib
NULL = vk.ffi.NULL
_OUT_OF_MEMORY_RESULTS = (lib.VK_ERROR_OUT_OF_HOST_MEMORY, lib.VK_ERROR_OUT_OF_DEVICE_MEMORY)
_ERROR_MESSAGES = {
    lib.VK_ERROR_OUT_OF_HOST_MEMORY: "the host is out of memory",
    lib.VK_ERROR_OUT_OF_DEVICE_MEMORY: "the GPU is out of memory",
    lib.VK_ERROR_DEVICE_LOST: "the GPU was reset or removed, and this process cannot use it again",
    lib.VK_ERROR_INCOMPATIBLE_DRIVER: "no Vulkan driver was found: install the GPU driver",
}


class VulkanError(RuntimeError):
    def __init__(self, result: int) -> None:
        super().__init__(_ERROR_MESSAGES.get(result) or ffi.string(ffi.cast("VkResult", result)))
        self.is_out_of_memory = result in _OUT_OF_MEMORY_RESULTS


def check_result(result: int) -> None:
    if result < 0:
        raise VulkanError(result)


def create_object(type_name: str, *arguments: Any) -> Any:
    """Call `vkCreate<type_name>` with the parent handles and, last, the create-info struct."""
    *parent_handles, create_info = arguments
    handle = ffi.new(f"Vk{type_name}*")
    create_function = getattr(lib, f"vkCreate{type_name}")
    check_result(create_function(*parent_handles, ffi.addressof(create_info), NULL, handle))
    return handle[0]


def register_release(owner: object, release_resource: Callable[[], None]) -> None:
    """Call `release_resource` when `owner` is collected, except in a forked child process."""
    process_id = os.getpid()
    register_finalizer(owner, lambda: release_resource() if os.getpid() == process_id else None)
