"""Preprocessing of new tokens: QK norm, RoPE, the Hadamard transform and KV cache stores."""

import math
from collections.abc import Iterable

import numpy as np

from quantlane.arrays import Array, empty
from quantlane.lang import (
    Index,
    Pointer,
    Tensor,
    Value,
    as_value,
    ceil_div,
    grid_position,
    loop,
    minimum,
    otherwise,
    select,
    sqrt,
    target,
    when,
    workgroup,
)
from quantlane.ops.attention.cache import KEYS, PAGE_SIZE, VALUES
from quantlane.ops.attention.params import AttentionParams, QueryTile
from quantlane.ops.attention.thread_group import HeadThreadGroup, load_deinterleaved

_CPU_TOKENS_PER_TASK = 32  # one cache line of f16 keys


class HeadPreprocessor:
    """Preprocesses one head per thread group.

    The methods contain barriers, so every thread of the workgroup must call them.
    """

    def __init__(self, params: AttentionParams, thread_group: HeadThreadGroup) -> None:
        self.params = params
        self.thread_group = thread_group
        self.layout = params.cache.layout
        head_size = max(self.layout.head_sizes)
        self._hadamard_input = thread_group.allocate_scratch(head_size)
        self._hadamard_scratch = thread_group.allocate_scratch(head_size)

    def prepare_query(
        self, token_index: Value, position: Value, head: Value, destination: Pointer
    ) -> None:
        scale = self.params.scale
        rope = self.params.rope
        if rope is not None and rope.query_scales is not None:
            scale = scale * rope.query_scales[position]
        self._apply_norm_and_rope(token_index, head, position, destination, scale, is_key=False)
        self._apply_hadamard(KEYS, destination)

    def prepare_key(
        self, token_index: Value, position: Value, head: Value, destination: Pointer
    ) -> None:
        self._apply_norm_and_rope(
            token_index, head, position, destination, as_value(1.0), is_key=True
        )
        self._apply_hadamard(KEYS, destination)

    def store_kv(
        self,
        token_index: Value,
        position: Value,
        head: Value,
        page: Pointer,
        should_store: Value | bool = True,
    ) -> None:
        """Store a key and a value in the cache, and make them visible to the workgroup."""
        thread_group = self.thread_group
        buffers = [
            self.thread_group.allocate_scratch(head_size)
            for head_size in self.layout.stored_head_sizes
        ]
        self.prepare_key(token_index, position, head, buffers[KEYS])
        if not self.layout.is_latent:
            self._prepare_value(self.params.v.at(token_index, head), buffers[VALUES])
        thread_group.synchronize()
        with when(thread_group.is_active & should_store):
            for kv_index, buffer in enumerate(buffers):
                self.layout.store_head(page, kv_index, position % PAGE_SIZE, buffer, thread_group)
        thread_group.synchronize()

    def _prepare_value(self, x: Pointer, destination: Pointer) -> None:
        thread_group = self.thread_group
        norms = self.params.norms
        head_size = self.layout.head_sizes[VALUES]
        scale: Value | float = 1.0
        if norms is not None and norms.normalize_values:
            scale = 1.0 / sqrt(thread_group.sum_squares(x, head_size) / head_size + norms.eps)
        for dim in thread_group.iter_columns(head_size, thread_group.lane_count):
            vector = (x + dim).load(thread_group.lane_count)
            self._get_staging_pointer(destination)[dim] = vector * scale
        self._apply_hadamard(VALUES, destination)

    def _get_staging_pointer(self, destination: Pointer) -> Pointer:
        return self._hadamard_input if self.layout.is_quantized else destination

    def _apply_hadamard(self, kv_index: int, destination: Pointer) -> None:
        if self.layout.is_quantized:
            head_size = self.layout.head_sizes[kv_index]
            hadamard_size = self.layout.get_hadamard_size(kv_index)
            self.thread_group.apply_hadamard(
                head_size, hadamard_size, self._hadamard_input, self._hadamard_scratch, destination
            )

    def _apply_norm_and_rope(
        self,
        token_index: Value,
        head: Value,
        position: Value,
        destination: Pointer,
        scale: Value,
        *,
        is_key: bool,
    ) -> None:
        """Normalize, scale and rotate a head. Pairs are written in NeoX order for either style."""
        thread_group = self.thread_group
        norms = self.params.norms
        rope = self.params.rope
        head_size = self.layout.head_sizes[KEYS]
        rotary_pair_count = self.params.head_shape.rotary_pair_count
        destination = self._get_staging_pointer(destination)
        lane_count = math.gcd(rotary_pair_count, thread_group.lane_count)
        norm_index = int(is_key)
        latent = self.params.latent
        x = (self.params.k if is_key else self.params.q).at(token_index, head)
        non_rotary_pointer = x + 2 * rotary_pair_count
        weights = norms and norms.weights.at(norm_index) + 2 * rotary_pair_count
        if latent is not None:
            non_rotary_pointer = x
            x = (latent.k_rope if is_key else latent.q_rope).at(token_index, head)
        if norms is not None:
            scale = scale / sqrt(thread_group.sum_squares(x, head_size) / head_size + norms.eps)

        def load_pair(start: Pointer, i: Value) -> list[Value]:
            if rope is not None and rope.is_neox_style:
                return [
                    (start + i + half_offset).load(lane_count)
                    for half_offset in (0, rotary_pair_count)
                ]
            return load_deinterleaved(start + 2 * i, lane_count)

        if rope is not None:
            for i in thread_group.iter_columns(rotary_pair_count, lane_count):
                a, b = (value * scale for value in load_pair(x, i))
                if norms is not None:
                    weight_a, weight_b = load_pair(norms.weights.at(norm_index), i)
                    a = a * weight_a
                    b = b * weight_b
                cos = rope.cos_sin_cache.at(position, 0, i).load(lane_count)
                sin = rope.cos_sin_cache.at(position, 1, i).load(lane_count)
                rotated_a = a * cos - b * sin
                rotated_b = a * sin + b * cos
                destination[i] = rotated_a
                (destination + i)[rotary_pair_count] = rotated_b
        head_size -= 2 * rotary_pair_count
        if latent is not None and is_key:
            weights = latent.norm_weight.base_pointer
            scale = scale / sqrt(
                thread_group.sum_squares(non_rotary_pointer, head_size) / head_size + latent.eps
            )
        for i in thread_group.iter_columns(head_size, lane_count):
            weight = 1.0 if weights is None else (weights + i).load(lane_count)
            destination[i + 2 * rotary_pair_count] = (
                (non_rotary_pointer + i).load(lane_count) * scale * weight
            )


def can_fuse_kv_store(params: AttentionParams, heads_per_block: int) -> bool:
    """Return whether the decode kernel can also store the new key and value, saving a launch.

    Several workgroups may write identical f16 words. A quantized cache requires a single writer,
    because a block's scale shares a 32-bit word with the scale of the adjacent position.
    """
    covers_group = heads_per_block >= params.head_shape.group_size
    is_single_token = params.batch.is_decode and not params.batch.is_per_token
    return is_single_token and (covers_group or not params.cache.layout.is_quantized)


def store_tile_kv(tile: QueryTile) -> None:
    if tile.params.k is None:
        return
    position = tile.get_position(0)
    preprocessor = HeadPreprocessor(tile.params, HeadThreadGroup())
    page = tile.get_page(position)
    with when(tile.has_last_key):
        preprocessor.store_kv(tile.get_token_index(0), position, tile.kv_head, page)


def stage_queries(tile: QueryTile, query_count: int, destination: Pointer) -> None:
    """Preprocess the tile's first `query_count` queries into rows of `destination`."""
    thread_group = HeadThreadGroup(query_count)
    preprocessor = HeadPreprocessor(tile.params, thread_group)
    head_size = tile.params.cache.layout.head_sizes[KEYS]
    query_indices: list[Index] = [thread_group.group_index]
    for i in query_indices if thread_group.is_gpu else loop(query_count):
        preprocessor.prepare_query(
            tile.get_token_index(i),
            tile.get_position(i),
            tile.get_head(i),
            destination + i * head_size,
        )
    thread_group.synchronize()


def store_batch_kv(params: AttentionParams, *, prepare_queries: bool = False) -> Array | None:
    """Write the batch's keys and values to the cache.

    Return the preprocessed queries if `prepare_queries` is set, otherwise None.
    """
    if params.k is None and not prepare_queries:
        return None
    target = params.device.target
    token_count = len(params.q)
    kv_head_count = params.kv_head_count
    shape = *params.q.shape[:2], params.cache.layout.head_sizes[KEYS]
    queries = empty(shape, np.float32, params.device) if prepare_queries else None
    max_token_count = target.shared_bytes // (20 * max(params.cache.layout.head_sizes))
    if target.is_gpu:
        tokens_per_block = min(8, target.max_threads // 32, max_token_count)
    else:
        tokens_per_block = _CPU_TOKENS_PER_TASK
    tokens_per_block = 1 << tokens_per_block.bit_length() - 1
    grid = (
        kv_head_count,
        1 + prepare_queries * params.head_shape.group_size,
        ceil_div(token_count, tokens_per_block),
    )
    params.device.launch(store_kv_kernel, grid, params, queries, tokens_per_block=tokens_per_block)
    return queries


def store_kv_kernel(
    params: AttentionParams, queries: Tensor | None, *, tokens_per_block: int
) -> None:
    """Preprocess one head of `tokens_per_block` tokens.

    `head_selector` 0 stores the key and the value, and i > 0 prepares query head i - 1 of the
    group.
    """
    kv_head, head_selector, block_index = grid_position()
    batch = params.batch
    token_count = params.q.shape[0]
    is_gpu = target().is_gpu
    if is_gpu:
        workgroup(32 * tokens_per_block)
    thread_group = HeadThreadGroup(tokens_per_block if is_gpu else 1)
    preprocessor = HeadPreprocessor(params, thread_group)
    token_start = block_index * tokens_per_block
    token_indices: Iterable[Value]
    if is_gpu:
        token_indices = [token_start + thread_group.group_index]
    else:
        token_indices = loop(token_start, minimum(token_start + tokens_per_block, token_count))
    for unclamped_index in token_indices:
        is_in_bounds = unclamped_index < token_count
        clamped_sequence = batch.get_token_sequence(minimum(unclamped_index, token_count - 1))
        is_valid = is_in_bounds & clamped_sequence.contains_token(unclamped_index)
        # Padding tokens recompute token 0, because every thread must reach the barriers.
        token_index = select(is_valid, unclamped_index, 0)
        sequence = batch.get_token_sequence(token_index)
        position = sequence.get_position(token_index)
        with when(head_selector == 0):
            if params.k is not None:
                page = params.cache.get_page(sequence, position, kv_head)
                preprocessor.store_kv(token_index, position, kv_head, page, is_valid)
        if queries is not None:
            with otherwise():
                head = kv_head * params.head_shape.group_size + head_selector - 1
                preprocessor.prepare_query(
                    token_index, position, head, queries.at(token_index, head)
                )
