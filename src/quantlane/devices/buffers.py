"""Device memory: blocks, memory pools, and the strided views that are passed to kernels."""

import math
import threading
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from quantlane import lang
from quantlane.process import lazy_import

if TYPE_CHECKING:
    from quantlane.devices.device import Device

ELEMENT_TYPES: dict[str, lang.Type] = {
    "float32": lang.f32,
    "float16": lang.f16,
    "bfloat16": lang.bf16,
    "int8": lang.i8,
    "uint8": lang.u8,
    "int32": lang.i32,
    "uint32": lang.u32,
    "int64": lang.i64,
}


def to_dtype(dtype: Any) -> np.dtype[Any]:
    """Convert `dtype` as `np.dtype` does, and also accept the name "bfloat16"."""
    if isinstance(dtype, str) and dtype == "bfloat16":
        dtype = lazy_import("ml_dtypes").bfloat16
    numpy_dtype: np.dtype[Any] = np.dtype(dtype)
    return numpy_dtype


@cache
def get_dtype_name(dtype: np.dtype[Any]) -> str:
    """Return `str(dtype)`, cached because it is too slow to compute on every launch."""
    return str(dtype)


def compute_contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides = []
    stride = 1
    for size in reversed(shape):
        strides.append(stride)
        stride *= size
    return tuple(strides[::-1])


class Block:
    """A device allocation. The memory is freed when the backend object `handle` is collected."""

    __slots__ = ("address", "handle", "nbytes")

    def __init__(self, handle: Any, nbytes: int, address: int = 0) -> None:
        self.handle = handle
        self.nbytes = nbytes
        self.address = address  # 0 on backends without raw addresses


class SharedBlock(Block):
    """Pinned host memory that GPU kernels can access. `host_block` has its host address."""

    __slots__ = ("host_block",)

    def __init__(self, handle: Any, nbytes: int, address: int, host_address: int) -> None:
        super().__init__(handle, nbytes, address)
        self.host_block = Block(handle, nbytes, host_address)


class Buffer:
    """Ownership of a block. The pool may reuse the block once the buffer is garbage-collected."""

    __slots__ = ("__weakref__", "block", "device", "is_readonly", "pool")

    def __init__(self, device: "Device", block: Block, pool: "MemoryPool | None" = None) -> None:
        self.device = device
        self.block = block
        self.pool = pool
        self.is_readonly = False  # set for external memory whose owner forbids writes


class _Allocation(weakref.ref[Buffer]):
    block: Block | None = None


class MemoryPool:
    """An LRU cache of up to `max_bytes` of blocks. A block is reused once its buffer is collected.

    The weakref callback is `list.append`, because a Python callback could discard a Ctrl-C.
    """

    def __init__(self, max_bytes: float) -> None:
        self._max_bytes = max_bytes
        self.nbytes = 0
        self._allocations: OrderedDict[Block, _Allocation] = OrderedDict()  # oldest first
        self._free_lists: defaultdict[int, list[_Allocation]] = defaultdict(list)
        self._lock = threading.RLock()

    @staticmethod
    def get_size_class(nbytes: int) -> int:
        """Round `nbytes` up to one of four size classes per power of two, to increase reuse."""
        granularity = max(256, 1 << max(nbytes.bit_length() - 3, 0))
        return max(-(-nbytes // granularity), 1) * granularity

    def allocate(
        self, device: "Device", nbytes: int, allocate_block: Callable[[int], Block]
    ) -> Buffer:
        block_bytes = self.get_size_class(nbytes)
        if block_bytes > self._max_bytes:
            return Buffer(device, allocate_block(block_bytes), self)
        free_list = self._free_lists[block_bytes]
        block = None
        with self._lock:
            while free_list and block is None:
                block = free_list.pop().block
        block = block or allocate_block(block_bytes)
        buffer = Buffer(device, block, self)
        allocation = _Allocation(buffer, free_list.append)
        with self._lock:
            self.evict_block(block)
            allocation.block = block
            self._allocations[block] = allocation
            self.nbytes += block.nbytes
            self.trim(self._max_bytes)
        return buffer

    def evict_block(self, block: Block) -> None:
        """Remove `block` from the pool, so that its memory is freed with its last `Buffer`."""
        with self._lock:
            # This branch makes no Python-level call, so an interrupt cannot corrupt `nbytes`.
            if block in self._allocations:
                self._allocations[block].block = None
                del self._allocations[block]
                self.nbytes -= block.nbytes

    def trim(self, max_bytes: float) -> None:
        with self._lock:
            while self.nbytes > max_bytes:
                self.evict_block(next(iter(self._allocations)))

    def clear(self) -> None:
        self.trim(0)

    def reset_lock(self) -> None:
        """Replace the lock after `fork`, because its holder may not exist in the child."""
        self._lock = threading.RLock()


class ScratchLimitError(Exception):
    """An allocation would exceed `SharedScratchPool.soft_limit_bytes`."""


class SharedScratchPool(MemoryPool):
    """A pool for graphs that never run concurrently. Power-of-two size classes increase reuse."""

    soft_limit_bytes = math.inf  # if `nbytes` would exceed this, reuse a larger free block

    def __init__(self) -> None:
        super().__init__(math.inf)

    def allocate(
        self, device: "Device", nbytes: int, allocate_block: Callable[[int], Block]
    ) -> Buffer:
        block_bytes = self.get_size_class(nbytes)
        if self.nbytes + block_bytes > self.soft_limit_bytes:
            free_sizes = (
                size_class
                for size_class, free_list in self._free_lists.items()
                if any(allocation.block for allocation in free_list)
            )
            block_bytes = min((size for size in free_sizes if size >= block_bytes), default=0)
            if not block_bytes:
                raise ScratchLimitError
        return super().allocate(device, block_bytes, allocate_block)

    @staticmethod
    def get_size_class(nbytes: int) -> int:
        return max(256, 1 << (nbytes - 1).bit_length())


class BufferView:
    """A strided view of a buffer. `strides` and `offset` are in elements."""

    __slots__ = ("buffer", "dtype", "offset", "shape", "strides")

    def __init__(
        self,
        buffer: Buffer,
        dtype: np.dtype[Any],
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        offset: int = 0,
    ) -> None:
        self.buffer = buffer
        self.dtype = dtype
        self.shape = shape
        self.strides = strides
        self.offset = offset

    @property
    def device(self) -> "Device":
        return self.buffer.device

    @property
    def address(self) -> int:
        return self.buffer.block.address + self.offset * self.dtype.itemsize

    def get_graph_alias(self) -> Self:
        """Return a view that the recording graph can hold without preventing scratch reuse."""
        buffer = self.buffer
        graph = self.device.graph
        if graph is None or buffer.pool is not graph.pool:
            return self
        unpooled_buffer = Buffer(buffer.device, buffer.block)
        return type(self)(unpooled_buffer, self.dtype, self.shape, self.strides, self.offset)

    def get_extent(self) -> tuple[int, int]:
        """Return the half-open range of buffer element indices that the view spans."""
        if 0 in self.shape:
            return self.offset, self.offset
        axis_spans = [(size - 1) * stride for size, stride in zip(self.shape, self.strides)]
        min_offset = sum(span for span in axis_spans if span < 0)
        max_offset = sum(span for span in axis_spans if span > 0)
        return self.offset + min_offset, self.offset + max_offset + 1
