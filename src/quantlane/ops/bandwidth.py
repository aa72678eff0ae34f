"""Measurement of a device's memory read bandwidth, which bounds single-token decode speed."""

import time
from functools import partial
from typing import NamedTuple

import numpy as np

from quantlane.arrays import copy_array, empty, zeros
from quantlane.devices import Device, Graph
from quantlane.devices.cpu.host import get_total_cache_bytes
from quantlane.lang import Team, Tensor, ceil_div, grid_position, loop, total, when

_BUFFER_BYTES = 128 << 20  # within WebGPU's minimum buffer size limit
_GPU_COLUMN_COUNT = 1 << 14
_CPU_COLUMN_COUNT = 1 << 16  # long rows amortize the cache misses at the start of each row
_FLOATS_PER_CACHE_LINE = 16


class _AccessPattern(NamedTuple):
    """A CPU thread's number of concurrent read streams, and its prefetch distance in floats."""

    stream_count: int
    prefetch_distance: int = 0
    use_far_prefetch: bool = False


# The fastest pattern depends on the processor, and the patterns' bandwidths differ by up to a
# third.
_ACCESS_PATTERNS = (
    _AccessPattern(4),
    _AccessPattern(4, 256),
    _AccessPattern(1, 2048, use_far_prefetch=True),
)


def get_working_set_bytes(device: Device) -> int:
    """Return a working-set size large enough that sequential reads miss all caches."""
    return max(512 << 20, 0 if device.target.is_gpu else min(4 * get_total_cache_bytes(), 4 << 30))


def measure_read_bandwidth(device: Device, duration_seconds: float = 0.3) -> float:
    """Return the read bandwidth in bytes per second, from the fastest of repeated passes."""
    graphs, nbytes = record_read_graphs(device, get_working_set_bytes(device))
    durations_seconds: list[float] = []
    while sum(durations_seconds) < device.warmup_seconds + duration_seconds:
        durations_seconds += map(partial(_time_graph, device), graphs)
    return nbytes / min(durations_seconds)


def record_read_graphs(device: Device, min_bytes: int) -> tuple[list[Graph], int]:
    """Return one graph per access pattern, and the number of bytes that each graph reads."""
    is_gpu = device.target.is_gpu
    column_count = _GPU_COLUMN_COUNT if is_gpu else _CPU_COLUMN_COUNT
    row_count = _BUFFER_BYTES // 4 // column_count
    buffer_count = ceil_div(min_bytes, _BUFFER_BYTES)
    buffers = [
        empty((row_count, column_count), np.float32, device, persistent=True)
        for _ in range(buffer_count)
    ]
    row_sums = empty((row_count,), np.float32, device, persistent=True)
    for buffer in buffers:  # untouched virtual memory may all map to one zero page
        copy_array(zeros((1,), np.float32, device), buffer)
    buffers *= 8 if is_gpu else 1  # amortize the synchronization
    graphs = []
    for pattern in [None] if is_gpu else _ACCESS_PATTERNS:
        with device.record() as graph:
            for buffer in buffers:
                device.launch(_sum_rows, (row_count,), buffer, row_sums, pattern=pattern)
        graphs.append(graph)
    return graphs, len(buffers) * _BUFFER_BYTES


def _time_graph(device: Device, graph: Graph) -> float:
    device.synchronize()
    start_time = time.perf_counter()
    graph.replay()
    device.synchronize()
    return time.perf_counter() - start_time


def _sum_rows(values: Tensor, row_sums: Tensor, *, pattern: _AccessPattern | None) -> None:
    thread_group = Team(256)
    (row,) = grid_position()
    accumulator = thread_group.variable()
    if pattern is None:
        for column in loop(
            4 * thread_group.thread_id, _GPU_COLUMN_COUNT, 4 * thread_group.thread_count, unroll=4
        ):
            accumulator += total(values.at(row, column).read(4))
    else:
        stride = _CPU_COLUMN_COUNT // pattern.stream_count
        for column in loop(0, stride, _FLOATS_PER_CACHE_LINE):
            line_pointers = [
                values.at(row, column + stream * stride) for stream in range(pattern.stream_count)
            ]
            for line_pointer in line_pointers if pattern.prefetch_distance else ():
                prefetch_pointer = line_pointer + pattern.prefetch_distance
                prefetch_pointer.prefetch(l2_only=pattern.use_far_prefetch)
            lane_offsets = range(0, _FLOATS_PER_CACHE_LINE, thread_group.lanes)
            vectors = [
                (line_pointer + i).load(thread_group.lanes)
                for line_pointer in line_pointers
                for i in lane_offsets
            ]
            accumulator += total(vectors)
    row_sum = thread_group.sum(accumulator.get())
    with when(thread_group.is_first):
        row_sums[row] = row_sum
