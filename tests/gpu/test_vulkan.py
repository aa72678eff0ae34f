"""The Vulkan backend: SPIR-V generation, barriers, memory lifetime and error handling."""

import os
import shutil
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
from layers.random_layers import AttentionCase, RandomAttentionLayer
from weights import make_gaussian, make_random_weight

import quantlane as ql
from quantlane.arrays import asarray, copy_array, empty, zeros
from quantlane.devices.gpu import GpuLimits
from quantlane.devices.registry import open_gpu
from quantlane.errors import DeviceError
from quantlane.lang.gpu.spirv.assembler import assemble


@pytest.fixture
def vulkan(gpu):
    if not gpu.name.startswith("vulkan"):
        pytest.skip("needs Vulkan")
    return gpu


def add_one(x, out):
    out[0] = x[0] + 1


def run_spirv_tool(tool, *arguments, input_bytes):
    if not shutil.which(tool):
        pytest.skip("needs SPIRV-Tools")
    result = subprocess.run([tool, *arguments, "-"], input=input_bytes, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    return result.stdout


@pytest.mark.parametrize("portable", [False, True])
def test_generated_spirv_validates_and_matches_khronos_assembler(vulkan, monkeypatch, portable):
    device = open_gpu(vulkan.name, GpuLimits(portable=portable))
    sources = []
    monkeypatch.setattr(
        device._pipelines, "build_pipeline", lambda source, entry: sources.append(source)
    )
    monkeypatch.setattr(device, "run", lambda launch: None)
    for format in "Q4_K", "IQ2_XXS", "BF16":
        w, _ = make_random_weight(format, (3, 32, 256), device)
        for token_count in 1, 40:
            x = make_gaussian(token_count, 256, dtype=np.float16)
            expert_ids = np.zeros((token_count, 2), np.int64)
            ql.expert_linear(asarray(x, device), w, asarray(expert_ids, device))
    layer = RandomAttentionLayer(AttentionCase(4, 2, 32, 16, format="Q8_0"), device)
    for token_count in 1, 40:
        layer.launch(*layer.make_inputs((0, 0, token_count)))
    assert len(sources) > 12
    for source in sources:
        actual = assemble(source)
        run_spirv_tool("spirv-val", "--target-env", "vulkan1.3", input_bytes=actual)
        expected = run_spirv_tool(
            "spirv-as", "--target-env", "spv1.6", "-o", "-", input_bytes=source.encode()
        )
        assert actual[12:] == expected[12:]  # skip the header up to the generator ID


def test_validation_layer_is_active_when_requested(vulkan):
    """The Vulkan loader silently ignores a layer that fails to load."""
    if "validation" not in os.environ.get("VK_INSTANCE_LAYERS", ""):
        pytest.skip("needs Khronos's validation layer")
    script = (
        "import quantlane as ql; ql.devices.get_device('vulkan')._device_heap._create_buffer(0)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "VUID-VkBufferCreateInfo-size" in result.stdout
    assert result.returncode != 0


@pytest.mark.parametrize(
    ("copies", "barrier_count"),
    [("ab ac ad", 0), ("ab bc", 1), ("ab ca", 1), ("ab cb", 1), ("ab cd be", 1), ("ab bc ad", 1)],
)
def test_graph_inserts_only_required_barriers(vulkan, copies, barrier_count):
    from quantlane.devices.vulkan.queue import COMPUTE_BARRIER

    expected = {name: 10 * i for i, name in enumerate("abcde")}
    arrays = {name: asarray(np.int32([value]), vulkan) for name, value in expected.items()}
    with mock.patch.object(COMPUTE_BARRIER, "record", wraps=COMPUTE_BARRIER.record) as record:
        with vulkan.record() as graph:
            for source, target in copies.split():
                vulkan.launch(add_one, (1,), arrays[source], arrays[target])
                expected[target] = expected[source] + 1
    graph.replay()
    assert record.call_count == barrier_count
    assert {name: np.asarray(array)[0] for name, array in arrays.items()} == expected


@pytest.mark.smoke
def test_many_pending_replays_execute_in_order(vulkan):
    x = zeros((1,), np.int32, vulkan)
    out = zeros((1,), np.int32, vulkan)
    with vulkan.record() as graph:
        vulkan.launch(add_one, (1,), x, out)
    pending_reads = []
    for step in range(300):
        x.fill_from(np.int32([step]))
        graph.replay()
        pending_reads.append(vulkan.read_later(out.buffer, 0, 4))
    del graph, x, out
    assert [read().view(np.int32)[0] for read in pending_reads] == list(range(1, 301))


def test_arguments_above_push_constant_limit_are_passed(vulkan):
    def kernel(scalars, arrays):
        for i, array in enumerate(arrays):
            array[0] = scalars[i] + scalars[-1]

    arrays = tuple(zeros((1,), np.float32, vulkan) for _ in range(80))
    with vulkan.record() as graph:
        vulkan.launch(kernel, (1,), (*range(40), 0.5), arrays[:40])
        vulkan.launch(kernel, (1,), (*range(40, 80), 0.5), arrays[40:])
    graph.replay()
    np.testing.assert_array_equal(np.concatenate(arrays), np.arange(80) + 0.5)


def test_memory_is_freed_when_last_graph_is_released(vulkan, monkeypatch):
    device = open_gpu(vulkan.name)
    nbytes = 32 << 20
    # Ignore the driver's heap budget, which other processes affect.
    physical_device = device._device_heap._physical_device
    monkeypatch.setattr(physical_device, "get_heap_budget", lambda heap_index: None)
    out = zeros((1,), np.int32, device)
    device.synchronize()
    initial_free_bytes = device.free_memory()
    array = empty((nbytes // 4,), np.int32, device, persistent=True)
    array[:1].fill_from(np.int32([6]))
    with device.record() as graph:
        copy_array(array[:1], out)
    del array
    assert initial_free_bytes - device.free_memory() >= nbytes
    graph.replay()
    del graph
    assert np.asarray(out)[0] == 6
    assert initial_free_bytes - device.free_memory() < nbytes


def test_reopened_device_loads_pipeline_from_disk_cache(vulkan, monkeypatch, tmp_path):
    monkeypatch.setenv("QUANTLANE_CACHE", str(tmp_path))
    for is_cached in False, True:
        device = open_gpu(vulkan.name)
        x = asarray(np.int32([1]), device)
        pipelines = device._pipelines
        with mock.patch.object(
            pipelines, "_create_pipeline", wraps=pipelines._create_pipeline
        ) as create:
            device.launch(add_one, (1,), x, x)
        assert [bool(call.args[2]) for call in create.call_args_list] == [is_cached]
        assert np.asarray(x)[0] == 2


class FailingLibrary:
    """A proxy for the Vulkan library in which `function` always returns `result`."""

    def __init__(self, lib, function, result):
        self._lib = lib
        setattr(self, function, lambda *arguments: getattr(lib, result))

    def __getattr__(self, name):
        return getattr(self._lib, name)


@pytest.mark.parametrize(
    ("module", "function", "result", "message"),
    [
        ("queue", "vkQueueSubmit", "VK_ERROR_DEVICE_LOST", "was reset or removed"),
        ("queue", "vkWaitSemaphores", "VK_ERROR_DEVICE_LOST", "was reset or removed"),
        ("memory", "vkAllocateMemory", "VK_ERROR_OUT_OF_DEVICE_MEMORY", "1,048,576 more bytes"),
        ("pipelines", "vkCreateComputePipelines", "VK_ERROR_UNKNOWN", "VK_ERROR_UNKNOWN"),
    ],
)
def test_driver_failure_raises_device_error(vulkan, module, function, result, message):
    device = open_gpu(vulkan.name)
    module = sys.modules[f"quantlane.devices.vulkan.{module}"]
    with mock.patch.object(module, "lib", FailingLibrary(module.lib, function, result)):
        with pytest.raises(DeviceError, match=message):
            x = empty((1 << 18,), np.int32, device)
            device.launch(add_one, (1,), x, x)
            device.synchronize()
