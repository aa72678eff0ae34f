"""Every backend reports a lack of memory, and no other failure, as `OutOfMemoryError`."""

import ctypes
from unittest import mock

import numpy as np
import pytest

import quantlane as ql
from quantlane.arrays import empty
from quantlane.devices.launches import NativeCalls
from quantlane.devices.multi_device_graph import _build_launch_table


def require_backend(gpu, backend):
    if not gpu.name.startswith(backend):
        pytest.skip(f"needs {backend}")


def get_translated_type(gpu, driver_error):
    with pytest.raises(ql.DeviceError) as exc_info, gpu.lock, gpu.driver:
        raise driver_error
    return exc_info.type


@pytest.mark.smoke
def test_oversized_allocation_raises_out_of_memory(device):
    with pytest.raises(ql.OutOfMemoryError, match=f"out of memory: {1 << 60:,} more bytes"):
        empty((1 << 60,), np.uint8, device, persistent=True)


@pytest.mark.parametrize(
    ("code_name", "expected"),
    [("OUT_OF_MEMORY", ql.OutOfMemoryError), ("ILLEGAL_ADDRESS", ql.DeviceError)],
)
def test_cuda_error_code_selects_error_type(code_name, expected):
    driver = pytest.importorskip("quantlane.devices.cuda.driver")
    with pytest.raises(ql.DeviceError, match=code_name) as exc_info:
        driver.check_result((getattr(driver.cu.CUresult, f"CUDA_ERROR_{code_name}"),))
    assert exc_info.type is expected


@pytest.mark.parametrize(("code", "expected"), [(2, ql.OutOfMemoryError), (700, ql.DeviceError)])
def test_native_call_error_code_selects_error_type(code, expected):
    function = ctypes.CFUNCTYPE(ctypes.c_int32)(lambda: code)
    address = ctypes.cast(function, ctypes.c_void_p).value
    run_table = _build_launch_table([NativeCalls(((address,),), function, out_of_memory_code=2)])
    with pytest.raises(ql.DeviceError, match=f"error code {code}") as exc_info:
        run_table()
    assert exc_info.type is expected


@pytest.mark.smoke
@pytest.mark.parametrize(
    ("code_name", "expected"),
    [
        ("OUT_OF_DEVICE_MEMORY", ql.OutOfMemoryError),
        ("OUT_OF_HOST_MEMORY", ql.OutOfMemoryError),
        ("DEVICE_LOST", ql.DeviceError),
    ],
)
def test_vulkan_error_code_selects_error_type(gpu, code_name, expected):
    require_backend(gpu, "vulkan")
    from quantlane.devices.vulkan.api import VulkanError, lib

    assert get_translated_type(gpu, VulkanError(getattr(lib, f"VK_ERROR_{code_name}"))) is expected


@pytest.mark.smoke
def test_vulkan_pinned_allocation_raises_out_of_memory(gpu):
    require_backend(gpu, "vulkan")
    with mock.patch.object(gpu._host_heap, "max_allocation_bytes", 1024):
        with pytest.raises(ql.OutOfMemoryError, match="4,096 more bytes of pinned memory"):
            gpu.shared_block(4096)


@pytest.mark.smoke
@pytest.mark.parametrize(
    ("code_name", "expected"),
    [
        ("MEM_OBJECT_ALLOCATION_FAILURE", ql.OutOfMemoryError),
        ("OUT_OF_HOST_MEMORY", ql.OutOfMemoryError),
        ("INVALID_MEM_OBJECT", ql.DeviceError),
    ],
)
def test_opencl_error_code_selects_error_type(gpu, code_name, expected):
    require_backend(gpu, "opencl")
    import pyopencl as cl

    record = cl._cl._ErrorRecord(msg="", code=getattr(cl.status_code, code_name), routine="test")
    assert get_translated_type(gpu, cl.RuntimeError(record)) is expected
    assert get_translated_type(gpu, cl.LogicError("no status code")) is ql.DeviceError


@pytest.mark.smoke
@pytest.mark.parametrize(
    ("class_name", "message", "expected"),
    [
        ("GPUOutOfMemoryError", "allocation failed", ql.OutOfMemoryError),
        ("GPUValidationError", "Not enough memory left.", ql.OutOfMemoryError),
        ("GPUValidationError", "invalid memory barrier", ql.DeviceError),
    ],
)
def test_webgpu_error_selects_error_type(gpu, class_name, message, expected):
    require_backend(gpu, "webgpu")
    import wgpu

    assert get_translated_type(gpu, getattr(wgpu, class_name)(message)) is expected
