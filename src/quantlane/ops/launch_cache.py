"""A cache of kernel launches, for calls on NumPy and torch arrays where Python time dominates.

The first call with a given argument layout is validated and planned. Later calls replay its
launches with new addresses. This is valid only for operations whose validation and planning do not
depend on array values.
"""

import sys
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from quantlane.arrays import empty
from quantlane.arrays.interop import TORCH
from quantlane.devices import Device
from quantlane.devices.launches import CachedLaunches

_MAX_CACHE_ENTRIES = 256  # argument layouts per cache
# NumPy results above this size are faster to allocate from the CPU device's memory pool.
_POOL_THRESHOLD_BYTES = 128 << 10


class _CacheEntry(NamedTuple):
    device: Device
    plan_version: int
    replay_launches: Callable[..., Any]
    allocate_result: Callable[[], Any]
    get_address: Callable[[Any], int]
    stream_library: Any  # the array library on whose stream the launches run, or None


def call_with_launch_cache(
    cache: dict[Hashable, Any],
    device: Device,
    run_uncached: Callable[[], Any],
    inputs: Sequence[Any],
    *options: Hashable,
) -> Any:
    """Return the result of `run_uncached()`, replaying cached launches if possible.

    `run_uncached` must compute a new dense array from `inputs` on `device`. `cache` belongs to one
    operation or one weight.
    """
    if (result := replay_cached_call(cache, [options], [], inputs)) is not None:
        return result
    addresses: list[int] = []
    layouts = [get_layout_key(x, addresses) for x in inputs]
    if None in layouts or device.is_capturing_for_replay or not device.target.has_addresses:
        return run_uncached()
    if any(getattr(x, "is_cuda", False) != device.target.is_gpu for x in inputs):
        return run_uncached()

    with device.log_launches() as launch_log:
        result = run_uncached()
    if get_layout_key(result, addresses):
        buffers = {view.buffer for launch in launch_log.launches for view in launch.arrays}
        used_addresses = [buffer.block.address for buffer in buffers]
        # Do not cache if two arguments alias, an argument was copied from another device, or no
        # kernel was launched.
        if all(
            used_addresses.count(address) == addresses.count(address) == 1 for address in addresses
        ):
            if len(cache) >= _MAX_CACHE_ENTRIES:
                cache.clear()
            launches = CachedLaunches(launch_log.launches, addresses, launch_log.allocated_buffers)
            replay_launches = device.build_repeat_function(launches)
            cache[options, *layouts] = _CacheEntry(
                device, device.plan_version, replay_launches, *_build_result_factory(result)
            )
    return result


def replay_cached_call(
    cache: dict[Hashable, Any], key: list[Hashable], addresses: list[int], inputs: Sequence[Any]
) -> Any:
    """Replay a call that `call_with_launch_cache` has cached. Return None on a cache miss.

    `key` starts with the call's options. A caller that knows the layout keys of the leading inputs
    appends them to `key` and their addresses to `addresses`, and omits them from `inputs`.
    """
    for x in inputs:
        key.append(get_layout_key(x, addresses))
    if not (cache_entry := cache.get(tuple(key))):
        return None
    device, plan_version, replay_launches, allocate_result, get_address, library = cache_entry
    if device.is_capturing_for_replay or device.plan_version != plan_version:
        return None
    result = allocate_result()
    addresses.append(get_address(result))
    replay_launches(addresses, library)
    return result


def get_layout_key(x: Any, addresses: list[int]) -> Hashable:
    """Return the properties of `x` that a plan depends on, and append its address to `addresses`.

    Return None unless `x` is an aligned NumPy array or a strided CPU or CUDA tensor.
    """
    if type(x) is np.ndarray:
        addresses.append(x.ctypes.data)
        return (x.shape, x.strides, x.dtype) if x.flags.aligned else None
    torch = sys.modules.get("torch")
    if not (torch and isinstance(x, torch.Tensor)) or x.layout is not torch.strided:
        return None
    if not (x.is_cuda or x.is_cpu) or x.is_neg():
        return None
    addresses.append(address := x.data_ptr())
    return (x.shape, x.stride(), x.dtype, x.get_device(), address % 16) if address else None


def _build_result_factory(result: Any) -> tuple[Callable[[], Any], Callable[[Any], int], Any]:
    """Return an allocator of arrays like `result`, an address getter, and the stream's library."""
    if type(result) is np.ndarray:
        shape = result.shape
        dtype = result.dtype
        strides = result.strides
        nbytes = result.nbytes

        def allocate_array() -> np.ndarray:
            memory = None
            if nbytes > _POOL_THRESHOLD_BYTES:
                memory = empty((nbytes,), np.uint8, "cpu").to_numpy_view()
            return np.ndarray(shape, dtype, memory, 0, strides)

        return allocate_array, lambda x: x.ctypes.data, None
    torch = sys.modules["torch"]
    # `torch.empty` parses its arguments more slowly than `torch.empty_strided`.
    shape_and_strides = (tuple(result.shape), result.stride())
    allocate_tensor = partial(
        torch.empty_strided, *shape_and_strides, dtype=result.dtype, device=result.device
    )
    return allocate_tensor, torch.Tensor.data_ptr, TORCH
