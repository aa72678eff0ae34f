"""Vulkan memory allocation, from a device-local heap or a host-visible staging heap."""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from quantlane.devices.buffers import Block
from quantlane.devices.vulkan.adapters import PhysicalDevice
from quantlane.devices.vulkan.api import (
    NULL,
    VulkanError,
    check_result,
    create_object,
    ffi,
    lib,
    register_release,
    vk,
)

_BUFFER_USAGE_FLAGS = (
    lib.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT
    | lib.VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT
    | lib.VK_BUFFER_USAGE_TRANSFER_SRC_BIT
    | lib.VK_BUFFER_USAGE_TRANSFER_DST_BIT
)
_MAPPABLE_FLAGS = lib.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | lib.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
# vkAllocateMemory is slow, and some drivers allow only 4096 allocations, so small blocks are
# suballocated from slabs.
_MAX_SUBALLOCATION_BYTES = 256 << 10
_MAX_SLAB_BYTES = 2 << 20


@dataclass(eq=False)
class Region:
    """A range of a VkBuffer, used as `Block.handle`."""

    buffer: Any
    offset: int
    address: int
    mapped_array: Any  # a uint8 NumPy view of host-visible memory, otherwise None


class Heap:
    def __init__(self, physical_device: PhysicalDevice, device: Any, *, is_host: bool) -> None:
        self._physical_device = physical_device
        self._device = device
        self._is_host = is_host
        memory_properties = vk.vkGetPhysicalDeviceMemoryProperties(physical_device.handle)
        probe_buffer, requirements = self._create_buffer(16)
        lib.vkDestroyBuffer(device, probe_buffer, NULL)
        type_indices = [
            i
            for i in range(memory_properties.memoryTypeCount)
            if requirements.memoryTypeBits >> i & 1
        ]
        device_local_flag = lib.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT
        host_cached_flag = lib.VK_MEMORY_PROPERTY_HOST_CACHED_BIT
        host_flags = [_MAPPABLE_FLAGS | host_cached_flag, _MAPPABLE_FLAGS]
        # Among memory types with the required flags, the driver lists the fastest first.
        self._memory_type_index = next(
            i
            for flags in (host_flags if is_host else [device_local_flag])
            for i in type_indices
            if memory_properties.memoryTypes[i].propertyFlags & flags == flags
        )
        self._heap_index = memory_properties.memoryTypes[self._memory_type_index].heapIndex
        self.total_bytes: int = memory_properties.memoryHeaps[self._heap_index].size
        self.max_allocation_bytes: int = min(
            self.total_bytes,
            physical_device.get_properties("Vulkan11").maxMemoryAllocationSize,
            physical_device.get_properties("Vulkan13").maxBufferSize,
        )
        self._allocations: dict[Any, int] = {}
        self._slabs: list[Region] = []
        self._free_lists: defaultdict[int, list[tuple[Region, int]]] = defaultdict(list)

    def get_free_bytes(self) -> int:
        budget_bytes = self._physical_device.get_heap_budget(self._heap_index)
        if budget_bytes is None:
            budget_bytes = self.total_bytes - sum(self._allocations.copy().values())
        return max(budget_bytes, 0)

    def try_allocate(self, nbytes: int) -> Block | None:
        try:
            return self.allocate_block(nbytes) if nbytes <= self.max_allocation_bytes else None
        except VulkanError as error:
            if error.is_out_of_memory:
                return None
            raise

    def allocate_block(self, nbytes: int) -> Block:
        if nbytes > _MAX_SUBALLOCATION_BYTES:
            region = self._allocate_region(nbytes)
        else:
            region = self._allocate_from_slab(nbytes)
        return Block(region, nbytes, region.address)

    def _allocate_from_slab(self, nbytes: int) -> Region:
        size_class = max(1 << (nbytes - 1).bit_length(), 256)
        free_list = self._free_lists[size_class]
        if not free_list:
            slab_bytes = min(256 * size_class, _MAX_SLAB_BYTES)
            slab = self._allocate_region(slab_bytes)
            self._slabs.append(slab)
            free_list += [(slab, offset) for offset in range(0, slab_bytes, size_class)]
        slab, offset = free_list.pop()
        mapped_array = slab.mapped_array[offset : offset + size_class] if self._is_host else None
        region = Region(slab.buffer, offset, slab.address + offset, mapped_array)
        register_release(region, partial(free_list.append, (slab, offset)))
        return region

    def _create_buffer(self, nbytes: int) -> tuple[Any, Any]:
        buffer = create_object(
            "Buffer", self._device, vk.VkBufferCreateInfo(size=nbytes, usage=_BUFFER_USAGE_FLAGS)
        )
        return buffer, vk.vkGetBufferMemoryRequirements(self._device, buffer)

    def _allocate_region(self, nbytes: int) -> Region:
        device = self._device
        buffer, requirements = self._create_buffer(nbytes)
        region = Region(buffer, 0, 0, None)
        memory = ffi.new("VkDeviceMemory*")

        def release_memory() -> None:
            lib.vkDestroyBuffer(device, buffer, NULL)
            self._allocations.pop(memory, None)
            lib.vkFreeMemory(device, memory[0], NULL)

        register_release(region, release_memory)
        flags_info = vk.VkMemoryAllocateFlagsInfo(flags=lib.VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT)
        allocate_info = vk.VkMemoryAllocateInfo(
            pNext=flags_info,
            allocationSize=requirements.size,
            memoryTypeIndex=self._memory_type_index,
        )
        check_result(lib.vkAllocateMemory(device, ffi.addressof(allocate_info), NULL, memory))
        self._allocations[memory] = requirements.size
        check_result(lib.vkBindBufferMemory(device, buffer, memory[0], 0))
        address_info = vk.VkBufferDeviceAddressInfo(buffer=buffer)
        region.address = lib.vkGetBufferDeviceAddress(device, ffi.addressof(address_info))
        if self._is_host:
            mapped_pointer = ffi.new("void**")
            check_result(lib.vkMapMemory(device, memory[0], 0, nbytes, 0, mapped_pointer))
            region.mapped_array = np.frombuffer(ffi.buffer(mapped_pointer[0], nbytes), np.uint8)
        return region
