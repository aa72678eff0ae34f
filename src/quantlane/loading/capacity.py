"""Parses the `device` and `max_memory` arguments, and computes each device's usable memory."""

import math
import re
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import NamedTuple

from quantlane.devices import Device, get_device
from quantlane.devices.cpu.memory import get_free_swap_bytes
from quantlane.devices.registry import get_cpu_device
from quantlane.errors import format_size

DeviceSpec = str | Device | Sequence[str | Device]
MemorySize = str | float
MaxMemory = MemorySize | Mapping[str, MemorySize] | None

_SIZE_PATTERN = re.compile(r"(\d+\.?\d*|\.\d+) ?(?:([KMGT])(i?)B?|B)?", re.IGNORECASE)
_SYSTEM_RESERVED_BYTES = 384 << 20  # free memory that is reserved for drivers and other programs
# The part of `max_memory` that is reserved for memory outside arrays: (fraction, maximum bytes).
_GPU_OVERHEAD = 1 / 16, 160 << 20  # for kernels and graphs
_HOST_OVERHEAD = 1 / 4, 320 << 20  # for Python, the compiler and the tokenizer


class MemoryCapacity(NamedTuple):
    free_bytes: float
    limit_bytes: float
    usable_bytes: float  # for arrays

    def __str__(self) -> str:
        if self.limit_bytes < self.free_bytes:
            usable_size = format_size(self.usable_bytes)
            return f"max_memory leaves {usable_size} usable out of {format_size(self.limit_bytes)}"
        return f"{format_size(self.free_bytes)} are free"


def resolve_devices(devices: DeviceSpec) -> tuple[Device, ...]:
    if isinstance(devices, str):
        devices = [name.strip() for name in devices.split(",")]
    resolved_devices = tuple(
        map(get_device, devices if isinstance(devices, Sequence) else [devices])
    )
    if not resolved_devices or len(set(resolved_devices)) < len(resolved_devices):
        raise ValueError(
            "device must be a non-empty list without duplicates, as in 'cuda:0,cuda:1', got "
            f"{list(resolved_devices)}"
        )
    return resolved_devices


def parse_memory_limits(max_memory: MaxMemory, devices: Sequence[Device]) -> dict[Device, float]:
    if max_memory is None:
        return {}
    if not isinstance(max_memory, Mapping):
        return dict.fromkeys(devices, _parse_size(max_memory))
    memory_limits = dict[Device, float]()
    usable_devices = [*devices, get_cpu_device()]
    for name, size in max_memory.items():
        matching_devices = [
            device
            for device in usable_devices
            if name in (device.name, device.name.removesuffix(":0"))
        ]
        if not matching_devices:
            valid_names = " and ".join(
                dict.fromkeys(repr(device.name) for device in usable_devices)
            )
            raise ValueError(f"max_memory names {name!r}, but the model can use only {valid_names}")
        memory_limits |= dict.fromkeys(matching_devices, _parse_size(size))
    return memory_limits


def get_memory_capacity(device: Device, memory_limits: Mapping[Device, float]) -> MemoryCapacity:
    """Compute the usable bytes. Swap is excluded, since disk offloading is faster than swapping."""
    free_bytes = device.free_memory()
    limit_bytes = memory_limits.get(device, math.inf)
    is_gpu = device.target.is_gpu
    overhead_fraction, max_overhead_bytes = _GPU_OVERHEAD if is_gpu else _HOST_OVERHEAD
    usable_bytes = min(
        free_bytes - _SYSTEM_RESERVED_BYTES - (0 if is_gpu else get_free_swap_bytes()),
        limit_bytes - min(overhead_fraction * limit_bytes, max_overhead_bytes),
    )
    return MemoryCapacity(free_bytes, limit_bytes, max(usable_bytes, 0))


def _parse_size(size: object) -> float:
    if isinstance(size, str) and (match := _SIZE_PATTERN.fullmatch(size.strip())):
        exponent = "KMGT".index(match[2].upper()) + 1 if match[2] else 0
        size = float(match[1]) * (1024 if match[3] else 1000) ** exponent
    if isinstance(size, bool) or not isinstance(size, Real) or not float(size) > 0:
        error_type = ValueError if isinstance(size, str | Real) else TypeError
        raise error_type(
            f"max_memory takes sizes such as '8GiB' or '500MB', or bytes, not {size!r}"
        )
    return float(size)
