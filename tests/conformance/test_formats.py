"""Format decoders and quantized tensors match the `gguf` package and ggml."""

import copy
import math
import pickle

import gguf
import ml_dtypes
import numpy as np
import pytest
from harness import run_guarded, upload_guarded, use_guard_pages
from weights import (
    FORMATS,
    decode_values,
    get_block_size,
    get_format_params,
    make_gaussian,
    make_random_bytes,
    make_random_weight,
)

import quantlane as ql
from quantlane.formats import get_format


def test_list_formats_includes_all_builtin_formats():
    assert set(ql.list_formats()) >= set(FORMATS)


@pytest.mark.parametrize("format", FORMATS)
def test_dequantize_matches_gguf_for_any_bytes(format, device):
    shape = (37, 512)
    quant_format = get_format(format)
    row_bytes = 512 // quant_format.block_size * quant_format.block_bytes
    data = np.random.default_rng(0).integers(0, 256, (37, row_bytes), np.uint8)
    w = ql.QuantizedTensor.from_bytes(data, format, shape, device)
    assert (w.format, w.shape, w.nbytes, w.device) == (format, shape, data.size, device)
    np.testing.assert_array_equal(w.to_bytes(), data.ravel())
    with np.errstate(all="ignore"):
        expected = decode_values(data, format, shape)
    actual = run_guarded(ql.dequantize, w, shape=shape, device=device)
    if device.target.is_gpu:  # shaders may flush subnormals, and NaN and infinity are undefined
        is_normal_or_zero = np.isfinite(expected) & ((np.abs(expected) > 1e-36) | (expected == 0))
        actual = actual[is_normal_or_zero]
        expected = expected[is_normal_or_zero]
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("format", FORMATS)
def test_dequantize_matches_ggml(format):
    pytest.importorskip("llama_cpp")
    from peers import ggml

    for data in (
        ggml.quantize(make_gaussian(37, 512), format),
        make_random_bytes(format, (37, 512)),
    ):
        actual = ql.dequantize(ql.QuantizedTensor.from_bytes(data, format, (37, 512)))
        np.testing.assert_array_equal(actual, ggml.dequantize(data, format, (37, 512)))


@pytest.mark.parametrize("format", get_format_params("Q4_K", "MXFP4", "F16"))
@pytest.mark.parametrize("leading_shape", [(), (1,), (2, 3, 19), (0,), (2, 0)])
def test_bytes_round_trip_with_bounded_padding(format, leading_shape, device):
    shape = (*leading_shape, 3 * get_block_size(format))
    data = make_random_bytes(format, shape)
    w = ql.QuantizedTensor.from_bytes(data.tobytes(), format, shape, device)
    np.testing.assert_array_equal(w.to_bytes(), data.ravel())
    if data.size:
        np.testing.assert_array_equal(ql.dequantize(w), decode_values(data, format, shape))
    padding_bytes = math.prod(leading_shape[:-1]) * (w.layout.rows_per_tile - 1) * data.shape[-1]
    assert w.words.buffer.block.nbytes <= max(data.size + padding_bytes, 16)


@pytest.mark.parametrize("format", get_format_params("Q4_0", "Q6_K", "BF16"))
def test_embedding_gathers_rows(format, device):
    w, values = make_random_weight(format, (37, 3 * get_block_size(format)), device)
    ids = np.array([[36, 0, 5], [5, 17, 8]], np.int32)
    shape = (*ids.shape, w.shape[1])
    actual = run_guarded(
        ql.embedding, upload_guarded(ids, device, "spaced"), w, shape=shape, device=device
    )
    np.testing.assert_array_equal(actual, values[ids])
    np.testing.assert_array_equal(ql.embedding([3, 1], w), values[[3, 1]])


@pytest.mark.parametrize("end", ["start", "end"])
@pytest.mark.parametrize("format", get_format_params("Q4_0", "Q6_K", "F16"))
def test_dequantize_accesses_are_in_bounds(format, end):
    with use_guard_pages(end) as device:
        shape = (11, 3 * get_block_size(format))
        data = make_random_bytes(format, shape)
        w = ql.QuantizedTensor.from_bytes(
            upload_guarded(data, device).to_numpy_view(), format, shape
        )
        values = decode_values(data, format, shape)
        np.testing.assert_array_equal(
            run_guarded(ql.dequantize, w, shape=shape, device=device), values
        )
        np.testing.assert_array_equal(ql.embedding(np.array([10, 0]), w), values[[10, 0]])


@pytest.mark.parametrize("format", ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "TQ1_0", "MXFP4"])
def test_quantize_matches_gguf_bytes(format):
    x = make_gaussian(2, 5, 256)
    expected = gguf.quantize(x, gguf.GGMLQuantizationType[format])
    np.testing.assert_array_equal(ql.quantize(x, format).to_bytes(), expected.ravel())


def test_quantize_to_bf16_rounds_to_nearest():
    x = make_gaussian(3, 7)
    np.testing.assert_array_equal(
        ql.dequantize(ql.quantize(x, "BF16")), x.astype(ml_dtypes.bfloat16)
    )


def test_transfer_copy_and_pickle_preserve_values(device):
    w, values = make_random_weight("Q4_0", (19, 64), "cpu")
    for weight_copy in (
        w.to(device),
        w.to(device).to("cpu"),
        copy.deepcopy(w),
        pickle.loads(pickle.dumps(w)),
    ):
        np.testing.assert_array_equal(ql.dequantize(weight_copy), values)


@pytest.mark.parametrize("row_counts", [(16, 32, 5), (3, 7)])
def test_join_rows_concatenates_bytes(row_counts, device):
    row_groups = [(make_random_bytes("Q4_0", (2, m, 64), seed=m), (2, m, 64)) for m in row_counts]
    joined_tensor = ql.QuantizedTensor.join_rows(row_groups, "Q4_0", device)
    expected = np.concatenate([data for data, _ in row_groups], axis=1)
    np.testing.assert_array_equal(joined_tensor.to_bytes(), expected.ravel())


@pytest.mark.parametrize(
    ("call", "error_type", "message"),
    [
        (lambda: ql.QuantizedTensor.from_bytes(b"", "Q8_K", (0, 256)), ValueError, "'Q8_K' is not"),
        (lambda: ql.QuantizedTensor.from_bytes(b"", "Q4_K", (1, 2880)), ValueError, "size of 256"),
        (
            lambda: ql.QuantizedTensor.from_bytes(b"x", "Q4_0", (1, 32)),
            ValueError,
            "18 bytes, not 1",
        ),
        (lambda: ql.QuantizedTensor.from_bytes(b"", "Q4_0", (-1, 32)), ValueError, "negative"),
        (lambda: ql.QuantizedTensor.from_bytes("x", "Q4_0", (1, 32)), TypeError, "must be bytes"),
        (lambda: ql.quantize(make_gaussian(1, 33), "Q8_0"), ValueError, "block size of 32"),
        (lambda: ql.quantize(np.full((1, 32), np.nan), "Q8_0"), ValueError, "NaN"),
        (
            lambda: ql.embedding([2], ql.quantize(make_gaussian(2, 4), "F32")),
            ValueError,
            "ids must be from 0 to 1, not 2",
        ),
        (
            lambda: ql.embedding([-1], ql.quantize(make_gaussian(2, 4), "F32")),
            ValueError,
            "ids must be from 0 to 1, not -1",
        ),
        (lambda: ql.embedding([0.5], ql.quantize(make_gaussian(2, 4), "F32")), TypeError, "int32"),
        (lambda: ql.dequantize(make_gaussian(2, 4)), TypeError, "QuantizedTensor"),
    ],
)
def test_invalid_argument_raises_descriptive_error(call, error_type, message):
    with pytest.raises(error_type, match=message):
        call()
