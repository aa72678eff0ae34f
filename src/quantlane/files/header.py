"""Parser and validator for the header of one GGUF file: its metadata and tensor table.

Parsing skips metadata values. They are decoded only after the entire header is validated, so
rejecting a corrupt file takes little time and memory.
"""

import math
import mmap
import struct
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from quantlane.errors import FormatError
from quantlane.files.signature import SIGNATURE_BYTES, validate_signature
from quantlane.files.tensor_types import TENSOR_TYPES

# Limits on the totals across all shards of a model, documented in docs/files.md.
LIMITS = {
    "metadata keys": 1 << 14,
    "tensors": 1 << 15,
    "arrays": 1 << 14,
    "strings in arrays": 1 << 22,
    "numbers in arrays": 1 << 23,
}
MAX_HEADER_BYTES = 96 << 20
MAX_NAME_BYTES = 512
MAX_NESTING_DEPTH = 8
MAX_DIMENSIONS = 8
MAX_ELEMENT_COUNT = 1 << 48

DEFAULT_ALIGNMENT = 32  # tensor alignment in bytes, unless general.alignment is set
STRING_TYPE_ID = 8
ARRAY_TYPE_ID = 9
SCALAR_STRUCTS = {
    type_id: struct.Struct("<" + format_code)
    for type_id, format_code in zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd")
}
_LENGTH_STRUCT = struct.Struct("<Q")


@dataclass(frozen=True)
class TensorInfo:
    """The description of a tensor in a GGUF file. `shape` is in elements, in NumPy's order.

    For an unknown type id, `format` is a string such as "type 156", and `nbytes` is the distance
    to the next tensor or to the end of the file.
    """

    name: str
    format: str
    shape: tuple[int, ...]
    nbytes: int


class _TensorEntry(NamedTuple):
    offset: int
    name: str
    type_id: int
    shape: tuple[int, ...]


class Header:
    """The validated header of the GGUF file in `data`.

    `item_counts` accumulates the totals that LIMITS bounds. All shards share one counter.
    """

    def __init__(self, data: bytes | mmap.mmap, item_counts: Counter[str] | None = None) -> None:
        validate_signature(data[:SIGNATURE_BYTES])
        self.data = data
        self.tensors: dict[str, TensorInfo] = {}
        self.offsets: dict[str, int] = {}  # in bytes, from the start of the file
        self._item_counts = Counter() if item_counts is None else item_counts
        self._value_locations: dict[str, tuple[int, int]] = {}  # key -> (type id, byte offset)
        self._value_end_offsets: dict[str, int] = {}
        self._position = 8
        self._end_offset = min(len(data), MAX_HEADER_BYTES)

        tensor_count, key_count = self._read_struct("<QQ")
        self._add_item_count("tensors", tensor_count)
        self._add_item_count("metadata keys", key_count)
        for _ in range(key_count):
            self._scan_key()
        entries = [self._read_tensor_entry() for _ in range(tensor_count)]
        self.nbytes = self._position
        self._resolve_tensor_offsets(entries)

    def decode_metadata(self) -> dict[str, Any]:
        """Return the metadata as Python values. Invalid UTF-8 bytes become surrogate escapes."""
        return {
            key: self._decode_value(*location)[0] for key, location in self._value_locations.items()
        }

    def get_raw_metadata(self) -> dict[str, bytes]:
        """Return the encoded bytes of each metadata value, including its 4-byte type id."""
        return {
            key: self.data[value_offset - 4 : self._value_end_offsets[key]]
            for key, (_, value_offset) in self._value_locations.items()
        }

    def get_int(self, key: str, default: int) -> int:
        """Return the integer value of `key`, or `default`, without decoding other values."""
        if key not in self._value_locations:
            return default
        type_id, position = self._value_locations[key]
        value = self._decode_value(type_id, position)[0] if type_id in SCALAR_STRUCTS else None
        if type(value) is not int:
            raise FormatError(f"metadata key {key} is not an integer (type id {type_id})")
        return value

    def _add_item_count(self, limit_name: str, item_count: int) -> None:
        self._item_counts[limit_name] += item_count
        total_count = self._item_counts[limit_name]
        limit = LIMITS[limit_name]
        if total_count > limit:
            raise FormatError(
                f"the header declares {total_count:,} {limit_name}; the limit is {limit:,}"
            )

    def _skip_bytes(self, nbytes: int) -> int:
        """Advance the position by `nbytes` and return the previous position."""
        start_offset = self._position
        self._position += nbytes
        if self._position > MAX_HEADER_BYTES:
            raise FormatError(
                f"the header size exceeds the limit of {MAX_HEADER_BYTES:,} bytes: "
                f"a field ends at offset {self._position:,}"
            )
        if self._position > self._end_offset:
            raise FormatError(
                f"the file is incomplete: it ends inside its header, at {self._end_offset:,} bytes"
            )
        return start_offset

    def _read_struct(self, struct_format: str) -> tuple[int, ...]:
        start_offset = self._skip_bytes(struct.calcsize(struct_format))
        return struct.unpack_from(struct_format, self.data, start_offset)

    def _read_name(self) -> str:
        (length,) = self._read_struct("<Q")
        if length > MAX_NAME_BYTES:
            raise FormatError(
                f"a key or tensor name has {length:,} bytes; the limit is {MAX_NAME_BYTES}"
            )
        start_offset = self._skip_bytes(length)
        return self.data[start_offset : start_offset + length].decode("utf-8", "surrogateescape")

    def _scan_key(self) -> None:
        key = self._read_name()
        if key in self._value_locations:
            raise FormatError(f"duplicate metadata key {key!r}")
        (type_id,) = self._read_struct("<I")
        self._value_locations[key] = type_id, self._position
        try:
            self._skip_values(type_id, value_count=1, depth=0)
        except FormatError as error:
            raise FormatError(f"{error} (at key {key!r})") from None
        self._value_end_offsets[key] = self._position

    def _skip_values(self, type_id: int, value_count: int, depth: int) -> None:
        if type_id in SCALAR_STRUCTS:
            self._add_item_count("numbers in arrays", value_count if depth else 0)
            self._skip_bytes(value_count * SCALAR_STRUCTS[type_id].size)
        elif type_id == STRING_TYPE_ID:
            self._add_item_count("strings in arrays", value_count if depth else 0)
            self._skip_strings(value_count)
        elif type_id == ARRAY_TYPE_ID:
            if depth == MAX_NESTING_DEPTH:
                raise FormatError(f"arrays are nested deeper than the limit of {MAX_NESTING_DEPTH}")
            self._add_item_count("arrays", value_count)
            for _ in range(value_count):
                item_type_id, item_count = self._read_struct("<IQ")
                self._skip_values(item_type_id, item_count, depth + 1)
        else:
            raise FormatError(
                f"unknown metadata type {type_id}, expected a type id in [0, {max(SCALAR_STRUCTS)}]"
            )

    def _skip_strings(self, string_count: int) -> None:
        # The loop runs once per vocabulary token, so attributes are cached in local variables.
        data = self.data
        position = self._position
        read_length = _LENGTH_STRUCT.unpack_from
        max_position = self._end_offset - 8
        for _ in range(string_count):
            if position > max_position:
                position += 8
                break
            position += 8 + read_length(data, position)[0]
        self._skip_bytes(position - self._position)

    def _read_tensor_entry(self) -> _TensorEntry:
        name = self._read_name()
        (rank,) = self._read_struct("<I")
        if rank > MAX_DIMENSIONS:
            raise FormatError(
                f"tensor {name!r} has {rank} dimensions; the limit is {MAX_DIMENSIONS}"
            )
        *sizes, type_id, offset = self._read_struct(f"<{rank}QIQ")
        if math.prod(filter(None, sizes)) > MAX_ELEMENT_COUNT:
            raise FormatError(f"tensor {name!r} has dimensions {sizes}; the limit is 2^48 elements")
        return _TensorEntry(offset, name, type_id, tuple(reversed(sizes)))

    def _resolve_tensor_offsets(self, entries: list[_TensorEntry]) -> None:
        """Compute each tensor's file offset, and validate alignment, overlap and file bounds."""
        alignment = self.get_int("general.alignment", DEFAULT_ALIGNMENT)
        if alignment < 1:
            raise FormatError(f"general.alignment is {alignment}; it must be positive")
        data_offset = self.nbytes + -self.nbytes % alignment
        sorted_offsets = sorted(
            {entry.offset for entry in entries} | {len(self.data) - data_offset}
        )
        available_bytes = {
            offset: next_offset - offset for offset, next_offset in pairwise(sorted_offsets)
        }
        for entry in entries:
            if entry.name in self.tensors:
                raise FormatError(f"duplicate tensor name {entry.name!r}")
            if entry.offset % alignment:
                raise FormatError(
                    f"tensor {entry.name!r} is not aligned to {alignment} bytes, "
                    f"got offset {entry.offset}"
                )
            self.tensors[entry.name] = _build_tensor_info(
                entry, available_bytes.get(entry.offset, 1)
            )
            self.offsets[entry.name] = data_offset + entry.offset

        spans = sorted(
            (self.offsets[name], self.offsets[name] + info.nbytes, name)
            for name, info in self.tensors.items()
            if info.nbytes
        )
        for (_, end_offset, name), (next_start_offset, _, next_name) in pairwise(spans):
            if next_start_offset < end_offset:
                raise FormatError(
                    f"tensors {name!r} and {next_name!r} overlap: "
                    f"the first ends at offset {end_offset:,}, "
                    f"and the second starts at offset {next_start_offset:,}"
                )
        if spans and spans[-1][1] > len(self.data):
            _, end_offset, name = spans[-1]
            raise FormatError(
                f"the file is incomplete: it has {len(self.data):,} bytes, "
                f"but tensor {name!r} ends at offset {end_offset:,}"
            )

    def _decode_value(self, type_id: int, position: int) -> tuple[Any, int]:
        """Return the value at `position`, validated by `_skip_values`, and its end offset."""
        if type_id == ARRAY_TYPE_ID:
            item_type_id, value_count = struct.unpack_from("<IQ", self.data, position)
            return self._decode_values(item_type_id, value_count, position + 12)
        values, position = self._decode_values(type_id, 1, position)
        return values[0], position

    def _decode_values(
        self, type_id: int, value_count: int, position: int
    ) -> tuple[list[Any], int]:
        data = self.data
        read_length = _LENGTH_STRUCT.unpack_from
        if type_id in SCALAR_STRUCTS:
            end_offset = position + value_count * SCALAR_STRUCTS[type_id].size
            array = np.frombuffer(data[position:end_offset], SCALAR_STRUCTS[type_id].format)
            return array.tolist(), end_offset
        values = []
        if type_id == STRING_TYPE_ID:
            for _ in range(value_count):
                start_offset = position + 8
                position = start_offset + read_length(data, position)[0]
                values.append(data[start_offset:position].decode("utf-8", "surrogateescape"))
        else:
            for _ in range(value_count):
                value, position = self._decode_value(type_id, position)
                values.append(value)
        return values, position


def _build_tensor_info(entry: _TensorEntry, available_bytes: int) -> TensorInfo:
    _, name, type_id, shape = entry
    if type_id not in TENSOR_TYPES:
        return TensorInfo(name, f"type {type_id}", shape, available_bytes)
    format, block_size, block_bytes = TENSOR_TYPES[type_id]
    row_length = shape[-1] if shape else 1
    if row_length % block_size:
        raise FormatError(
            f"tensor {name!r} has row length {row_length}, "
            f"expected a multiple of the {format} block size {block_size}"
        )
    return TensorInfo(name, format, shape, math.prod(shape) // block_size * block_bytes)
