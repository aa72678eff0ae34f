"""Prefetching of one thread's weight row, and its decoding to f16 pairs."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice

from quantlane.formats import BlockFormat, Run
from quantlane.formats.layout import RowChunk
from quantlane.lang import Value, Variable, as_value, fma, fold, maximum, minimum, u32
from quantlane.lang.gpu.targets import gpu
from quantlane.ops.matmul.gpu.matrix_tiles.activations import compute_float16_scale
from quantlane.ops.matmul.gpu.matrix_tiles.tiling import Tiling
from quantlane.ops.matmul.gpu.output_tile import OutputTile

_DEFAULT_ROW_SCALE = 512.0
# The range of a scaled row's maximum magnitude. From the lower bound upward, the scale of 8-bit
# codes is a normal f16.
_SAFE_AMAX_RANGE = (2.0**-6, 2.0**15)
_F16X2_BROADCAST = 0x00010001  # multiplying by this copies 16 bits to both halves of a word
_F16_1024_BITS = 0x6400
_F16_SIGN_BIT = 0x8000


class RowScaler:
    """The scale that keeps a weight row within the range of f16.

    `_DEFAULT_ROW_SCALE` fits almost all rows. Decoding tracks the maximum magnitude to detect rows
    that need another scale.
    """

    def __init__(self) -> None:
        self.scale = Variable(_DEFAULT_ROW_SCALE)
        self.inverse_scale = Variable(1 / _DEFAULT_ROW_SCALE)
        self._max_abs = Variable(0.0)

    def update_max_abs(self, *bounds: Value) -> None:
        self._max_abs.set(fold(maximum, [self._max_abs, *bounds]))

    @property
    def is_out_of_range(self) -> Value:
        lower_bound = _SAFE_AMAX_RANGE[0] / _DEFAULT_ROW_SCALE
        upper_bound = _SAFE_AMAX_RANGE[1] / _DEFAULT_ROW_SCALE
        return (self._max_abs > upper_bound) | (self._max_abs < lower_bound) & (self._max_abs > 0.0)

    def recompute_scale(self) -> None:
        row_scale, inverse_scale = compute_float16_scale(self._max_abs)
        self.scale.set(row_scale)
        self.inverse_scale.set(inverse_scale)


class WeightLoader:
    """Loads a weight row: `iter_words` yields f16 pairs, and `fetch_step` prefetches weights."""

    def __init__(
        self, output_tile: OutputTile, row: Value, start_iteration: Value, tiling: Tiling
    ) -> None:
        self._weight = output_tile.args.weight
        self._layout = output_tile.args.weight.layout
        self._tiling = tiling
        self._tile_pointer = output_tile.get_tile_pointer(row)
        self._lane = row % self._layout.rows_per_tile
        self._blocks_per_iteration = tiling.k_per_iteration // self._layout.format.block_size
        self._registers: dict[tuple[int, int], Variable] = {}  # keyed by (block index, byte offset)
        # The first step that reads each (block index, chunk).
        self._first_use_steps: dict[tuple[int, RowChunk], int] = {}
        self._chunk_by_byte = self._layout.chunks_by_offset

        def record_first_use(block_index: int, byte_offset: int) -> Value:
            self._first_use_steps.setdefault((block_index, self._chunk_by_byte[byte_offset]), step)
            return as_value(byte_offset, u32)

        # Fill `_first_use_steps` with a dry run of the decoder, which emits only dead code.
        dry_run = self._decode_blocks(record_first_use, as_value(1.0), lambda *bounds: None)
        for step in range(tiling.steps_per_iteration):  # noqa: B007 (used by the closure)
            list(islice(dry_run, tiling.block_k // 2))
        for block_index, row_chunk in self._first_use_steps:
            for byte_offset in range(row_chunk.offset, row_chunk.offset + row_chunk.nbytes, 4):
                self._registers[block_index, byte_offset] = Variable(0, u32)
        for prefetch_step in range(tiling.prefetch_distance):
            self.fetch_step(start_iteration, prefetch_step)

    def fetch_step(self, iteration: Value, step: int) -> None:
        """Load the weight chunks that `step` reads first.

        Block indices past the row's end are clamped, and the matching activations are zero.
        """
        iteration_offset, step = divmod(step, self._tiling.steps_per_iteration)
        for (block_index, row_chunk), first_use_step in self._first_use_steps.items():
            if first_use_step != step:
                continue
            start_block = (iteration + iteration_offset) * self._blocks_per_iteration
            row_block = minimum(start_block + block_index, self._weight.blocks_per_row - 1)
            block_pointer = self._tile_pointer + row_block * self._layout.words_per_block
            words = self._layout.read_chunk(block_pointer, row_chunk, self._lane)
            for byte_offset, word in words.items():
                self._registers[block_index, byte_offset].set(word)

    def iter_words(self, row_scaler: RowScaler) -> Iterator[Value]:
        # Copy each chunk on first use, since `fetch_step` overwrites it for the next iteration.
        register_snapshot: dict[tuple[int, int], Value] = {}

        def read_word(block_index: int, byte_offset: int) -> Value:
            if (block_index, byte_offset) not in register_snapshot:
                row_chunk = self._chunk_by_byte[byte_offset]
                for word_offset in range(row_chunk.offset, row_chunk.offset + row_chunk.nbytes, 4):
                    key = (block_index, word_offset)
                    register_snapshot[key] = self._registers[key].get()
            return register_snapshot[block_index, byte_offset]

        return self._decode_blocks(read_word, row_scaler.scale.get(), row_scaler.update_max_abs)

    def _decode_blocks(
        self,
        read_word: Callable[[int, int], Value],
        row_scale: Value,
        update_max_abs: Callable[..., None],
    ) -> Iterator[Value]:
        format = self._layout.format
        for block_index in range(self._blocks_per_iteration):
            block_reader = partial(read_word, block_index)
            if isinstance(format, BlockFormat):
                for sub_block in format.decode_sub_blocks(block_reader):
                    min_offset = 0.0 if sub_block.minimum is None else abs(sub_block.minimum)
                    update_max_abs(fma(abs(sub_block.effective_scale), format.max_code, min_offset))
                    yield from _decode_sub_block(format, sub_block, row_scale)
                continue
            for value_group in zip(*[format.decode_weights(block_reader)] * 4):
                update_max_abs(*map(abs, value_group))
                yield from (
                    gpu().to_halves(value_group[i] * row_scale, value_group[i + 2] * row_scale)
                    for i in (0, 1)
                )


def _decode_sub_block(format: BlockFormat, sub_block: Run, row_scale: Value) -> Iterator[Value]:
    """Yield a sub-block's weights as words of two f16 values.

    With 0x64 as its high byte, a code is the f16 `1024 + code`, so subtracting `1024 + mid_code` is
    exact. Codes of formats with a minimum are centered, which reduces the error from rounding the
    scale.
    """
    mid_code = format.zero_point
    scale = sub_block.effective_scale * row_scale
    offset = as_value(0, u32)
    if sub_block.minimum is not None:
        mid_code = (format.max_code + 1) // 2
        offset_value = fma(scale, mid_code - format.zero_point, -sub_block.minimum * row_scale)
        offset = gpu().to_halves(offset_value, offset_value)
    packed_scales = gpu().to_halves(scale, scale)
    bias = as_value((_F16_SIGN_BIT + _F16_1024_BITS + mid_code) * _F16X2_BROADCAST, u32)
    for word in sub_block.words:
        for code_pair in word, word >> 8:
            codes = code_pair & 0xFF * _F16X2_BROADCAST | _F16_1024_BITS * _F16X2_BROADCAST
            yield gpu().scale_fp16_pair(codes, bias, packed_scales, offset)
