"""Byte-level GGUF encoders, which can also produce malformed files."""

import struct

from quantlane.errors import FormatError
from quantlane.files import open_gguf

U8 = 0
U32 = 4
I32 = 5
F32 = 6
BOOL = 7
STRING = 8
ARRAY = 9


def encode_string(text):
    data = text if isinstance(text, bytes) else text.encode()
    return struct.pack("<Q", len(data)) + data


def encode_array(type_id, item_count, body=b""):
    return struct.pack("<IQ", type_id, item_count) + body


def encode_key(name, type_id, body):
    return encode_string(name) + struct.pack("<I", type_id) + body


def encode_number_key(name, value):
    return encode_key(name, U32, struct.pack("<I", value))


def encode_strings_key(name, items):
    body = b"".join(map(encode_string, items))
    return encode_key(name, ARRAY, encode_array(STRING, len(items), body))


def encode_tensor_info(name, shape, type_id=0, offset=0):
    rank = len(shape)
    return encode_string(name) + struct.pack(f"<I{rank}QIQ", rank, *shape[::-1], type_id, offset)


def encode_gguf(keys=(), tensors=(), data=b"", version=3, alignment=32):
    header = b"GGUF" + struct.pack("<IQQ", version, len(tensors), len(keys))
    header += b"".join([*keys, *tensors])
    return header + bytes(-len(header) % alignment) + data


def make_sample_files():
    """Return small GGUF files that together cover every code path of the parser."""
    keys = [
        encode_number_key("general.alignment", 32),
        encode_key("name", STRING, encode_string("tiny")),
        encode_key("flag", BOOL, b"\1"),
        encode_strings_key("tokens", ["a", b"\xff", ""]),
        encode_key(
            "nested",
            ARRAY,
            encode_array(ARRAY, 2, encode_array(U8, 2, b"ab") + encode_array(F32, 1, bytes(4))),
        ),
    ]
    tensors = [
        encode_tensor_info("plain", (2, 4)),
        encode_tensor_info("packed", (1, 32), type_id=2, offset=32),
        encode_tensor_info("unknown", (3,), type_id=156, offset=64),
        encode_tensor_info("brain", (4,), type_id=30, offset=96),
    ]
    split_keys = [encode_number_key("split.no", 0), encode_number_key("split.count", 2)]
    return [
        encode_gguf(keys, tensors, bytes(104)),
        encode_gguf(keys, version=2),
        encode_gguf(split_keys),
    ]


def assert_opens_or_raises(path, data):
    """Assert that `data` opens as a readable file or raises a printable, one-line FormatError."""
    path.write_bytes(data)
    try:
        file = open_gguf(path)
    except FormatError as error:
        assert str(error).isprintable()
        return
    with file:
        for name, info in file.tensors.items():
            if not info.format.startswith("type"):
                assert file.raw(name).size == info.nbytes
            if info.format in ("F16", "BF16", "F32", "F64", "I8", "I16", "I32", "I64"):
                assert file.read(name).shape == info.shape
            file.release(name)
