"""CPU argmax, vectorized along each row, or across rows for short or strided rows."""

import operator

import numpy as np

from quantlane.arrays import Array, empty
from quantlane.lang import (
    Tensor,
    Value,
    Variable,
    ceil_div,
    f32,
    fold,
    fold_lanes,
    grid_position,
    i32,
    lane_numbers,
    loop,
    max_lanes,
    maximum,
    minimum,
    select,
    target,
)
from quantlane.ops.argmax.order import INT32_MAX, ArgmaxOrder, RunningMax

_VECTOR_COUNT = 4  # independent running maxima, to hide instruction latency
_BLOCK_SIZE = 1024  # elements; only the block that contains the maximum is read twice
_ELEMENTS_PER_TASK = 32 * _BLOCK_SIZE
_PREFETCH_DISTANCE = 512  # elements
# Up to this length, one thread scans a row in less time than a second kernel launch takes.
_MAX_UNSPLIT_LENGTH = 8 * _ELEMENTS_PER_TASK


def launch_argmax(x: Array, out: Array, order: ArgmaxOrder) -> None:
    """Write the argmax of `x[groups, rows, columns]` to `out[groups, rows]`."""
    device = x.device
    group_count, row_count, column_count = x.shape
    lane_count = device.target.lanes
    are_rows_adjacent = x.strides[1] == 1 and row_count >= lane_count
    if are_rows_adjacent or column_count < _VECTOR_COUNT * lane_count:
        rows_per_step = _VECTOR_COUNT * lane_count
        rows_per_task = rows_per_step * ceil_div(_ELEMENTS_PER_TASK, rows_per_step * column_count)
        grid = group_count, ceil_div(row_count, rows_per_task)
        device.launch(
            argmax_strided_kernel, grid, x.transpose(0, 2, 1), out, rows_per_task, order=order
        )
    elif column_count <= _MAX_UNSPLIT_LENGTH or group_count * row_count >= 64:
        rows_per_task = ceil_div(_ELEMENTS_PER_TASK, column_count)
        grid = group_count, ceil_div(row_count, rows_per_task)
        device.launch(argmax_rows_kernel, grid, x, out, rows_per_task, order=order)
    else:
        split_count = ceil_div(column_count, _ELEMENTS_PER_TASK)
        partial_results = empty((group_count, row_count, split_count, 2), np.int32, device)
        split_grid = group_count, row_count, split_count
        device.launch(argmax_split_kernel, split_grid, x, partial_results, order=order)
        device.launch(argmax_merge_kernel, (group_count,), partial_results, out, order=order)


def argmax_rows_kernel(x: Tensor, out: Tensor, rows_per_task: Value, *, order: ArgmaxOrder) -> None:
    group, task_index = grid_position()
    for row in loop(
        task_index * rows_per_task, minimum((task_index + 1) * rows_per_task, x.shape[1])
    ):
        out[group, row] = _RowScanner(x, group, row, order).find_max(0, x.shape[2]).get_index()


def argmax_split_kernel(x: Tensor, partial_results: Tensor, *, order: ArgmaxOrder) -> None:
    group, row, split_index = grid_position()
    stop = minimum((split_index + 1) * _ELEMENTS_PER_TASK, x.shape[2])
    running_max = _RowScanner(x, group, row, order).find_max(split_index * _ELEMENTS_PER_TASK, stop)
    partial_results[group, row, split_index, 0] = running_max.sort_key
    partial_results[group, row, split_index, 1] = running_max.index


def argmax_merge_kernel(partial_results: Tensor, out: Tensor, *, order: ArgmaxOrder) -> None:
    (group,) = grid_position()
    for row in loop(partial_results.shape[1]):
        running_max = RunningMax(order)
        for split_index in loop(partial_results.shape[2]):
            running_max.merge_candidate(
                partial_results[group, row, split_index, 0],
                partial_results[group, row, split_index, 1],
            )
        out[group, row] = running_max.get_index()


def argmax_strided_kernel(
    x: Tensor, out: Tensor, rows_per_task: Value, *, order: ArgmaxOrder
) -> None:
    """Reduce the middle axis of `x[groups, columns, rows]`, with one row per SIMD lane."""
    group, task_index = grid_position()
    lane_count = target().lanes
    for column_start in loop(
        task_index * rows_per_task,
        minimum((task_index + 1) * rows_per_task, x.shape[2]),
        _VECTOR_COUNT * lane_count,
    ):
        running_maxima = {
            i * lane_count: RunningMax(order, lane_count) for i in range(_VECTOR_COUNT)
        }
        for index in loop(x.shape[1]):
            for offset, running_max in running_maxima.items():
                values = x.load(group, index, column_start + offset, lanes=lane_count, ragged=True)
                running_max.update_in_order(order.to_sort_key(values), index)
        for offset, running_max in running_maxima.items():
            out.store(group, column_start + offset, value=running_max.get_index(), ragged=True)


class _RowScanner:
    """Scans a row of at least `step_size` elements. The last step may overlap the previous one."""

    def __init__(self, x: Tensor, group: Value, row: Value, order: ArgmaxOrder) -> None:
        self.x = x
        self.row_indices = (group, row)
        self.order = order
        self.lane_count = target().lanes
        self.step_size = _VECTOR_COUNT * self.lane_count

    def find_max(self, start: Value | int, stop: Value) -> RunningMax:
        """Find the block with the largest value, then the index of that value in the block."""
        running_max = RunningMax(self.order)
        running_max.index.set(start)
        for block_start in loop(start, stop, _BLOCK_SIZE):
            running_max.update_in_order(
                self.compute_max_key(block_start, minimum(block_start + _BLOCK_SIZE, stop)),
                block_start,
            )
        block_start = running_max.index.to(target().index_type)
        running_max.index.set(
            self.find_index(
                running_max.sort_key.get(), block_start, minimum(block_start + _BLOCK_SIZE, stop)
            )
        )
        return running_max

    def compute_max_key(self, start: Value, stop: Value) -> Value:
        maxima = [Variable(-np.inf, f32.x(self.lane_count)) for _ in range(_VECTOR_COUNT)]
        # The block's maximum is NaN if any element is NaN or, with `ignore_nan`, if all elements
        # are NaN.
        ignore_nan = self.order.nan_policy == "ignore"
        nan_flags = Variable(0, i32.x(self.lane_count))
        for column in loop(start, stop, self.step_size):
            _, vectors = self.load_vectors(column)
            for line_offset in range(0, self.step_size, 16):
                self.x.at(*self.row_indices, column + line_offset + _PREFETCH_DISTANCE).prefetch()
            for max_value, x in zip(maxima, vectors):
                max_value.set(select(x > max_value, x, max_value))
            nan_mask = fold(operator.or_, [x == x if ignore_nan else x != x for x in vectors])
            nan_flags.set(select(nan_mask, -1, nan_flags))
        nan_flag = fold_lanes(operator.or_, nan_flags.get())
        sort_key = self.order.to_sort_key(max_lanes(fold(maximum, maxima)))
        return select(
            nan_flag == 0 if ignore_nan else nan_flag != 0, self.order.nan_sort_key, sort_key
        )

    def find_index(self, sort_key: Value, start: Value, stop: Value) -> Value:
        select_index = maximum if self.order.select_last_index else minimum
        sentinel_index = 0 if self.order.select_last_index else INT32_MAX
        # Invert `to_sort_key`. INT32_MAX becomes NaN.
        max_value = select(sort_key < 0, -abs(sort_key).bitcast(f32), sort_key.bitcast(f32))
        match_indices = Variable(sentinel_index, i32.x(self.lane_count))
        for column in loop(start, stop, self.step_size):
            column_start, vectors = self.load_vectors(column)
            for i, x in enumerate(vectors):
                matches = x == max_value
                if self.order.nan_policy == "propagate":
                    matches = matches | (x != x)
                indices = lane_numbers(self.lane_count) + i * self.lane_count + column_start.to(i32)
                match_indices.set(
                    select_index(match_indices, select(matches, indices, sentinel_index))
                )
        return fold_lanes(select_index, match_indices.get())

    def load_vectors(self, column: Value) -> tuple[Value, list[Value]]:
        column_start = minimum(column, self.x.shape[2] - self.step_size)
        offsets = range(0, self.step_size, self.lane_count)
        return column_start, [
            self.x.load(*self.row_indices, column_start + i, lanes=self.lane_count) for i in offsets
        ]
