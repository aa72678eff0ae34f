"""Header encoding and tensor offsets for writing a GGUF file."""

import struct
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from quantlane.files.header import (
    ARRAY_TYPE_ID,
    DEFAULT_ALIGNMENT,
    SCALAR_STRUCTS,
    STRING_TYPE_ID,
    TensorInfo,
)
from quantlane.files.signature import MAGIC
from quantlane.files.tensor_types import TENSOR_TYPE_IDS

_VERSION = 3
_SCALAR_TYPE_IDS = {
    np.dtype(scalar_struct.format): type_id for type_id, scalar_struct in SCALAR_STRUCTS.items()
}
_NARROWED_DTYPES = {np.dtype("i8"): np.dtype("i4"), np.dtype("f8"): np.dtype("f4")}


class FileLayout(NamedTuple):
    header: bytes
    offsets: dict[str, int]  # in bytes, from the start of the file
    nbytes: int


def compute_file_layout(metadata: Mapping[str, Any], tensors: Iterable[TensorInfo]) -> FileLayout:
    """Encode the header, and compute the tensor offsets and the file size.

    A `bytes` value in `metadata` is already encoded, as returned by `GGUFFile.get_raw_metadata`.
    """
    metadata_entries = [
        _encode_string(key) + _encode_value(value) for key, value in metadata.items()
    ]
    tensor_entries = []
    offsets = {}
    end_offset = 0
    for tensor in tensors:
        rank = len(tensor.shape)
        type_id = TENSOR_TYPE_IDS[tensor.format]
        entry = struct.pack(f"<I{rank}QIQ", rank, *reversed(tensor.shape), type_id, end_offset)
        tensor_entries.append(_encode_string(tensor.name) + entry)
        offsets[tensor.name] = end_offset
        end_offset += tensor.nbytes + -tensor.nbytes % DEFAULT_ALIGNMENT
    preamble = MAGIC + struct.pack("<IQQ", _VERSION, len(tensor_entries), len(metadata_entries))
    header = b"".join([preamble, *metadata_entries, *tensor_entries])
    header += bytes(-len(header) % DEFAULT_ALIGNMENT)
    offsets = {name: len(header) + offset for name, offset in offsets.items()}
    return FileLayout(header, offsets, len(header) + end_offset)


def _encode_value(value: Any) -> bytes:
    if isinstance(value, bytes):
        return value
    if isinstance(value, str):
        return struct.pack("<I", STRING_TYPE_ID) + _encode_string(value)
    if isinstance(value, list) and isinstance(value[0], str):
        type_prefix = struct.pack("<IIQ", ARRAY_TYPE_ID, STRING_TYPE_ID, len(value))
        return type_prefix + b"".join(map(_encode_string, value))
    # llama.cpp requires uint32 for integer scalars and int32 for integer arrays.
    array = np.array(value, np.uint32 if type(value) is int else None)
    array = np.array(value, _NARROWED_DTYPES.get(array.dtype, array.dtype))
    type_id = _SCALAR_TYPE_IDS[array.dtype]
    if array.ndim:
        type_prefix = struct.pack("<IIQ", ARRAY_TYPE_ID, type_id, len(value))
    else:
        type_prefix = struct.pack("<I", type_id)
    return type_prefix + array.tobytes()


def _encode_string(text: str) -> bytes:
    data = text.encode("utf-8", "surrogateescape")
    return struct.pack("<Q", len(data)) + data
