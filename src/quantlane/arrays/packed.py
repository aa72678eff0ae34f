"""`PackedWeight`, the kernel argument for quantized weights, and the repacking kernels."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any, NamedTuple

from quantlane.formats import Layout
from quantlane.lang import (
    Index,
    Pointer,
    Team,
    Tensor,
    Value,
    grid_position,
    loop,
    minimum,
    pack,
    shuffle,
    target,
    total,
    u8,
    u16,
    u32,
    when,
)

# Maps (row_index, block_index, byte_offset) to a source pointer of the widest valid load type.
_SourceLocator = Callable[[Index, Value, int], Pointer]


class PackedWeight(NamedTuple):
    """A kernel argument. `words` is [matrix, tile, word]: an Array, or a Tensor during tracing."""

    words: Any
    layout: Layout
    row_count: Any
    blocks_per_row: Any
    cache_slots: Any = None  # maps a matrix index to its slot, if `words` is an expert cache

    def get_block_pointer(
        self, matrix_index: Index, tile_index: Index, block_index: Index = 0
    ) -> Pointer:
        if self.cache_slots is not None:
            matrix_index = self.cache_slots.base_pointer.frozen()[matrix_index]
        tile_pointer: Pointer = self.words.at(matrix_index, tile_index)
        return (tile_pointer + block_index * self.layout.words_per_block).frozen(passing=True)

    def get_writable_block_pointer(
        self, matrix_index: Index, tile_index: Index, block_index: Index = 0
    ) -> Pointer:
        block_pointer = self.get_block_pointer(matrix_index, tile_index, block_index)
        return replace(block_pointer, is_readonly=False)


def interleave_rows(source_bytes: Tensor, weight: PackedWeight, tiles_per_workgroup: Value) -> None:
    """Interleave `source_bytes`, of shape [matrix, row, byte], into `weight`.

    The padding rows of the last tile repeat the last row.
    """
    layout = weight.layout
    block_bytes = weight.layout.format.block_bytes
    matrix_index, workgroup_index = grid_position()
    is_aligned = block_bytes % 2 == 0 and all(chunk.offset % 2 == 0 for chunk in layout.chunks)
    load_type = u16 if is_aligned else u8
    start_tile = workgroup_index * tiles_per_workgroup
    end_tile = minimum((workgroup_index + 1) * tiles_per_workgroup, weight.words.shape[1])
    for tile_index in loop(start_tile, end_tile):

        def get_row_pointer(row_index: Index, tile_index: Value = tile_index) -> Pointer:
            return source_bytes.at(
                matrix_index,
                minimum(tile_index * layout.rows_per_tile + row_index, weight.row_count - 1),
            )

        def get_source_pointer(row_index: Index, block_index: Value, byte_offset: int) -> Pointer:
            byte_pointer = get_row_pointer(row_index) + block_index * block_bytes + byte_offset
            return byte_pointer.cast(load_type)

        if target().is_gpu:
            _fill_tile(get_source_pointer, weight, matrix_index, tile_index)
        else:
            row_pointers = [get_row_pointer(row_index) for row_index in range(layout.rows_per_tile)]
            interleave_tile(
                row_pointers,
                layout,
                weight.blocks_per_row,
                weight.get_writable_block_pointer(matrix_index, tile_index),
            )


def interleave_tile(
    row_pointers: Sequence[Pointer], layout: Layout, block_count: Value, tile_pointer: Pointer
) -> None:
    """Interleave the rows at `row_pointers` into one tile, on the CPU."""
    for block_index in loop(block_count):
        block_pointer = tile_pointer + block_index * layout.words_per_block
        chunks = layout.chunks
        while chunks:
            word_count = len(
                list(takewhile(lambda chunk: chunk.nbytes == 4, chunks[: layout.rows_per_tile]))
            )
            chunk_count = 1 << max(word_count.bit_length() - 1, 0)
            first_chunk = chunks[0]
            load_type = layout.get_chunk_pointer(block_pointer, first_chunk).type
            source_pointers = [
                (row_pointer + block_index * layout.format.block_bytes + first_chunk.offset).cast(
                    load_type
                )
                for row_pointer in row_pointers
            ]
            row_vectors = [pointer.load(chunk_count, raw=True) for pointer in source_pointers]
            for chunk, column_vector in zip(chunks, _transpose_vectors(row_vectors)):
                layout.get_chunk_pointer(block_pointer, chunk).store(column_vector)
            chunks = chunks[chunk_count:]


def _transpose_vectors(vectors: list[Value]) -> list[Value]:
    """Transpose row vectors into column vectors, with shuffles."""
    row_count = len(vectors)
    column_count = vectors[0].lanes
    if column_count == 1:
        return [pack(vectors)]
    while len(vectors) > column_count:
        vectors = [shuffle(a, range(2 * a.lanes), b) for a, b in zip(vectors[::2], vectors[1::2])]
    for _ in range(column_count.bit_length() - 1):
        pairs = list(zip(vectors[::2], vectors[1::2]))
        vectors = [
            shuffle(a, range(parity, 2 * row_count, 2), b) for parity in (0, 1) for a, b in pairs
        ]
    return vectors


def repack_weight(source: PackedWeight, weight: PackedWeight) -> None:
    """Convert `source` from the CPU layout to the GPU layout, with one workgroup per tile."""
    source_layout = source.layout
    matrix_index, tile_index = grid_position()
    # `source_blocks_per_block` exceeds 1 only for float formats, whose GPU blocks are larger.
    source_blocks_per_block = weight.layout.format.block_size // source_layout.format.block_size
    chunks_by_offset = {chunk.offset: chunk for chunk in source_layout.chunks}

    def get_source_pointer(row_index: Index, block_index: Value, byte_offset: int) -> Pointer:
        row_index = minimum(
            tile_index * weight.layout.rows_per_tile + row_index, weight.row_count - 1
        )
        block_offset, byte_offset = divmod(byte_offset, source_layout.format.block_bytes)
        block_pointer = source.get_block_pointer(
            matrix_index,
            row_index // source_layout.rows_per_tile,
            block_index * source_blocks_per_block + block_offset,
        )
        return source_layout.get_chunk_pointer(
            block_pointer, chunks_by_offset[byte_offset], row_index % source_layout.rows_per_tile
        )

    _fill_tile(get_source_pointer, weight, matrix_index, tile_index)


def _fill_tile(
    get_source_pointer: _SourceLocator, weight: PackedWeight, matrix_index: Value, tile_index: Value
) -> None:
    """Write one tile on a GPU. Sub-word chunks of several rows are stored as one 32-bit word."""
    layout = weight.layout
    for i in Team().columns(weight.blocks_per_row * layout.rows_per_tile):
        block_index = i // layout.rows_per_tile
        row_index = i % layout.rows_per_tile
        for chunk in layout.chunks:
            destination = layout.get_chunk_pointer(
                weight.get_writable_block_pointer(matrix_index, tile_index, block_index),
                chunk,
                row_index,
            ).cast(u32)
            end_offset = chunk.offset + chunk.nbytes
            if chunk.nbytes >= 4:
                words = [
                    _gather_word(get_source_pointer, [row_index], block_index, offset, offset + 4)
                    for offset in range(chunk.offset, end_offset, 4)
                ]
                destination.write(words)
                continue
            rows_per_word = 4 // chunk.nbytes
            with when(row_index % rows_per_word == 0):
                row_indices = [row_index + i for i in range(rows_per_word)]
                destination.store(
                    _gather_word(
                        get_source_pointer, row_indices, block_index, chunk.offset, end_offset
                    )
                )


def _gather_word(
    get_source_pointer: _SourceLocator,
    row_indices: list[Value],
    block_index: Value,
    start_offset: int,
    end_offset: int,
) -> Value:
    """Pack bytes `start_offset:end_offset` of each row, four in total, into one word."""
    load_bytes = get_source_pointer(row_indices[0], block_index, start_offset).type.nbytes
    pointers = [
        get_source_pointer(row_index, block_index, byte_offset)
        for row_index in row_indices
        for byte_offset in range(start_offset, end_offset, load_bytes)
    ]
    return total([pointer.load() << 8 * load_bytes * i for i, pointer in enumerate(pointers)])
