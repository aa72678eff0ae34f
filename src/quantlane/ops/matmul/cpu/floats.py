"""The f32 microkernel, for float weights and for any weights at exact precision."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from quantlane.formats import Layout
from quantlane.lang import (
    Pointer,
    Team,
    Type,
    Value,
    Variable,
    as_value,
    ceil_div,
    f32,
    fma,
    loop,
    total,
)
from quantlane.lang.cpu.targets import Cpu, get_cpu_target
from quantlane.ops.matmul.cpu.panels import PanelArgs
from quantlane.ops.matmul.cpu.prefetch import prefetch_chunk
from quantlane.ops.matmul.problem import Prologue


@dataclass(frozen=True)
class FloatActivationFormat:
    """Activations stored as contiguous floats of `dtype`."""

    dtype: Type = f32

    def get_row_words(self, column_count: int) -> int:
        """Return the row stride, padded to fit a final full vector and to reduce cache aliasing."""
        return column_count * self.dtype.nbytes // 64 * 16 + 16

    def prepare_row(self, prologue: Prologue, row: Value, out: Pointer) -> None:
        thread_group = Team()
        norm_scale = prologue.compute_norm_scale(thread_group, row)
        for column in thread_group.columns(prologue.x.shape[1]):
            x = prologue.load_activations(row, column, thread_group.lanes, is_ragged=True)
            out.cast(self.dtype)[column] = x * norm_scale


@dataclass(frozen=True)
class FloatMicrokernel:
    layout: Layout

    activation_format: ClassVar[FloatActivationFormat] = FloatActivationFormat()
    tokens_per_group: ClassVar[int] = 6  # tokens per register tile on the panel path
    panel_k: ClassVar[int] = 256
    uses_amx: ClassVar[bool] = False

    @property
    def max_fused_tokens(self) -> int:
        """The maximum token count of the fused path."""
        return 8 if self.layout.format.block_size == 1 else 4

    def get_stream_count(self, target: Cpu, token_count: int) -> int:
        """Return the number of tiles to read concurrently.

        Several streams raise memory bandwidth for float weights. Block formats do not benefit.
        """
        if self.layout.format.block_size > 1 or 2 * token_count + 4 > target.register_count:
            return 1
        return target.memory_stream_count if token_count == 1 else 2

    def multiply_tiles(
        self, tile_pointers: list[Pointer], block_count: Value, x_pointers: list[Pointer]
    ) -> list[list[Value]]:
        """Return the products of weight tiles and tokens, indexed [tile][token]."""
        layout = self.layout
        format = self.layout.format
        # Independent accumulator chains hide the FMA latency.
        chain_count = max(8 // (len(tile_pointers) * len(x_pointers)), 1)
        zero = as_value(0.0, f32.x(layout.rows_per_tile))
        accumulators = [
            [[Variable(zero) for _ in range(chain_count)] for _ in x_pointers]
            for _ in tile_pointers
        ]

        def iter_values(block_pointer: Pointer, step_block_count: int) -> Iterator[Value]:
            for i in range(step_block_count):
                read_word = layout.create_field_reader(block_pointer + i * layout.words_per_block)
                yield from format.decode_weights(read_word)

        def accumulate_blocks(start_block: Value, step_block_count: int) -> None:
            block_pointers = [
                tile_pointer + start_block * layout.words_per_block
                for tile_pointer in tile_pointers
            ]
            x_block_pointers = [x + start_block * format.block_size for x in x_pointers]
            nbytes = 4 * step_block_count * layout.words_per_block
            chunk_count = ceil_div(step_block_count * format.block_size, 8)
            decoders = [iter_values(pointer, step_block_count) for pointer in block_pointers]
            for k, weights in enumerate(zip(*decoders)):
                if k % 8 == 0:
                    prefetch_chunk(block_pointers, nbytes, k // 8, chunk_count)
                for token_index, x in enumerate(x_block_pointers):
                    value = x[k]
                    for weight, tile_accumulators in zip(weights, accumulators):
                        accumulator = tile_accumulators[token_index][k % chain_count]
                        new_sum = fma(weight, value, accumulator)
                        accumulator.set(get_cpu_target().insert_optimization_barrier(new_sum))

        unroll_factor = ceil_div(32, format.block_size)
        unrolled_block_count = block_count // unroll_factor * unroll_factor
        for block_index in loop(0, unrolled_block_count, unroll_factor):
            accumulate_blocks(block_index, unroll_factor)
        if unroll_factor > 1:
            for block_index in loop(unrolled_block_count, block_count):
                accumulate_blocks(block_index, 1)
        return [
            [total(chain_accumulators) for chain_accumulators in tile_accumulators]
            for tile_accumulators in accumulators
        ]

    def get_panel_words(self, block_count: int, tile_count: int) -> int:
        return block_count * self.layout.format.block_size * tile_count * self.layout.rows_per_tile

    def pack_panel(
        self,
        panel: Pointer,
        tile_count: int,
        tile_index: Value,
        tile_pointer: Pointer,
        block_count: Value,
    ) -> None:
        """Decode one weight tile into `panel`, whose layout is [column][tile]."""
        layout = self.layout
        block_words = self.get_panel_words(1, tile_count)
        for block_index in loop(block_count):
            destination = panel + tile_index * layout.rows_per_tile + block_index * block_words
            block_pointer = tile_pointer + block_index * layout.words_per_block
            read_word = layout.create_field_reader(block_pointer)
            for k, value in enumerate(layout.format.decode_weights(read_word)):
                destination[k * tile_count * layout.rows_per_tile] = value

    def multiply_panel(self, panel_args: PanelArgs) -> None:
        for x_pointers, accumulator_pointers in panel_args.iter_token_groups(self.tokens_per_group):
            self._multiply_token_group(panel_args, x_pointers, accumulator_pointers)

    def _multiply_token_group(
        self,
        panel_args: PanelArgs,
        x_pointers: list[Pointer],
        accumulator_pointers: list[list[Pointer]],
    ) -> None:
        lane_count = self.layout.rows_per_tile
        tile_count = len(accumulator_pointers)
        block_size = self.layout.format.block_size
        accumulators = [
            [Variable(pointer.load(lane_count)) for pointer in tile_accumulators]
            for tile_accumulators in accumulator_pointers
        ]
        x_pointers = [x + panel_args.start_block * block_size for x in x_pointers]
        column_count = panel_args.block_count * block_size
        panel_args.prefetch_next_panel()
        column_stride = tile_count * lane_count
        unrolled_column_count = column_count // 4 * 4
        for start, stop, unroll_factor in (
            (0, unrolled_column_count, 4),
            (unrolled_column_count, column_count, 1),
        ):
            for k in loop(start, stop, unroll_factor):
                for i in range(unroll_factor):
                    pointer = panel_args.panel + k * column_stride + i * column_stride
                    weight_vectors = [
                        (pointer + tile_index * lane_count).load(lane_count)
                        for tile_index in range(tile_count)
                    ]
                    for token_index, x in enumerate(x_pointers):
                        value = (x + k)[i]
                        for tile_accumulators, weight in zip(accumulators, weight_vectors):
                            accumulator = tile_accumulators[token_index]
                            accumulator.set(fma(weight, value, accumulator))
        for pointers, tile_accumulators in zip(accumulator_pointers, accumulators):
            for pointer, accumulator in zip(pointers, tile_accumulators):
                pointer.store(accumulator)
