"""The device memory behind the pools: each layer's KV pages, and the per-sequence states."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from quantlane.arrays import Array, copy_array, empty, zeros
from quantlane.devices import Device, Graph
from quantlane.engine.config import EngineConfig
from quantlane.engine.interface import PageCopy
from quantlane.engine.kv_cache.manager import STATE_POOL_INDEX, KVCacheManager
from quantlane.engine.kv_cache.page_pool import PagePool
from quantlane.engine.memory_budget import MemoryBudget
from quantlane.errors import DeviceError, OutOfMemoryError
from quantlane.models.forward_context import ForwardContext, ModelStateSpec, StateStorage
from quantlane.models.weights.placement import Placement
from quantlane.ops.attention import PAGE_SIZE
from quantlane.ops.batch import Batch
from quantlane.ops.sequence_state import copy_entry

RESERVED_BYTES = 768 << 20  # free memory that is reserved for graph scratch and other programs
# By default, the KV cache grows to this many tokens before it evicts cached prefixes.
_DEFAULT_RETAINED_TOKENS = 32768
# The state pool retains as many bytes as the KV pools, within these entry counts.
_RETAINED_STATE_BOUNDS = 16, 512
_MIN_POOL_BYTES = 16 << 20  # growing by less is not worth recording the graphs again
_MAX_GPU_ARRAY_BYTES = 1 << 31  # GPU kernels use 32-bit offsets
_MAX_ENTRY_COUNT = 2**31


class CacheGrowthError(DeviceError):
    """A pool could not grow to its reserved size, on a device that misreports free memory."""


@dataclass
class _PoolStorage:
    """The arrays of one pool, by layer index or by name. Their first axis is the pool's entries."""

    arrays: dict[object, Array]
    retention_target: int
    max_size: int
    use_eager_growth: bool
    copy_graphs: dict[Device, Graph] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.size = min(map(len, self.arrays.values()))
        self.reserved_size = self.size  # the scheduler's pool size, allocated at the next step
        self.devices = list(dict.fromkeys(array.device for array in self.arrays.values()))

    def get_arrays(self, device: Device) -> list[Array]:
        return [array for array in self.arrays.values() if array.device is device]

    def get_entry_bytes(self, device: Device) -> list[int]:
        return [array.nbytes // len(array) for array in self.get_arrays(device)]


class KVCacheStorage:
    def __init__(
        self,
        state_spec: ModelStateSpec,
        hidden_size: int,
        config: EngineConfig,
        placement: Placement,
        memory_budget: MemoryBudget,
    ) -> None:
        self.state_spec = state_spec
        self._rope_caches = state_spec.build_rope_caches(placement.devices)
        self._growth_budget_bytes = dict(memory_budget.cache_growth_bytes)
        self._copy_indices = {device: zeros((2,), np.int32, device) for device in placement.devices}

        context_length = state_spec.context_length
        retained_token_count = config.cache_tokens or max(context_length, _DEFAULT_RETAINED_TOKENS)
        self._pools = [
            _PoolStorage(
                _allocate_kv_arrays(state_spec, window_size, config.token_budget, placement),
                retention_target=math.ceil(retained_token_count / PAGE_SIZE),
                max_size=math.ceil((config.cache_tokens or _MAX_ENTRY_COUNT) / PAGE_SIZE),
                # A sliding-window pool may never need much more than its initial size.
                use_eager_growth=window_size >= context_length,
            )
            for window_size in state_spec.window_sizes
        ]

        state_bytes = 4 * hidden_size + state_spec.recurrent_state_bytes
        retained_bytes = retained_token_count * state_spec.kv_bytes_per_token
        retained_state_count = int(np.clip(retained_bytes // state_bytes, *_RETAINED_STATE_BOUNDS))
        initial_bytes = _MIN_POOL_BYTES
        if memory_budget.is_limited:
            initial_bytes = min(initial_bytes, state_spec.nbytes)
        state_count = int(np.clip(initial_bytes // state_bytes, 2, retained_state_count))
        state_arrays = _allocate_state_arrays(state_spec, hidden_size, state_count, placement)
        self._pools.append(_PoolStorage(state_arrays, retained_state_count, _MAX_ENTRY_COUNT, True))

    @property
    def last_tokens(self) -> Array:
        return self._pools[STATE_POOL_INDEX].arrays["token"]

    @property
    def last_hidden_states(self) -> Array:
        return self._pools[STATE_POOL_INDEX].arrays["hidden"]

    @property
    def accepted_hidden_states(self) -> Array:
        """For MTP: the hidden state of each sequence's last token that was not rejected."""
        return self._pools[STATE_POOL_INDEX].arrays["accepted"]

    @property
    def pool_sizes(self) -> list[int]:
        return [pool.size for pool in self._pools]

    def create_manager(self) -> KVCacheManager:
        page_pools = [
            PagePool(
                pool.size,
                pool.retention_target,
                partial(self._reserve_entries, pool),
                pool.use_eager_growth,
            )
            for pool in self._pools
        ]
        is_recurrent = bool(self.state_spec.recurrent_state_shapes)
        return KVCacheManager(page_pools, self.state_spec.window_sizes, is_recurrent)

    def build_forward_context(
        self, batch: Batch, page_tables: list[Array], lora_indices: Array | None
    ) -> ForwardContext:
        spec = self.state_spec
        kv_pages = {
            layer_index: self._pools[spec.window_sizes.index(cache.window_size)].arrays[layer_index]
            for layer_index, cache in spec.cache_layouts.items()
        }
        recurrent_states = {
            layer_index: self._pools[STATE_POOL_INDEX].arrays[layer_index]
            for layer_index in spec.recurrent_state_shapes
        }
        storage = StateStorage(self._rope_caches, kv_pages, recurrent_states)
        return ForwardContext.from_storage(
            spec, batch, page_tables, storage, lora_indices=lora_indices
        )

    def resize_pools(self, pool_sizes: Sequence[int]) -> None:
        """Reallocate the pools that have grown. Graphs that use their arrays become invalid."""
        for pool, size in zip(self._pools, pool_sizes):
            if size > pool.size:
                try:
                    self._resize_pool(pool, size)
                except (OutOfMemoryError, MemoryError) as error:
                    pool.max_size = pool.size
                    raise CacheGrowthError(
                        f"the KV cache cannot grow to {size} pages from {pool.size}: out of memory"
                    ) from error

    def cancel_reservations(self) -> None:
        for pool in self._pools:
            pool.reserved_size = pool.size

    def copy_pages(self, page_copies: Iterable[PageCopy]) -> None:
        for pool_index, source_index, target_index in page_copies:
            pool = self._pools[pool_index]
            for device in pool.devices:
                graph = self._get_copy_graph(pool, device)
                self._copy_indices[device].fill_from([source_index, target_index])
                graph.replay()

    def compile_copy_kernels(self) -> None:
        """Compile the kernels of `copy_pages` and `resize_pools`, without running them."""
        for pool in self._pools:
            for device in pool.devices:
                self._get_copy_graph(pool, device)
                with device.record():
                    for array in pool.get_arrays(device):
                        copy_array(array[:1], empty((1, *array.shape[1:]), array.dtype, device))

    def _get_copy_graph(self, pool: _PoolStorage, device: Device) -> Graph:
        if device not in pool.copy_graphs:
            with device.record() as graph:
                for array in pool.get_arrays(device):
                    copy_entry(array, self._copy_indices[device])
            pool.copy_graphs[device] = graph
        return pool.copy_graphs[device]

    def _reserve_entries(self, pool: _PoolStorage, requested_size: int) -> int:
        """Return the size, up to `requested_size`, that memory allows. This allocates nothing."""
        size = pool.reserved_size
        if size >= pool.max_size:
            return size
        device_limits = (self._get_max_size(pool, device) for device in pool.devices)
        new_size = int(min(requested_size, pool.max_size, *device_limits))
        is_final_growth = new_size >= min(pool.max_size, pool.retention_target)
        if new_size > size and (new_size >= 1.1 * size or is_final_growth):
            pool.reserved_size = new_size
        return pool.reserved_size

    def _get_max_size(self, pool: _PoolStorage, device: Device) -> float:
        """Return the number of entries that fit in the pool's arrays on `device`."""
        entry_bytes = pool.get_entry_bytes(device)
        max_array_bytes = min(
            device.max_binding, _MAX_GPU_ARRAY_BYTES if device.target.is_gpu else 2**62
        )
        unallocated_bytes = sum(
            (other_pool.reserved_size - other_pool.size) * sum(other_pool.get_entry_bytes(device))
            for other_pool in self._pools
        )
        # A resize holds the old and the new allocation of one array at a time.
        committed_bytes = unallocated_bytes + pool.reserved_size * max(entry_bytes)
        available_bytes = min(
            max(device.free_memory() - RESERVED_BYTES - committed_bytes, _MIN_POOL_BYTES),
            self._growth_budget_bytes.get(device, math.inf) - committed_bytes,
        )
        additional_count = available_bytes / (sum(entry_bytes) + max(entry_bytes))
        return min(max_array_bytes // max(entry_bytes), pool.reserved_size + additional_count)

    def _resize_pool(self, pool: _PoolStorage, size: int) -> None:
        pool.copy_graphs.clear()
        for name in pool.arrays:
            old_array = pool.arrays[name]
            device = old_array.device
            new_array = empty(
                (size, *old_array.shape[1:]), old_array.dtype, device, persistent=True
            )
            copy_array(old_array[: pool.size], new_array[: pool.size])
            pool.arrays[name] = new_array
            if device in self._growth_budget_bytes:
                self._growth_budget_bytes[device] -= new_array.nbytes - old_array.nbytes
                device.synchronize()  # the old array is freed only once the copy is done
            del old_array
        pool.size = size


def _allocate_kv_arrays(
    state_spec: ModelStateSpec, window_size: int, token_budget: int, placement: Placement
) -> dict[object, Array]:
    """Allocate pages for one sequence, by layer, so that the oldest request can always run."""
    page_count = min(
        math.ceil(state_spec.context_length / PAGE_SIZE),
        math.ceil((window_size + token_budget) / PAGE_SIZE) + 1,
    )
    return {
        layer_index: cache.layout.allocate_pages(
            page_count, cache.kv_head_count, placement.get_layer_device(layer_index)
        )
        for layer_index, cache in state_spec.cache_layouts.items()
        if cache.window_size == window_size
    }


def _allocate_state_arrays(
    state_spec: ModelStateSpec, hidden_size: int, state_count: int, placement: Placement
) -> dict[object, Array]:
    """Allocate the named per-sequence arrays, and the recurrent states by layer index."""
    shapes: dict[object, tuple[int, ...]] = {"token": (), "hidden": (hidden_size,)}
    shapes |= state_spec.recurrent_state_shapes.items()
    if state_spec.use_mtp:
        shapes["accepted"] = shapes["hidden"]
    arrays = {}
    for name, shape in shapes.items():
        device = placement.get_layer_device(name if isinstance(name, int) else None)
        dtype = np.float32 if shape else np.int32
        arrays[name] = empty((state_count, *shape), dtype, device, persistent=True)
    return arrays
