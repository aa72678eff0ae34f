"""CPU forward substitution, with one right-hand-side column per lane and register-tiled rows."""

from collections.abc import Iterator
from dataclasses import dataclass

from quantlane.arrays import Array
from quantlane.lang import (
    Pointer,
    Tensor,
    Value,
    Variable,
    ceil_div,
    f32,
    fma,
    grid_position,
    loop,
    minimum,
    shared,
    when,
)
from quantlane.lang.cpu.targets import Cpu

BLOCK_SIZE = 256  # rows; one panel of their solutions fits in the L2 cache
_PANEL_WIDTH = 64  # right-hand-side columns per task
_FMAS_PER_TASK = 1 << 18  # minimum work that amortizes the overhead of a task
_PREFETCH_DISTANCE = 8  # rows; a panel's row stride is too large for the hardware prefetcher


@dataclass(frozen=True)
class SolveTile:
    row_count: int
    vector_count: int
    lane_count: int

    @property
    def column_count(self) -> int:
        return self.vector_count * self.lane_count


def _select_tile(x: Array) -> SolveTile:
    """Return a tile of at least 8 accumulators, to saturate two FMA units of latency 4."""
    cpu = x.device.target
    assert isinstance(cpu, Cpu)
    if x.shape[-1] <= cpu.lanes:
        return SolveTile(8, 1, cpu.lanes)
    use_wide_tile = cpu.register_count >= 32 and x.shape[-1] > 2 * cpu.lanes
    return SolveTile(4, 4 if use_wide_tile else 2, cpu.lanes)


def solve_block(a: Array, b: Array | None, x: Array, unit_diagonal: bool) -> None:
    """Solve lower-triangular systems of up to `BLOCK_SIZE` rows, in place if `b` is None."""
    *outer_shape, batch_size, n, k = x.shape
    matrices_per_task = ceil_div(_FMAS_PER_TASK, max(n, 16) ** 2 * _PANEL_WIDTH // 2)
    grid = *outer_shape, ceil_div(batch_size, matrices_per_task), ceil_div(k, _PANEL_WIDTH)
    x.device.launch(
        solve_panels_kernel,
        grid,
        a,
        b,
        x,
        matrices_per_task,
        tile=_select_tile(x),
        unit_diagonal=unit_diagonal,
    )


def update_trailing_rows(a: Array, x: Array) -> None:
    """Subtract `a @ x[:BLOCK_SIZE]` from the remaining rows of `x`."""
    grid = *x.shape[:-2], ceil_div(a.shape[-2], BLOCK_SIZE), ceil_div(x.shape[-1], _PANEL_WIDTH)
    x.device.launch(update_panels_kernel, grid, a, x, tile=_select_tile(x))


def solve_panels_kernel(
    a: Tensor,
    b: Tensor | None,
    x: Tensor,
    matrices_per_task: Value,
    *,
    tile: SolveTile,
    unit_diagonal: bool,
) -> None:
    *outer_index, task_index, panel_index = grid_position()
    batch_size, n, _ = x.shape[-3:]
    solution_cache = shared(f32, BLOCK_SIZE * _PANEL_WIDTH)
    for matrix_index in loop(
        task_index * matrices_per_task, minimum((task_index + 1) * matrices_per_task, batch_size)
    ):
        panel = _SolutionPanel((*outer_index, matrix_index), panel_index, x, solution_cache, tile)
        for row_start in loop(0, n, tile.row_count):
            # Out-of-range rows are clamped to the last row and are not stored.
            rows = [minimum(row_start + i, n - 1) for i in range(tile.row_count)]
            for column in panel.iter_tile_columns():
                panel.prefetch_tile(b or x, row_start + _PREFETCH_DISTANCE, column)
                panel.prefetch_tile(x, row_start + _PREFETCH_DISTANCE, column)
                accumulators = [panel.load_row(b or x, row, column) for row in rows]
                panel.subtract_solved(accumulators, a, rows, row_start, column)
                for i, row in enumerate(rows):
                    for j in range(i):
                        _subtract_scaled(
                            accumulators[i], a[*panel.batch_index, row, rows[j]], accumulators[j]
                        )
                    if not unit_diagonal:
                        reciprocal = 1.0 / a[*panel.batch_index, row, row]
                        for accumulator in accumulators[i]:
                            accumulator *= reciprocal
                    panel.cache_row(accumulators[i], row_start + i, column)
                panel.store_tile(accumulators, row_start, column)


def update_panels_kernel(a: Tensor, x: Tensor, *, tile: SolveTile) -> None:
    *batch_index, row_block, panel_index = grid_position()
    height, solved_count = a.shape[-2:]
    panel = _SolutionPanel(
        tuple(batch_index), panel_index, x, shared(f32, BLOCK_SIZE * _PANEL_WIDTH), tile
    )
    for row in loop(solved_count):
        for column in panel.iter_tile_columns():
            panel.cache_row(panel.load_row(x, row, column), row, column)
    for row_start in loop(
        row_block * BLOCK_SIZE, minimum((row_block + 1) * BLOCK_SIZE, height), tile.row_count
    ):
        rows = [minimum(row_start + i, height - 1) for i in range(tile.row_count)]
        for column in panel.iter_tile_columns():
            accumulators = [panel.load_row(x, solved_count + row, column) for row in rows]
            panel.subtract_solved(accumulators, a, rows, solved_count, column)
            panel.store_tile(accumulators, solved_count + row_start, column)


def _subtract_scaled(
    accumulators: list[Variable], factor: Value, unknowns: list[Variable] | list[Value]
) -> None:
    for accumulator, unknown in zip(accumulators, unknowns):
        accumulator.set(fma(-factor, unknown, accumulator))


class _SolutionPanel:
    """`_PANEL_WIDTH` columns of one matrix of `x`.

    Solved rows are copied to `solution_cache`, where the columns of each tile are contiguous.
    """

    def __init__(
        self,
        batch_index: tuple[Value, ...],
        panel_index: Value,
        x: Tensor,
        solution_cache: Pointer,
        tile: SolveTile,
    ) -> None:
        self.batch_index = batch_index
        self.column_start = panel_index * _PANEL_WIDTH
        self.x = x
        self.solution_cache = solution_cache
        self.tile = tile
        self.vector_offsets = range(0, tile.column_count, tile.lane_count)

    def iter_tile_columns(self) -> Iterator[Value]:
        return loop(
            0, minimum(self.x.shape[-1] - self.column_start, _PANEL_WIDTH), self.tile.column_count
        )

    def load_row(self, source: Tensor, row: Value, column: Value) -> list[Variable]:
        row_index = (*self.batch_index, row)
        lane_count = self.tile.lane_count
        column_starts = [
            self.column_start + column + vector_offset for vector_offset in self.vector_offsets
        ]
        return [
            Variable(source.load(*row_index, column_index, lanes=lane_count, ragged=True))
            for column_index in column_starts
        ]

    def prefetch_tile(self, tensor: Tensor, row_start: Value, column: Value) -> None:
        for i in range(self.tile.row_count):
            for line_offset in range(0, self.tile.column_count, 16):
                tensor.at(
                    *self.batch_index, row_start + i, self.column_start + column + line_offset
                ).prefetch()

    def store_tile(
        self, accumulators: list[list[Variable]], row_start: Value, column: Value
    ) -> None:
        for i, row in enumerate(accumulators):
            with when(row_start + i < self.x.shape[-2]):
                for vector_offset, accumulator in zip(self.vector_offsets, row):
                    column_index = self.column_start + column + vector_offset
                    self.x.store(
                        *self.batch_index,
                        row_start + i,
                        column_index,
                        value=accumulator,
                        ragged=True,
                    )

    def cache_row(self, unknowns: list[Variable], row: Value, column: Value) -> None:
        for vector_offset, unknown in zip(self.vector_offsets, unknowns):
            (self._get_cache_pointer(row, column) + vector_offset).store(unknown)

    def subtract_solved(
        self,
        accumulators: list[list[Variable]],
        a: Tensor,
        rows: list[Value],
        solved_count: Value,
        column: Value,
    ) -> None:
        """Subtract the contribution of the first `solved_count` unknowns, a multiple of 4."""
        row_pointers = [a.at(*self.batch_index, row) for row in rows]
        for step in loop(0, solved_count, 4):
            for j in (step + i for i in range(4)):
                cache_pointer = self._get_cache_pointer(j, column)
                unknowns = [
                    (cache_pointer + vector_offset).load(self.tile.lane_count)
                    for vector_offset in self.vector_offsets
                ]
                for row, row_pointer in zip(accumulators, row_pointers):
                    _subtract_scaled(row, row_pointer[j * a.strides[-1]], unknowns)

    def _get_cache_pointer(self, row: Value, column: Value) -> Pointer:
        return self.solution_cache + column * BLOCK_SIZE + row * self.tile.column_count
