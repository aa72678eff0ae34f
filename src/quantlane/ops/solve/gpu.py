"""GPU forward substitution, with one right-hand-side column per thread.

A thread holds `_TILE_HEIGHT` rows in registers. The workgroup stages those rows of `a` in shared
memory, and all threads read the same 4 coefficients with one vector load. A thread reads only
unknowns that it stored itself, so `x` needs no synchronization.

Blocks of `BLOCK_SIZE` rows are solved serially, so one large system with few columns underutilizes
the GPU.
"""

from collections.abc import Sequence

from quantlane.arrays import Array
from quantlane.lang import (
    Index,
    Tensor,
    Value,
    Variable,
    barrier,
    ceil_div,
    f32,
    fma,
    grid_position,
    loop,
    minimum,
    shared,
    when,
    workgroup,
)

BLOCK_SIZE = 128  # rows per diagonal block; many workgroups update the trailing rows
# Code size is quadratic in the tile height: at 32, NVRTC takes 2 s to compile and lavapipe 30 s.
_TILE_HEIGHT = 16
_THREAD_COUNT = 64  # small workgroups occupy more SMs, and their threads share little data


def solve_block(a: Array, b: Array | None, x: Array, unit_diagonal: bool) -> None:
    """Solve lower-triangular systems of up to `BLOCK_SIZE` rows, in place if `b` is None."""
    grid = *x.shape[:-2], ceil_div(x.shape[-1], _THREAD_COUNT)
    x.device.launch(solve_columns_kernel, grid, a, b, x, unit_diagonal=unit_diagonal)


def update_trailing_rows(a: Array, x: Array) -> None:
    """Subtract `a @ x[:BLOCK_SIZE]` from the remaining rows of `x`."""
    grid = *x.shape[:-2], ceil_div(a.shape[-2], _TILE_HEIGHT), ceil_div(x.shape[-1], _THREAD_COUNT)
    x.device.launch(update_columns_kernel, grid, a, x)


def solve_columns_kernel(a: Tensor, b: Tensor | None, x: Tensor, *, unit_diagonal: bool) -> None:
    *batch_index, column_block = grid_position()
    n = x.shape[-2]
    column = _SolutionColumn(batch_index, column_block, a, x)
    reciprocals = shared(f32, _TILE_HEIGHT)
    for row_start in loop(0, n, _TILE_HEIGHT):
        accumulators = column.load_rows(b or x, row_start)
        row = minimum(row_start + column.thread % _TILE_HEIGHT, n - 1)
        diagonal = None if unit_diagonal else a[*batch_index, row, row]
        column.stage_coefficients(row_start, row_start + _TILE_HEIGHT, is_triangular=True)
        if diagonal is not None:
            with when(column.thread < _TILE_HEIGHT):
                reciprocals[column.thread] = 1.0 / diagonal
        barrier()
        column.subtract_solved(accumulators, row_start)
        for j in range(0, _TILE_HEIGHT, 4):
            for i in range(j, _TILE_HEIGHT):
                column.subtract_vec4(
                    accumulators[i], i, row_start + j, accumulators[j : min(j + 4, i)]
                )
                if i < j + 4 and not unit_diagonal:
                    accumulators[i] *= reciprocals[i]
        column.store_rows(accumulators, row_start)


def update_columns_kernel(a: Tensor, x: Tensor) -> None:
    *batch_index, row_block, column_block = grid_position()
    column = _SolutionColumn(batch_index, column_block, a, x)
    row_start = row_block * _TILE_HEIGHT
    accumulators = column.load_rows(x, BLOCK_SIZE + row_start)
    column.stage_coefficients(row_start, BLOCK_SIZE, is_triangular=False)
    barrier()
    column.subtract_solved(accumulators, BLOCK_SIZE)
    column.store_rows(accumulators, BLOCK_SIZE + row_start)


class _SolutionColumn:
    """One thread's column of `x`. Out-of-range loads are clamped, and such stores are skipped."""

    def __init__(self, batch_index: list[Value], column_block: Value, a: Tensor, x: Tensor) -> None:
        self.batch_index = batch_index
        self.a = a
        self.x = x
        self.thread = workgroup(_THREAD_COUNT)
        self.index = column_block * _THREAD_COUNT + self.thread
        self.clamped_index = minimum(self.index, x.shape[-1] - 1)
        self.coefficients = shared(f32, _TILE_HEIGHT * BLOCK_SIZE)

    def load_rows(self, source: Tensor, row_start: Value) -> list[Variable]:
        rows = [minimum(row_start + i, source.shape[-2] - 1) for i in range(_TILE_HEIGHT)]
        return [Variable(source[*self.batch_index, row, self.clamped_index]) for row in rows]

    def store_rows(self, accumulators: list[Variable], row_start: Value) -> None:
        n, k = self.x.shape[-2:]
        for i, accumulator in enumerate(accumulators):
            with when((row_start + i < n) & (self.index < k)):
                self.x[*self.batch_index, row_start + i, self.index] = accumulator

    def stage_coefficients(self, row_start: Value, width: Index, *, is_triangular: bool) -> None:
        rows = [minimum(row_start + i, self.a.shape[-2] - 1) for i in range(_TILE_HEIGHT)]
        for column_start in loop(0, width, _THREAD_COUNT, unroll=0):
            j = column_start + self.thread
            values = [
                self.a[*self.batch_index, i, minimum(j, i) if is_triangular else j] for i in rows
            ]
            # Wait for reads of the previous tile. The barrier also keeps the loads above in flight
            # together.
            barrier()
            for i, value in enumerate(values):
                self.coefficients[i * BLOCK_SIZE + j] = value

    def subtract_solved(self, accumulators: list[Variable], solved_count: Index) -> None:
        """Subtract the contribution of the first `solved_count` unknowns (complete tiles)."""
        for j in loop(0, solved_count, 4, unroll=4):
            unknowns = [self.x[*self.batch_index, j + i, self.clamped_index] for i in range(4)]
            for i, accumulator in enumerate(accumulators):
                self.subtract_vec4(accumulator, i, j, unknowns)

    def subtract_vec4(
        self, accumulator: Variable, i: int, j: Value, unknowns: Sequence[Value]
    ) -> None:
        """Subtract the dot product of up to 4 `unknowns` with tile row `i`, from column `j`."""
        for coefficient, unknown in zip((self.coefficients + j + i * BLOCK_SIZE).read(4), unknowns):
            accumulator.set(fma(-coefficient, unknown, accumulator))
