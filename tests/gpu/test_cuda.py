"""The CUDA backend: inline PTX, programmatic dependent launch, streams and graph capture."""

import numpy as np
import pytest

from quantlane.arrays import asarray, copy_array, empty, to_contiguous, zeros
from quantlane.errors import DeviceError
from quantlane.lang import Variable, barrier, f32, loop, shared, u32, workgroup
from quantlane.lang.gpu.ptx import emit_ptx, get_address
from quantlane.lang.gpu.targets import get_cuda_target


def inline_ptx_kernel(x, out):
    """Compute out[i] = 3 * x[31 - i] + 1 through the end of a maximum-size shared array."""
    i = workgroup(32)
    tile = shared(f32, get_cuda_target().shared_bytes // 4)
    get_cuda_target().min_blocks(1)
    tile_tail = tile + (get_cuda_target().shared_bytes // 4 - 32)
    (value,) = emit_ptx(
        "ld.global.f32 %0, [%1];", get_address(x.at(i)), output_types=[f32], volatile=True
    )
    emit_ptx("st.shared.f32 [%0], %1;", get_address(tile_tail + i), value, volatile=True)
    barrier()
    accumulator = Variable(1.0)
    for _ in loop(3, unroll=0):
        emit_ptx("add.f32 %0, %0, %1;", tile_tail[31 - i], inout_variables=[accumulator])
    out[i] = accumulator


def fill_with_delay(out, value):
    i = workgroup(32)
    state = Variable(1, u32)
    for _ in loop(200_000):
        state.set(state * state + 12345)
    out[i] = value + (state == 0).to(f32)


def prefetch_kernel(weights, out):
    i = workgroup(32)
    value = weights[i]
    get_cuda_target().wait_for_inputs()
    out[i] = value


@pytest.mark.parametrize("architecture", [75, 80, 89, 90, 120])
def test_kernels_compile_without_gpu(architecture):
    offline = pytest.importorskip("quantlane.devices.cuda.offline")
    device = offline.OfflineCuda(architecture)
    x = zeros((32,), np.float32, device)
    out = empty((32,), np.float32, device)
    device.launch(inline_ptx_kernel, (1,), x, out)
    device.launch(prefetch_kernel, (1,), x, out)
    for binary, source in device.sources.items():
        assert binary.code.startswith(b"\x7fELF")
        assert f"sm_{architecture}" in binary.report
        assert source.count("griddepcontrol.wait") == (architecture >= 90)


def test_inline_ptx_computes_expected_values(cuda_device):
    x = np.arange(32, dtype=np.float32)
    out = empty((32,), np.float32, cuda_device)
    cuda_device.launch(inline_ptx_kernel, (1,), asarray(x, cuda_device), out)
    np.testing.assert_array_equal(out, 3 * x[::-1] + 1)


@pytest.mark.parametrize("is_recorded", [False, True])
def test_dependent_launch_does_not_prefetch_stale_weights(cuda_device, is_recorded):
    weights = zeros((32,), np.float32, cuda_device)
    unrelated_array = zeros((32,), np.float32, cuda_device)
    out = zeros((32,), np.float32, cuda_device)

    def launch_kernels(value):
        cuda_device.launch(fill_with_delay, (1,), weights, value)
        cuda_device.launch(fill_with_delay, (1,), unrelated_array, value)
        cuda_device.launch(prefetch_kernel, (1,), weights, out)

    launch_kernels(1.0)  # warm-up: compilation would separate the launches in time
    if is_recorded:
        with cuda_device.record() as graph:
            launch_kernels(2.0)
        graph.replay()
    else:
        launch_kernels(2.0)
    np.testing.assert_array_equal(out, 2)


def test_launches_are_ordered_across_torch_streams(cuda_device, torch):
    array = zeros((32,), np.float32, cuda_device)
    out = torch.zeros(32, device=cuda_device.name)
    torch.cuda.synchronize()
    for value in (1.0, 2.0):
        with torch.cuda.stream(torch.cuda.Stream()):
            asarray(out)
            cuda_device.launch(fill_with_delay, (1,), array, value)
        with torch.cuda.stream(torch.cuda.Stream()):
            copy_array(array, asarray(out))
            assert out.tolist() == [value] * 32


def test_torch_graph_capture_owns_scratch_memory(cuda_device, torch):
    x = torch.zeros(1000, device=cuda_device.name)
    out = torch.zeros(1000, device=cuda_device.name)
    graph = torch.cuda.CUDAGraph()
    freed_during_capture = empty((10,), np.float32, cuda_device, persistent=True)
    with torch.cuda.graph(graph):
        copy_array(to_contiguous(asarray(x)[::-1], np.float16), asarray(out))
        del freed_during_capture
        with pytest.raises(DeviceError, match="being captured"):
            np.asarray(asarray(x))
    later_allocation = zeros((1000,), np.float16, cuda_device)
    x.copy_(torch.arange(1000))
    graph.replay()
    assert out.tolist() == list(range(999, -1, -1))
    np.testing.assert_array_equal(later_allocation, 0)


def test_dlpack_export_synchronizes_torch_stream(cuda_device, torch):
    array = zeros((32,), np.float32, cuda_device)
    cuda_device.launch(fill_with_delay, (1,), array, 5.0)
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.from_dlpack(array)
        assert (tensor.data_ptr(), tensor.tolist()) == (array.address, [5.0] * 32)


def test_cupy_inputs_produce_cupy_outputs(cuda_device):
    from quantlane.ops.argmax import argmax

    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        result = argmax(cupy.eye(300, dtype=np.float32)[::-1])
        assert isinstance(result, cupy.ndarray)
        assert result.tolist() == list(range(299, -1, -1))
        assert cupy.from_dlpack(asarray(np.int32([4, 2]), cuda_device)).tolist() == [4, 2]
