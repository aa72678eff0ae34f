"""CPU attention for short sequences that need no KV cache, as in embedding models.

A task processes one head of one entire sequence, vectorized across queries. Keys are kept in
scratch memory, and values are read directly from `params.v`.
"""

# `RegisterTile` calls its callbacks immediately, so closures over loop variables are safe.
# ruff: noqa: B023

import math

from quantlane.lang import (
    Variable,
    as_value,
    f32,
    grid_position,
    i32,
    loop,
    maximum,
    minimum,
    shared,
)
from quantlane.lang.cpu.targets import get_cpu_target
from quantlane.lang.tiles import RegisterTile, get_max_tile_width, load_transposed
from quantlane.ops.attention.cache import PAGE_SIZE
from quantlane.ops.attention.params import AttentionParams
from quantlane.ops.attention.preprocess import HeadPreprocessor
from quantlane.ops.attention.softmax import INITIAL_MAX, OnlineSoftmax
from quantlane.ops.attention.thread_group import HeadThreadGroup
from quantlane.ops.attention.variant import KVRange

MAX_SHORT_PAGE_COUNT = 4
_KEYS_PER_TILE = 8  # rows of the score register tile
_QUERIES_PER_TILE = 4  # rows of the output register tile


def is_supported(params: AttentionParams) -> bool:
    """Return whether this kernel supports `params`. The kernel writes no LSE for a merge step."""
    return (
        params.cache.is_scratch
        and len(params.cache.page_table) <= MAX_SHORT_PAGE_COUNT
        and max(params.cache.layout.head_sizes) <= 256
        and params.k is not None
        and not (params.latent or params.variant.selection)
        and not (params.norms and params.norms.normalize_values)
    )


def launch_short_attention(params: AttentionParams) -> None:
    params.device.launch(
        short_attention_kernel, (len(params.batch.sequences), params.q.shape[1]), params
    )


def short_attention_kernel(params: AttentionParams) -> None:
    sequence_index, head = grid_position()
    key_size, value_size = params.cache.layout.head_sizes
    sequence = params.batch.get_sequence(sequence_index)
    kv_head = head // params.head_shape.group_size
    preprocessor = HeadPreprocessor(params, HeadThreadGroup())
    lane_count = max(get_cpu_target().lanes, 8)
    max_key_count = MAX_SHORT_PAGE_COUNT * PAGE_SIZE + _KEYS_PER_TILE
    keys = shared(f32, max_key_count * key_size)
    transpose_buffer = shared(f32, 8 * key_size)
    queries = shared(f32, lane_count * key_size)
    scores = shared(f32, max_key_count * lane_count)
    inverse_sums = shared(f32, lane_count)
    kv_starts = shared(i32, lane_count)
    kv_stops = shared(i32, lane_count)
    for position in loop(sequence.query_length):
        preprocessor.prepare_key(
            sequence.query_start + position, position, kv_head, keys + position * key_size
        )
    for dim in loop(0, _KEYS_PER_TILE * key_size, 8):
        keys[sequence.query_length * key_size + dim] = as_value(0.0, f32.x(8))

    for query_start in loop(0, sequence.query_length, lane_count):
        for lane in loop(0, lane_count, 8):
            for query_offset in loop(8):
                position = minimum(query_start + lane + query_offset, sequence.query_length - 1)
                preprocessor.prepare_query(
                    sequence.query_start + position,
                    position,
                    head,
                    transpose_buffer + query_offset * key_size,
                )
                query_range = params.variant.get_kv_range(sequence, position)
                kv_starts[lane + query_offset] = query_range.start
                kv_stops[lane + query_offset] = query_range.stop
            for dim in loop(0, key_size, 8):
                for i, value in enumerate(load_transposed(transpose_buffer + dim, key_size)):
                    (queries + dim * lane_count + lane)[i * lane_count] = value

        key_start, key_stop = (
            bound.to(get_cpu_target().index_type)
            for bound in (kv_starts[0], kv_stops[lane_count - 1])
        )
        kv_range = KVRange(kv_starts.load(lane_count), kv_stops.load(lane_count))
        running_max = Variable(INITIAL_MAX, f32.x(lane_count))
        for key_index in loop(key_start, key_stop, _KEYS_PER_TILE):
            tile = RegisterTile.zeros(_KEYS_PER_TILE, 1, lane_count)
            for dim in loop(key_size):
                row = keys + key_index * key_size + dim
                tile.add_outer_product(
                    lambda i: row[i * key_size],
                    lambda j: (queries + dim * lane_count).load(lane_count),
                )
            for i, _, score in tile:
                score = kv_range.mask_score(
                    params.variant.apply_softcap(score), (key_index + i).to(i32)
                )
                (scores + key_index * lane_count)[i * lane_count] = score
                running_max.set(maximum(running_max, score))
        softmax = OnlineSoftmax(running_max.get(), as_value(0.0, f32.x(lane_count)))
        for key_index in loop(key_start, key_stop):
            [scores[key_index * lane_count]] = softmax.compute_probabilities(
                [(scores + key_index * lane_count).load(lane_count)]
            )
        inverse_sums[0] = 1.0 / softmax.exp_sum.get()

        vector_width = math.gcd(value_size, lane_count)
        query_count = minimum(sequence.query_length - query_start, lane_count)
        vector_count = get_max_tile_width(
            _QUERIES_PER_TILE,
            value_size // vector_width,
            get_cpu_target().register_count * get_cpu_target().lanes // lane_count,
        )
        for row_start in loop(0, query_count, _QUERIES_PER_TILE):
            for dim in loop(0, value_size, vector_count * vector_width):
                tile = RegisterTile.zeros(_QUERIES_PER_TILE, vector_count, vector_width)
                for key_index in loop(key_start, key_stop):
                    probabilities = scores + key_index * lane_count + row_start
                    row = params.v.at(sequence.query_start + key_index, kv_head, dim)
                    tile.add_outer_product(
                        lambda i: probabilities[i],
                        lambda j: (row + j * vector_width).load(vector_width),
                    )
                for i, j, value in tile:  # padding queries duplicate the last query
                    token_index = sequence.query_start + minimum(
                        query_start + row_start + i, sequence.query_length - 1
                    )
                    params.outputs.at(0, token_index, head, dim)[j * vector_width] = (
                        value * inverse_sums[row_start + i]
                    )
