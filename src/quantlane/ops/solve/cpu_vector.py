"""CPU triangular solve for few right-hand-side columns, vectorized along `a`.

Diagonal tiles are solved in sequence. A row-major `a` uses the left-looking algorithm, in which a
tile first subtracts the contribution of the solved unknowns. A column-major `a` uses the
right-looking algorithm, in which a solved tile updates all remaining rows.
"""

import numpy as np

from quantlane.arrays import Array, empty
from quantlane.lang import (
    Pointer,
    Tensor,
    Value,
    Variable,
    as_value,
    ceil_div,
    f32,
    fma,
    grid_position,
    loop,
    minimum,
    sum_lanes,
    target,
    total,
)

_MIN_ROW_COUNT = 64  # in smaller systems the scalar diagonal tiles dominate


def is_supported(a: Array, x: Array) -> bool:
    """Return whether `x` has few enough columns for this kernel, which reads `a` per column."""
    cpu = x.device.target
    n, k = x.shape[-2:]
    return not cpu.is_gpu and n >= _MIN_ROW_COUNT and 4 * k <= cpu.lanes and 1 in a.strides[-2:]


def launch_solve(a: Array, b: Array, x: Array, lower: bool, unit_diagonal: bool) -> None:
    *batch_shape, n, k = x.shape
    lane_count = x.device.target.lanes
    is_row_major = a.strides[-1] == 1
    scratch = empty((*batch_shape, k, ceil_div(n, lane_count) * lane_count), np.float32, x.device)
    flags = {"lower": lower, "unit_diagonal": unit_diagonal, "is_row_major": is_row_major}
    row_major_a = (
        a if is_row_major else a.transpose(*range(len(batch_shape)), a.ndim - 1, a.ndim - 2)
    )
    x.device.launch(solve_vectors_kernel, (*batch_shape, k), row_major_a, b, x, scratch, **flags)


def solve_vectors_kernel(
    a: Tensor,
    b: Tensor,
    x: Tensor,
    scratch: Tensor,
    *,
    lower: bool,
    unit_diagonal: bool,
    is_row_major: bool,
) -> None:
    *batch_index, column = grid_position()
    n = x.shape[-2]
    lane_count = target().lanes
    y = scratch.at(*batch_index, column)
    padded_size = scratch.shape[-1]
    (y + (padded_size - lane_count)).store(as_value(0.0, f32.x(lane_count)))
    for row in loop(n):
        y[row] = b[*batch_index, row, column]

    def load_entry(row: Value, column_index: Value) -> Value:
        if is_row_major:
            return a[*batch_index, row, column_index]
        return a[*batch_index, column_index, row]

    for step in loop(0, padded_size, lane_count):
        row_start = step if lower else padded_size - lane_count - step
        end = minimum(row_start + lane_count, n)
        upper_range = (0, row_start)
        lower_range = (row_start + lane_count, n)
        vector_indices = [(*batch_index, minimum(row_start + i, n - 1)) for i in range(lane_count)]
        if is_row_major:
            _update_left_looking(
                a, vector_indices, y, row_start, upper_range if lower else lower_range
            )
        for row_offset in loop(end - row_start):
            row = row_start + row_offset if lower else end - 1 - row_offset
            unknown = y[row] if unit_diagonal else y[row] / load_entry(row, row)
            y[row] = unknown
            x[*batch_index, row, column] = unknown
            for remaining_row in loop(row + 1, end) if lower else loop(row_start, row):
                y[remaining_row] = fma(-unknown, load_entry(remaining_row, row), y[remaining_row])
        if not is_row_major:
            _update_right_looking(
                a, vector_indices, y, row_start, lower_range if lower else upper_range
            )


_VectorIndices = list[tuple[Value, ...]]
_IndexRange = tuple[Value | int, Value]


def _update_left_looking(
    a: Tensor, rows: _VectorIndices, y: Pointer, row_start: Value, index_range: _IndexRange
) -> None:
    lane_count = len(rows)
    accumulators = [Variable(0.0, f32.x(lane_count)) for _ in rows]
    for start in loop(*index_range, lane_count):
        solved_values = (y + start).load(lane_count)
        for accumulator, row in zip(accumulators, rows):
            accumulator.set(
                fma(a.load(*row, start, lanes=lane_count, ragged=True), solved_values, accumulator)
            )
    for i, accumulator in enumerate(accumulators):
        y[row_start + i] -= sum_lanes(accumulator.get())


def _update_right_looking(
    a: Tensor, columns: _VectorIndices, y: Pointer, row_start: Value, index_range: _IndexRange
) -> None:
    lane_count = len(columns)
    solved_values = [y[row_start + i] for i in range(lane_count)]
    for start in loop(*index_range, lane_count):
        entries = [a.load(*column, start, lanes=lane_count, ragged=True) for column in columns]
        update = total([entry * unknown for entry, unknown in zip(entries, solved_values)])
        (y + start).store((y + start).load(lane_count) - update)
