"""GPU matmuls with CPU-offloaded weights.

Either the activations are copied to the CPU and multiplied there, or the weights are streamed to
the GPU.
"""

import time

import numpy as np

from quantlane.arrays import Array, QuantizedTensor, asarray, empty
from quantlane.arrays.streaming import StreamedTensor, should_stream
from quantlane.arrays.transfers import transfer
from quantlane.devices.graph_cache import GraphCache
from quantlane.ops.elementwise import norm
from quantlane.ops.matmul.problem import (
    Epilogue,
    MatmulFunction,
    MatmulProblem,
    Prologue,
    WeightAndEpilogue,
    apply_epilogue,
)
from quantlane.ops.matmul.routing import Routing, TopKRouting

_MAX_BENCHMARK_TOKENS = 256  # above this token count, CPU time is linear in the token count
# Below this token count, the CPU matmul is bound by memory bandwidth, which always exceeds the
# bandwidth of the CPU-GPU bus.
_MIN_STREAMING_TOKENS = 16


def matmul(problem: MatmulProblem, local_matmul: MatmulFunction) -> None:
    """Run `problem`. `local_matmul` requires weights and activations on the same device."""
    device = problem.routing.device
    output_row_count = problem.routing.output_row_count
    resident_subproblems = []
    offloaded_subproblems = []
    for subproblem in problem.subproblems:
        weight, epilogue = subproblem
        if weight.device is device:
            resident_subproblems.append(subproblem)
        elif isinstance(weight, StreamedTensor) and should_stream(weight, output_row_count):
            staged_subproblem = WeightAndEpilogue(weight.stage_on_gpu(), epilogue)
            local_matmul(problem._replace(subproblems=[staged_subproblem]))
        else:
            offloaded_subproblems.append(subproblem)
    if not offloaded_subproblems:
        return local_matmul(problem._replace(subproblems=resident_subproblems))
    host = offloaded_subproblems[0].weight.device
    [x] = transfer(host, apply_norm(problem.prologue))
    local_matmul(problem._replace(subproblems=resident_subproblems))
    host_sums = [
        empty((output_row_count, subproblem.weight.shape[-2]), np.float32, host)
        for subproblem in offloaded_subproblems
    ]
    host_subproblems = [
        WeightAndEpilogue(subproblem.weight, Epilogue(out))
        for subproblem, out in zip(offloaded_subproblems, host_sums)
    ]
    host_routing = Routing(host, output_row_count)
    local_matmul(MatmulProblem(Prologue(x), host_routing, host_subproblems, problem.is_exact))
    for subproblem, device_sums in zip(offloaded_subproblems, transfer(device, *host_sums)):
        apply_epilogue(device_sums, subproblem.epilogue)


def apply_norm(prologue: Prologue) -> Array:
    x: Array = prologue.x
    return x if prologue.norm is None else norm(x, *prologue.norm)


def measure_streaming_threshold(
    weight: StreamedTensor,
    top_k: int,
    token_budget: int,
    is_exact: bool,
    local_matmul: MatmulFunction,
) -> float:
    """Benchmark both paths, and return the output row count from which streaming is faster."""
    gpu = weight.staging.gpu
    host = weight.staging.host

    def measure_seconds(output_row_count: int, is_streamed: bool) -> float:
        device = gpu if is_streamed else host
        rng = np.random.default_rng(0)
        x_shape = (output_row_count // top_k, weight.shape[-1])
        x = asarray(rng.standard_normal(x_shape, np.float32), device)
        routing = Routing(device, output_row_count)
        if weight.ndim == 3:
            host_ids = rng.integers(weight.shape[0], size=output_row_count, dtype=np.int32)
            ids = asarray(host_ids, device)
            routing = TopKRouting(device, output_row_count, weight.shape[0], ids, top_k)

        def run_matmul() -> None:
            resident_weight: QuantizedTensor = weight.stage_on_gpu() if is_streamed else weight
            out = empty((output_row_count, weight.shape[-2]), np.float32, device)
            subproblem = WeightAndEpilogue(resident_weight, Epilogue(out))
            local_matmul(MatmulProblem(Prologue(x), routing, [subproblem], is_exact))

        replay, _ = GraphCache[None]([device], {}).get_or_record(None, run_matmul)
        replay.prepare()
        durations_seconds = []
        for _ in range(3):
            start_time = time.perf_counter()
            replay()
            device.synchronize()
            durations_seconds.append(time.perf_counter() - start_time)
        return min(durations_seconds)

    # The weight transfer dominates the streaming time, so one token count is enough to measure it.
    max_token_count = max(min(token_budget // 2, _MAX_BENCHMARK_TOKENS), _MIN_STREAMING_TOKENS)
    token_count = _MIN_STREAMING_TOKENS
    streaming_seconds = measure_seconds(max_token_count * top_k, True)
    while True:
        time_ratio = streaming_seconds / measure_seconds(token_count * top_k, False)
        if time_ratio <= 1 or token_count >= max_token_count:
            return max(time_ratio, 0.5) * token_count * top_k + 1
        token_count *= 2
