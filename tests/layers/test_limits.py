"""The GPU kernels under the minimum supported limits on shared memory and workgroup size."""

import pytest
from layers.random_layers import (
    CASES,
    EXHAUSTIVE_CASES,
    AttentionCase,
    RandomAttentionLayer,
    RandomDeltaNetLayer,
    assert_close,
)

from quantlane.devices.gpu import GpuLimits
from quantlane.devices.registry import open_gpu
from quantlane.errors import DeviceError
from quantlane.ops.delta_net import DeltaNetSizes


@pytest.fixture(scope="module")
def minimal_gpu():
    try:
        return open_gpu("webgpu", GpuLimits(shared_bytes=16384, max_threads=64, portable=True))
    except DeviceError as error:
        pytest.skip(str(error))


@pytest.mark.parametrize(
    "case", [CASES["qwen35"], EXHAUSTIVE_CASES["wide-group"]], ids=["large-head", "large-group"]
)
def test_attention_runs_within_minimum_limits(minimal_gpu, case):
    RandomAttentionLayer(case, minimal_gpu).check_in_steps(70, 71)


def test_quantized_cache_runs_within_minimum_limits(minimal_gpu):
    layer = RandomAttentionLayer(AttentionCase(4, 2, 256, 0, format="Q4_0"), minimal_gpu)
    layer.generate_exactly_quantizable_kv()
    layer.check_in_steps(70, 71)


@pytest.mark.parametrize("head_size", [128, pytest.param(256, marks=pytest.mark.exhaustive)])
def test_delta_net_runs_within_minimum_limits(minimal_gpu, head_size):
    layer = RandomDeltaNetLayer(
        DeltaNetSizes(1, 1, head_size, head_size), minimal_gpu, token_count=42
    )
    assert_close(layer.run_sequence(0, 40, 41, 42), layer.compute_expected())
