"""`open_gguf` on valid and split files, written with the gguf package where possible."""

import sys

import gguf
import ml_dtypes
import numpy as np
import psutil
import pytest
from files.gguf_bytes import (
    encode_gguf,
    encode_number_key,
    encode_strings_key,
    encode_tensor_info,
    make_sample_files,
)

from quantlane.errors import FormatError
from quantlane.files import TensorInfo, open_gguf
from quantlane.files.tensor_types import TENSOR_TYPES

QuantizationType = gguf.GGMLQuantizationType
VALUES = np.random.default_rng(0).standard_normal((3, 64)).astype(np.float32)
UNQUANTIZED_TENSORS = {
    "F32": VALUES,
    "F16": VALUES.astype(np.float16),
    "F64": VALUES.astype(np.float64).reshape(3, 2, 2, 4, 4),
    "I8": np.arange(-2, 3, dtype=np.int8),
    "I32": np.arange(7, dtype=np.int32),
}


def write_gguf(path, configure_writer=None, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    if configure_writer:
        configure_writer(writer)
    for name, values in UNQUANTIZED_TENSORS.items():
        writer.add_tensor(name, values)
    for tensor_type in QuantizationType.BF16, QuantizationType.Q8_0, QuantizationType.Q4_0:
        writer.add_tensor(
            tensor_type.name, gguf.quantize(VALUES, tensor_type), raw_dtype=tensor_type
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def assert_tensors_match(file):
    assert list(file.tensors) == [*UNQUANTIZED_TENSORS, "BF16", "Q8_0", "Q4_0"]
    for name, values in UNQUANTIZED_TENSORS.items():
        np.testing.assert_array_equal(file.read(name), values, strict=True)
    expected = VALUES.astype(ml_dtypes.bfloat16).astype(np.float32)
    np.testing.assert_array_equal(file.read("BF16"), expected, strict=True)
    assert file.tensors["Q4_0"] == TensorInfo("Q4_0", "Q4_0", (3, 64), 108)
    assert file.raw("Q4_0").tobytes() == gguf.quantize(VALUES, QuantizationType.Q4_0).tobytes()


@pytest.fixture
def shard_paths(tmp_path):
    write_gguf(tmp_path / "model.gguf", split_max_tensors=4, small_first_shard=True)
    return sorted(tmp_path.iterdir())


def test_block_sizes_match_gguf_package():
    for tensor_type, sizes in gguf.GGML_QUANT_SIZES.items():
        if (
            tensor_type != QuantizationType.Q8_1
        ):  # The package's Q8_1 size assumes obsolete float32 scales.
            assert TENSOR_TYPES[tensor_type.value] == (tensor_type.name, *sizes)


def test_block_sizes_match_ggml():
    ggml = pytest.importorskip("llama_cpp._ggml").libggml
    if not hasattr(ggml, "ggml_blck_size"):
        pytest.skip("this build of libggml does not export ggml_blck_size")
    for type_id, tensor_type in TENSOR_TYPES.items():
        expected = (ggml.ggml_blck_size(type_id), ggml.ggml_type_size(type_id))
        assert tensor_type[1:] == expected, tensor_type


@pytest.mark.parametrize("alignment", [None, 1, 8, 4096])
def test_open_accepts_custom_alignment_and_filename(tmp_path, alignment):
    configure_writer = alignment and (lambda writer: writer.add_custom_alignment(alignment))
    assert_tensors_match(open_gguf(write_gguf(tmp_path / "sha256-9f86d0", configure_writer)))


def test_metadata_decodes_to_builtin_types(tmp_path):
    values = {
        "uint8": 255,
        "int8": -128,
        "uint16": 65535,
        "int16": -2,
        "uint32": 2**32 - 1,
        "int32": -3,
        "uint64": 2**64 - 1,
        "int64": -(2**63),
        "float32": 0.5,
        "float64": 0.1,
        "bool": True,
        "string": "é🦙",
        "array": [[0, 0], [8, 0]],
    }

    def configure_writer(writer):
        for name, value in values.items():
            getattr(writer, f"add_{name}")(name, value)

    metadata = open_gguf(write_gguf(tmp_path / "model.gguf", configure_writer)).metadata
    assert repr(metadata) == repr({"general.architecture": "llama", **values})


def test_version_2_file_preserves_invalid_utf8_tokens(tmp_path):
    tokens = [b"a", b"\xf0\x9f", b"\xff", b"\0", b"", b"z"]
    (tmp_path / "m").write_bytes(encode_gguf([encode_strings_key("tokens", tokens)], version=2))
    actual = open_gguf(tmp_path / "m").metadata["tokens"]
    assert [token.encode("utf-8", "surrogateescape") for token in actual] == tokens


def test_big_endian_file_is_rejected(tmp_path):
    with pytest.raises(FormatError, match="big-endian"):
        open_gguf(write_gguf(tmp_path / "m", endianess=gguf.GGUFEndian.BIG))


@pytest.mark.parametrize("shard_index", range(3))
def test_any_shard_opens_all_shards(shard_paths, shard_index):
    file = open_gguf(shard_paths[shard_index])
    assert (file.path, file.paths) == (shard_paths[0], shard_paths)
    assert file.metadata["general.architecture"] == "llama"
    assert_tensors_match(file)


@pytest.mark.parametrize("missing_index", [0, 2])
def test_missing_shard_error_includes_filename(shard_paths, missing_index):
    shard_paths[missing_index].unlink()
    with pytest.raises(FormatError, match=f"{shard_paths[missing_index].name}.*missing"):
        open_gguf(shard_paths[1])


def test_shard_index_mismatch_is_rejected(shard_paths):
    shard_paths[2].write_bytes(shard_paths[1].read_bytes())
    with pytest.raises(FormatError, match=f"{shard_paths[2].name}.*not shard 3 of 3"):
        open_gguf(shard_paths[0])


def test_renamed_shard_error_includes_expected_suffix(shard_paths):
    with pytest.raises(FormatError, match="00001-of-00003"):
        open_gguf(shard_paths[0].rename(shard_paths[0].with_name("renamed.gguf")))


def test_zero_split_count_opens_as_single_file(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", lambda writer: writer.add_uint16("split.count", 0))
    assert_tensors_match(open_gguf(path))


@pytest.mark.parametrize("type_id", [31, 156])
def test_unknown_type_raises_only_on_tensor_access(tmp_path, type_id):
    tensors = [
        encode_tensor_info("unknown", (2, 32), type_id),
        encode_tensor_info("plain", (1,), offset=64),
    ]
    (tmp_path / "m").write_bytes(encode_gguf([encode_number_key("n", 1)], tensors, bytes(68)))
    file = open_gguf(tmp_path / "m")
    assert file.metadata == {"n": 1}
    assert file.tensors["unknown"] == TensorInfo("unknown", f"type {type_id}", (2, 32), 64)
    assert file.read("plain").tolist() == [0]
    for access_tensor in file.raw, file.read, file.load:
        with pytest.raises(FormatError, match=f"'unknown'.*type {type_id}"):
            access_tensor("unknown")


def test_q1_0_and_q2_0_type_ids_are_recognized(tmp_path):
    tensors = [
        encode_tensor_info("one", (1, 128), 41),
        encode_tensor_info("two", (1, 128), 42, offset=32),
    ]
    (tmp_path / "m").write_bytes(encode_gguf([], tensors, bytes(68)))
    actual = [(info.format, info.nbytes) for info in open_gguf(tmp_path / "m").tensors.values()]
    assert actual == [("Q1_0", 18), ("Q2_0", 36)]


@pytest.mark.parametrize("tensor_type", [QuantizationType.Q8_0, QuantizationType.Q4_0])
def test_quantized_tensor_loads_and_dequantizes(tmp_path, tensor_type):
    packed = gguf.quantize(VALUES, tensor_type)
    with open_gguf(write_gguf(tmp_path / "m")) as file:
        weights = file.load(tensor_type.name)
        values = file.read(tensor_type.name)
    assert (weights.format, weights.shape) == (tensor_type.name, (3, 64))
    assert weights.to_bytes().tobytes() == packed.tobytes()
    np.testing.assert_array_equal(values, gguf.dequantize(packed, tensor_type), strict=True)


def test_read_dequantizes_1d_tensor(tmp_path):
    packed = gguf.quantize(VALUES[0], QuantizationType.Q8_0)
    (tmp_path / "m").write_bytes(
        encode_gguf([], [encode_tensor_info("v", (64,), 8)], packed.tobytes())
    )
    values = open_gguf(tmp_path / "m").read("v")
    np.testing.assert_array_equal(
        values, gguf.dequantize(packed, QuantizationType.Q8_0), strict=True
    )


def test_raw_view_is_read_only_and_valid_after_close(tmp_path):
    with open_gguf(write_gguf(tmp_path / "m")) as file:
        view = file.raw("F32")
        file.release("F32")
        with pytest.raises(KeyError, match="no tensor 'absent'"):
            file.raw("absent")
    assert not view.flags.writeable
    assert view.tobytes() == VALUES.tobytes()
    with pytest.raises(ValueError, match="closed"):
        file.raw("F32")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_release_frees_resident_pages_and_close_unmaps(tmp_path):
    def get_resident_kib():
        with open("/proc/self/smaps") as maps:
            _, matched_path, mapping_details = maps.read().partition(str(path))
        return int(mapping_details.split("Rss:")[1].split()[0]) if matched_path else None

    path = tmp_path / "large"
    path.write_bytes(encode_gguf([], [encode_tensor_info("w", (1 << 21,))], bytes(1 << 23)))
    with open_gguf(path) as file:
        assert not file.raw("w").any()
        assert get_resident_kib() >= 8192
        file.release("w")
        assert get_resident_kib() == 0
    assert get_resident_kib() is None


def test_fuzz_seed_file_is_valid(tmp_path):
    (tmp_path / "m").write_bytes(make_sample_files()[0])
    assert open_gguf(tmp_path / "m").metadata["nested"] == [[97, 98], [0.0]]


def test_close_unmaps_without_garbage_collection(tmp_path):
    """Windows cannot delete or replace a file while it is mapped."""

    def is_mapped():
        return any(path.name in region.path for region in psutil.Process().memory_maps())

    if not hasattr(psutil.Process, "memory_maps"):
        pytest.skip("psutil has no memory_maps on this platform")
    path = write_gguf(tmp_path / "closing.gguf")
    with open_gguf(path) as file:
        live_references = [
            file.load("Q8_0"),
            file.load("F32"),
            file.read("F16"),
            file._headers_by_tensor["F32"],
        ]
    assert live_references and not is_mapped()
    with open_gguf(path) as file:
        view = file.raw("F32")
    assert is_mapped() and view.tobytes() == VALUES.tobytes()
    del view
    assert not is_mapped()
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(FormatError) as exc_info:
        open_gguf(path)
    assert exc_info.traceback and not is_mapped()
