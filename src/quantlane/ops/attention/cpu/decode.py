"""CPU decode attention: one token per task, vectorized across keys."""

# `RegisterTile` calls its callbacks immediately, so closures over loop variables are safe.
# ruff: noqa: B023

import math
from collections.abc import Iterator

import numpy as np

from quantlane.lang import (
    Index,
    Pointer,
    Value,
    Variable,
    as_value,
    ceil_div,
    f16,
    f32,
    fold,
    i32,
    lane_numbers,
    loop,
    max_lanes,
    maximum,
    shared,
    sum_lanes,
    when,
)
from quantlane.lang.cpu.targets import get_cpu_target
from quantlane.lang.tiles import RegisterTile, get_max_tile_width
from quantlane.ops.attention.cache import KEYS, PAGE_SIZE, VALUES
from quantlane.ops.attention.params import AttentionParams, QueryTile
from quantlane.ops.attention.preprocess import stage_queries, store_batch_kv, store_tile_kv
from quantlane.ops.attention.softmax import INITIAL_MAX, MIN_EXP_SUM, OnlineSoftmax

_HALVES_PER_CACHE_LINE = 32


def launch_decode(params: AttentionParams) -> None:
    if not params.batch.is_decode:
        store_batch_kv(params)
    params.device.launch(decode_kernel, params.get_grid(params.head_shape.group_size), params)


def decode_kernel(params: AttentionParams) -> None:
    layout = params.cache.layout
    group_size = params.head_shape.group_size
    lane_count = get_cpu_target().lanes
    key_size, value_size = layout.head_sizes
    tile = QueryTile(params, group_size)
    variant = params.variant
    tile.emit_prologue()
    first_page = tile.get_page(tile.kv_range.start).cast(f16)
    key_f16_count = layout.get_nbytes(PAGE_SIZE * key_size) // 2
    for line_offset in loop(0, key_f16_count, _HALVES_PER_CACHE_LINE):
        (first_page + line_offset).prefetch()
    if params.batch.is_decode:
        store_tile_kv(tile)

    queries = shared(f32, group_size * key_size)
    accumulators = shared(f32, group_size * value_size)
    scores = shared(f32, group_size * PAGE_SIZE)
    exp_sums = shared(f32, group_size * lane_count)
    maxima = shared(f32, group_size)
    rescale_factors = shared(f32, group_size)
    stage_queries(tile, group_size, queries)
    for head in loop(group_size):
        maxima[head] = INITIAL_MAX
        exp_sums[head * lane_count] = as_value(0.0, f32.x(lane_count))
    for dim in loop(0, group_size * value_size, 8):
        accumulators[dim] = as_value(0.0, f32.x(8))

    def load_softmax(head: Value) -> OnlineSoftmax:
        return OnlineSoftmax(maxima[head], (exp_sums + head * lane_count).load(lane_count))

    for page_start in _iter_page_starts(tile):
        page = tile.get_page(page_start)
        visible_range = tile.kv_range.intersect_range(page_start, PAGE_SIZE)
        next_page = tile.get_page(page_start + PAGE_SIZE).cast(f16)
        prefetch_pointer = (
            next_page if layout.is_latent else layout.get_base_pointer(page, VALUES).cast(f16)
        )
        keys = layout.load_matrix(page, KEYS)
        matmul_shape = (group_size, key_size, PAGE_SIZE)
        _matmul_accumulate(scores, None, queries, keys, prefetch_pointer, matmul_shape, 0, key_size)
        with when(
            variant.softcap is not None
            or variant.selection is not None
            or ~visible_range.contains_range(page_start, PAGE_SIZE)
        ):
            for i in loop(0, group_size * PAGE_SIZE, lane_count):
                score = (scores + i).load(lane_count)
                page_offsets = lane_numbers(lane_count) + (i % PAGE_SIZE).to(i32)
                score = tile.apply_sparse_mask(
                    0, variant.apply_softcap(score), page_start, page_offsets
                )
                scores[i] = visible_range.mask_score(score, page_offsets + page_start.to(i32))
        for head in loop(group_size):
            softmax = load_softmax(head)
            score_pointers = [
                scores + head * PAGE_SIZE + i for i in range(0, PAGE_SIZE, lane_count)
            ]
            score_vectors = [pointer.load(lane_count) for pointer in score_pointers]
            rescale_factors[head] = softmax.update_max(max_lanes(fold(maximum, score_vectors)))
            probabilities = softmax.compute_probabilities(score_vectors)
            for pointer, probability in zip(score_pointers, probabilities):
                pointer.store(probability)
            running_max = softmax.running_max.get()
            exp_sum = softmax.exp_sum.get()
            maxima[head] = running_max
            exp_sums[head * lane_count] = exp_sum
        values = layout.load_matrix(page, VALUES)
        matmul_shape = (group_size, PAGE_SIZE, value_size)
        page_range = (visible_range.start - page_start, visible_range.stop - page_start)
        _matmul_accumulate(
            accumulators, rescale_factors, scores, values, next_page, matmul_shape, *page_range
        )

    for head in loop(group_size):
        softmax = load_softmax(head)
        output_pointer = tile.get_output_pointer(head)
        exp_sum = maximum(sum_lanes(softmax.exp_sum.get()), MIN_EXP_SUM)
        tile.store_lse(head, softmax, exp_sum)
        inverse_sum = 1.0 / exp_sum
        for dim in loop(0, value_size, 8):
            output_pointer[dim] = (accumulators + head * value_size + dim).load(8) * inverse_sum


def _iter_page_starts(tile: QueryTile) -> Iterator[Value]:
    """Yield the first position of each page in the KV range, skipping fully masked pages."""
    selection = tile.params.variant.selection
    for page_start in loop(
        tile.kv_range.start // PAGE_SIZE * PAGE_SIZE, tile.kv_range.stop, PAGE_SIZE
    ):
        with when(
            selection is None
            or selection.mask_words[tile.get_token_index(0), page_start // PAGE_SIZE] != 0
        ):
            yield page_start


def _matmul_accumulate(
    out: Pointer,
    rescale_factors: Pointer | None,
    lhs: Pointer,
    rhs: Pointer,
    prefetch_pointer: Pointer,
    matmul_shape: tuple[int, int, int],
    start: Index,
    stop: Index,
) -> None:
    """Compute `out = out * rescale_factors + lhs[:, start:stop] @ rhs[start:stop]` for few rows.

    If `rescale_factors` is None, `out` is overwritten. Prefetches of as many elements as `rhs` has,
    starting at `prefetch_pointer`, are distributed evenly over the inner loop.
    """
    row_count, inner_size, column_count = matmul_shape
    lane_count = math.gcd(column_count, get_cpu_target().lanes)
    register_count = get_cpu_target().register_count
    row_groups = np.array_split(
        np.arange(row_count), ceil_div(row_count, (register_count - 4) // 2)
    )
    tile_widths = [
        lane_count * get_max_tile_width(len(row_group), column_count // lane_count, register_count)
        for row_group in row_groups
    ]
    prefetch_stride = ceil_div(
        column_count, sum(column_count // tile_width for tile_width in tile_widths)
    )
    prefetch_offset = Variable(0)
    for row_group, tile_width in zip(row_groups, tile_widths):
        row_start = int(row_group[0])
        for column in loop(0, column_count, tile_width):
            tile_pointer = out + row_start * column_count + column

            def load_initial_value(i: int, j: int) -> Value:
                if rescale_factors is None:
                    return as_value(0.0, f32.x(lane_count))
                pointer = tile_pointer + i * column_count + j * lane_count
                return pointer.load(lane_count) * rescale_factors[row_start + i]

            tile = RegisterTile(len(row_group), tile_width // lane_count, load_initial_value)
            for k in loop(start, stop):
                for line_offset in range(0, prefetch_stride, _HALVES_PER_CACHE_LINE):
                    (prefetch_pointer + prefetch_offset + line_offset).prefetch()
                prefetch_offset += prefetch_stride
                lhs_column = lhs + k + row_start * inner_size
                rhs_row = rhs + k * column_count + column
                tile.add_outer_product(
                    lambda i: lhs_column[i * inner_size],
                    lambda j: (rhs_row + j * lane_count).load(lane_count),
                )
            for i, j, value in tile:
                tile_pointer[i * column_count + j * lane_count] = value
