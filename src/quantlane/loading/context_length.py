"""Selects a server's default context length from the available memory."""

import math

from quantlane.engine.config import EngineConfig
from quantlane.files import GGUFFile
from quantlane.loading.capacity import DeviceSpec, MaxMemory, parse_memory_limits, resolve_devices
from quantlane.loading.plan import ModelSpec
from quantlane.models.weights.placement import Placement

_ASSUMED_FREE_BYTES = 2 << 30  # after the weights, on a device that does not report free memory


def get_max_context_length(
    file: GGUFFile,
    device: DeviceSpec,
    cache_format: str,
    model_count: int = 1,
    max_memory: MaxMemory = None,
) -> int:
    """Halve the trained context length until one sequence's KV cache fits.

    The cache may use half of the memory left after the weights, divided by `model_count`. The
    other half is for more sequences and for scratch.
    """
    devices = resolve_devices(device)
    config = EngineConfig(cache_format=cache_format)
    memory_limits = parse_memory_limits(max_memory, devices)
    plan = ModelSpec(file, config).create_plan(Placement.from_devices(*devices))
    free_bytes = sum(
        min(device.free_memory(), memory_limits.get(device, math.inf)) for device in devices
    )
    available_bytes = free_bytes - plan.weights.nbytes
    if free_bytes == math.inf:
        available_bytes = _ASSUMED_FREE_BYTES
    elif available_bytes < 0:  # each byte of KV cache offloads one more byte of weights
        available_bytes = free_bytes / 4
    max_cache_bytes = available_bytes / 2 / model_count
    context_length = plan.decoder.trained_context_length
    while (
        context_length >= 1024
        and plan.decoder.get_state_spec(context_length, config.cache_format).nbytes
        > max_cache_bytes
    ):
        context_length //= 2
    return int(context_length)
