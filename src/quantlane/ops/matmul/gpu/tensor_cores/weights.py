"""Prefetching of one thread's columns of a weight row, and their decoding to bf16 pairs."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np

from quantlane.arrays.packed import PackedWeight
from quantlane.formats import BlockFormat, Format, Run
from quantlane.formats.definition import FieldReader
from quantlane.formats.layout import RowChunk
from quantlane.lang import Index, Value, Variable, as_value, fma, minimum, target, u32
from quantlane.lang.gpu.ptx import permute_bytes
from quantlane.lang.gpu.tensor_cores import fma_bf16x2
from quantlane.ops.matmul.gpu.tensor_cores.tiling import TileConfig

WordKey = tuple[int, int]  # (block index within the K iteration, byte offset in the block)


class WeightLoader:
    """Loads a weight row: `iter_words` yields bf16 pairs, and `fetch_step` prefetches weights."""

    def __init__(
        self,
        weight: PackedWeight,
        matrix_index: Index,
        tile_index: Value,
        lane: Value,
        quad_lane: Value,
        start_iteration: Value,
        tile_config: TileConfig,
    ) -> None:
        self.weight = weight
        self.tile_config = tile_config
        self.quad_lane = quad_lane
        clamped_tile_index = minimum(tile_index, weight.words.shape[1] - 1)
        self.tile_pointer = weight.get_block_pointer(matrix_index, clamped_tile_index)
        self.lane = lane
        self.blocks_per_iteration = tile_config.k_per_thread // weight.layout.format.block_size
        self.first_use_steps = self._trace_first_use_steps()
        self.current_words: dict[WordKey, Value] = {}
        # Words for the first steps of an iteration are loaded during the previous iteration.
        self.prefetched_words: dict[WordKey, Variable] = {}
        for (block_index, row_chunk), step in self.first_use_steps.items():
            if step < tile_config.prefetch_distance:
                words = self._load_chunk(start_iteration, block_index, row_chunk)
                self.prefetched_words |= {key: Variable(word) for key, word in words.items()}

    def iter_words(self) -> Iterator[Value]:
        self.current_words = {key: word.get() for key, word in self.prefetched_words.items()}
        return self._decode_blocks(self.current_words.__getitem__)

    def fetch_step(self, iteration: Value, step: int) -> None:
        iteration_offset, target_step = divmod(
            step + self.tile_config.prefetch_distance, self.tile_config.steps_per_iteration
        )
        for (block_index, row_chunk), first_use_step in self.first_use_steps.items():
            if first_use_step != target_step:
                continue
            words = self._load_chunk(iteration + iteration_offset, block_index, row_chunk)
            for word_key, word in words.items():
                if iteration_offset:
                    self.prefetched_words[word_key].set(word)
                else:
                    self.current_words[word_key] = word

    def _load_chunk(
        self, iteration: Value, block_index: int, row_chunk: RowChunk
    ) -> dict[WordKey, Value]:
        """Load a chunk. Blocks past the row's end are clamped, and their activations are zero."""
        layout = self.weight.layout
        start_block = (4 * iteration + self.quad_lane) * self.blocks_per_iteration
        row_block = minimum(start_block + block_index, self.weight.blocks_per_row - 1)
        block_pointer = self.tile_pointer + row_block * layout.words_per_block
        words = layout.read_chunk(block_pointer, row_chunk, self.lane)
        return {(block_index, byte_offset): word for byte_offset, word in words.items()}

    def _decode_blocks(self, read_word: Callable[[WordKey], Value]) -> Iterator[Value]:
        for block_index in range(self.blocks_per_iteration):
            block_reader = partial(_read_word, read_word, block_index)
            yield from _decode_block(self.weight.layout.format, block_reader)

    def _trace_first_use_steps(self) -> dict[tuple[int, RowChunk], int]:
        """Return the first step that reads each chunk, from a dry run that emits only dead code."""
        chunk_by_byte = self.weight.layout.chunks_by_offset
        first_use_steps: dict[tuple[int, RowChunk], int] = {}

        def record_first_use(word_key: WordKey) -> Value:
            first_use_steps.setdefault((word_key[0], chunk_by_byte[word_key[1]]), step)
            return as_value(word_key[1], u32)

        decoded_pairs = self._decode_blocks(record_first_use)
        for step in range(self.tile_config.steps_per_iteration):  # noqa: B007 (used by the closure)
            list(islice(decoded_pairs, 2 * self.tile_config.mma_steps_per_stage))
        return first_use_steps


def _read_word(read_word: Callable[[WordKey], Value], block_index: int, byte_offset: int) -> Value:
    return read_word((block_index, byte_offset))


def _decode_block(format: Format, read_word: FieldReader) -> Iterator[Value]:
    """Yield a block's weights as words of two bf16 values."""
    if isinstance(format, BlockFormat):
        for sub_block in format.decode_sub_blocks(read_word):
            yield from _decode_sub_block(format, sub_block)
    else:
        values = format.decode_weights(read_word)
        yield from (target().to_bfloats(low, high) for low, high in zip(values, values))


def _decode_sub_block(format: BlockFormat, sub_block: Run) -> Iterator[Value]:
    """Yield a sub-block's weights as words of two bf16 values.

    A zero-extended code is the bf16 `code * 2^-133`, so one exact FMA gives `(code - mid_code) /
    64`. Codes of formats with a minimum are centered, which reduces the error from rounding the
    scale.
    """
    mid_code = format.zero_point
    offset = as_value(_broadcast_bf16x2(-0.0), u32)
    if sub_block.minimum is not None:
        mid_code = (format.max_code + 1) // 2
        zero_point_shift = mid_code - format.zero_point
        offset_value = fma(sub_block.effective_scale, zero_point_shift, -sub_block.minimum)
        offset = target().to_bfloats(offset_value, offset_value)
    scale = replace(sub_block, scale=sub_block.scale * 64).effective_scale
    packed_scales = target().to_bfloats(scale, scale)
    multiplier = _broadcast_bf16x2(2.0**127)
    bias = _broadcast_bf16x2(-mid_code / 64)
    for word in sub_block.words:
        for selector in (0x4140, 0x4342):
            codes = fma_bf16x2(permute_bytes(word, 0, selector), multiplier, bias)
            yield fma_bf16x2(codes, packed_scales, offset)


def _broadcast_bf16x2(value: float) -> int:
    """Return a word that holds `value` as bf16 in both halves."""
    return (int(np.float32(value).view(np.uint32)) >> 16) * 0x00010001
