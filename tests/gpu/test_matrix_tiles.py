"""Tests of matrix tiles and their GEMM. The conformance and layer suites also cover them."""

from dataclasses import replace

import numpy as np
import pytest
from harness import compute_nmse
from references import matmul as reference
from weights import NMSE_BOUNDS, make_gaussian, make_random_weight

import quantlane as ql
from quantlane.arrays import asarray, empty
from quantlane.lang import barrier, f16, f32, loop, shared, workgroup
from quantlane.ops.fused import Projection, RmsNormParams, apply_projection
from quantlane.ops.matmul.gpu import matrix_tiles
from quantlane.ops.matmul.gpu.matrix_tiles.tiling import build_tiling


@pytest.fixture
def matrix_gpu(gpu):
    if not gpu.target.matrix_shapes:
        pytest.skip("needs matrix tiles")
    return gpu


@pytest.mark.parametrize("transposed", [False, True])
def test_every_matrix_shape_multiplies_and_scales(matrix_gpu, transposed):
    def tile_product_kernel(operands, scales, out, *, shape):
        thread_index = workgroup(matrix_gpu.target.subgroup)
        thread_count = matrix_gpu.target.subgroup
        shared_f16 = shared(f16, 2048)
        shared_f32 = shared(f32, 1024)
        for i in loop(thread_index, 1024, thread_count):
            shared_f16[i] = operands[i]
            shared_f16[1024 + i] = operands[1024 + i]
            shared_f32[i] = scales[i]
        barrier()
        accumulators = shape.sums()
        right = shape.right(shared_f16 + 1024, 32, transposed=transposed)
        accumulators.add_product(shape.left(shared_f16, 32), right)
        accumulators.scale(accumulators.load_scale_tile(shared_f32, 32))
        barrier()
        accumulators.store(shared_f32, 32)
        barrier()
        for i in loop(thread_index, 1024, thread_count):
            out[i] = shared_f32[i]

    a, b = make_gaussian(2, 32, 32, dtype=np.float16)
    scales = make_gaussian(32, 32)
    inputs = [
        asarray(x.ravel(), matrix_gpu) for x in (np.stack([a, b.T if transposed else b]), scales)
    ]
    for shape in matrix_gpu.target.matrix_shapes:
        m, n, k = shape
        out = empty((1024,), np.float32, matrix_gpu)
        expected = scales.copy()
        matrix_gpu.launch(tile_product_kernel, (1,), *inputs, out, shape=shape)
        expected[:m, :n] *= a[:m, :k].astype(np.float32) @ b[:k, :n].astype(np.float32)
        np.testing.assert_allclose(np.asarray(out).reshape(32, 32), expected, atol=1e-4)


@pytest.mark.parametrize(("token_tile_count", "split_count"), [(1, 3), (3, 1), (6, 2), (8, 1)])
def test_each_tile_size_applies_fused_prologue_and_epilogue(
    matrix_gpu, monkeypatch, token_tile_count, split_count
):
    w, dense_w = make_random_weight("Q4_0", (160, 1440), matrix_gpu)
    block_n = token_tile_count * matrix_gpu.target.matrix_shapes[0].m
    tiling = build_tiling(matrix_gpu.target, w.layout.format, block_n)
    monkeypatch.setattr(matrix_tiles, "select_tiling", lambda *_: tiling)
    monkeypatch.setattr(matrix_tiles, "select_split_count", lambda *_: split_count)
    x = 5 * make_gaussian(150, 1440)
    norm_weight = 1 + make_gaussian(1440) / 9
    bias = make_gaussian(160)
    normalized_x = x / np.sqrt(np.square(x).mean(1, keepdims=True) + 1e-5) * norm_weight
    gate, up = np.split(reference.linear(normalized_x, dense_w, bias), 2, axis=1)
    projection = Projection([w], asarray(bias, matrix_gpu), gated=True)
    norm = RmsNormParams(asarray(norm_weight, matrix_gpu), 1e-5)
    out = asarray(make_gaussian(150, 80), matrix_gpu)
    apply_projection(asarray(x, matrix_gpu), projection, norm=norm, residual=out, out=out)
    actual = np.asarray(out) - make_gaussian(150, 80)
    assert compute_nmse(actual, gate / (1 + np.exp(-gate)) * up) <= NMSE_BOUNDS["fast"]
    assert tiling in [dict(kernel.constants).get("tiling") for kernel in matrix_gpu.kernels]


@pytest.mark.parametrize(
    ("format", "row_scales"),
    [("BF16", [1e20, 1, 1e-20, 0]), ("Q8_0", [1e6, 30, 1e-5]), ("Q4_1", [1e4, 1, 1e-6])],
)
def test_operands_are_scaled_per_row_and_per_token(matrix_gpu, format, row_scales):
    dense_w = make_gaussian(70, 256) * np.resize(np.float32(row_scales), (70, 1))
    w = ql.quantize(dense_w, format, matrix_gpu)
    x = make_gaussian(20, 256) * np.resize(np.float32([1e7, 1e-9]), (20, 1))
    actual = ql.linear(x, w)
    expected = reference.linear(x, ql.dequantize(w.to("cpu")))
    for token_index, row in np.ndindex(2, len(row_scales)):
        same_scale_slice = np.s_[token_index::2, row :: len(row_scales)]
        nmse = compute_nmse(actual[same_scale_slice], expected[same_scale_slice])
        assert nmse <= NMSE_BOUNDS["fast"]


def test_tile_gemm_does_not_require_f16_arithmetic(matrix_gpu, monkeypatch):
    monkeypatch.setattr(matrix_gpu, "target", replace(matrix_gpu.target, has_fp16_arithmetic=False))
    monkeypatch.setattr(matrix_gpu, "kernels", {})
    w, dense_w = make_random_weight("Q4_1", (40, 96), matrix_gpu)
    x = make_gaussian(20, 96)
    assert compute_nmse(ql.linear(x, w), reference.linear(x, dense_w)) <= NMSE_BOUNDS["fast"]
