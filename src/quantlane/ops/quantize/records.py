"""Per-block search results, and the kernels that transpose the input and pack the output."""

from quantlane.formats.encoding import BlockEncoder, QuantizedBlock
from quantlane.formats.levels import Codebook
from quantlane.lang import (
    Index,
    Target,
    Tensor,
    Value,
    as_value,
    f32,
    grid_position,
    loop,
    minimum,
    pack,
    target,
    total,
    u32,
    workgroup,
)

NOT_FINITE = 1
TOO_LARGE = 2
_HEADER_WORDS = 3  # scale, minimum and error code


def get_rows_per_tile(target: Target) -> int:
    return min(64, target.max_threads) if target.is_gpu else target.lanes


def _get_thread_row_offset() -> Index:
    """Return the index, within the tile, of this thread's first row."""
    return workgroup(get_rows_per_tile(target())) if target().is_gpu else 0


def _get_thread_rows(tile_index: Value) -> list[Value]:
    return [
        tile_index * get_rows_per_tile(target()) + _get_thread_row_offset() + lane
        for lane in range(target().lanes)
    ]


class TileView:
    """A view of a tensor's last two axes, [item, row of the tile], for this thread's rows."""

    def __init__(self, tensor: Tensor, *index: Index) -> None:
        self._row_count = get_rows_per_tile(target())
        self._base_pointer = tensor.at(*index) + _get_thread_row_offset()

    def __getitem__(self, item_index: Index) -> Value:
        return (self._base_pointer + item_index * self._row_count).load(target().lanes)

    def __setitem__(self, item_index: Index, value: Value) -> None:
        dtype = self._base_pointer.type
        (self._base_pointer + item_index * self._row_count).store(
            as_value(value.bitcast(dtype), dtype.x(target().lanes))
        )


class BlockRecord:
    """One block's search results: a header, two words per sub-block, and one code per weight.

    The `column` parameters are relative to the start of the block.
    """

    def __init__(
        self, records: Tensor, tile_index: Value, block_index: Value, encoder: BlockEncoder
    ) -> None:
        self._words = TileView(records, tile_index, block_index)
        self._encoder = encoder
        self._codes_offset = self.get_word_count(encoder) - encoder.format.block_size

    @staticmethod
    def get_word_count(encoder: BlockEncoder) -> int:
        block_size = encoder.format.block_size
        return _HEADER_WORDS + 2 * block_size // encoder.sub_block_size + block_size

    def store_header(self, *header_words: Value) -> None:
        for i, word in enumerate(header_words):
            self._words[i] = word

    def store_sub_block(self, column: Value, *parameters: Value) -> None:
        """Store two words: the fitted float parameters, later replaced by their integer indices."""
        for i, word in enumerate(parameters):
            self._words[_HEADER_WORDS + column // self._encoder.sub_block_size * 2 + i] = word

    def load_sub_block(self, column: Value) -> list[Value]:
        word_offset = _HEADER_WORDS + column // self._encoder.sub_block_size * 2
        return [self._words[word_offset + i].bitcast(f32) for i in range(2)]

    def store_code(self, column: Value, code: Value) -> None:
        self._words[self._codes_offset + column] = code

    def load_parameters(self) -> tuple[QuantizedBlock, Value]:
        """Return the block's quantization parameters and its error code, which is 0 on success."""
        d, dmin, error_code, *payload_words = (
            self._words[i] for i in range(self.get_word_count(self._encoder))
        )
        sub_block_words = payload_words[: self._codes_offset - _HEADER_WORDS]
        codes = payload_words[self._codes_offset - _HEADER_WORDS :]
        block_parameters = QuantizedBlock(
            d, dmin, sub_block_words[::2], sub_block_words[1::2], codes
        )
        if isinstance(codebook := self._encoder.levels, Codebook):
            indices = [code >> 1 for code in codes[:: codebook.entry_size]]
            signs = [signed_code & 1 for signed_code in codes]
            block_parameters = block_parameters._replace(codes=indices, signs=signs)
        return block_parameters, error_code


def transpose_to_tiles(rows: Tensor, tiles: Tensor, columns_per_task: Value) -> None:
    """Copy `columns_per_task` columns of one tile. Padding rows repeat the last row."""
    tile_index, task_index = grid_position()
    row_pointers = [
        rows.at(minimum(row, rows.shape[0] - 1)) for row in _get_thread_rows(tile_index)
    ]
    start_column = task_index * columns_per_task
    stop_column = minimum((task_index + 1) * columns_per_task, rows.shape[1])
    for column in loop(start_column, stop_column):
        values = pack([row_pointer[column] for row_pointer in row_pointers])
        TileView(tiles, tile_index)[column] = values


def pack_blocks(
    records: Tensor, out: Tensor, blocks_per_task: Value, encoder: BlockEncoder
) -> None:
    """Pack `blocks_per_task` blocks of one tile. Larger tasks avoid false sharing on CPUs."""
    tile_index, task_index = grid_position()
    start_block = task_index * blocks_per_task
    stop_block = minimum((task_index + 1) * blocks_per_task, out.shape[1])
    for block_index in loop(start_block, stop_block):
        _pack_block(records, out, tile_index, block_index, encoder)


def _pack_block(
    records: Tensor, out: Tensor, tile_index: Value, block_index: Value, encoder: BlockEncoder
) -> None:
    """Write a block's bytes, followed by its error code, to out[row, block, word]."""
    record = BlockRecord(records, tile_index, block_index, encoder)
    block_parameters, error_code = record.load_parameters()
    words: list[list[Value]] = [[] for _ in range(0, encoder.format.block_bytes + 4, 4)]
    for byte_offset, field_bits in encoder.encode_fields(block_parameters).items():
        word_index = byte_offset // 4
        shift = 8 * (byte_offset % 4)
        words[word_index].append(field_bits << shift)
        if shift:
            words[word_index + 1].append(field_bits >> 32 - shift)
    words[-1] = [error_code]
    row_pointers = [out.at(row, block_index) for row in _get_thread_rows(tile_index)]
    for i, packed_word in enumerate(total(word_terms).bitcast(u32) for word_terms in words):
        for lane, row_pointer in enumerate(row_pointers):
            row_pointer[i] = packed_word[lane]
