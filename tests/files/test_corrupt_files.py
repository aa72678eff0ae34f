"""`open_gguf` rejects corrupt files with a FormatError that names the cause."""

import struct
import tracemalloc

import pytest
from files.gguf_bytes import (
    ARRAY,
    STRING,
    U8,
    assert_opens_or_raises,
    encode_array,
    encode_gguf,
    encode_key,
    encode_number_key,
    encode_string,
    encode_strings_key,
    encode_tensor_info,
    make_sample_files,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from quantlane.errors import FormatError
from quantlane.files import open_gguf


def encode_file_with_key(type_id, body):
    return encode_gguf([encode_key("k", type_id, body)])


def encode_file_with_tensors(*tensors):
    return encode_gguf([], tensors, bytes(128))


CORRUPT_FILES = {
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
    "HTML page.*download link": b"\n<!DOCTYPE html><html>",
    "legacy GGML.*download a GGUF": b"tjgg\3\0\0\0" + bytes(32),
    "safetensors file": struct.pack("<Q", 8) + b'{"a": 1}',
    "not a GGUF file": b"PK\3\4" + bytes(32),
    "version 1;": encode_gguf(version=1),
    "version 4;": encode_gguf(version=4),
    "tensors; the limit": b"GGUF" + struct.pack("<IQQ", 3, 2**63, 0),
    "keys; the limit": b"GGUF" + struct.pack("<IQQ", 3, 0, 2**63),
    "strings in arrays; the limit": encode_file_with_key(ARRAY, encode_array(STRING, 2**40)),
    "numbers in arrays; the limit": encode_file_with_key(ARRAY, encode_array(U8, 2**40)),
    " arrays; the limit": encode_file_with_key(ARRAY, encode_array(ARRAY, 2**40)),
    "nested deeper": encode_file_with_key(ARRAY, encode_array(ARRAY, 1) * 5000),
    "header size exceeds": encode_file_with_key(STRING, struct.pack("<Q", 2**64 - 1)),
    "name has 513 bytes": encode_gguf([encode_number_key("k" * 513, 1)]),
    "unknown metadata type 13.*'k'": encode_file_with_key(13, b""),
    "duplicate metadata key": encode_gguf([encode_number_key("\x1b[2J", 1)] * 2),
    "alignment is 0": encode_gguf([encode_number_key("general.alignment", 0)]),
    "alignment is not an integer": encode_gguf(
        [encode_key("general.alignment", STRING, encode_string("32"))]
    ),
    "shards; the limit": encode_gguf([encode_number_key("split.count", 99999)]),
    "duplicate tensor name 'a'": encode_file_with_tensors(
        encode_tensor_info("a", (1,)), encode_tensor_info("a", (1,), offset=32)
    ),
    "'a' and 'b' overlap": encode_file_with_tensors(
        encode_tensor_info("a", (9,)), encode_tensor_info("b", (1,), offset=32)
    ),
    "incomplete.*tensor 'a'": encode_file_with_tensors(encode_tensor_info("a", (1,), offset=2**63)),
    "incomplete.*tensor 'odd'": encode_file_with_tensors(
        encode_tensor_info("odd", (1,), type_id=156, offset=4096)
    ),
    "not aligned": encode_file_with_tensors(encode_tensor_info("a", (1,), offset=4)),
    "9 dimensions": encode_file_with_tensors(encode_tensor_info("a", (1,) * 9)),
    "has dimensions": encode_file_with_tensors(encode_tensor_info("a", (2**32, 2**32, 0))),
    "multiple of the Q4_K block size 256": encode_file_with_tensors(
        encode_tensor_info("a", (1, 2880), type_id=12)
    ),
}


@pytest.mark.parametrize("message", CORRUPT_FILES)
def test_format_error_includes_path_and_cause(tmp_path, message):
    (tmp_path / "model.gguf").write_bytes(CORRUPT_FILES[message])
    with pytest.raises(FormatError, match=f"model.gguf: .*{message}") as exc_info:
        open_gguf(tmp_path / "model.gguf")
    assert str(exc_info.value).isprintable()


def test_truncated_file_is_reported_as_incomplete(tmp_path):
    data = make_sample_files()[0]
    for size in range(len(data)):
        (tmp_path / "m").write_bytes(data[:size])
        with pytest.raises(FormatError, match="incomplete") as exc_info:
            open_gguf(tmp_path / "m")
    assert f"has {len(data) - 1} bytes" in str(exc_info.value)
    assert f"ends at offset {len(data)}" in str(exc_info.value)


def test_corrupt_file_is_rejected_before_decoding_vocabulary(tmp_path):
    vocabulary = encode_strings_key("tokens", [f"token {index}" for index in range(50_000)])
    (tmp_path / "m").write_bytes(encode_gguf([vocabulary], [encode_tensor_info("a", (1,))]))
    tracemalloc.start()
    try:
        with pytest.raises(FormatError, match="incomplete"):
            open_gguf(tmp_path / "m")
        assert tracemalloc.get_traced_memory()[1] < 500_000  # The strings would allocate 3 MB.
    finally:
        tracemalloc.stop()


def test_open_rejects_directory_and_missing_path(tmp_path):
    with pytest.raises(FormatError, match="directory"):
        open_gguf(tmp_path)
    with pytest.raises(FileNotFoundError):
        open_gguf(tmp_path / "absent")


BOUNDARY_VALUES = [struct.pack("<Q", value) for value in (0, 1, 2**31, 2**32, 2**63, 2**64 - 1)]
MUTATIONS = st.tuples(
    st.integers(4, 450), st.integers(0, 8), st.binary(max_size=8) | st.sampled_from(BOUNDARY_VALUES)
)


@settings(derandomize=True, max_examples=500, deadline=None)
@given(
    sample=st.sampled_from(make_sample_files()),
    mutations=st.lists(MUTATIONS, min_size=1, max_size=3),
)
def test_mutated_file_opens_or_raises_format_error(tmp_path_factory, sample, mutations):
    data = bytearray(sample)
    for position, removed_count, inserted_bytes in mutations:
        data[position : position + (removed_count or len(inserted_bytes))] = inserted_bytes
    assert_opens_or_raises(tmp_path_factory.getbasetemp() / "damaged.gguf", data)
