"""The kernel argument that maps output rows to weight matrices.

A grouped tile is up to `block_n` output rows that use the same matrix. A position is an index into
the output rows sorted by matrix, so a tile is a contiguous range of positions.
"""

from typing import Any, NamedTuple

from quantlane.lang import Index, Value, as_value, ceil_div, maximum, minimum, select, target


class GroupedTile(NamedTuple):
    matrix_index: Index
    start_position: Value  # see `GroupedTiles.get_output_row`
    row_count: Value  # 0 for a padding tile
    is_skipped: Value | bool = False  # if true, the outputs are zeros and `matrix_index` is 0


class GroupedTiles(NamedTuple):
    """All grouped tiles of a matmul. If no array is set, the rows are in order on matrix 0."""

    output_row_count: Any
    block_n: Any
    table: Any = None  # [tile, 3]: matrix index or -1, start position, row count
    sorted_rows: Any = None  # [position]: the output row. None for the identity order
    ids: Any = None  # [output row]: the matrix index. Replaces `table` if `block_n` is 1
    matrix_count: Any = None
    repeat_count: Any = None  # number of consecutive output rows that read the same row of x
    # If set, the experts `ids` are summed into one output row. See moe/single_token.py.
    routing_weights: Any = None

    @property
    def tile_count(self) -> int:
        if self.table is not None:
            return len(self.table)
        return int(ceil_div(self.output_row_count, self.block_n))

    @property
    def is_identity_order(self) -> bool:
        """Whether position, output row and input row are always equal."""
        return type(self) is GroupedTiles and self.sorted_rows is None and self.repeat_count is None

    def get_tile(self, n_block: Value) -> GroupedTile:
        if self.table is not None:
            index_type = target().index_type
            matrix_index = self.table[n_block, 0].to(index_type)
            start_position = self.table[n_block, 1].to(index_type)
            row_count = self.table[n_block, 2].to(index_type)
            clamped_index = maximum(matrix_index, 0)
            return GroupedTile(clamped_index, start_position, row_count, matrix_index < 0)
        if self.ids is not None and self.routing_weights is None:
            bucket = get_bucket_index(self.ids[n_block], self.matrix_count)
            is_skipped = bucket == self.matrix_count
            return GroupedTile(select(is_skipped, 0, bucket), n_block, as_value(1), is_skipped)
        start_position = n_block * self.block_n
        row_count = minimum(self.block_n, self.output_row_count - start_position)
        return GroupedTile(0, start_position, row_count)

    def get_output_row(self, position: Value) -> Value:
        if self.sorted_rows is None:
            return position
        output_row: Value = self.sorted_rows[position].to(target().index_type)
        return output_row

    def get_input_row(self, output_row: Value) -> Value:
        """Return the row of x that `output_row` reads."""
        return output_row if self.repeat_count is None else output_row // self.repeat_count


class PerHeadTiles(GroupedTiles):
    """Output row i uses matrix `i % matrix_count`. Positions are in head-major order."""

    @property
    def tile_count(self) -> int:
        return int(self.matrix_count * ceil_div(self._token_count, self.block_n))

    def get_tile(self, n_block: Value) -> GroupedTile:
        tiles_per_head = ceil_div(self._token_count, self.block_n)
        head_index = n_block // tiles_per_head
        token_index = n_block % tiles_per_head * self.block_n
        start_position = head_index * self._token_count + token_index
        row_count = minimum(self.block_n, self._token_count - token_index)
        return GroupedTile(head_index, start_position, row_count)

    def get_output_row(self, position: Value) -> Value:
        token_count = self._token_count
        output_row: Value = position % token_count * self.matrix_count + position // token_count
        return output_row

    @property
    def _token_count(self) -> Any:
        return self.output_row_count // self.matrix_count


def get_bucket_index(expert_id: Value, matrix_count: Value) -> Value:
    """Return `expert_id`, or `matrix_count` if the id is out of range."""
    is_valid = (expert_id >= 0) & (expert_id < matrix_count)
    return select(is_valid, expert_id, matrix_count).to(target().index_type)
