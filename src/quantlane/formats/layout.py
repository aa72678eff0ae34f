"""The row-interleaved weight layout on a device, in which each lane processes one row.

A matrix is a sequence of tiles of `rows_per_tile` rows, and a tile is a sequence of blocks. The
bytes of a block are split into chunks, and the same chunk of all the tile's rows is stored
contiguously.
"""

from dataclasses import dataclass
from typing import NamedTuple

from quantlane.formats.definition import FieldReader, Format
from quantlane.formats.floats import FloatFormat
from quantlane.lang import Index, Pointer, Target, Value, u8, u16, u32


class RowChunk(NamedTuple):
    offset: int  # byte offset in the block, in file layout
    nbytes: int


@dataclass(frozen=True)
class Layout:
    format: Format
    rows_per_tile: int
    max_load_bytes: int  # size of one lane's widest load

    @staticmethod
    def from_format(format: Format, column_count: int, target: Target) -> "Layout":
        if target.is_gpu and isinstance(format, FloatFormat) and column_count % 32 == 0:
            format = format.blocked_format
        return Layout(format, Layout.get_rows_per_tile(target), 16 if target.is_gpu else 4)

    @staticmethod
    def get_rows_per_tile(target: Target) -> int:
        """Return the tile height. On a GPU, 16 rows align every chunk to 16 bytes."""
        return 16 if target.is_gpu else target.lanes

    @property
    def name(self) -> str:
        return self.format.name

    @property
    def words_per_block(self) -> int:
        """The number of 32-bit words in one block of a tile."""
        return self.rows_per_tile * self.format.block_bytes // 4

    @property
    def chunks(self) -> list[RowChunk]:
        chunks = []
        for _, field_offset, field_bytes in self.format.fields:
            chunk_bytes = min(field_bytes & -field_bytes, self.max_load_bytes)
            chunks += [
                RowChunk(byte_offset, chunk_bytes)
                for byte_offset in range(field_offset, field_offset + field_bytes, chunk_bytes)
            ]
        return chunks

    @property
    def chunks_by_offset(self) -> dict[int, RowChunk]:
        """A mapping from each word's byte offset in the block to the chunk that contains it."""
        return {chunk.offset + i: chunk for chunk in self.chunks for i in range(0, chunk.nbytes, 4)}

    def get_chunk_pointer(
        self, block_pointer: Pointer, chunk: RowChunk, row_index: Index = 0
    ) -> Pointer:
        element_type = {1: u8, 2: u16}.get(chunk.nbytes, u32)
        byte_pointer = block_pointer.cast(u8) + self.rows_per_tile * chunk.offset
        chunk_pointer = byte_pointer.cast(element_type)
        return chunk_pointer + row_index * (chunk.nbytes // element_type.nbytes)

    def read_chunk(
        self, block_pointer: Pointer, chunk: RowChunk, row_index: Index
    ) -> dict[int, Value]:
        """Load one row's `chunk`, and return its words keyed by byte offset in the block."""
        chunk_pointer = self.get_chunk_pointer(block_pointer, chunk, row_index)
        words = chunk_pointer.read(max(chunk.nbytes // 4, 1))
        return {chunk.offset + 4 * i: word for i, word in enumerate(words)}

    def create_field_reader(
        self, block_pointer: Pointer, row_index: "Index | None" = None
    ) -> FieldReader:
        """Return a `FieldReader` for row `row_index`, or, if it is None, for one row per lane."""
        block_pointer = block_pointer.frozen()
        chunks_by_offset = self.chunks_by_offset

        def read_field(byte_offset: int) -> Value:
            chunk = chunks_by_offset[byte_offset]
            if row_index is None:
                return self.get_chunk_pointer(block_pointer, chunk).load(self.rows_per_tile)
            return self.read_chunk(block_pointer, chunk, row_index)[byte_offset]

        return read_field
