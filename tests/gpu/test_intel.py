"""Tests of Intel GPU support, on an emulated device. `.ci/intel` compiles for real hardware."""

from functools import cache

import numpy as np
import pytest
from harness import compute_nmse
from references import matmul as reference
from weights import NMSE_BOUNDS, get_format_params, make_gaussian, make_random_weight

import quantlane as ql
from quantlane.arrays import asarray
from quantlane.devices.gpu import GpuLimits

pytest.importorskip("pyopencl")
from gpu.emulated_intel import (
    MATRIX_MAD_SOURCE,
    XE_EXTENSIONS,
    XMX_EXTENSIONS,
    EmulatedIntel,
    create_intel_gpu,
)

from quantlane.devices.opencl import detect_target


@pytest.fixture
def pocl_device(gpu):
    if not (gpu.name.startswith("opencl") and gpu.is_software):
        pytest.skip("needs PoCL")
    return gpu


@cache
def get_emulated_device(pocl_device, subgroup):
    """Return a cached emulated Intel GPU that skips the self-test."""
    return EmulatedIntel(pocl_device, subgroup).clone()


def uses_xmx(device):
    return any(kernel.name.startswith("tile_gemm") for kernel in device.kernels.values())


@pytest.mark.parametrize(
    ("extensions", "vector_engine_count", "subgroup", "cores", "shapes"),
    [
        (XE_EXTENSIONS, 96, 8, 6, []),
        (XMX_EXTENSIONS[8], 512, 8, 32, ["8x8x16"]),
        (XMX_EXTENSIONS[16], 160, 16, 20, ["8x16x16"]),
    ],
    ids=["Iris Xe", "A770", "B580"],
)
def test_detect_target_reports_intel_capabilities(
    extensions, vector_engine_count, subgroup, cores, shapes
):
    opencl_device = create_intel_gpu(extensions, vector_engine_count)
    native_target = detect_target(opencl_device, GpuLimits())
    portable_target = detect_target(opencl_device, GpuLimits(portable=True))
    assert (native_target.subgroup, native_target.cores, native_target.has_dot4) == (
        subgroup,
        cores,
        True,
    )
    assert list(map(str, native_target.matrix_shapes)) == shapes
    assert (portable_target.subgroup, portable_target.cores, portable_target.matrix_shapes) == (
        0,
        cores,
        (),
    )


@pytest.mark.parametrize("format", get_format_params("Q4_1"))
@pytest.mark.parametrize("subgroup", [8, 16])
def test_five_token_matmul_uses_xmx_and_matches_reference(pocl_device, subgroup, format):
    device = get_emulated_device(pocl_device, subgroup)
    device.kernels.clear()
    w, dense_w = make_random_weight(format, (83, 512), device)
    x = make_gaussian(5, 512)
    assert compute_nmse(ql.linear(x, w), reference.linear(x, dense_w)) <= NMSE_BOUNDS["fast"]
    assert uses_xmx(device) == (format != "F32")


@pytest.mark.parametrize("subgroup", [8, 16])
def test_xmx_experts_support_values_beyond_f16_range(pocl_device, subgroup):
    device = get_emulated_device(pocl_device, subgroup)
    token_scales = np.resize(np.float32([1e7, 1e-9]), (37, 1))
    device.kernels.clear()
    w = ql.quantize(make_gaussian(5, 43, 96) * 1e4, "Q8_0", device)
    x = make_gaussian(37, 96) * token_scales
    ids = np.random.default_rng(0).integers(-1, 5, (37, 3))
    expected = reference.expert_linear(x, ql.dequantize(w.to("cpu")), ids)
    actual = ql.expert_linear(x, w, ids)
    assert compute_nmse(actual / token_scales[:, None], expected / token_scales[:, None]) <= 1e-4
    assert uses_xmx(device)


@pytest.mark.parametrize(
    ("mad_source", "message"),
    [
        (MATRIX_MAD_SOURCE, None),
        (MATRIX_MAD_SOURCE.replace("rows[m] +=", "rows[7 - m] +="), "returned incorrect results"),
        (MATRIX_MAD_SOURCE.replace("k16", "k8"), "failed to compile or launch"),
    ],
    ids=["correct", "incorrect", "missing"],
)
def test_first_matmul_runs_self_test_during_graph_recording(
    pocl_device, mad_source, message, recwarn
):
    device = EmulatedIntel(pocl_device, 16, mad_source)
    w, dense_w = make_random_weight("Q4_0", (80, 256), device)
    x = make_gaussian(40, 256)
    device_x = asarray(x, device)
    with device.record() as graph:
        actual = [ql.linear(device_x, w) for _ in range(2)]
    graph.replay()
    assert compute_nmse(np.asarray(actual[1]), reference.linear(x, dense_w)) <= NMSE_BOUNDS["fast"]
    assert uses_xmx(device) == (message is None)
    warning_texts = [
        str(warning.message) for warning in recwarn if warning.category is RuntimeWarning
    ]
    assert len(warning_texts) == bool(message) and all(message in text for text in warning_texts)
