"""Tests of the portable GPU matmul kernels, with every tiling and at the minimum device limits."""

from dataclasses import replace

import numpy as np
import pytest
from harness import compute_nmse, run_guarded, upload_guarded
from references import matmul as reference
from weights import NMSE_BOUNDS, get_format_params, make_gaussian, make_random_weight

import quantlane as ql
from quantlane.arrays import empty
from quantlane.ops.fused import Projection, RmsNormParams, apply_projection
from quantlane.ops.matmul import dispatch
from quantlane.ops.matmul.gpu import matvec, portable
from quantlane.ops.matmul.routing import GroupedRouting, TopKRouting


@pytest.fixture(autouse=True)
def force_portable_backend(monkeypatch):
    """Bypass the dispatch to the tensor-core and matrix-tile backends."""
    for module in (ql.ops.matmul, ql.ops.fused):
        assert module.matmul is dispatch.matmul
        monkeypatch.setattr(module, "matmul", portable.matmul)


def check_linear(device, format, shape, token_count, precision="fast"):
    w, dense_w = make_random_weight(format, shape, device)
    x = make_gaussian(token_count, shape[1])
    options = {"shape": (token_count, shape[0]), "device": device, "precision": precision}
    actual = run_guarded(ql.linear, upload_guarded(x, device), w, **options)
    assert compute_nmse(actual, reference.linear(x, dense_w)) <= NMSE_BOUNDS[precision]


@pytest.mark.parametrize("format", get_format_params("IQ1_S", "F16"))
@pytest.mark.parametrize("token_count", [1, 70])
def test_every_format_runs_at_minimum_device_limits(limited_gpu, format, token_count):
    check_linear(limited_gpu, format, (83, 768), token_count)


@pytest.mark.parametrize("format", get_format_params("Q5_0"))
@pytest.mark.parametrize(
    ("core_count", "token_count"), [(1, 1), (1, 7), (1, 70), (999, 1), (999, 70)]
)
def test_tilings_match_reference_at_any_core_count(
    gpu, monkeypatch, format, core_count, token_count
):
    monkeypatch.setattr(gpu, "target", replace(gpu.target, cores=core_count))
    monkeypatch.setattr(gpu, "is_software", False)
    check_linear(gpu, format, (150, 4352), token_count)


@pytest.mark.parametrize(("format", "column_count"), [("Q6_K", 14336), ("Q4_1", 60000)])
def test_matvec_with_prequantized_activations_matches_reference(
    gpu, monkeypatch, format, column_count
):
    monkeypatch.setattr(gpu, "target", replace(gpu.target, has_dot4=True))
    monkeypatch.setattr(matvec, "_should_prequantize", lambda *_: True)
    check_linear(gpu, format, (40, column_count), 3)


def test_int8_dot_products_do_not_require_subgroups(limited_gpu, monkeypatch):
    monkeypatch.setattr(limited_gpu, "target", replace(limited_gpu.target, has_dot4=True))
    monkeypatch.setattr(limited_gpu, "kernels", {})
    for token_count in (1, 40):
        check_linear(limited_gpu, "Q4_1", (40, 96), token_count)


@pytest.mark.parametrize("token_count", [1, 40])
def test_fused_norm_and_gate_run_at_any_device_limits(any_gpu, token_count):
    w, dense_w = make_random_weight("Q4_0", (160, 2880), any_gpu)
    x = 5 * make_gaussian(token_count, 2880)
    norm_weight = 1 + make_gaussian(2880) / 9
    normalized_x = x / np.sqrt(np.square(x).mean(1, keepdims=True) + 1e-5) * norm_weight
    gate, up = np.split(reference.linear(normalized_x, dense_w), 2, axis=1)
    norm = RmsNormParams(ql.asarray(norm_weight, any_gpu), 1e-5)
    actual = apply_projection(ql.asarray(x, any_gpu), Projection([w], gated=True), norm=norm)
    assert compute_nmse(actual, gate / (1 + np.exp(-gate)) * up) <= 3 * NMSE_BOUNDS["fast"]


def test_row_count_may_exceed_grid_limit(limited_gpu):
    check_linear(limited_gpu, "Q4_0", (250880, 32), 1)


def test_batch_count_may_exceed_grid_limit(gpu):
    w, dense_w = make_random_weight("Q4_0", (70000, 1, 32), gpu)
    x = make_gaussian(70000, 1, 32)
    expected = (x * dense_w).sum(-1, keepdims=True)
    assert compute_nmse(ql.linear(x, w), expected) <= NMSE_BOUNDS["fast"]


@pytest.mark.parametrize("token_count", [1, 150])
def test_weights_and_outputs_may_exceed_binding_limit(limited_gpu, token_count):
    assert min(2100 * 1024 * 34 // 32, 150 * 2100 * 4) > limited_gpu.max_binding
    check_linear(limited_gpu, "Q8_0", (2100, 1024), token_count)


@pytest.mark.parametrize("shape", [(5, 400, 1024), (2, 1100, 1024)])
@pytest.mark.parametrize("token_count", [1, 40])
def test_expert_weights_may_exceed_binding_limit(limited_gpu, shape, token_count):
    w, dense_w = make_random_weight("Q8_0", shape, limited_gpu)
    x = make_gaussian(token_count, 1024)
    bias = make_gaussian(*shape[:2])
    ids = np.resize(np.int32([shape[0] - 1, -1, 0, 1, 3 % shape[0]]), (token_count, 3))[:, :2]
    expected = reference.expert_linear(x, dense_w, ids, bias)
    options = {"shape": expected.shape, "device": limited_gpu}
    actual = run_guarded(ql.expert_linear, x, w, ids, bias, **options)
    assert compute_nmse(actual, expected) <= NMSE_BOUNDS["fast"]


def test_linear_supports_tiny_weight_and_offset_input_view(any_gpu):
    full_weight, dense_w = make_random_weight("Q4_0", (3, 32), "cpu")
    data = full_weight.to_bytes()
    x = make_gaussian(2, 32)
    for row in (0, 1):
        w = ql.QuantizedTensor.from_bytes(data[18 * row :], "Q4_0", (3 - row, 32), any_gpu)
        actual = ql.linear(ql.asarray(x, any_gpu)[1:], w, precision="exact")
        assert compute_nmse(actual, reference.linear(x[1:], dense_w[row:])) <= NMSE_BOUNDS["exact"]


def get_row_matrix_indices(grouped_tiles):
    """Return each output row's matrix index. The tile table must cover each row exactly once."""
    table = np.asarray(grouped_tiles.table)
    assert table[:, 2].max() <= grouped_tiles.block_n
    positions = [np.arange(start, start + row_count) for _, start, row_count in table]
    output_rows = np.concatenate(positions)
    if grouped_tiles.sorted_rows is not None:
        output_rows = np.asarray(grouped_tiles.sorted_rows)[output_rows]
    np.testing.assert_array_equal(np.sort(output_rows), np.arange(grouped_tiles.output_row_count))
    return table[:, 0].repeat(table[:, 2])[np.argsort(output_rows)]


@pytest.mark.parametrize(("row_count", "expert_count"), [(9, 1), (65536, 128), (3000, 1500)])
def test_output_rows_are_sorted_by_expert(any_gpu, row_count, expert_count):
    ids = np.random.default_rng(0).integers(-2, expert_count + 2, row_count)
    routing = TopKRouting(any_gpu, row_count, expert_count, ql.asarray(ids, any_gpu))
    grouped_tiles = routing.get_grouped_tiles(16)
    expected = np.where((ids >= 0) & (ids < expert_count), ids, -1)
    np.testing.assert_array_equal(get_row_matrix_indices(grouped_tiles), expected)


def test_invalid_group_offsets_are_clamped(any_gpu):
    offsets = ql.asarray(np.int32([2, 20, -5, 20, 25, 99]), any_gpu)
    actual = get_row_matrix_indices(GroupedRouting(any_gpu, 30, 5, offsets).get_grouped_tiles(16))
    np.testing.assert_array_equal(actual, [-1] * 2 + [0] * 18 + [3] * 5 + [4] * 5)


EXHAUSTIVE_ARCHITECTURES = [
    pytest.param(sm, marks=pytest.mark.exhaustive) for sm in (75, 80, 89, 120)
]


@pytest.mark.parametrize("architecture", [90, *EXHAUSTIVE_ARCHITECTURES])
def test_portable_kernels_compile_for_cuda(architecture):
    device = pytest.importorskip("quantlane.devices.cuda.offline").OfflineCuda(architecture)
    w, _ = make_random_weight("IQ3_S", (4, 64, 512), device)
    for token_count in (1, 100):
        x = empty((token_count, 512), np.float16, device)
        ids = empty((token_count, 2), np.int64, device)
        ql.expert_linear(x, w, ids)
    kernel_names = {kernel.name.partition("_IQ3")[0] for kernel in device.kernels.values()}
    assert kernel_names == {
        "interleave_rows",
        "matvec_kernel",
        "prepare_activations_kernel",
        "sort_by_expert",
        "gemm_kernel",
    }
