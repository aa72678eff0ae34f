"""The output tile of a GPU workgroup: one grouped tile of tokens by `block_m` weight rows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from quantlane.arrays.packed import PackedWeight
from quantlane.lang import (
    Index,
    Pointer,
    Value,
    Variable,
    grid_position,
    leave,
    loop,
    minimum,
    when,
)
from quantlane.lang.gpu.targets import Gpu, gpu
from quantlane.ops.matmul.grouped_tiles import GroupedTiles
from quantlane.ops.matmul.problem import Epilogue

RESERVED_SHARED_BYTES = (8 << 10) + 256  # for the largest codebook and a reduction's scratch


def get_shared_budget_bytes(target: Gpu) -> int:
    """Return the shared memory available for tiles, capped to preserve occupancy."""
    return min(target.shared_bytes - RESERVED_SHARED_BYTES, 38 << 10)


class MatmulArgs(NamedTuple):
    """The kernel arguments for one weight.

    If `weight` is a slice of a stack of matrices, `matrix_offset` is the index of the slice's first
    matrix.
    """

    weight: PackedWeight
    grouped_tiles: GroupedTiles
    epilogue: Epilogue
    matrix_offset: Any = None

    @property
    def is_routed(self) -> bool:
        """Whether the kernel must load the matrix index from memory."""
        return self.grouped_tiles.table is not None or self.grouped_tiles.ids is not None


class OutputTile:
    """One workgroup's tile. If gated, half of its rows are gate rows and half are up rows."""

    def __init__(
        self, matmul_args: MatmulArgs, block_m: int, program_ids: Sequence[Value] | None = None
    ) -> None:
        self.args = matmul_args
        n_block, m_block = program_ids or grid_position()
        self.grouped_tile = matmul_args.grouped_tiles.get_tile(n_block)
        self.half_count = 2 if matmul_args.epilogue.is_gated else 1
        self.column_count = block_m // self.half_count  # output columns
        self.start_column = m_block * self.column_count
        self._matrix_index = self.grouped_tile.matrix_index
        if matmul_args.grouped_tiles.table is not None:
            with when(self.grouped_tile.row_count == 0):
                leave()
        if matmul_args.matrix_offset is not None:
            matrix_index = self.grouped_tile.matrix_index - matmul_args.matrix_offset
            self._matrix_index = matrix_index
            with when((matrix_index < 0) | (matrix_index >= matmul_args.weight.words.shape[0])):
                leave()

    def get_tile_pointer(self, row: Value, matrix_index: Value | None = None) -> Pointer:
        """Return a pointer to the weight tile of the block's `row`, clamped to the last tile."""
        weight = self.args.weight
        rows_per_tile = self.args.weight.layout.rows_per_tile
        if self.half_count == 2:
            up_row_offset = self.args.epilogue.out.shape[1]
            row = row % self.column_count + row // self.column_count * up_row_offset
        tile_index = minimum((self.start_column + row) // rows_per_tile, weight.words.shape[1] - 1)
        if matrix_index is None:
            return weight.get_block_pointer(self._matrix_index, tile_index)
        return weight.get_block_pointer(matrix_index, tile_index)

    def get_input_row(self, token_index: Index) -> Value:
        """Return the row of x for `token_index`, clamped to the grouped tile's last token."""
        grouped_tiles = self.args.grouped_tiles
        grouped_tile = self.grouped_tile
        position = grouped_tile.start_position + minimum(token_index, grouped_tile.row_count - 1)
        return grouped_tiles.get_input_row(grouped_tiles.get_output_row(position))

    def get_expert_scale(self, topk_index: Value, row: Value) -> Value:
        """Return the routing weight times the row scale of one of the concatenated experts."""
        grouped_tiles = self.args.grouped_tiles
        row_scales = self.args.epilogue.row_scales
        expert_scale: Value = grouped_tiles.routing_weights[topk_index]
        if row_scales is not None:
            row = minimum(self.start_column + row, row_scales.shape[1] - 1)
            expert_scale *= row_scales[grouped_tiles.ids[topk_index], row]
        return expert_scale

    def _compute_weighted_bias(self, column: Value) -> Value | float:
        grouped_tiles = self.args.grouped_tiles
        bias = self.args.epilogue.bias
        if bias is None:
            return 0.0
        accumulator = Variable(0.0)
        for topk_index in loop(grouped_tiles.ids.shape[0], unroll=4):
            routing_weight = grouped_tiles.routing_weights[topk_index]
            accumulator += routing_weight * bias[grouped_tiles.ids[topk_index], column]
        return accumulator.get()

    def prefetch_lora(self, thread_index: Value) -> None:
        """Prefetch LoRA B for the first token's adapter, with one thread per weight tile."""
        epilogue = self.args.epilogue
        rows_per_tile = self.args.weight.layout.rows_per_tile
        if epilogue.lora_update is not None and gpu().supports_pdl:
            with when(thread_index * rows_per_tile < self.column_count):
                for half_index in range(self.half_count):
                    column = self.start_column + thread_index * rows_per_tile
                    row = column + half_index * epilogue.out.shape[1]
                    epilogue.lora_update.prefetch_lora_b(self.grouped_tile.start_position, row)

    @contextmanager
    def guard_output(self, token_index: Index, column: Value) -> Iterator[tuple[Value, Value]]:
        """Yield the row and column of `out` for a tile-local `token_index` and `column`.

        The body of the `with` statement runs only if that element is in bounds.
        """
        grouped_tile = self.grouped_tile
        column = self.start_column + column
        has_token = grouped_tile.row_count > token_index
        with when(has_token & (column < self.args.epilogue.out.shape[1])):
            position = grouped_tile.start_position + token_index
            yield self.args.grouped_tiles.get_output_row(position), column

    def store_result(
        self,
        token_index: Index,
        column: Value,
        accumulators: Sequence[Value],
        lora_deltas: Sequence[Value] = (),
    ) -> None:
        grouped_tile = self.grouped_tile
        epilogue = self.args.epilogue
        with self.guard_output(token_index, column) as (output_row, column):
            if self.args.grouped_tiles.routing_weights is not None:
                accumulators = [accumulators[0] + self._compute_weighted_bias(column)]
                epilogue = epilogue._replace(bias=None, row_scales=None)
            matrix_index, _, _, is_skipped = grouped_tile
            epilogue.store_output(
                matrix_index, output_row, column, accumulators, is_skipped, lora_deltas
            )
