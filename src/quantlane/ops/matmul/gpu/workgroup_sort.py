"""Workgroup-parallel versions of the kernels in `sorting.py`.

A bucket is the range of positions of one matrix. The order of rows within a bucket is
nondeterministic, which does not affect results, since each row is computed independently.
"""

from collections.abc import Callable

from quantlane.lang import (
    Pointer,
    Target,
    Team,
    Tensor,
    Value,
    Variable,
    barrier,
    ceil_div,
    i32,
    loop,
    maximum,
    minimum,
    select,
    shared,
    when,
)
from quantlane.ops.matmul.grouped_tiles import get_bucket_index


def get_counter_capacity(matrix_count: int, target: Target) -> int | None:
    """Return the kernels' `capacity` argument, or None if it exceeds shared memory.

    `capacity` is rounded up to a power of two, so that few kernel variants are compiled.
    """
    capacity = max(1 << (matrix_count + 2).bit_length(), 1024)
    return capacity if 8 * capacity <= target.shared_bytes else None


def _write_tile_table(
    thread_group: Team,
    tile_table: Tensor,
    bucket_sizes: Pointer,
    bucket_count: Value,
    block_n: int,
    assign_bucket: Callable[[Value, Value], Value],
) -> None:
    """Write each bucket's tiles. `assign_bucket(bucket, start)` returns its matrix index."""
    barrier()
    for bucket in thread_group.columns(bucket_count):
        start = Variable(0)
        row = Variable(0)
        for previous_bucket in loop(bucket, unroll=8):
            bucket_size = bucket_sizes[previous_bucket]
            start += bucket_size
            row += ceil_div(bucket_size, block_n)
        matrix_index = assign_bucket(bucket, start.get())
        stop = start + bucket_sizes[bucket]
        for tile_start in loop(start, stop, block_n):
            entry = (matrix_index, tile_start, minimum(block_n, stop - tile_start))
            for i, value in enumerate(entry):
                tile_table[row, i] = value
            row += 1
        with when(bucket == bucket_count - 1):
            bucket_sizes[bucket_count] = row
    barrier()
    for padding_row in thread_group.columns(bucket_sizes[bucket_count], tile_table.shape[0]):
        for i in range(3):
            tile_table[padding_row, i] = 0


def build_group_table(
    offsets: Tensor, tile_table: Tensor, output_row_count: Value, *, block_n: int, capacity: int
) -> None:
    """Build the tile table from `offsets`. The first and last buckets hold rows in no group."""
    thread_group = Team(256)
    offset_count = offsets.shape[0]
    bounds = shared(i32, capacity)
    bucket_sizes = shared(i32, capacity)
    for i in thread_group.columns(offset_count + 1):
        raw_offset = offsets[minimum(i, offset_count - 1)]
        offset = minimum(maximum(raw_offset, 0), output_row_count).to(i32)
        bounds[i] = select(i < offset_count, offset, output_row_count)
    barrier()
    for bucket in thread_group.columns(offset_count + 1):
        start = Variable(0)
        for previous_bucket in loop(bucket, unroll=8):
            start.set(maximum(start, bounds[previous_bucket]))
        bucket_sizes[bucket] = maximum(bounds[bucket] - start, 0)

    def assign_bucket(bucket: Value, start: Value) -> Value:
        return select(bucket < offset_count, bucket - 1, -1)

    bucket_count = offset_count + 1
    _write_tile_table(thread_group, tile_table, bucket_sizes, bucket_count, block_n, assign_bucket)


def sort_by_expert(
    ids: Tensor,
    tile_table: Tensor,
    sorted_rows: Tensor,
    matrix_count: Value,
    *,
    block_n: int,
    capacity: int,
) -> None:
    thread_group = Team(1024)
    bucket_sizes = shared(i32, capacity)
    cursors = shared(i32, capacity)
    row_range = (thread_group.thread_id, ids.shape[0], thread_group.thread_count)

    def assign_bucket(bucket: Value, start: Value) -> Value:
        cursors[bucket] = start
        return select(bucket < matrix_count, bucket, -1)

    for bucket in thread_group.columns(matrix_count + 1):
        bucket_sizes[bucket] = 0
    barrier()
    for output_row in loop(*row_range, unroll=4):
        (bucket_sizes + get_bucket_index(ids[output_row], matrix_count)).atomic_add(1)
    _write_tile_table(
        thread_group, tile_table, bucket_sizes, matrix_count + 1, block_n, assign_bucket
    )
    for output_row in loop(*row_range, unroll=4):
        cursor = cursors + get_bucket_index(ids[output_row], matrix_count)
        sorted_rows[cursor.atomic_add(1)] = output_row
