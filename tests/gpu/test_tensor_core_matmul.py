"""Tests of the tensor-core GEMM with every tile size, and of the launch cache on CUDA tensors."""

from dataclasses import replace

import numpy as np
import pytest
from harness import compute_nmse, run_guarded, upload_guarded
from references import matmul as reference
from weights import NMSE_BOUNDS, get_format_params, make_gaussian, make_random_weight

import quantlane as ql
from quantlane.arrays import empty
from quantlane.ops.fused import Projection, RmsNormParams, apply_projection
from quantlane.ops.matmul.gpu import tensor_cores
from quantlane.ops.matmul.gpu.tensor_cores import tiling


@pytest.fixture(params=[1, 2], ids=["mma", "wgmma"])
def tensor_core_gpu(request, cuda_device, monkeypatch):
    monkeypatch.setattr(
        cuda_device, "target", replace(cuda_device.target, tensor_core_level=request.param)
    )
    if not (
        cuda_device.target.has_mma if request.param == 1 else cuda_device.target.has_warpgroups
    ):
        pytest.skip("the GPU does not support this tensor core level")
    return cuda_device


def force_tile_config(monkeypatch, block_n, split_count):
    def select_tile_config(weight, routing):
        target = routing.device.target
        tile_config = tiling.build_tile_config(target, weight.layout, weight.shape[-1], block_n)
        return tile_config, split_count

    monkeypatch.setattr(tensor_cores, "select_tile_config", select_tile_config)


@pytest.mark.parametrize("format", get_format_params("Q4_K", "Q8_0"))
@pytest.mark.parametrize(("block_n", "split_count"), [(16, 3), (64, 1), (128, 1)])
def test_tensor_core_gemm_matches_reference_for_every_format(
    tensor_core_gpu, monkeypatch, format, block_n, split_count
):
    force_tile_config(monkeypatch, block_n, split_count)
    w, dense_w = make_random_weight(format, (150, 3328), tensor_core_gpu)
    x = make_gaussian(139, 3328)
    actual = run_guarded(
        ql.linear, upload_guarded(x, tensor_core_gpu), w, shape=(139, 150), device=tensor_core_gpu
    )
    assert compute_nmse(actual, reference.linear(x, dense_w)) <= NMSE_BOUNDS["fast"]


@pytest.mark.parametrize("format", get_format_params("Q4_K", "IQ3_S"))
def test_sliced_k_gemm_matches_reference_for_every_format(tensor_core_gpu, format):
    w, dense_w = make_random_weight(format, (150, 3328), tensor_core_gpu)
    x = make_gaussian(11, 3328)
    actual = run_guarded(
        ql.linear, upload_guarded(x, tensor_core_gpu), w, shape=(11, 150), device=tensor_core_gpu
    )
    assert compute_nmse(actual, reference.linear(x, dense_w)) <= NMSE_BOUNDS["fast"]


@pytest.mark.parametrize("shape", [(64, 11264), (4800, 2304), (9600, 3328), (9600, 256)])
@pytest.mark.parametrize("shared_kib", [99, 226])
def test_sliced_k_gemm_supports_every_configuration(
    tensor_core_gpu, monkeypatch, shape, shared_kib
):
    """The shapes cover split-K, two and four warps, empty K slices, and a single K slice."""
    shared_bytes = min(tensor_core_gpu.target.shared_bytes, shared_kib << 10)
    monkeypatch.setattr(
        tensor_core_gpu, "target", replace(tensor_core_gpu.target, shared_bytes=shared_bytes)
    )
    w, dense_w = make_random_weight("IQ1_S", shape, tensor_core_gpu)
    x = make_gaussian(13, shape[1]) / 50
    gate, up = np.split(reference.linear(x, dense_w), 2, axis=1)
    actual = apply_projection(ql.asarray(x, tensor_core_gpu), Projection([w], gated=True))
    assert compute_nmse(np.asarray(actual), gate / (1 + np.exp(-gate)) * up) <= NMSE_BOUNDS["fast"]


@pytest.mark.parametrize("block_n", tiling.BLOCK_N_CANDIDATES)
@pytest.mark.parametrize("split_count", [1, 2])
def test_each_tile_size_applies_fused_prologue_and_epilogue(
    tensor_core_gpu, monkeypatch, block_n, split_count
):
    force_tile_config(monkeypatch, block_n, split_count)
    w, dense_w = make_random_weight("Q4_0", (160, 2880), tensor_core_gpu)
    x = 5 * make_gaussian(300, 2880)
    norm_weight = 1 + make_gaussian(2880) / 9
    bias = make_gaussian(160)
    normalized_x = x / np.sqrt(np.square(x).mean(1, keepdims=True) + 1e-5) * norm_weight
    gate, up = np.split(reference.linear(normalized_x, dense_w, bias), 2, axis=1)
    projection = Projection([w], ql.asarray(bias, tensor_core_gpu), gated=True)
    norm = RmsNormParams(ql.asarray(norm_weight, tensor_core_gpu), 1e-5)
    out = ql.asarray(make_gaussian(300, 80), tensor_core_gpu)
    apply_projection(ql.asarray(x, tensor_core_gpu), projection, norm=norm, residual=out, out=out)
    actual = np.asarray(out) - make_gaussian(300, 80)
    assert compute_nmse(actual, gate / (1 + np.exp(-gate)) * up) <= NMSE_BOUNDS["fast"]


@pytest.mark.parametrize(
    "architecture", [90, *(pytest.param(sm, marks=pytest.mark.exhaustive) for sm in (80, 89, 120))]
)
def test_tensor_core_kernels_compile_offline(architecture):
    device = pytest.importorskip("quantlane.devices.cuda.offline").OfflineCuda(architecture)
    for token_count, row_count in (16, 4096), (32, 64), (512, 8192):
        x = empty((token_count, 4096), np.float32, device)
        ql.linear(x, allocate_weight("Q4_0", (row_count, 4096), device))
    kernel_names = {kernel.name.partition("_Q4")[0] for kernel in device.kernels.values()}
    assert kernel_names == {
        "permute_activations_kernel",
        "tensor_core_gemm_kernel",
        "reduce_split_k",
    }
    instruction_counts = [
        sum(instruction in source for source in device.sources.values())
        for instruction in ("wgmma", "mma.sync")
    ]
    assert instruction_counts == ([2, 1] if architecture == 90 else [0, 3])
    assert not any("serialized" in binary.report for binary in device.sources)


def allocate_weight(format, shape, device):
    words = empty(ql.QuantizedTensor.storage_shape(format, shape, device), np.uint32, device)
    return ql.QuantizedTensor(words, format, shape)


@pytest.mark.parametrize("token_count", [1, 40])
def test_cached_calls_on_cuda_tensors_read_new_arguments(cuda_device, torch, token_count):
    w, dense_w = make_random_weight("Q4_0", (150, 2880), cuda_device)
    results = []
    for call_index, start in enumerate([0, 0, 4, 1, 1]):  # `start` sets the address alignment
        x = make_gaussian(call_index + 1, token_count, 2884)[-1]
        bias = make_gaussian(call_index + 1, 150)[-1]
        cuda_x = torch.tensor(x).cuda()[:, start:][:, :2880]
        actual = ql.linear(cuda_x, w, torch.tensor(bias).cuda())
        results.append((actual, reference.linear(x[:, start:][:, :2880], dense_w, bias)))
    for actual, expected in results:
        assert compute_nmse(actual.cpu(), expected) <= NMSE_BOUNDS["fast"]
    with pytest.raises(ValueError, match="same size"):
        ql.linear(torch.zeros(token_count, 2848).cuda(), w)
