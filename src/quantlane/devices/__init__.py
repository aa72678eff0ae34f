"""Device backends: memory allocation, kernel compilation, launches and graph replay."""

from quantlane.devices.buffers import Block, Buffer, BufferView, get_dtype_name, to_dtype
from quantlane.devices.device import Device
from quantlane.devices.launches import Graph
from quantlane.devices.registry import (
    get_device,
    list_device_statuses,
    list_devices,
    set_num_threads,
)

__all__ = [
    "Block",
    "Buffer",
    "BufferView",
    "Device",
    "Graph",
    "get_device",
    "get_dtype_name",
    "list_device_statuses",
    "list_devices",
    "set_num_threads",
    "to_dtype",
]
