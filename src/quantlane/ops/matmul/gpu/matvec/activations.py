"""Staging of the mat-vec's activations in shared memory."""

from collections.abc import Callable
from itertools import product

from quantlane.lang import Value, Variable, ceil_div, loop, minimum, shared, u32, when
from quantlane.ops.matmul.gpu.matvec.tiling import KTiling, MatvecTiling
from quantlane.ops.matmul.gpu.output_tile import OutputTile
from quantlane.ops.matmul.gpu.staging import ActivationSlice
from quantlane.ops.matmul.problem import Prologue

# A thread loads this many activation slices before quantizing the first, so that the loads overlap.
_SLICES_PER_BATCH = 4


class SharedActivations:
    """One chunk of K of a workgroup's activations, as microkernel records in shared memory."""

    def __init__(
        self,
        prologue: Prologue,
        output_tile: OutputTile,
        k_tiling: KTiling,
        tiling: MatvecTiling,
        thread_index: Value,
    ) -> None:
        self.prologue = prologue
        self.output_tile = output_tile
        self.k_tiling = k_tiling
        self.tiling = tiling
        self.thread_index = thread_index
        self.token_indices = range(tiling.block_n)
        word_count = tiling.block_n * k_tiling.tiles_per_chunk * k_tiling.stride_words
        self.records = shared(u32, word_count)  # [token, K tile, word]
        self.sum_of_squares = [Variable(0.0) for _ in self.token_indices]  # per thread and token

    def load_chunk(self, start_column: Value, on_first_loads: Callable[[], None]) -> None:
        """Fill `records` with the chunk that starts at `start_column`.

        The code of `on_first_loads` runs once per kernel, after the first loads are issued.
        """
        if self.tiling.is_prequantized:
            self._copy_records(start_column, on_first_loads)
        else:
            self._convert_activations(start_column, on_first_loads)

    def _convert_activations(self, start_column: Value, on_first_loads: Callable[[], None]) -> None:
        k_tiling = self.k_tiling
        microkernel = k_tiling.microkernel
        columns_per_thread = microkernel.columns_per_thread
        chunk_columns = k_tiling.tiles_per_chunk * k_tiling.tile_k
        token_stride = k_tiling.tiles_per_chunk * k_tiling.stride_words
        workgroup_stride = self.tiling.thread_count * columns_per_thread
        is_aligned = self.output_tile.args.weight.layout.format.block_size > 1
        max_batch_size = max(_SLICES_PER_BATCH // self.tiling.block_n, 1)
        batch_size = min(ceil_div(chunk_columns, workgroup_stride), max_batch_size)
        for batch_offset in loop(0, chunk_columns, batch_size * workgroup_stride, unroll=0):
            column_offsets = [
                batch_offset + i * workgroup_stride + self.thread_index * columns_per_thread
                for i in range(batch_size)
            ]
            slices = []
            for column, token_index in product(column_offsets, self.token_indices):
                row = self.output_tile.get_input_row(token_index)
                activations = ActivationSlice.from_prologue(
                    self.prologue, row, start_column + column, microkernel, is_aligned
                )
                slices.append((token_index, column, activations))
            with when(start_column + batch_offset == 0):
                on_first_loads()
            for token_index, column, activations in slices:
                record = self.records + column // k_tiling.tile_k * k_tiling.stride_words
                record_index = column % k_tiling.tile_k // microkernel.record_columns
                record += record_index * microkernel.record_words
                with when(column < chunk_columns):
                    activations.stage_record(record + token_index * token_stride)
                    if self.prologue.norm is not None:
                        self.sum_of_squares[token_index] += activations.sum_of_squares

    def _copy_records(self, start_column: Value, on_first_loads: Callable[[], None]) -> None:
        k_tiling = self.k_tiling
        microkernel = k_tiling.microkernel
        x = self.prologue.x
        workgroup_stride = 4 * self.tiling.thread_count
        k_tile_words = k_tiling.tile_k // microkernel.record_columns * microkernel.record_words
        chunk_words = k_tiling.tiles_per_chunk * k_tile_words
        start_word = start_column // k_tiling.tile_k * k_tile_words
        max_batch_size = max(3 * _SLICES_PER_BATCH // self.tiling.block_n, 1)
        batch_size = min(ceil_div(chunk_words, workgroup_stride), max_batch_size)
        for batch_offset in loop(0, chunk_words, batch_size * workgroup_stride, unroll=0):
            word_offsets = [
                batch_offset + i * workgroup_stride + 4 * self.thread_index
                for i in range(batch_size)
            ]
            vectors = []
            for word_offset, token_index in product(word_offsets, self.token_indices):
                row = self.output_tile.get_input_row(token_index)
                source = x.at(row, minimum(start_word + word_offset, x.shape[1] - 4))
                vectors.append((token_index, word_offset, source.read(4)))
            with when(start_column + batch_offset == 0):
                on_first_loads()
            for token_index, word_offset, vector in vectors:
                k_tile = token_index * k_tiling.tiles_per_chunk + word_offset // k_tile_words
                k_tile_pointer = self.records + k_tile * k_tiling.stride_words
                with when(word_offset < chunk_words):
                    (k_tile_pointer + word_offset % k_tile_words).write(vector)
