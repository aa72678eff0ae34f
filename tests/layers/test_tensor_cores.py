"""Tests of the CUDA kernels that need no GPU: instruction emulation and offline compilation."""

import re
from dataclasses import replace

import pytest
from layers.random_layers import (
    CASES,
    EXHAUSTIVE_CASES,
    AttentionCase,
    RandomAttentionLayer,
    RandomDeltaNetLayer,
)

from quantlane.arrays import asarray
from quantlane.devices.gpu import GpuLimits
from quantlane.devices.registry import open_gpu
from quantlane.errors import DeviceError
from quantlane.lang import barrier, i32, loop, select, shared, thread_index, u32
from quantlane.lang.gpu import tensor_cores as instructions
from quantlane.lang.gpu.targets import gpu
from quantlane.lang.trace import get_current_trace
from quantlane.ops.attention import Variant
from quantlane.ops.attention.gpu import tensor_cores
from quantlane.ops.delta_net import DeltaNetSizes


def share_in_warp(words):
    """Share `words` within the warp, and return a function that reads word `i` of any lane."""
    trace = get_current_trace()
    thread = thread_index()
    if "warp_exchange" not in trace.singletons:
        trace.singletons["warp_exchange"] = shared(u32, 6 * trace.thread_count)
    exchange_buffer = trace.singletons["warp_exchange"] + thread // 32 * 32 * 6
    barrier()
    for i, word in enumerate(words):
        exchange_buffer[thread % 32 * 6 + i] = word
    barrier()
    return lambda lane, i: exchange_buffer[lane * 6 + i]


def mma(accumulators, a, b):
    """Emulate `mma.sync` element by element, with the PTX manual's m16n8k16 fragment layouts."""
    read_word = share_in_warp([*a, *b])
    lane = thread_index() % 32
    for k in loop(16, unroll=0):
        for i, accumulator in enumerate(accumulators):
            row = lane // 4
            column = lane % 4 * 2 + i % 2
            lhs_word = read_word(row * 4 + k % 8 // 2, i // 2 + k // 8 * 2)
            rhs_word = read_word(column * 4 + k % 8 // 2, 4 + k // 8)
            x, y = (gpu().from_half(w >> k % 2 * 16) for w in (lhs_word, rhs_word))
            accumulator += x * y


def load_matrices(row, *, transposed=False):
    read_word = share_in_warp([row[i] for i in range(4)])
    lane = thread_index() % 32
    if not transposed:
        return [read_word(8 * matrix + lane // 4, lane % 4) for matrix in range(4)]

    def read_half(matrix, i):
        return read_word(8 * matrix + lane % 4 * 2 + i, lane // 8).bits(lane // 4 % 2 * 16, 16)

    return [read_half(matrix, 0) | read_half(matrix, 1) << 16 for matrix in range(4)]


def start_async_copy(destination, source, predicate=None):
    destination.write([select(predicate is None or predicate, word, 0) for word in source.read(4)])


def scale_codes(words, zero_point, scale):
    values = [
        scale * (word.bits(8 * i, 8).to(i32) - zero_point) for word in words for i in range(4)
    ]
    return [gpu().to_halves(a, b) for a, b in zip(values[::2], values[1::2])]


@pytest.fixture
def emulated_gpu(monkeypatch):
    try:
        device = open_gpu("webgpu", GpuLimits())
    except DeviceError as error:
        pytest.skip(str(error))
    for emulation in (mma, load_matrices, start_async_copy, scale_codes):
        monkeypatch.setattr(instructions, emulation.__name__, emulation)
    for name in ("commit_async_copies", "wait_for_async_copies"):
        monkeypatch.setattr(instructions, name, lambda: None)
    monkeypatch.setattr(tensor_cores, "has_mma", lambda params: True)
    monkeypatch.setattr(tensor_cores, "PREFILL_WARP_COUNT", 2)
    monkeypatch.setattr(
        RandomAttentionLayer, "TOLERANCE", RandomAttentionLayer.TENSOR_CORE_TOLERANCE
    )
    yield device
    assert any(
        signature.function is tensor_cores.mma_attention_kernel for signature in device.kernels
    )


def test_emulated_mma_attention_matches_reference(emulated_gpu):
    layer = RandomAttentionLayer(
        AttentionCase(6, 2, 32, 16, has_gate=True, variant=Variant(150), context_length=220),
        emulated_gpu,
    )
    layer.check_in_steps(3, 70, 71, 219, 220)
    q, k, _, _ = layer.split_projections(layer.projections[0])
    q *= 1e6  # overflows f16; the keys are scaled down so that the scores stay the same
    k *= 1e-6
    layer.check_in_steps(40)


@pytest.mark.exhaustive
def test_large_heads_split_columns_across_warps(emulated_gpu):
    RandomAttentionLayer(
        AttentionCase(2, 1, 272, 32, value_size=64, context_length=40), emulated_gpu
    ).check_in_steps(40)


@pytest.mark.exhaustive
@pytest.mark.parametrize("format", ["Q8_0", "Q4_0"])
def test_emulated_mma_attention_dequantizes_cache(emulated_gpu, format):
    layer = RandomAttentionLayer(
        AttentionCase(10, 1, 32, 0, format=format), emulated_gpu, sequence_count=3
    )
    layer.generate_exactly_quantizable_kv()
    layer.check_batches()


@pytest.mark.parametrize(
    ("architecture", "case"),
    [
        (90, CASES["qwen3"]),
        pytest.param(90, replace(CASES["qwen3"], format="Q8_0"), marks=pytest.mark.exhaustive),
        pytest.param(80, CASES["qwen3"], marks=pytest.mark.exhaustive),
    ],
)
def test_cuda_kernels_compile_without_register_spills(architecture, case):
    offline = pytest.importorskip("quantlane.devices.cuda.offline")
    device = offline.OfflineCuda(architecture)
    layer = RandomAttentionLayer(case, device)
    delta_net_layer = RandomDeltaNetLayer(DeltaNetSizes(2, 4, 128, 128), device)
    for token_count in (1, 100):
        x, batch, page_table = layer.make_inputs((0, 0, token_count))
        layer.launch(x, batch, page_table)
        delta_net_layer.launch(
            asarray(delta_net_layer.projections[:token_count], device=device), batch
        )
    matches = [re.search(r"wgmma|mma\.sync", source) for source in device.sources.values()]
    prefill_instruction = "wgmma" if architecture == 90 and case.format == "F16" else "mma.sync"
    assert [match[0] for match in matches if match] == ["mma.sync", prefill_instruction]
    for kernel in device.kernels.values():
        assert re.findall(r"(\d+) bytes spill", kernel.code.report) == ["0", "0"], kernel.name
        assert "serialized" not in kernel.code.report


@pytest.mark.parametrize(
    "case",
    [CASES["qwen35"], pytest.param(EXHAUSTIVE_CASES["gemma4"], marks=pytest.mark.exhaustive)],
)
def test_large_heads_fit_consumer_gpu_shared_memory(case):
    device = pytest.importorskip("quantlane.devices.cuda.offline").OfflineCuda(89)
    layer = RandomAttentionLayer(case, device)
    layer.launch(*layer.make_inputs((0, 0, 100)))
    assert any("mma.sync" in source for source in device.sources.values())
