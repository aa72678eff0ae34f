"""Qwen 4's sparse-attention indexer, which selects the token groups that a query attends to.

A group of consecutive tokens has one small key, the mean of its tokens' keys. A group's score is
the sum of relu(q . key) over the indexer heads. The `top_k` groups are selected, with ties broken
by the lower index, along with the last, incomplete group. A cache page is f32 [head_size, groups].
"""

import math
from typing import Any, NamedTuple

import numpy as np

from quantlane.arrays import Array, empty
from quantlane.lang import (
    Pointer,
    Team,
    Tensor,
    Value,
    Variable,
    as_value,
    ceil_div,
    f32,
    fma,
    grid_position,
    i32,
    lane_numbers,
    loop,
    maximum,
    minimum,
    select,
    sqrt,
    total,
    when,
)
from quantlane.ops.attention.cache import PAGE_SIZE, KVCache
from quantlane.ops.attention.params import HeadNorms, RopeCache
from quantlane.ops.attention.variant import Selection
from quantlane.ops.batch import Batch

_GROUPS_PER_BLOCK = 1024  # groups scored by one workgroup
_GROUP_INDEX_BITS = 24


class _IndexerParams(NamedTuple):
    batch: Batch
    cache: KVCache
    rope: RopeCache  # NeoX-style
    norms: HeadNorms
    top_k: Any  # number of groups to select


def select_groups(
    q: Array,
    pooled_keys: Array,
    batch: Batch,
    cache: KVCache,
    rope: RopeCache,
    norms: HeadNorms,
    *,
    compression_ratio: int,
    top_k: int,
) -> Selection:
    """Cache the keys of completed groups and return each token's block-sparse mask.

    `q` is [tokens, heads, head_size]. `pooled_keys` is [tokens, 1, head_size], and holds the mean
    of the last `compression_ratio` keys at each token.
    """
    device = q.device
    token_count, head_count, _ = q.shape
    page_count = len(cache.page_table)
    params = _IndexerParams(batch, cache, rope, norms, top_k)
    queries = empty(q.shape, np.float32, device)
    scores = empty((token_count, page_count * PAGE_SIZE // compression_ratio), np.float32, device)
    mask_words = empty((token_count, page_count), np.int32, device)
    device.launch(
        norm_rope_kernel,
        (token_count, 1),
        params,
        pooled_keys,
        None,
        compression_ratio=compression_ratio,
    )
    device.launch(
        norm_rope_kernel,
        (token_count, head_count),
        params,
        q,
        queries,
        compression_ratio=compression_ratio,
    )
    grid = token_count, ceil_div(scores.shape[1], _GROUPS_PER_BLOCK)
    device.launch(
        score_groups_kernel,
        grid,
        params,
        queries,
        scores,
        compression_ratio=compression_ratio,
        head_count=head_count,
    )
    device.launch(
        select_top_k_kernel,
        (token_count,),
        params,
        scores,
        mask_words,
        compression_ratio=compression_ratio,
    )
    return Selection(mask_words, compression_ratio.bit_length() - 1)


def norm_rope_kernel(
    params: _IndexerParams, x: Tensor, queries: Tensor | None, *, compression_ratio: int
) -> None:
    """Apply RMS norm and RoPE to a query, or to a group's key if `queries` is None.

    A key is computed at the group's last token and rotated by the position of its first token.
    """
    thread_group = Team()
    token_index, head = grid_position()
    head_size = x.shape[2]
    sequence = params.batch.get_token_sequence(token_index)
    cos_sin_cache = params.rope.cos_sin_cache
    is_key = queries is None
    position = sequence.get_position(token_index)
    rotary_pair_count = cos_sin_cache.shape[2]
    with when(
        sequence.contains_token(token_index)
        & ((position + 1) % compression_ratio == 0 if is_key else True)
    ):
        position = position - is_key * (compression_ratio - 1)
        sum_of_squares = Variable(0.0)
        for dim in loop(head_size, unroll=8):
            sum_of_squares.set(
                fma(x[token_index, head, dim], x[token_index, head, dim], sum_of_squares)
            )
        inverse_rms = 1.0 / sqrt(sum_of_squares / head_size + params.norms.eps)
        for dim in loop(thread_group.thread_id, head_size, thread_group.thread_count):
            paired_dim = select(
                dim < rotary_pair_count, dim + rotary_pair_count, dim % rotary_pair_count
            )
            element, paired_element = (
                x[token_index, head, i] * params.norms.weights[int(is_key), i]
                for i in (dim, paired_dim)
            )
            cos = cos_sin_cache[position, 0, dim % rotary_pair_count]
            sin = cos_sin_cache[position, 1, dim % rotary_pair_count]
            value = select(
                dim < 2 * rotary_pair_count,
                element * cos + paired_element * select(dim < rotary_pair_count, -sin, sin),
                element,
            )
            value = value * inverse_rms
            if queries is None:
                group = position // compression_ratio
                key = _get_key_pointer(params, token_index, group, compression_ratio)
                key[dim * (PAGE_SIZE // compression_ratio)] = value
            else:
                queries[token_index, head, dim] = value


def _get_key_pointer(
    params: _IndexerParams, token_index: Value, group: Value, compression_ratio: int
) -> Pointer:
    page = params.cache.get_page(
        params.batch.get_token_sequence(token_index), group * compression_ratio, as_value(0)
    )
    return page.cast(f32) + group % (PAGE_SIZE // compression_ratio)


def _count_candidate_groups(
    params: _IndexerParams, token_index: Value, compression_ratio: int
) -> Value:
    """Return the number of complete groups, or 0 if that number is at most `top_k`."""
    sequence = params.batch.get_token_sequence(token_index)
    complete_group_count = (sequence.get_position(token_index) + 1) // compression_ratio
    return select(
        sequence.contains_token(token_index) & (complete_group_count > params.top_k),
        complete_group_count,
        0,
    )


def score_groups_kernel(
    params: _IndexerParams,
    queries: Tensor,
    scores: Tensor,
    *,
    compression_ratio: int,
    head_count: int,
) -> None:
    thread_group = Team(256)
    token_index, block_index = grid_position()
    groups_per_page = PAGE_SIZE // compression_ratio
    thread_group.lanes = math.gcd(thread_group.lanes, groups_per_page)
    stop = minimum(
        (block_index + 1) * _GROUPS_PER_BLOCK,
        _count_candidate_groups(params, token_index, compression_ratio),
    )
    for group in thread_group.columns(block_index * _GROUPS_PER_BLOCK, stop):
        keys = _get_key_pointer(params, token_index, group, compression_ratio)
        accumulators = [thread_group.variable() for _ in range(head_count)]
        for dim in loop(queries.shape[2], unroll=8):
            key = (keys + dim * groups_per_page).load(thread_group.lanes)
            for head, accumulator in enumerate(accumulators):
                accumulator.set(fma(key, queries[token_index, head, dim], accumulator))
        # abs() turns -0.0 into 0.0, because the top-k kernel compares bit patterns.
        scores[token_index, group] = abs(
            total([maximum(accumulator, 0.0) for accumulator in accumulators])
        )


def select_top_k_kernel(
    params: _IndexerParams, scores: Tensor, mask_words: Tensor, *, compression_ratio: int
) -> None:
    """Write the mask of the `top_k` highest-scoring groups.

    A bitwise binary search finds the highest (score, inverted group index) threshold that at least
    `top_k` groups reach.
    """
    thread_group = Team(256)
    (token_index,) = grid_position()
    groups_per_page = PAGE_SIZE // compression_ratio
    group_count = _count_candidate_groups(params, token_index, compression_ratio)
    score_threshold = Variable(0, i32)
    index_threshold = Variable(0, i32)

    def is_above_threshold(
        score: Value, group: Value, score_threshold: Value, index_threshold: Value
    ) -> Value:
        bits = score.bitcast(i32)  # non-negative floats have the same order as their bits
        return (bits > score_threshold) | (
            (bits == score_threshold) & ((1 << _GROUP_INDEX_BITS) - 1 - group >= index_threshold)
        )

    for step in loop(31 + _GROUP_INDEX_BITS):
        bit_index = select(step < 31, 30 - step, 30 + _GROUP_INDEX_BITS - step)
        bit = as_value(1, i32) << bit_index.to(i32)
        candidate_threshold = (
            score_threshold | select(step < 31, bit, 0),
            index_threshold | select(step < 31, 0, bit),
        )
        selected_count = thread_group.variable(0, i32)
        for group_start in thread_group.columns(group_count):
            group = lane_numbers(thread_group.lanes) + group_start.to(i32)
            is_candidate = is_above_threshold(
                thread_group.load(scores, token_index, group_start), group, *candidate_threshold
            )
            selected_count += select(
                is_candidate & (group < group_count.to(i32)), as_value(1, i32), 0
            )
        has_top_k = thread_group.sum(selected_count.get()) >= params.top_k
        score_threshold.set(select(has_top_k, candidate_threshold[0], score_threshold))
        index_threshold.set(select(has_top_k, candidate_threshold[1], index_threshold))
    last_page = minimum(
        params.batch.get_token_sequence(token_index).get_position(token_index) // PAGE_SIZE,
        mask_words.shape[1] - 1,
    )
    for page in loop(thread_group.thread_id, last_page + 1, thread_group.thread_count):
        word = Variable(0, i32)
        for i in loop(groups_per_page):
            group = page * groups_per_page + i
            is_selected = (group >= group_count) | is_above_threshold(
                scores[token_index, group], group.to(i32), score_threshold, index_threshold
            )
            word.set(word | select(is_selected, as_value(1, i32), 0) << i.to(i32))
        mask_words[token_index, page] = word.get()
