"""Prefetching of the mat-vec's weights into registers, and their dot products."""

from collections.abc import Sequence
from itertools import pairwise

from quantlane.formats import BlockFormat
from quantlane.lang import Pointer, Value, Variable, as_value, ceil_div, i32, minimum, u32, when
from quantlane.lang.gpu.targets import get_cuda_target, gpu
from quantlane.ops.matmul.gpu.matvec.tiling import (
    ROWS_PER_TILE,
    KTiling,
    MatvecTiling,
    get_register_offsets,
)
from quantlane.ops.matmul.gpu.output_tile import OutputTile

# Maximum registers per work item at which load overlap and double buffering do not spill.
_MAX_OVERLAP_REGISTERS = 45
_MAX_DOUBLE_BUFFER_REGISTERS = 40


class WeightPipeline:
    """A register queue that holds the packed weights of one thread's next work items."""

    def __init__(
        self, output_tile: OutputTile, k_tiling: KTiling, tiling: MatvecTiling, thread_index: Value
    ) -> None:
        self.output_tile = output_tile
        self.k_tiling = k_tiling
        self.tiling = tiling
        self.weight = output_tile.args.weight
        self.row = thread_index % ROWS_PER_TILE
        self.item_index = Variable(thread_index // ROWS_PER_TILE)
        self.group_count = tiling.thread_count // ROWS_PER_TILE
        self.k_tiles_per_matrix = ceil_div(self.weight.blocks_per_row, k_tiling.blocks_per_tile)
        self.k_tile_count = self.k_tiles_per_matrix
        self.routing_weights = output_tile.args.grouped_tiles.routing_weights
        self.expert_ids = output_tile.args.grouped_tiles.ids
        if self.routing_weights is not None:
            self.k_tile_count *= self.routing_weights.shape[0]
        format = self.weight.layout.format
        byte_offsets = get_register_offsets(self.weight.layout)
        # If two items fit in registers, the next item loads while the current item is multiplied.
        # For memory-bound formats, double buffering also loads both items at the start, which is
        # faster only if this kernel can overlap the previous kernel.
        register_count = k_tiling.blocks_per_tile * len(byte_offsets)
        is_decode_slow = isinstance(format, BlockFormat) and format.traits.decode_ops_per_word >= 12
        is_memory_bound = not is_decode_slow and 2 * format.block_bytes >= format.block_size
        max_register_count = _MAX_OVERLAP_REGISTERS * gpu().registers // 256
        self.should_overlap_loads = tiling.block_n == 1 and register_count <= max_register_count
        should_double_buffer = self.should_overlap_loads and is_memory_bound and gpu().supports_pdl
        can_double_buffer = register_count <= _MAX_DOUBLE_BUFFER_REGISTERS
        self.queue_depth = 2 if should_double_buffer and can_double_buffer else 1
        # With several tokens, prefetch the next item into L2 to keep memory busy during the
        # arithmetic. On an H100, this is the only matmul that an L2 prefetch of weights speeds up.
        self.should_prefetch = tiling.block_n > 1 and gpu().supports_pdl
        self.queue = [
            [
                {byte_offset: Variable(0, u32) for byte_offset in byte_offsets}
                for _ in range(k_tiling.blocks_per_tile)
            ]
            for _ in range(self.queue_depth)
        ]

    def get_item_coordinates(self, item_index: Value) -> tuple[Value, Value]:
        """Return a work item's K tile, and its row tile within the M block."""
        item_index = item_index.to(u32)
        k_tile = (item_index // self.tiling.tiles_per_block).to(i32)
        tile_index = (item_index % self.tiling.tiles_per_block).to(i32)
        return k_tile, tile_index

    def get_routing_weight(self, k_tile: Value, tile_index: Value) -> Value | float:
        if self.routing_weights is None:
            return 1.0
        topk_index = k_tile // self.k_tiles_per_matrix
        return self.output_tile.get_expert_scale(topk_index, tile_index * ROWS_PER_TILE + self.row)

    def fill_queue(self, queue_indices: range) -> None:
        for queue_index in queue_indices:
            self._fetch_item(queue_index)
        if queue_indices.start:
            self._prefetch_next_item()

    def multiply_item(self, x_pointers: Sequence[Pointer]) -> list[Value]:
        """Return the first queued item's dot product with each token, and advance the queue."""
        microkernel = self.k_tiling.microkernel
        blocks = [
            {byte_offset: word.get() for byte_offset, word in block.items()}
            for block in self.queue[0]
        ]
        should_fetch_early = self.should_overlap_loads and self.queue_depth == 1
        if should_fetch_early:
            self._advance_queue()
        accumulators = [as_value(0.0) for _ in x_pointers]
        block_readers = [block_words.__getitem__ for block_words in blocks]
        records = microkernel.decode_weights(self.weight.layout.format, block_readers)
        for i, w in enumerate(records):
            for token_index, x in enumerate(x_pointers):
                record = (x + i * microkernel.record_words).read(microkernel.record_words)
                accumulator = accumulators[token_index]
                accumulators[token_index] = microkernel.accumulate_dot(w, record, accumulator)
        if not should_fetch_early:
            self._advance_queue()
        return accumulators

    def _advance_queue(self) -> None:
        self.item_index += self.group_count
        for item, next_item in pairwise(self.queue):
            for words, next_words in zip(item, next_item):
                for byte_offset, word in words.items():
                    word.set(next_words[byte_offset])
        self._fetch_item(self.queue_depth - 1)
        self._prefetch_next_item()

    def _prefetch_next_item(self) -> None:
        if not self.should_prefetch:
            return
        word_count = self.k_tiling.blocks_per_tile * self.weight.layout.words_per_block
        k_tile, tile_index = self.get_item_coordinates(self.item_index + self.group_count)
        with when((k_tile < self.k_tile_count) & (self.row == 0)):
            tile_pointer = self.output_tile.get_tile_pointer(tile_index * ROWS_PER_TILE)
            get_cuda_target().prefetch_words(tile_pointer + k_tile * word_count, word_count)

    def _fetch_item(self, queue_index: int) -> None:
        """Load an item. Blocks past the row's end are clamped, and their activations are zero."""
        layout = self.weight.layout
        block_words = layout.words_per_block
        item_index = self.item_index + queue_index * self.group_count
        k_tile, tile_index = self.get_item_coordinates(item_index)
        with when(k_tile < self.k_tile_count):
            matrix_index = None
            if self.routing_weights is not None:
                matrix_index = self.expert_ids[k_tile // self.k_tiles_per_matrix]
                k_tile = k_tile % self.k_tiles_per_matrix
            start_block = k_tile * self.k_tiling.blocks_per_tile
            start_row = tile_index * ROWS_PER_TILE
            tile_pointer = self.output_tile.get_tile_pointer(start_row, matrix_index)
            for i, registers in enumerate(self.queue[queue_index]):
                if self.k_tiling.is_ragged:
                    block_index = minimum(start_block + i, self.weight.blocks_per_row - 1)
                    block_pointer = tile_pointer + block_index * block_words
                else:
                    block_pointer = tile_pointer + start_block * block_words + i * block_words
                for row_chunk in layout.chunks:
                    words = layout.read_chunk(block_pointer, row_chunk, self.row)
                    for byte_offset, word in words.items():
                        registers[byte_offset].set(word)
