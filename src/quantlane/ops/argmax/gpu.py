"""GPU argmax: a group of threads scans each row and combines its results by a tree reduction.

A workgroup holds one or more rows. A long row is split across workgroups, and a second kernel
merges their partial results.
"""

from dataclasses import dataclass

import numpy as np

from quantlane.arrays import Array, empty
from quantlane.lang import (
    Tensor,
    Value,
    barrier,
    ceil_div,
    grid_position,
    grid_shape,
    i32,
    loop,
    minimum,
    shared,
    when,
    workgroup,
)
from quantlane.ops.argmax.order import ArgmaxOrder, RunningMax

_ELEMENTS_PER_THREAD = 16  # loaded together, to saturate memory bandwidth
_TARGET_WORKGROUP_COUNT = 2048  # about two waves on the largest GPU
_MERGE_THREAD_COUNT = 32  # threads that merge the splits of one row


@dataclass(frozen=True)
class ThreadLayout:
    thread_count: int  # per workgroup
    threads_per_row: int  # a power of two
    vector_width: int = 1  # elements per load

    def get_row_and_lane(self, workgroup_index: Value) -> tuple[Value, Value]:
        """Return this thread's row, and its index among the threads of that row."""
        thread = workgroup(self.thread_count)
        rows_per_workgroup = self.thread_count // self.threads_per_row
        row = workgroup_index * rows_per_workgroup + thread // self.threads_per_row
        return row, thread % self.threads_per_row

    def get_workgroup_count(self, row_count: int) -> int:
        return int(ceil_div(row_count, self.thread_count // self.threads_per_row))

    def reduce_max(self, running_max: RunningMax) -> None:
        """Reduce `running_max` over the threads of each row, into the row's first thread."""
        thread = workgroup(self.thread_count)
        sort_keys = shared(i32, self.thread_count)
        indices = shared(i32, self.thread_count)
        for level in reversed(range(self.threads_per_row.bit_length() - 1)):
            lane = thread % self.threads_per_row
            stride = 1 << level
            with when((lane >= stride) & (lane < 2 * stride)):
                sort_keys[thread] = running_max.sort_key
                indices[thread] = running_max.index
            barrier()
            with when(lane < stride):
                running_max.merge_candidate(sort_keys[thread + stride], indices[thread + stride])


def launch_argmax(x: Array, out: Array, order: ArgmaxOrder) -> None:
    """Write the argmax of `x[groups, rows, columns]` to `out[groups, rows]`."""
    device = x.device
    group_count, row_count, column_count = x.shape
    thread_count = min(256, device.target.max_threads)
    if x.strides[1] == 1 and row_count >= 32:  # loads coalesce across adjacent rows
        threads_per_row = 1
    else:
        threads_per_row = min(
            thread_count, 1 << (ceil_div(column_count, _ELEMENTS_PER_THREAD) - 1).bit_length()
        )
    layout = ThreadLayout(thread_count, threads_per_row, 4 if column_count % 4 == 0 else 1)
    workgroup_count = layout.get_workgroup_count(row_count)
    split_count = min(
        ceil_div(column_count, threads_per_row * _ELEMENTS_PER_THREAD),
        ceil_div(_TARGET_WORKGROUP_COUNT, group_count * workgroup_count),
    )
    partial_results = out
    if split_count > 1:
        partial_results = empty((group_count, row_count, split_count, 2), np.int32, device)
    device.launch(
        argmax_rows_kernel,
        (group_count, workgroup_count, split_count),
        x,
        partial_results,
        layout=layout,
        order=order,
    )
    if split_count > 1:
        layout = ThreadLayout(64, _MERGE_THREAD_COUNT)
        device.launch(
            argmax_merge_kernel,
            (group_count, layout.get_workgroup_count(row_count)),
            partial_results,
            out,
            layout=layout,
            order=order,
        )


def argmax_rows_kernel(
    x: Tensor, partial_results: Tensor, *, layout: ThreadLayout, order: ArgmaxOrder
) -> None:
    """Write (sort key, index) per split to `partial_results`, or the index alone if unsplit."""
    group, workgroup_index, split_index = grid_position()
    _, row_count, column_count = x.shape
    row, lane = layout.get_row_and_lane(workgroup_index)
    running_max = RunningMax(order)
    vector_width = layout.vector_width if x.aligned else 1
    row_pointer = x.at(group, minimum(row, row_count - 1))
    step = layout.threads_per_row * _ELEMENTS_PER_THREAD
    for column_start in loop(
        split_index * step + lane * vector_width, column_count, grid_shape()[2] * step
    ):
        # Clamp indices instead of branching, so that all loads are in flight together.
        column_indices = [
            minimum(column_start + i, column_count - vector_width)
            for i in range(0, step, layout.threads_per_row * vector_width)
        ]
        vectors = [
            (row_pointer + column * x.strides[2]).read(vector_width) for column in column_indices
        ]
        for column, values in zip(column_indices, vectors):
            for i, value in enumerate(values):
                running_max.update_in_order(order.to_sort_key(value), column + i)
    layout.reduce_max(running_max)
    with when((lane == 0) & (row < row_count)):
        if len(partial_results.shape) == 2:
            partial_results[group, row] = running_max.get_index()
        else:
            partial_results[group, row, split_index, 0] = running_max.sort_key
            partial_results[group, row, split_index, 1] = running_max.index


def argmax_merge_kernel(
    partial_results: Tensor, out: Tensor, *, layout: ThreadLayout, order: ArgmaxOrder
) -> None:
    group, workgroup_index = grid_position()
    _, row_count, split_count, _ = partial_results.shape
    row, lane = layout.get_row_and_lane(workgroup_index)
    running_max = RunningMax(order)
    with when(row < row_count):
        for split_index in loop(lane, split_count, layout.threads_per_row):
            running_max.merge_candidate(
                partial_results[group, row, split_index, 0],
                partial_results[group, row, split_index, 1],
            )
    layout.reduce_max(running_max)
    with when((lane == 0) & (row < row_count)):
        out[group, row] = running_max.get_index()
