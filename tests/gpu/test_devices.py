"""GPU devices: transfers, limits, thread and fork safety, and name resolution."""

import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from quantlane.arrays import asarray, copy_array, empty, to_contiguous, zeros
from quantlane.devices import get_device, list_device_statuses, list_devices, registry
from quantlane.devices.gpu import Adapter, GpuLimits
from quantlane.errors import DeviceError, OutOfMemoryError
from quantlane.lang import grid_position
from quantlane.ops.elementwise import norm


def test_unaligned_byte_ranges_round_trip(gpu):
    expected = np.arange(54, dtype=np.uint8)
    array = asarray(expected, gpu)
    for start, stop in [(18, 36), (1, 2), (51, 54)]:
        expected[start:stop] += 100
        array[start:stop].fill_from(expected[start:stop])
        np.testing.assert_array_equal(array[start:stop], expected[start:stop])
    np.testing.assert_array_equal(array, expected)


def test_large_array_round_trips_in_chunks(gpu):
    expected = np.arange(5_000_001, dtype=np.int32)
    np.testing.assert_array_equal(asarray(expected, gpu), expected)


@pytest.mark.parametrize("is_limited", [False, True])
def test_grid_above_axis_limit_runs_each_workgroup_once(gpu, limited_gpu, is_limited):
    def kernel(out):
        (workgroup_index,) = grid_position()
        out[workgroup_index] = out[workgroup_index] + workgroup_index

    device, workgroup_count = (limited_gpu, 1001) if is_limited else (gpu, 70001)
    out = zeros((workgroup_count + 50,), np.int32, device)
    device.launch(kernel, (workgroup_count,), out)
    np.testing.assert_array_equal(out, np.pad(np.arange(workgroup_count), (0, 50)))


def test_views_of_buffer_above_binding_limit_are_accessible(limited_gpu):
    expected = np.arange(900_000, dtype=np.int32)
    array = asarray(expected, limited_gpu)
    copy_array(array[-1:-1001:-1], array[400_001:401_001])
    expected[400_001:401_001] = expected[-1:-1001:-1]
    np.testing.assert_array_equal(array, expected)
    if limited_gpu.name.startswith("webgpu"):
        with pytest.raises(DeviceError, match="spans 3,600,000 bytes"):
            to_contiguous(array[::-1])


def test_out_of_memory_error_reports_requested_size(gpu):
    with pytest.raises(OutOfMemoryError, match="out of memory: 1,099,511,627,776 more bytes"):
        empty((1 << 40,), np.uint8, gpu)
    np.testing.assert_array_equal(zeros((3,), np.int32, gpu), 0)


def test_device_is_thread_safe(gpu):
    def reverse_repeatedly(seed):
        expected = np.arange(999, dtype=np.float32) + seed
        array = asarray(expected, gpu)
        for _ in range(10):
            array = to_contiguous(array[::-1])
        return np.array_equal(array, expected)

    with ThreadPoolExecutor(4) as executor:
        assert all(executor.map(reverse_repeatedly, range(12)))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_gpu_use_after_fork_raises_device_error(gpu):
    array = zeros((4,), np.int32, gpu)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python warns about `fork` in a multithreaded process
        child_pid = os.fork()
    if child_pid == 0:
        try:
            np.asarray(array)
        except DeviceError as error:
            os._exit("forked" not in str(error))
        finally:
            os._exit(2)
    assert os.waitpid(child_pid, 0)[1] == 0


def test_device_name_resolves_to_singleton(gpu):
    backend = gpu.name.partition(":")[0]
    assert get_device(backend) is get_device(f"{backend}:0")
    assert gpu.name in list_devices()
    with pytest.raises(DeviceError, match=f"there is no {backend}:99"):
        get_device(f"{backend}:99")


@pytest.mark.parametrize("name", ["tpu", "cuda:", "cuda:-1", "cpu:1", ""])
def test_unknown_device_name_raises(name):
    with pytest.raises(DeviceError, match="choose from"):
        get_device(name)


def test_missing_package_error_includes_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyopencl", None)
    monkeypatch.delitem(sys.modules, "quantlane.devices.opencl", raising=False)
    monkeypatch.setattr(registry, "_discover_adapters", registry._discover_adapters.__wrapped__)
    (status,) = [status for status in list_device_statuses() if status.name.startswith("opencl")]
    assert (status.is_usable, status.install_command) == (False, 'pip install "quantlane[opencl]"')
    with pytest.raises(DeviceError, match="pyopencl is not installed; run: pip install"):
        registry.open_gpu("opencl")


def test_auto_device_skips_software_gpus(monkeypatch):
    adapters = [Adapter("emulated", True, None)]
    monkeypatch.setattr(registry, "_GPU_PACKAGES", {"webgpu": "numpy"})
    monkeypatch.setattr(registry, "_may_have_gpu", lambda: True)
    monkeypatch.setattr(registry, "_discover_adapters", lambda backend: adapters)
    assert registry._select_default_device() == "cpu"
    adapters.append(Adapter("real", False, None))
    assert registry._select_default_device() == "webgpu:1"


def test_gpu_limits_are_parsed_from_environment(monkeypatch):
    monkeypatch.setenv("QUANTLANE_GPU_LIMITS", "max_threads=64, portable=1")
    assert GpuLimits.from_environment() == GpuLimits(max_threads=64, portable=True)
    monkeypatch.setenv("QUANTLANE_GPU_LIMITS", "threads=64")
    with pytest.raises(DeviceError, match="NAME=NUMBER"):
        GpuLimits.from_environment()


@pytest.mark.smoke
def test_reduction_supports_non_power_of_two_thread_limit(gpu):
    """The workgroup size limit is 384 threads on Mali, and 448 or 896 on some Intel GPUs."""
    limited_device = registry.open_gpu(gpu.name, GpuLimits(max_threads=96, portable=True))
    x = np.linspace(1, 2, 500, dtype=np.float32)[None]
    weight = np.ones(500, np.float32)
    actual = norm(asarray(x, limited_device), asarray(weight, limited_device), 0.0)
    np.testing.assert_allclose(actual, x / np.sqrt(np.mean(x * x)), rtol=1e-5)


def test_import_loads_no_gpu_package():
    packages = {"cuda", "vulkan", "wgpu", "pyopencl"}
    code = f"import sys, quantlane.arrays; print({packages} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_async_read_ignores_later_writes(gpu):
    array = zeros((5,), np.int32, gpu)
    pending_reads = []
    for step in range(3):
        copy_array(asarray(np.full(5, step, np.int32), gpu), array)
        pending_reads.append(gpu.read_later(array.buffer, 4, 8))
    assert [read().view(np.int32).tolist() for read in pending_reads] == [[0, 0], [1, 1], [2, 2]]


@pytest.mark.smoke
def test_released_graph_frees_command_buffers_without_rerunning(gpu):
    if not gpu.name.startswith("webgpu"):
        pytest.skip("needs wgpu's object count report")
    from wgpu.backends.wgpu_native._helpers import generate_report

    def add_one(out):
        out[0] = out[0] + 1

    def get_command_buffer_count():
        gpu.synchronize()
        return generate_report()["hub"]["commandBuffers"]["kept"]

    counter = zeros((1,), np.int32, gpu)
    initial_count = get_command_buffer_count()
    for _ in range(10):
        with gpu.record() as graph:
            gpu.launch(add_one, (1,), counter)
        graph.replay()
    del graph
    assert get_command_buffer_count() <= initial_count
    assert np.asarray(counter)[0] == 10


def test_empty_graph_replays(gpu):
    with gpu.record() as graph:
        pass
    graph.replay()
    assert graph.launches == []
