"""Compare argmax, depthwise convolution and triangular solve with ggml, NumPy, SciPy and PyTorch.

    python benchmarks/operations.py [--device cuda] [--threads 2] [--only conv] [--save]

On the CPU, ggml runs a prebuilt graph, and the other libraries are timed through their public
functions, including Python overhead. The "recorded" column is quantlane's graph replay, without
that overhead. On a GPU, every library replays a graph of 16 copies of the operation.
"""

import json
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
import torch
from peers import ggml
from threadpoolctl import threadpool_limits
from timing import (
    QUANTLANE,
    Workload,
    capture_torch_graph,
    create_parser,
    create_report,
    record_workload,
    time_workloads,
    wrap_calls,
)

import quantlane as ql
from quantlane.devices import Device, get_device
from quantlane.devices.cpu.host import get_total_cache_bytes

# Total size of the input copies on the CPU, chosen to exceed its caches.
_WORKING_SET_BYTES = max(64 << 20, 2 * get_total_cache_bytes())
_MAX_COPY_COUNT = 16
_RECORDED = "recorded"

rng = np.random.default_rng(0)


class Problem(NamedTuple):
    inputs: list[np.ndarray]
    quantlane: Callable[..., Any]
    torch: Callable[..., Any]
    ggml: Callable[..., ggml.Graph]
    host_peers: dict[str, Callable[..., Any]]


def build_argmax_problem(row_count: int, column_count: int) -> Problem:
    x = rng.standard_normal((row_count, column_count), np.float32)
    peers = {"NumPy": partial(np.argmax, axis=-1)}
    return Problem([x], ql.argmax, partial(torch.argmax, dim=-1), ggml.argmax, peers)


def build_conv_problem(*sizes: int, channels_last: bool = False) -> Problem:
    batch_size, channel_count, height, width, kernel_size, stride = sizes
    x = rng.standard_normal((batch_size, channel_count, height, width), np.float32)
    w = rng.standard_normal((channel_count, 1, kernel_size, kernel_size), np.float32)
    if channels_last:
        x = x.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2)
    conv_options = {"stride": stride, "padding": kernel_size // 2}
    return Problem(
        [x, w],
        partial(ql.depthwise_conv2d, **conv_options),
        partial(torch.conv2d, groups=channel_count, **conv_options),
        partial(ggml.conv_2d_dw_direct, channels_last=channels_last, **conv_options),
        {},
    )


def build_solve_problem(batch_size: int, n: int, column_count: int) -> Problem:
    a = np.tril(rng.uniform(-1, 1, (batch_size, n, n)) / math.sqrt(n)) + 2 * np.eye(n)
    b = rng.standard_normal((batch_size, n, column_count), np.float32)
    return Problem(
        [a.astype(np.float32), b],
        partial(ql.solve_triangular, lower=True),
        partial(torch.linalg.solve_triangular, upper=False),
        ggml.solve_tri,
        {"SciPy": partial(scipy.linalg.solve_triangular, lower=True, check_finite=False)},
    )


CONV_SHAPES = [
    (1, 256, 128, 128, 3, 1),
    (8, 192, 56, 56, 7, 1),
    (8, 144, 112, 112, 3, 2),
    (1, 640, 32, 32, 5, 1),
]
GROUPS = {
    "argmax": (build_argmax_problem, [(1, 151936), (64, 151936), (65536, 128)]),
    "conv": (build_conv_problem, CONV_SHAPES),
    "conv-channels-last": (partial(build_conv_problem, channels_last=True), CONV_SHAPES),
    "solve": (
        build_solve_problem,
        [(1024, 64, 32), (256, 64, 64), (256, 64, 256), (64, 128, 128), (1, 1024, 1)],
    ),
}


def time_cpu(problem: Problem, thread_count: int) -> dict[str, float]:
    copy_count = min(
        _MAX_COPY_COUNT, math.ceil(_WORKING_SET_BYTES / sum(x.nbytes for x in problem.inputs))
    )
    input_sets = [[x.copy(order="K") for x in problem.inputs] for _ in range(copy_count)]
    tensors = [list(map(torch.from_numpy, inputs)) for inputs in input_sets]
    outputs = [problem.quantlane(*inputs) for inputs in input_sets]
    with problem.ggml(*problem.inputs, copies=copy_count, threads=thread_count) as graph:
        assert_close(problem.quantlane(*problem.inputs), graph.result())
        workloads = {
            QUANTLANE: wrap_calls([partial(problem.quantlane, *inputs) for inputs in input_sets]),
            _RECORDED: record_workload(
                get_device("cpu"),
                [
                    partial(problem.quantlane, *inputs, out=out)
                    for inputs, out in zip(input_sets, outputs)
                ],
            ),
            "ggml": Workload(graph.run, copy_count),
            "PyTorch": wrap_calls([partial(problem.torch, *inputs) for inputs in tensors]),
        }
        for name, peer in problem.host_peers.items():
            workloads[name] = wrap_calls([partial(peer, *inputs) for inputs in input_sets])
        seconds_by_library = time_workloads(workloads)
    return seconds_by_library | {
        "best library": min(seconds_by_library[n] for n in ("PyTorch", *problem.host_peers))
    }


def time_gpu(problem: Problem, device: Device) -> dict[str, float]:
    tensors = list(map(torch.from_numpy, problem.inputs))
    expected = problem.torch(*tensors).numpy()
    steps = []
    for _ in range(_MAX_COPY_COUNT):
        inputs = [copy_to_device(x, device) for x in problem.inputs]
        out = problem.quantlane(*inputs)
        steps.append(partial(problem.quantlane, *inputs, out=out))
    assert_close(np.asarray(out), expected)
    workloads = {QUANTLANE: record_workload(device, steps)}
    if torch.cuda.is_available():
        input_sets = [[x.cuda() for x in tensors] for _ in range(_MAX_COPY_COUNT)]
        workloads["PyTorch CUDA"] = capture_torch_graph(
            [partial(problem.torch, *inputs) for inputs in input_sets]
        )
    return time_workloads(workloads)


def copy_to_device(x: np.ndarray, device: Device) -> ql.Array:
    """Copy `x` to `device`, preserving the memory order of its axes."""
    axis_order = np.argsort([-stride for stride in x.strides], kind="stable")
    return ql.asarray(x.transpose(axis_order), device).transpose(*np.argsort(axis_order).tolist())


def assert_close(actual: np.ndarray, expected: np.ndarray) -> None:
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)


def load_h100_microseconds(device: Device) -> dict[str, float]:
    """Return ggml-cuda's stored timings, or {} unless `device` is the GPU that produced them."""
    baseline = json.loads((Path(__file__).parent / "peers" / "h100.json").read_text())
    return (
        baseline["operations"]["microseconds"] if baseline["device"] in device.description else {}
    )


def main() -> None:
    parser = create_parser(
        __doc__, device="cpu", threads=get_device("cpu").thread_pool.thread_count, save=False
    )
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=list(GROUPS))
    options = parser.parse_args()
    report = create_report("operations", options)
    device = report.device
    thread_count = options.threads
    torch.set_num_threads(thread_count)
    threadpool_limits(thread_count)
    for group in options.only:
        build_problem, shapes = GROUPS[group]
        for shape in shapes:
            case = f"{group} {shape}"
            problem = build_problem(*shape)
            seconds_by_library = (
                time_gpu(problem, device)
                if device.target.is_gpu
                else time_cpu(problem, thread_count)
            )
            if baseline_microseconds := load_h100_microseconds(device).get(case):
                seconds_by_library["ggml-cuda (stored)"] = baseline_microseconds * 1e-6
            metrics = (
                {_RECORDED: seconds_by_library.pop(_RECORDED) * 1e6}
                if _RECORDED in seconds_by_library
                else {}
            )
            report.add_case(case, seconds_by_library, group=group, **metrics)
    report.finish(options.save)


if __name__ == "__main__":
    main()
