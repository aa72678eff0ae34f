"""Validates the ggml bindings, which other tests use as a reference, with gguf, NumPy and SciPy."""

import gguf
import numpy as np
import pytest
import scipy.linalg
from peers import ggml

pytest.importorskip("llama_cpp")


def make_random_array(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def nmse(actual, expected):
    assert actual.shape == expected.shape
    return np.sum((actual - expected) ** 2) / np.sum(expected**2)


@pytest.mark.parametrize("format", ["F32", "F16", "BF16", "Q4_0", "Q6_K", "IQ2_XXS", "MXFP4"])
def test_dequantize_matches_gguf_package(format):
    values = make_random_array(2, 3, 256)
    packed = ggml.quantize(values, format)
    dequantized_values = ggml.dequantize(packed, format, values.shape)
    expected = gguf.dequantize(packed, gguf.GGMLQuantizationType[format])
    np.testing.assert_allclose(dequantized_values, expected, rtol=1e-6)
    assert nmse(dequantized_values, values) < 0.2


def test_q1_0_and_q2_0_decode_known_blocks():
    scale = np.float16(0.5).tobytes()
    assert ggml.dequantize(scale + b"\x01" * 16, "Q1_0", (128,))[:2].tolist() == [0.5, -0.5]
    assert ggml.dequantize(scale + b"\xe4" * 16, "Q2_0", (64,))[:4].tolist() == [-0.5, 0, 0.5, 1]
    assert ggml.quantize(make_random_array(3, 128), "Q2_0").shape == (3, 36)


@pytest.mark.parametrize("format", ["Q4_K", "Q8_0", "F16"])
def test_matmuls_match_numpy(format):
    packed = ggml.quantize(make_random_array(4, 32, 256), format)
    x = make_random_array(5, 256)
    weights = ggml.dequantize(packed, format, (4, 32, 256))
    ids = np.array([[0, 3], [1, 2], [3, 1], [2, 0], [0, 1]])
    with ggml.mul_mat(packed[0], format, x, copies=3, threads=2) as graph:
        assert nmse(graph.result(), x @ weights[0].T) < 5e-4
    with ggml.mul_mat_id(packed, format, x, ids, copies=2) as graph:
        assert nmse(graph.result(), np.einsum("tumk,tk->tum", weights[ids], x)) < 5e-4


def test_argmax_and_triangular_solve_match_references():
    x = make_random_array(7, 100)
    a = np.tril(make_random_array(3, 9, 9)) + 8 * np.eye(9)
    b = make_random_array(3, 9, 4)
    with ggml.argmax(x, copies=300) as graph:
        np.testing.assert_array_equal(graph.result(), x.argmax(-1))
    with ggml.solve_tri(a, b) as graph:
        assert nmse(graph.result(), scipy.linalg.solve(a, b)) < 1e-10


@pytest.mark.parametrize("channels_last", [False, True])
def test_depthwise_convolution_matches_numpy(channels_last):
    x = make_random_array(2, 9, 11, 13)
    w = make_random_array(9, 1, 3, 2)
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(x, [(0, 0), (0, 0), (0, 0), (3, 3)]), (3, 3), axis=(2, 3)
    )
    expected = np.einsum("nchwij,cij->nchw", windows[:, :, ::2, :, :, ::2], w[:, 0])
    conv_options = {"stride": (2, 1), "padding": (0, 3), "dilation": (1, 2)}
    with ggml.conv_2d_dw_direct(x, w, channels_last=channels_last, **conv_options) as graph:
        assert nmse(graph.result(), expected) < 1e-10
