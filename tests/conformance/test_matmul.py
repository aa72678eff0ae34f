"""Tests of `linear` against a float64 reference, on weights decoded by the gguf package."""

import ml_dtypes
import numpy as np
import pytest
from harness import (
    LAYOUTS,
    compute_nmse,
    layouts,
    run_guarded,
    seeded_settings,
    upload_guarded,
    use_guard_pages,
)
from hypothesis import given
from hypothesis import strategies as st
from references import matmul as reference
from weights import (
    FORMATS,
    NMSE_BOUNDS,
    get_block_size,
    get_format_params,
    make_gaussian,
    make_random_weight,
)

import quantlane as ql


def check_linear(x, w, dense_w, device, bias=None, precision="fast", layout="contiguous"):
    expected = reference.linear(x, dense_w, bias)
    device_x = upload_guarded(x, device, layout)
    device_bias = None if bias is None else upload_guarded(bias, device, layout)
    inputs = (device_x, w, device_bias)
    actual = run_guarded(
        ql.linear, *inputs, shape=expected.shape, device=device, layout=layout, precision=precision
    )
    assert compute_nmse(actual, expected) <= NMSE_BOUNDS[precision]
    return actual


@pytest.mark.every_device
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("token_count", [1, pytest.param(19, marks=pytest.mark.exhaustive)])
def test_linear_matches_reference_for_every_format(format, token_count, device):
    w, dense_w = make_random_weight(format, (83, 1280), device)
    check_linear(make_gaussian(token_count, 1280), w, dense_w, device)


@pytest.mark.parametrize("format", get_format_params("Q4_K", "Q8_0", "F16"))
@pytest.mark.parametrize("token_count", [1, 3, 7, 70])
@pytest.mark.parametrize("precision", ["fast", "exact"])
def test_linear_matches_reference_on_every_path(format, token_count, precision, device):
    w, dense_w = make_random_weight(format, (83, 1280), device)
    check_linear(make_gaussian(token_count, 1280), w, dense_w, device, precision=precision)


@pytest.mark.parametrize("format", get_format_params("Q5_K", "Q6_K", "Q8_0", "IQ2_XXS"))
@pytest.mark.parametrize("token_count", [1, 19])
def test_largest_codes_and_activations_do_not_overflow(format, token_count, device):
    """Codes with all bits set or clear are multiplied by activations of maximum magnitude."""
    w, _ = make_random_weight(format, (16, 256), device)
    data = w.to_bytes().reshape(16, -1, w.layout.format.block_bytes)
    for name, start, size in w.layout.format.fields:
        if name in ("qs", "ql", "qh", "hmask", "signs") and w.layout.format.block_size > 1:
            data[:, :, start : start + size] = np.array([0xFF, 0, 0x7F, 0x80] * 4)[:, None, None]
    w = ql.QuantizedTensor.from_bytes(data, format, w.shape, device)
    signs = np.resize(np.float32([1, -1]), (token_count, 1))
    x = np.ones((token_count, 256), np.float32) * signs
    check_linear(x, w, np.asarray(ql.dequantize(w)), device)


@pytest.mark.parametrize("row_count", [1, 3, 6, 1023, 51865, 151669, 250880])
@pytest.mark.parametrize("token_count", [1, 2, 9])
def test_linear_supports_any_number_of_rows(row_count, token_count, device):
    w, dense_w = make_random_weight("Q4_0", (row_count, 256), device)
    # A single output may be near zero, so use activations that quantize without error.
    x = np.sign(make_gaussian(token_count, 256))
    actual = check_linear(x, w, dense_w, device)
    np.testing.assert_allclose(actual[:, -1], x @ dense_w[-1], atol=1e-3)


@pytest.mark.parametrize("format", ["Q4_0", "Q8_0"])
@pytest.mark.parametrize("column_count", [32, 96, 576, 2880])
@pytest.mark.parametrize("token_count", [1, 7, 70])
def test_linear_supports_any_whole_number_of_blocks(format, column_count, token_count, device):
    w, dense_w = make_random_weight(format, (83, column_count), device)
    check_linear(make_gaussian(token_count, column_count), w, dense_w, device)


@pytest.mark.parametrize("format", ["F32", "F16", "BF16"])
@pytest.mark.parametrize("column_count", [1, 33, 601])
@pytest.mark.parametrize("token_count", [1, 9])
def test_float_weights_support_rows_of_any_length(format, column_count, token_count, device):
    w, dense_w = make_random_weight(format, (21, column_count), device)
    check_linear(make_gaussian(token_count, column_count), w, dense_w, device, precision="exact")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("token_count", [1, 19])
def test_strided_inputs_produce_bit_identical_results(layout, token_count, device):
    w, dense_w = make_random_weight("Q4_0", (43, 96), device)
    x = make_gaussian(token_count, 96)
    bias = make_gaussian(43) / 50
    contiguous_result = check_linear(x, w, dense_w, device, bias)
    strided_result = check_linear(x, w, dense_w, device, bias, layout=layout)
    np.testing.assert_array_equal(strided_result, contiguous_result)


@seeded_settings(25)
@given(st.lists(st.integers(1, 9), max_size=3), st.integers(40, 99), st.integers(1, 40), layouts)
def test_linear_matches_reference_on_random_shapes(
    device, leading_shape, row_count, block_count, layout
):
    w, dense_w = make_random_weight("Q4_0", (row_count, 32 * block_count), device)
    check_linear(make_gaussian(*leading_shape, 32 * block_count), w, dense_w, device, layout=layout)


@pytest.mark.parametrize(
    ("batch_shape", "leading_shape"),
    [
        ((3,), (6, 5)),
        ((2, 3), (4, 6, 1)),
        ((1, 2), (3, 2, 2)),
        ((2,), (3, 2, 40)),
        ((70000,), (70000, 1)),
    ],
)
def test_batched_weights_broadcast_over_input_batches(batch_shape, leading_shape, device):
    w, dense_w = make_random_weight("Q4_0", (*batch_shape, 11, 32), device)
    check_linear(make_gaussian(*leading_shape, 32), w, dense_w, device, bias=make_gaussian(11) / 50)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("token_count", [1, 19])
def test_sixteen_bit_activations_preserve_dtype(dtype, token_count, device):
    w, dense_w = make_random_weight("Q4_0", (43, 96), device)
    x = make_gaussian(token_count, 96, dtype=dtype)
    float32_result = check_linear(x, w, dense_w, device)
    half_result = ql.linear(x, w)
    assert isinstance(half_result, np.ndarray)
    np.testing.assert_array_equal(half_result, float32_result.astype(dtype), strict=True)


@pytest.mark.parametrize("format", ["Q4_1", "Q5_1", "Q4_K", "Q5_K"])
@pytest.mark.parametrize("token_count", [1, 19])
def test_block_sums_beyond_f16_range_do_not_overflow(format, token_count, device):
    pytest.importorskip("llama_cpp")
    from peers import ggml

    dense_w = np.random.default_rng(0).permuted([np.linspace(0.25, 0.75, 256)] * 8, axis=1)
    data = ggml.quantize(dense_w, format)
    w = ql.QuantizedTensor.from_bytes(data, format, (8, 256), device)
    x = np.full((token_count, 256), 3000, np.float32)
    actual = check_linear(x, w, ggml.dequantize(data, format, (8, 256)), device)
    np.testing.assert_allclose(actual, 384000, rtol=0.005)


@pytest.mark.parametrize("format", ["Q4_0", "F16"])
@pytest.mark.parametrize("token_count", [1, 4, 5, 8, 9, 63, 64, 512])
def test_results_beyond_f16_range_do_not_overflow(format, token_count, device):
    w = ql.quantize(np.ones((20, 4096), np.float32), format, device)
    actual = ql.linear(np.full((token_count, 4096), 20, np.float32), w)
    np.testing.assert_allclose(actual, 81920, rtol=1e-5)


@pytest.mark.parametrize("format", get_format_params("Q4_K", "Q8_0", "F16"))
@pytest.mark.parametrize("token_count", [3, 19])
def test_activations_are_scaled_per_token(format, token_count, device):
    w, dense_w = make_random_weight(format, (83, 1280), device)
    token_scales = np.resize(np.float32([1e30, 1e-25, 1e6]), (token_count, 1))
    x = make_gaussian(token_count, 1280) * token_scales
    actual = ql.linear(x, w) / token_scales
    expected = reference.linear(x, dense_w) / token_scales
    assert compute_nmse(actual, expected) <= NMSE_BOUNDS["fast"]


@pytest.mark.parametrize("format", ["Q2_K", "Q4_K", "Q5_K", "Q4_1"])
def test_matvec_is_accurate_on_weights_with_large_mean(format, device):
    """A nonzero weight mean turns activation rounding error into a bias shared by all rows."""
    w, dense_w = make_random_weight(format, (83, 1280), device)
    for x in make_gaussian(40, 1280):
        assert compute_nmse(ql.linear(x, w), reference.linear(x, dense_w)) <= NMSE_BOUNDS["fast"]


@pytest.mark.parametrize("exponent", [30, 220])
@pytest.mark.parametrize("token_count", [1, 19])
def test_weights_beyond_f16_range_match_reference(exponent, token_count, device):
    data = make_random_weight("MXFP4", (43, 96), "cpu")[0].to_bytes()
    data[::17] += np.uint8((exponent - 120) % 256)
    w = ql.QuantizedTensor.from_bytes(data, "MXFP4", (43, 96), device)
    check_linear(make_gaussian(token_count, 96), w, ql.dequantize(w.to("cpu")), device)


@pytest.mark.parametrize("format", get_format_params("Q4_K", "Q8_0", "F16"))
@pytest.mark.parametrize("token_count", [3, 19])
def test_zero_and_nan_tokens_do_not_affect_other_tokens(format, token_count, device):
    w, _ = make_random_weight(format, (83, 1280), device)
    x = make_gaussian(token_count, 1280)
    expected = ql.linear(x, w)
    x[0] = 0
    x[1, 700] = np.nan
    actual = ql.linear(x, w)
    assert (actual[0] == 0).all() and np.isnan(actual[1]).all()
    np.testing.assert_array_equal(actual[2:], expected[2:])


def test_linear_supports_zero_sized_dimensions(device):
    w, _ = make_random_weight("Q4_0", (43, 96), device)
    with device.record() as graph:
        assert ql.linear(ql.asarray(np.empty((0, 96), np.float32), device), w).shape == (0, 43)
    assert not graph.launches
    zero_row_weight = ql.QuantizedTensor.from_bytes(b"", "Q4_0", (0, 96), device)
    assert ql.linear(make_gaussian(2, 96), zero_row_weight).shape == (2, 0)
    zero_column_weight = ql.QuantizedTensor.from_bytes(b"", "Q4_0", (3, 0), device)
    np.testing.assert_array_equal(
        ql.linear(make_gaussian(2, 0), zero_column_weight, [1, 2, 3]), [[1, 2, 3]] * 2
    )


@pytest.mark.parametrize("token_count", [1, 3, 300])
def test_linear_is_bit_identical_across_thread_counts(token_count):
    thread_pool = ql.devices.get_device("cpu").thread_pool
    w = make_random_weight("Q4_K", (83, 1280), "cpu")[0]
    x = make_gaussian(token_count, 1280)
    original_thread_count = thread_pool.thread_count
    results = []
    try:
        for thread_count in (1, 2, 7):
            ql.set_num_threads(thread_count)
            results.append(ql.linear(x, w).tobytes())
    finally:
        ql.set_num_threads(original_thread_count)
    assert len(set(results)) == 1


@pytest.mark.parametrize("end", ["start", "end"])
@pytest.mark.parametrize("format", get_format_params("Q4_0", "Q4_K", "F16"))
@pytest.mark.parametrize(
    ("token_count", "precision"), [*((n, "fast") for n in (1, 3, 7, 65)), (7, "exact")]
)
def test_linear_accesses_are_in_bounds(format, token_count, precision, end):
    with use_guard_pages(end) as device:
        column_count = 5 * get_block_size(format)
        w, dense_w = make_random_weight(format, (43, column_count), device)
        x = make_gaussian(token_count, column_count)
        check_linear(x, w, dense_w, device, make_gaussian(43) / 50, precision)


@pytest.mark.exhaustive
def test_linear_supports_weight_count_above_int32_max():
    row_count = 256000
    column_count = 12288
    base_weight, dense_w = make_random_weight("Q4_0", (250, column_count), "cpu")
    data = np.tile(base_weight.to_bytes(), row_count // 250)
    w = ql.QuantizedTensor.from_bytes(data, "Q4_0", (row_count, column_count))
    for x in (make_gaussian(1, column_count), make_gaussian(5, column_count)):
        actual = ql.linear(x, w)[:, -250:]
        assert compute_nmse(actual, reference.linear(x, dense_w)) <= NMSE_BOUNDS["fast"]
    np.testing.assert_array_equal(ql.embedding(row_count - 1, w), dense_w[-1])


@pytest.mark.exhaustive
def test_linear_supports_output_count_above_int32_max():
    w, dense_w = make_random_weight("Q4_0", (248320, 32), "cpu")
    x = make_gaussian(8960, 32)
    actual = ql.linear(x, w, out_dtype=np.float16)
    assert compute_nmse(actual[-8:], reference.linear(x[-8:], dense_w)) <= NMSE_BOUNDS["fast"]


def test_torch_input_returns_torch_tensor():
    torch = pytest.importorskip("torch")
    w, dense_w = make_random_weight("Q4_0", (43, 96), "cpu")
    x = torch.from_numpy(make_gaussian(96, 5)).bfloat16().T
    actual = ql.linear(x, w, out_dtype=torch.float32)
    assert isinstance(actual, torch.Tensor)
    expected = reference.linear(x.float().numpy(), dense_w)
    assert compute_nmse(actual, expected) <= NMSE_BOUNDS["fast"]


def test_linear_rejects_invalid_arguments():
    w = make_random_weight("Q4_0", (32, 32), "cpu")[0]
    x = make_gaussian(4, 32)
    batched_w = make_random_weight("Q4_0", (3, 8, 32), "cpu")[0]
    read_only_out = make_gaussian(4, 32)
    read_only_out.flags.writeable = False
    for arguments, options, error_type, message in [
        ((x.astype(np.float64), w), {}, TypeError, "x must be float32 or .* not float64"),
        ((x, x), {}, TypeError, "must be a QuantizedTensor"),
        ((x[:, :31], w), {}, ValueError, "same size"),
        ((np.float32(1), w), {}, ValueError, "same size"),
        ((x, batched_w), {}, ValueError, "multiple"),
        ((make_gaussian(4, 1, 32), batched_w), {}, ValueError, "multiple"),
        ((x, w, make_gaussian(31)), {}, ValueError, r"bias has .* expected \(32,\)"),
        ((x, w), {"precision": "best"}, ValueError, "'fast' or 'exact'"),
        ((x, w), {"out_dtype": np.int32}, TypeError, "not int32"),
        ((x, w), {"out": make_gaussian(4, 33)}, ValueError, "out has shape"),
        (
            (x, w),
            {"out": make_gaussian(4, 32), "out_dtype": np.float16},
            TypeError,
            "out must be float16",
        ),
        ((x, w), {"out": x[::-1]}, ValueError, "out overlaps x"),
        ((x, w), {"out": read_only_out}, ValueError, "writable"),
    ]:
        with pytest.raises(error_type, match=message):
            ql.linear(*arguments, **options)
