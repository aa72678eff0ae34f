"""Dequantization kernels for CPUs and GPUs."""

from quantlane.arrays import Array, QuantizedTensor
from quantlane.arrays.packed import PackedWeight
from quantlane.lang import (
    Index,
    Tensor,
    Value,
    f32,
    grid_position,
    loop,
    maximum,
    minimum,
    select,
    shared,
    shuffle,
    target,
    when,
    workgroup,
)

_THREAD_COUNT = 64


def dequantize_weight(w: QuantizedTensor, out: Array) -> None:
    """Dequantize all of `w` into out[matrix, row, column]."""
    for start_row, weight_slice in w.bindable_parts():
        out_rows = out[:, start_row : start_row + weight_slice.packed.row_count]
        w.device.launch(
            dequantize_tiles, weight_slice.words.shape[:2], weight_slice.packed, out_rows
        )


def dequantize_rows(ids: Array, w: QuantizedTensor, out: Array, scale: float = 1.0) -> None:
    """Compute out[i] = scale * w[ids[i]]. An out-of-range id produces a row of zeros."""
    for start_row, weight_slice in w.bindable_parts():
        w.device.launch(
            get_rows, (ids.size,), ids, weight_slice.packed, out, scale, start_row, w.shape[0]
        )


def dequantize_tiles(weight: PackedWeight, out: Tensor) -> None:
    layout = weight.layout
    format = weight.layout.format
    matrix_index, tile_index = grid_position()
    if target().is_gpu:
        thread_id = workgroup(_THREAD_COUNT)
        for i in loop(thread_id, weight.blocks_per_row * layout.rows_per_tile, _THREAD_COUNT):
            block_index = i // layout.rows_per_tile
            lane = i % layout.rows_per_tile
            row = tile_index * layout.rows_per_tile + lane
            with when(row < weight.row_count):
                block_pointer = weight.get_block_pointer(matrix_index, tile_index, block_index)
                values = format.decode_weights(layout.create_field_reader(block_pointer, lane))
                _store_row(out, (matrix_index, row), block_index * format.block_size, list(values))
        return
    for block_index in loop(weight.blocks_per_row):
        block_pointer = weight.get_block_pointer(matrix_index, tile_index, block_index)
        values = format.decode_weights(layout.create_field_reader(block_pointer))
        column_count = min(layout.rows_per_tile, format.block_size)
        for start_column in range(0, format.block_size, column_count):
            row_vectors = _transpose_vectors([next(values) for _ in range(column_count)])
            # Padding rows are clamped to the last row. Reverse order stores the real row last.
            for row_index, vector in reversed(list(enumerate(row_vectors))):
                row = minimum(tile_index * layout.rows_per_tile + row_index, weight.row_count - 1)
                out.store(
                    matrix_index, row, block_index * format.block_size + start_column, value=vector
                )


def get_rows(
    ids: Tensor, weight: PackedWeight, out: Tensor, scale: Value, start_row: Value, row_count: Value
) -> None:
    """Dequantize row `ids[i]` if it is in `weight`, a slice at `start_row` of `row_count` rows."""
    layout = weight.layout
    format = weight.layout.format
    (i,) = grid_position()
    is_valid = (ids[i] >= 0) & (ids[i] < row_count)
    row = select(is_valid, ids[i], 0).to(target().index_type) - start_row
    tile_index = maximum(row, 0) // layout.rows_per_tile
    lane = maximum(row, 0) % layout.rows_per_tile
    with when((row >= 0) & (row < weight.row_count)):
        if target().is_gpu:
            for block_index in loop(workgroup(_THREAD_COUNT), weight.blocks_per_row, _THREAD_COUNT):
                block_pointer = weight.get_block_pointer(0, tile_index, block_index)
                values = format.decode_weights(layout.create_field_reader(block_pointer, lane))
                scaled_values = [select(is_valid, value * scale, 0.0) for value in values]
                _store_row(out, (i,), block_index * format.block_size, scaled_values)
            return
        # Decode the whole tile, as a matmul does, and then extract the requested lane.
        decoded_tile = shared(f32, format.block_size * layout.rows_per_tile)
        for block_index in loop(weight.blocks_per_row):
            block_pointer = weight.get_block_pointer(0, tile_index, block_index)
            values = format.decode_weights(layout.create_field_reader(block_pointer))
            for k, column in enumerate(values):
                decoded_tile[k * layout.rows_per_tile] = column
            for j in loop(format.block_size):
                value = decoded_tile[j * layout.rows_per_tile + lane] * scale
                out[i, block_index * format.block_size + j] = select(is_valid, value, 0.0)


def _store_row(
    out: Tensor, row_indices: tuple[Index, ...], column: Value, values: list[Value]
) -> None:
    if out.aligned:
        out.at(*row_indices, column).write(values)
    else:
        for k, value in enumerate(values):
            out[(*row_indices, column + k)] = value


def _transpose_vectors(columns: list[Value]) -> list[Value]:
    """Transpose column vectors into row vectors, in log2(lanes) stages of perfect shuffles."""
    lane_count = columns[0].lanes
    if len(columns) == 1:
        return [columns[0][lane] for lane in range(lane_count)]
    interleave_indices = [i // 2 + i % 2 * lane_count for i in range(2 * lane_count)]
    shuffle_masks = interleave_indices[:lane_count], interleave_indices[lane_count:]
    for _ in range(lane_count.bit_length() - 1):
        pairs = zip(columns, columns[lane_count // 2 :])
        columns = [shuffle(a, mask, b) for a, b in pairs for mask in shuffle_masks]
    return columns
