"""The AMX microkernel, in bf16. An accumulator tile is 16 tokens by 16 weight rows.

int8 would need less decoding, but the accumulators would have to be stored and scaled after every
sub-block, which is no faster than AVX-512. Tile rows past the last token hold undefined values,
which do not affect the other rows.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import ClassVar

from quantlane.arrays import QuantizedTensor
from quantlane.formats import BlockFormat, Layout
from quantlane.lang import (
    Index,
    Pointer,
    Value,
    as_value,
    bf16,
    f32,
    fma,
    i32,
    loop,
    otherwise,
    shuffle,
    u8,
    u32,
    when,
)
from quantlane.lang.cpu.amx import TILE_ROW_BYTES, TILE_ROW_COUNT
from quantlane.lang.cpu.targets import get_cpu_target
from quantlane.ops.matmul.cpu.floats import FloatActivationFormat
from quantlane.ops.matmul.cpu.panels import PanelArgs
from quantlane.ops.matmul.routing import Routing

_LANE_COUNT = 16
_TILE_K = 32  # columns in a bf16 tile
# Minimum token counts that amortize decoding a panel.
_MIN_TOKENS_FLOAT = 9
_MIN_TOKENS_QUANTIZED = 64


def is_supported(weight: QuantizedTensor, routing: Routing) -> bool:
    """Return whether to use AMX. F32 weights, such as routers, are too sensitive for bf16."""
    format = weight.layout.format
    is_quantized = isinstance(format, BlockFormat)
    min_token_count = _MIN_TOKENS_QUANTIZED if is_quantized else _MIN_TOKENS_FLOAT
    return (
        routing.mean_rows_per_expert >= min_token_count
        and format.name != "F32"
        and weight.shape[-1] % _TILE_K == 0
    )


@dataclass(frozen=True)
class AmxMicrokernel:
    """A microkernel whose panel is [tile][column pair] vectors of packed bf16 pairs."""

    layout: Layout

    activation_format: ClassVar[FloatActivationFormat] = FloatActivationFormat(bf16)
    max_fused_tokens: ClassVar[int] = 0
    tokens_per_group: ClassVar[int] = 2 * TILE_ROW_COUNT
    panel_k: ClassVar[int] = 1024
    uses_amx: ClassVar[bool] = True

    @property
    def name(self) -> str:
        return f"{self.layout.name}_amx"

    def get_panel_words(self, block_count: int, tile_count: int) -> int:
        return block_count * self.layout.format.block_size * tile_count * _LANE_COUNT // 2

    def _get_panel_tile(self, panel: Pointer, tile_index: Index) -> Pointer:
        return panel + tile_index * (self.panel_k * _LANE_COUNT // 2)

    def pack_panel(
        self,
        panel: Pointer,
        tile_count: int,
        tile_index: Value,
        tile_pointer: Pointer,
        block_count: Value,
    ) -> None:
        layout = self.layout
        block_size = self.layout.format.block_size
        blocks_per_step = max(_TILE_K // block_size, 1)
        block_words = block_size * _LANE_COUNT // 2
        for block_index in loop(0, block_count, blocks_per_step):
            block_pointer = tile_pointer + block_index * layout.words_per_block
            destination = self._get_panel_tile(panel, tile_index) + block_index * block_words
            values = (
                x for i in range(blocks_per_step) for x in self._decode_values(block_pointer, i)
            )
            for k, pair in enumerate(zip(values, values)):
                destination.cast(u32)[k * _LANE_COUNT] = get_cpu_target().to_bfloats(*pair)

    def _decode_values(self, base_pointer: Pointer, block_index: int) -> Iterator[Value]:
        """Decode one block in half the instructions of `Format.decode_weights`.

        The result is not bit-exact, which is acceptable because it is then rounded to bf16.
        """
        format = self.layout.format
        block_pointer = base_pointer + block_index * self.layout.words_per_block
        read_word = self.layout.create_field_reader(block_pointer)
        if not isinstance(format, BlockFormat):
            yield from format.decode_weights(read_word)
            return
        zeros = as_value(0, u8.x(TILE_ROW_BYTES))
        for sub_block in format.decode_sub_blocks(read_word):
            zero_offset = sub_block.effective_scale * -format.zero_point
            offset = zero_offset - (0.0 if sub_block.minimum is None else sub_block.minimum)
            for word in sub_block.words:
                for i in range(4):
                    shuffle_indices = [
                        TILE_ROW_BYTES if byte_index % 4 else byte_index + i
                        for byte_index in range(TILE_ROW_BYTES)
                    ]
                    code = shuffle(word.bitcast(u8), shuffle_indices, zeros).bitcast(i32)
                    yield fma(code.to(f32), sub_block.effective_scale, offset)

    def multiply_panel(self, panel_args: PanelArgs) -> None:
        """Multiply 2 token tiles by 2 weight tiles at a time: one tile load per tile product."""
        accumulators = (panel_args.tile_registers[:2], panel_args.tile_registers[2:4])
        x_tiles = panel_args.tile_registers[4:6]
        weight_tiles = panel_args.tile_registers[6:]
        block_size = self.layout.format.block_size
        accumulator_stride = panel_args.tile_count * _LANE_COUNT
        token_stride = panel_args.token_stride

        def multiply_tiles(token_index: Value, tile_index: Value, x_tile_count: int) -> None:
            x = panel_args.get_token_pointer(token_index) + panel_args.start_block * block_size // 2
            accumulator_pointers = []
            for i, j in product(range(x_tile_count), range(2)):
                start_token = token_index + i * TILE_ROW_COUNT
                pointer = panel_args.get_accumulator_pointer(start_token, tile_index + j)
                accumulator_pointers.append((accumulators[i][j], pointer))
            for accumulator, pointer in accumulator_pointers:
                accumulator.load(pointer, accumulator_stride)
            for k in loop(0, panel_args.block_count * block_size // 2, _TILE_K // 2):
                for i, x_tile in enumerate(x_tiles[:x_tile_count]):
                    x_tile.load(x + k + i * TILE_ROW_COUNT * token_stride, token_stride)
                    for j, weight_tile in enumerate(weight_tiles):
                        if i == 0:
                            panel_tile = self._get_panel_tile(panel_args.panel, tile_index + j)
                            weight_tile.load(panel_tile + k * _LANE_COUNT, _LANE_COUNT)
                        accumulators[i][j].add_product(x_tile, weight_tile)
            for accumulator, pointer in accumulator_pointers:
                accumulator.store(pointer, accumulator_stride)

        for token_index in loop(0, panel_args.token_count, self.tokens_per_group):
            for tile_index in loop(0, panel_args.tile_count, 2):
                panel_args.prefetch_next_panel()
                with when(panel_args.token_count - token_index > TILE_ROW_COUNT):
                    multiply_tiles(token_index, tile_index, 2)
                with otherwise():
                    multiply_tiles(token_index, tile_index, 1)
