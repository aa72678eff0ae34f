"""Single-threaded kernels that build the tile table of `GroupedTiles`."""

from quantlane.lang import Index, Tensor, Value, Variable, loop, maximum, minimum, select, target
from quantlane.ops.matmul.grouped_tiles import get_bucket_index


class _TileTableWriter:
    def __init__(self, tile_table: Tensor, block_n: Value) -> None:
        self.table = tile_table
        self.block_n = block_n
        self.entry_count = Variable(0)

    def add_group(self, matrix_index: Index, start: Index, stop: Index) -> None:
        for tile_start in loop(start, stop, self.block_n):
            row_count = minimum(self.block_n, stop - tile_start)
            self._write_entry(self.entry_count, matrix_index, tile_start, row_count)
            self.entry_count += 1

    def pad_table(self) -> None:
        for padding_row in loop(self.entry_count, self.table.shape[0]):
            self._write_entry(padding_row, 0, 0, 0)

    def _write_entry(self, row: Index, *entry: Index) -> None:
        for i, value in enumerate(entry):
            self.table[row, i] = value


def build_group_table(
    offsets: Tensor, tile_table: Tensor, output_row_count: Value, block_n: Value
) -> None:
    """Build the tile table from group `offsets`. Rows outside every group are marked as skipped.

    Offsets on a GPU are not validated, so they are clamped to be non-decreasing and in range.
    """
    writer = _TileTableWriter(tile_table, block_n)
    start = Variable(0)
    matrix_count = offsets.shape[0] - 1
    for offset_index in loop(matrix_count + 1):
        clamped_offset = minimum(maximum(offsets[offset_index], start), output_row_count)
        stop = clamped_offset.to(target().index_type)
        writer.add_group(offset_index - 1, start, stop)
        start.set(stop)
    writer.add_group(-1, start, output_row_count)
    writer.pad_table()


def sort_by_expert(
    ids: Tensor, tile_table: Tensor, sorted_rows: Tensor, cursors: Tensor, block_n: Value
) -> None:
    """Counting-sort the output rows by matrix, skipped rows last, and build the tile table."""
    matrix_count = cursors.shape[0] - 1
    for bucket in loop(matrix_count + 1):
        cursors[bucket] = 0
    for output_row in loop(ids.shape[0]):
        cursors[get_bucket_index(ids[output_row], matrix_count)] += 1
    writer = _TileTableWriter(tile_table, block_n)
    start = Variable(0)
    for bucket in loop(matrix_count + 1):
        stop = start + cursors[bucket]
        writer.add_group(select(bucket < matrix_count, bucket, -1), start, stop)
        cursors[bucket] = start
        start.set(stop)
    writer.pad_table()
    for output_row in loop(ids.shape[0]):
        bucket = get_bucket_index(ids[output_row], matrix_count)
        sorted_rows[cursors[bucket]] = output_row
        cursors[bucket] += 1
