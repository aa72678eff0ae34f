"""Driver-specific behavior, tested with mocked driver responses."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from quantlane.arrays import asarray, empty, to_contiguous
from quantlane.errors import DeviceError


@pytest.mark.parametrize(
    ("name", "vendor_id", "backend", "subgroup", "has_dot4"),
    [
        ("Apple M3 Pro", 0, "Metal", 32, False),
        ("AMD Radeon Pro 5500M", 0, "Metal", 32, False),
        ("Intel(R) Iris(TM) Plus Graphics", 0, "Metal", 8, False),
        ("NVIDIA GeForce RTX 4070", 0x10DE, "Vulkan", 32, True),
        ("NVIDIA GeForce RTX 4070", 0x10DE, "D3D12", 0, False),
        ("Adreno (TM) 740", 0x5143, "Vulkan", 4, True),
    ],
)
def test_webgpu_target_matches_adapter_capabilities(name, vendor_id, backend, subgroup, has_dot4):
    adapters = pytest.importorskip("quantlane.devices.webgpu.adapters")
    info = {
        "device": name,
        "vendor_id": vendor_id,
        "backend_type": backend,
        "adapter_type": "Unknown",
    }
    limits = mock.MagicMock(__getitem__=lambda *_: 1024)
    target = adapters.detect_target(
        SimpleNamespace(info=info, limits=limits, features={"subgroup"})
    )
    assert (target.subgroup, target.has_dot4) == (subgroup, has_dot4)


@pytest.mark.parametrize(
    ("driver_version", "nvrtc_version", "expected_hint"),
    [(13, 13, ""), (13, 12, ""), (12, 12, ""), (12, 13, r"quantlane\[cuda12\]"), (11, 12, "525")],
)
def test_outdated_cuda_driver_error_includes_upgrade_hint(
    driver_version, nvrtc_version, expected_hint, monkeypatch
):
    module = pytest.importorskip("quantlane.devices.cuda.driver")
    monkeypatch.setattr(module, "get_nvrtc_version", lambda: (nvrtc_version, 0))
    if expected_hint:
        with pytest.raises(DeviceError, match=expected_hint):
            module.validate_driver_version(driver_version)
    else:
        assert module.validate_driver_version(driver_version) is None


@pytest.mark.smoke
@pytest.mark.parametrize("function_name", ["enqueue_copy", "enqueue_nd_range_kernel"])
@pytest.mark.parametrize("code", ["OUT_OF_RESOURCES", "MEM_OBJECT_ALLOCATION_FAILURE"])
def test_opencl_clears_pool_and_retries_when_out_of_memory(gpu, function_name, code, monkeypatch):
    if not gpu.name.startswith("opencl"):
        pytest.skip("needs OpenCL")
    import pyopencl as cl

    x = asarray(np.arange(9, dtype=np.int32), gpu)
    original_function = getattr(cl, function_name)
    gpu.pool.clear()
    failures = []
    pooled_block = empty((1000,), np.int32, gpu).buffer.block

    def fail_once(*arguments, **options):
        if failures:
            return original_function(*arguments, **options)
        failures.append(code)
        error_type = cl.RuntimeError if code == "OUT_OF_RESOURCES" else cl.MemoryError
        raise error_type(
            cl._cl._ErrorRecord(msg="", code=getattr(cl.status_code, code), routine=function_name)
        )

    monkeypatch.setattr(cl, function_name, fail_once)
    np.testing.assert_array_equal(to_contiguous(x[::-1]), np.arange(9)[::-1])
    assert failures == [code]
    assert empty((1000,), np.int32, gpu).buffer.block is not pooled_block
