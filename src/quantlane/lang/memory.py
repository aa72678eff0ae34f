"""Pointers, tensors, shared memory and constant tables."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from quantlane.lang.control import barrier, loop, otherwise, thread_index, when
from quantlane.lang.functions import lane_numbers, pack, select, target
from quantlane.lang.trace import Memory, MemoryAccess, Node, get_current_trace
from quantlane.lang.types import Type, bf16, f16, f32, i32, make_type, u16, u32
from quantlane.lang.values import BitField, Index, Number, Value, Variable, as_value


@dataclass(frozen=True, eq=False)
class Pointer:
    """A typed address. Offsets and indices are in elements; a vector of indices gathers.

    f16 and bf16 elements load as f32, and narrow integers as 32-bit integers, unless `raw` is set.
    """

    memory: Memory
    type: Type
    offset: Value | None = None
    stride_bytes: int = 1  # bytes per unit of `offset`
    constant_offset: int = 0  # in bytes
    is_readonly: bool = False  # not written during the kernel, so identical loads are merged
    is_non_temporal: bool = False  # cache hint: the data is not reused soon

    def __add__(self, element_offset: Index) -> "Pointer":
        element_bytes = self.type.nbytes
        if not isinstance(element_offset, Value):
            constant_offset = self.constant_offset + element_offset * element_bytes
            return replace(self, constant_offset=constant_offset)
        if element_offset.lanes == 1:
            element_offset = element_offset.to(target().index_type)
        if self.offset is None:
            return replace(self, offset=Value(element_offset.node), stride_bytes=element_bytes)
        stride_bytes = min(element_bytes, self.stride_bytes)
        base_offset = self.offset * (self.stride_bytes // stride_bytes)
        offset = base_offset + element_offset * (element_bytes // stride_bytes)
        return replace(self, offset=offset, stride_bytes=stride_bytes)

    def __getitem__(self, index: Index) -> Value:
        return (self + index).load()

    def __setitem__(self, index: Index, value: Number) -> None:
        (self + index).store(value)

    def cast(self, type: Type) -> "Pointer":
        """Reinterpret the element type. On a GPU, the address must be aligned for `type`."""
        return replace(self, type=type)

    def frozen(self, *, passing: bool = False) -> "Pointer":
        return replace(self, is_readonly=True, is_non_temporal=passing or self.is_non_temporal)

    def load(self, lanes: int = 1, mask: Value | None = None, *, raw: bool = False) -> Value:
        """Load `lanes` contiguous elements as a vector. Masked-off lanes are 0 and are not read."""
        offset, access = self.get_offset_and_access()
        assert offset.type is not None
        storage_type = _get_storage_type(self.type).x(max(lanes, offset.type.lanes))
        args = (offset,) if mask is None else (offset, mask.node)
        trace = get_current_trace()
        if self.is_readonly:
            node = trace.emit_pure("load", storage_type, *args, payload=access)
        else:
            node = trace.emit("load", storage_type, *args, payload=access, has_side_effect=False)
        bits = Value(node)
        return bits if raw else _widen_from_storage(bits, self.type)

    def store(self, value: Number, mask: Value | None = None) -> None:
        self._require_writable()
        if not isinstance(value, Value):
            value = as_value(value, f32 if self.type.is_float else self.type)
        offset, access = self.get_offset_and_access()
        masks = () if mask is None else (mask.node,)
        bits = _narrow_to_storage(value, self.type)
        get_current_trace().emit("store", None, offset, bits.node, *masks, payload=access)

    def read(self, count: int) -> list[Value]:
        """Load `count` contiguous scalars with vectorized loads of one GPU thread.

        The address must be aligned to `min(count * self.type.nbytes, 16)` bytes.
        """
        element_bytes = self.type.nbytes
        if count * element_bytes < 4 or count == 1 or element_bytes == 8:
            return [self[i] for i in range(count)]
        word_type = self.type if element_bytes == 4 else u32
        words: list[Value] = []
        word_count = count * element_bytes // 4
        for word_offset in range(0, word_count, 4):
            lane_count = min(4, word_count - word_offset)
            word_vector = (self.cast(word_type) + word_offset).load(lane_count)
            words += [word_vector[i] for i in range(word_vector.lanes)]
        if element_bytes == 4:
            return words
        bit_offsets = range(0, 32, 8 * element_bytes)
        return [
            _extract_element(word, bit_offset, self.type)
            for word in words
            for bit_offset in bit_offsets
        ]

    def write(self, values: Sequence[Value]) -> None:
        """Store contiguous `values` with vectorized stores. Requires alignment, as `read` does."""
        if self.type.nbytes == 4:
            word_type = self.type
            words = [value.to(self.type) for value in values]
        elif self.type in (f16, bf16) and len(values) % 2 == 0:
            pack_pair = target().to_halves if self.type is f16 else target().to_bfloats
            word_type = u32
            words = [pack_pair(low, high) for low, high in zip(values[::2], values[1::2])]
        else:
            for i, value in enumerate(values):
                self[i] = value
            return
        for word_offset in range(0, len(words), 4):
            (self.cast(word_type) + word_offset).store(pack(words[word_offset : word_offset + 4]))

    def prefetch(self, *, l2_only: bool = False) -> None:
        """Prefetch this cache line, only into L2 if `l2_only`. The address may be invalid."""
        offset, access = self.get_offset_and_access()
        access = replace(access, is_l2_prefetch=l2_only)
        get_current_trace().emit("prefetch", None, offset, payload=access)

    def atomic_add(self, increment: Index) -> Value:
        """Atomically add `increment` to the integer at this address, and return its old value."""
        self._require_writable()
        offset, access = self.get_offset_and_access(is_atomic=True)
        value = as_value(increment, self.type).node
        return Value(
            get_current_trace().emit("atomic_add", self.type, offset, value, payload=access)
        )

    def atomic_load(self) -> Value:
        offset, access = self.get_offset_and_access(is_atomic=True)
        return Value(get_current_trace().emit("load", self.type, offset, payload=access))

    def atomic_store(self, value: Index) -> None:
        self._require_writable()
        offset, access = self.get_offset_and_access(is_atomic=True)
        get_current_trace().emit(
            "store", None, offset, as_value(value, self.type).node, payload=access
        )

    def get_offset_and_access(self, is_atomic: bool = False) -> tuple[Node, MemoryAccess]:
        is_shared = self.memory.address_space == "shared"
        if is_shared and self.offset is None and self.constant_offset < 0:
            raise _build_negative_index_error(self.constant_offset // self.type.nbytes)
        offset = as_value(0) if self.offset is None else self.offset
        stride_bytes = self.type.nbytes if self.offset is None else self.stride_bytes
        return offset.node, MemoryAccess(
            self.memory,
            stride_bytes,
            self.constant_offset,
            is_atomic,
            self.is_readonly,
            self.is_non_temporal,
        )

    def _require_writable(self) -> None:
        if self.memory.is_readonly:
            raise ValueError(
                f"cannot store to the argument {self.memory.name.rpartition('_')[0]}, which is a "
                "read-only or unaligned array: pass a writable copy"
            )
        if self.is_readonly:
            raise ValueError("cannot store through a `frozen()` pointer, which is read-only")


def _build_negative_index_error(index: Index) -> IndexError:
    return IndexError(
        f"index {index} is negative, but kernel indices do not wrap around: add the axis size"
    )


def _get_storage_type(type: Type) -> Type:
    return u16 if type in (f16, bf16) else type


def _widen_from_storage(bits: Value, type: Type) -> Value:
    if type is f16:
        return target().from_half(bits.to(u32))
    if type is bf16:
        return (bits.to(u32) << 16).bitcast(f32)
    return bits.to(make_type(type.type_code, 32, 1)) if type.bits < 32 else bits


def _narrow_to_storage(value: Value, type: Type) -> Value:
    if type in (f16, bf16):
        value = (target().to_half if type is f16 else target().to_bfloat)(value.to(f32))
    return value.to(_get_storage_type(type))


def _extract_element(word: Value, bit_offset: int, type: Type) -> Value:
    if type.type_code == "i":
        return (word << 32 - type.bits - bit_offset).bitcast(i32) >> 32 - type.bits
    if type is bf16:
        return (word & 0xFFFF0000 if bit_offset else word << 16).bitcast(f32)
    if type is f16:
        return target().from_half(word >> bit_offset)
    return word.bits(bit_offset, type.bits)


@dataclass(frozen=True, eq=False)
class Tensor:
    """An array argument inside a kernel. Its shape and strides are run-time values."""

    base_pointer: Pointer
    shape: tuple[Value, ...]
    strides: tuple[Index, ...]  # in elements; the last is the Python integer 1 if `is_dense`
    aligned: bool  # every row is contiguous and 16-byte aligned (GPUs only)

    @property
    def type(self) -> Type:
        return self.base_pointer.type

    @property
    def is_dense(self) -> bool:
        """Whether the last axis is contiguous in memory."""
        return not self.strides or isinstance(self.strides[-1], int)

    def at(self, *index: Index) -> Pointer:
        """Return a pointer to the element at `index`. Omitted trailing indices are 0."""
        if len(index) > len(self.strides):
            raise IndexError(
                f"too many indices: got {len(index)}, expected at most ndim = {len(self.strides)}"
            )
        pointer = self.base_pointer
        for i, stride in zip(index, self.strides):
            if not isinstance(i, Value) and i < 0:
                raise _build_negative_index_error(i)
            if not (isinstance(i, int) and i == 0):
                pointer += i * stride
        return pointer

    def __getitem__(self, index: "Index | tuple[Index, ...]") -> Value:
        return self.at(*_to_index_tuple(index)).load()

    def __setitem__(self, index: "Index | tuple[Index, ...]", value: Number) -> None:
        self.at(*_to_index_tuple(index)).store(value)

    def read(self, *index: Index, count: int) -> list[Value]:
        """Load `count` elements along the last axis, vectorized if the tensor is `aligned`.

        The last index must be a multiple of `count`.
        """
        if self.aligned:
            return self.at(*index).read(count)
        return [self[(*index[:-1], index[-1] + i)] for i in range(count)]

    def load(self, *index: Index, lanes: int, ragged: bool = False) -> Value:
        """Load a vector along the last axis. If `ragged`, out-of-bounds lanes are 0."""
        pointer = self._get_vector_pointer(index, lanes)
        if not ragged or lanes == 1:
            return pointer.load(lanes)
        remaining_count = self.shape[-1] - index[-1]
        element_type = f32 if self.type.is_float else self.type
        result = Variable(0, make_type(element_type.type_code, max(element_type.bits, 32), lanes))
        with when(remaining_count >= lanes):
            result.set(pointer.load(lanes))
        with otherwise():
            result.set(pointer.load(lanes, first_lanes(remaining_count, lanes)))
        return result.get()

    def store(self, *index: Index, value: Value, ragged: bool = False) -> None:
        pointer = self._get_vector_pointer(index, value.lanes)
        if not ragged or value.lanes == 1:
            return pointer.store(value)
        remaining_count = self.shape[-1] - index[-1]
        with when(remaining_count >= value.lanes):
            pointer.store(value)
        with otherwise():
            pointer.store(value, first_lanes(remaining_count, value.lanes))

    def _get_vector_pointer(self, index: tuple[Index, ...], lane_count: int) -> Pointer:
        if self.is_dense or lane_count == 1:
            return self.at(*index)
        return self.at(*index) + lane_numbers(lane_count, target().index_type) * self.strides[-1]


def _to_index_tuple(index: "Index | tuple[Index, ...]") -> tuple[Index, ...]:
    return index if isinstance(index, tuple) else (index,)


def first_lanes(count: Value, lanes: int) -> Value:
    """Return a mask of `lanes` lanes in which the first `count` are set."""
    return lane_numbers(lanes) < select(count < lanes, count, lanes).to(i32)


def shared(type: Type, count: int) -> Pointer:
    """Allocate `count` uninitialized elements: GPU shared memory, or per-thread CPU scratch."""
    memory = Memory("shared", f"shared{len(get_current_trace().memories)}", type, count)
    get_current_trace().memories.append(memory)
    return Pointer(memory, type)


class Table:
    """A lazily built lookup table of constant 32-bit words, indexed independently by each lane."""

    def __init__(self, build: Callable[[], np.ndarray]) -> None:
        self._build_words = build

    @cached_property
    def words(self) -> np.ndarray:
        return np.ascontiguousarray(self._build_words()).reshape(-1).view(np.uint32)

    def __getitem__(self, index: Value) -> Value:
        return target().gather(self._get_base_pointer(), index)

    def gather(
        self, low_fields: Iterable[BitField], high_fields: Iterable[BitField] | None = None
    ) -> Iterator[Value]:
        """Yield the table entry for each index. A target may batch four lookups.

        Each index is a byte-aligned field of `low_fields`. If that field is 8 bits wide,
        `high_fields` may supply up to 8 higher bits. Each group of four fields must span at most
        two words, and the table must have an entry for every representable index.
        """
        indices = zip(low_fields) if high_fields is None else zip(low_fields, high_fields)
        return target().gather_batch(self._get_base_pointer(), indices)

    def _get_base_pointer(self) -> Pointer:
        trace = get_current_trace()
        if self not in trace.singletons:
            memory = Memory("table", f"table{len(trace.memories)}", u32, len(self.words))
            memory.values = self.words
            trace.memories.append(memory)
            pointer = Pointer(memory, u32)
            if trace.target.is_gpu:
                pointer = _copy_to_shared_memory(pointer)
            trace.singletons[self] = pointer.frozen()
        base_pointer: Pointer = trace.singletons[self]
        return base_pointer


def _copy_to_shared_memory(table: Pointer) -> Pointer:
    """Copy `table` to shared memory, where a GPU's random reads are much faster."""
    shared_table = shared(u32, table.memory.element_count)
    with get_current_trace().enter_preamble():
        for i in loop(thread_index(), table.memory.element_count, get_current_trace().thread_count):
            shared_table[i] = table[i]
        barrier()
    return shared_table
