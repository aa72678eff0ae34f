"""FlashAttention on NVIDIA tensor cores, for prefill and decode.

A warp keeps 16 queries in registers, while keys and values stream through shared memory. The
accumulator layout of Q @ K^T equals the A-operand layout of P @ V, so scores stay in registers.
"""

import math
from collections.abc import Callable, Sequence

from quantlane.lang import (
    Pointer,
    Tensor,
    Value,
    Variable,
    as_value,
    f16,
    f32,
    fold,
    loop,
    maximum,
    minimum,
    select,
    shared,
    u32,
    when,
    workgroup,
)
from quantlane.lang.gpu import hopper
from quantlane.lang.gpu import tensor_cores as cores
from quantlane.lang.gpu.targets import Cuda, Gpu, gpu
from quantlane.lang.tiles import RegisterTile
from quantlane.ops.attention.cache import KEYS, PAGE_SIZE, VALUES
from quantlane.ops.attention.gpu.kv_pipeline import KVPipeline, MmaPlan, get_stage_word_count
from quantlane.ops.attention.params import AttentionParams, QueryTile
from quantlane.ops.attention.preprocess import (
    can_fuse_kv_store,
    stage_queries,
    store_batch_kv,
    store_tile_kv,
)
from quantlane.ops.attention.softmax import OnlineSoftmax

# With fewer warps, KV cache reads exceed the L2 bandwidth. With more warps, registers spill.
PREFILL_WARP_COUNT = 8


def has_mma(params: AttentionParams) -> bool:
    return isinstance(target := params.device.target, Cuda) and target.has_mma


def select_plan(params: AttentionParams) -> MmaPlan | None:
    head_sizes = params.cache.layout.head_sizes
    if not has_mma(params) or any(head_size % 16 for head_size in head_sizes):
        return None
    block_q = 16 * PREFILL_WARP_COUNT
    column_warp_count = 1
    scratch_bytes = 0
    if max(head_sizes) > 256:  # the queries use half of the registers, so split the output columns
        if params.batch.is_decode or head_sizes[KEYS] > 512 or head_sizes[VALUES] % 64:
            return None
        block_q = max(block_q // 4, 16)
        column_warp_count = 4
    if params.batch.is_decode:  # few queries, but enough threads to saturate memory bandwidth
        block_q = min(params.head_shape.group_size, 16)
        column_warp_count = max(
            warp_count for warp_count in (1, 2, 4) if head_sizes[VALUES] % (16 * warp_count) == 0
        )
        scratch_bytes = 12 * (block_q + 2) * max(head_sizes)
    available_bytes = params.device.target.shared_bytes - scratch_bytes
    if _supports_warpgroups(params):
        return MmaPlan(block_q, 1, PAGE_SIZE, use_warpgroups=True)
    # Decode uses small blocks: with more shared memory, an SM would have to drain between this
    # kernel and the adjacent matmuls.
    block_kv_candidates = (
        [PAGE_SIZE // 2] if params.batch.is_decode else [PAGE_SIZE, PAGE_SIZE // 2, PAGE_SIZE // 4]
    )
    fitting_block_sizes = [
        block_kv
        for block_kv in block_kv_candidates
        if 8 * get_stage_word_count(head_sizes, block_kv) <= available_bytes
    ]
    if not fitting_block_sizes:
        return None
    return MmaPlan(block_q, column_warp_count, fitting_block_sizes[0])


def _supports_warpgroups(params: AttentionParams) -> bool:
    """Return whether the wgmma main loop applies. Head sizes above 128 exceed the registers."""
    target = params.device.target
    layout = params.cache.layout
    if not (isinstance(target, Cuda) and target.has_warpgroups) or params.batch.is_decode:
        return False
    has_capacity = (
        max(layout.head_sizes) <= 128
        and 12 * PAGE_SIZE * sum(layout.head_sizes) <= target.shared_bytes
    )
    return has_capacity and layout.head_sizes[VALUES] % 64 == 0 and not layout.is_quantized


def get_target_workgroup_count(params: AttentionParams) -> int:
    target = params.device.target
    assert isinstance(target, Gpu)
    # With few sequences, workgroups are mostly idle; leave SM capacity for the next kernel to
    # start.
    return (4 if len(params.q) > 4 else 3) * target.cores


def launch_attention(params: AttentionParams) -> None:
    plan = select_plan(params)
    queries = None
    assert plan is not None
    if not can_fuse_kv_store(params, plan.block_q):
        queries = store_batch_kv(params, prepare_queries=not params.batch.is_decode)
    params.device.launch(mma_attention_kernel, params.get_grid(plan.block_q), params, queries, plan)


def mma_attention_kernel(
    params: AttentionParams, prepared_queries: Tensor | None, plan: MmaPlan
) -> None:
    thread = workgroup(plan.thread_count)
    key_size, value_size = params.cache.layout.head_sizes
    tile = QueryTile(params, plan.block_q)
    warp = thread // 32
    lane = thread % 32
    kv_start = tile.kv_range.start // plan.block_kv * plan.block_kv
    kv_stop = tile.kv_range.stop
    tile.emit_prologue()
    if can_fuse_kv_store(params, plan.block_q):
        store_tile_kv(tile)
    pipeline = KVPipeline(tile, plan, thread, kv_start)

    # In the MMA accumulator layout, a lane holds 2 adjacent columns of every 8, for 1 or 2 queries.
    first_query = warp // plan.column_warp_count * 16 + lane // 4
    column = lane % 4 * 2
    query_indices = [first_query + row_offset for row_offset in range(0, min(plan.block_q, 16), 8)]
    columns_per_warp = value_size // plan.column_warp_count
    column_start = (
        warp % plan.column_warp_count * columns_per_warp if plan.column_warp_count > 1 else 0
    )
    if prepared_queries is None:
        shared_queries = shared(f32, plan.block_q * key_size)
        stage_queries(tile, plan.block_q, shared_queries)
        query_pointers = [
            shared_queries + select(i < plan.block_q, i, 0) * key_size for i in query_indices
        ]
    else:
        query_pointers = [
            prepared_queries.at(tile.get_token_index(i), tile.get_head(i)) for i in query_indices
        ]
    queries, query_scales = zip(
        *(_load_query(start + column, key_size) for start in query_pointers)
    )
    kv_ranges = [tile.get_kv_range(i) for i in query_indices]
    softmaxes = [OnlineSoftmax() for _ in query_indices]
    accumulators = RegisterTile.zeros(2, columns_per_warp // 4)

    def apply_softmax(start: Value, scores: RegisterTile) -> list[Value]:
        """Replace `scores` with probabilities and return each query's rescale factor."""
        pending_scales = list(query_scales)
        if params.variant.softcap is not None:
            pending_scales = [as_value(1.0) for _ in query_indices]
            for i, query_scale in enumerate(query_scales):
                for j, score in enumerate(scores.get_row(i)):
                    scores[i, j].set(params.variant.apply_softcap(score * query_scale))
        with when(~tile.common_kv_range.contains_range(start, plan.block_kv)):
            for i, kv_range in enumerate(kv_ranges):
                for j, score in enumerate(scores.get_row(i)):
                    position = start + column + (j // 2 * 8 + j % 2)
                    scores[i, j].set(kv_range.mask_score(score, position, -math.inf))
        rescale_factors = []
        for i, (softmax, query_scale) in enumerate(zip(softmaxes, pending_scales)):
            block_max = gpu().reduce_neighbours(maximum, fold(maximum, scores.get_row(i)), 4)
            rescale_factors.append(softmax.update_max(block_max * query_scale))
            probabilities = softmax.compute_probabilities(scores.get_row(i), query_scale)
            for j, probability in enumerate(probabilities):
                scores[i, j].set(probability)
        return rescale_factors

    if plan.use_warpgroups:
        _run_wgmma_mainloop(pipeline, kv_start, queries, apply_softmax, accumulators)
    else:
        for start in loop(kv_start, kv_stop, plan.block_kv):
            pipeline.advance_stage(start)
            scores = RegisterTile.zeros(2, plan.block_kv // 4)
            for dim in range(0, key_size, 16):
                for key_index in range(0, plan.block_kv, 16):
                    keys = pipeline.load_key_fragments(start, dim, key_index)
                    _accumulate_mma(scores, key_index, queries, dim, keys)
            for i, rescale_factor in enumerate(apply_softmax(start, scores)):
                accumulators.scale_row(i, rescale_factor)
            probabilities = [_pack_halves(scores.get_row(i)) for i in range(len(query_indices))]
            for key_index in range(0, plan.block_kv, 16):
                for dim in range(0, columns_per_warp, 16):
                    values = pipeline.load_value_fragments(start, key_index, column_start + dim)
                    _accumulate_mma(accumulators, dim, probabilities, key_index, values)

    for i, (query, softmax) in enumerate(zip(query_indices, softmaxes)):
        exp_sum = gpu().reduce_neighbours(Value.__add__, softmax.exp_sum.get(), 4)
        with when(query < tile.query_count):
            output_pointer = tile.get_output_pointer(query) + column_start + column
            inverse_sum = 1.0 / exp_sum
            for dim in range(0, columns_per_warp, 8):
                (output_pointer + dim).write(
                    [accumulators[i, dim // 4 + j] * inverse_sum for j in (0, 1)]
                )
            with when(column_start + column == 0):
                tile.store_lse(query, softmax, exp_sum)


def _run_wgmma_mainloop(
    pipeline: KVPipeline,
    kv_start: Value,
    queries: Sequence[Sequence[Value]],
    apply_softmax: Callable[[Value, RegisterTile], list[Value]],
    accumulators: RegisterTile,
) -> None:
    """Emit the Hopper main loop, in which P @ V of one block overlaps the softmax of the next.

    The two warpgroups use ping-pong scheduling: they run half an iteration apart, so one warpgroup
    issues MMAs while the other computes its softmax.
    """
    block_kv = pipeline.plan.block_kv
    kv_stop = pipeline.tile.kv_range.stop
    zero = as_value(0)
    query_registers = [[Variable(word) for word in query] for query in queries]
    scores = RegisterTile.zeros(2, block_kv // 4)
    pending_probabilities = [[Variable(0, u32) for _ in range(block_kv // 8)] for _ in queries]
    key_descriptor = hopper.SharedMatrixLayout(
        f16, is_swizzled=False, stride_byte_offset=128, leading_byte_offset=16 * block_kv
    )
    value_descriptor = hopper.SharedMatrixLayout(
        f16, is_transposed=True, leading_byte_offset=128 * block_kv
    )

    def get_registers(tile: RegisterTile) -> list[Variable]:
        return [
            tile[i, j + k] for j in range(0, tile.column_count, 2) for i in (0, 1) for k in (0, 1)
        ]

    def accumulate_values(block_start: Value) -> None:
        k_steps = [
            (_get_lhs_fragment(pending_probabilities, key_index), key_index * 64)
            for key_index in range(0, block_kv, 16)
        ]
        hopper.start_wgmma(
            get_registers(accumulators),
            pipeline.get_stage_pointer(block_start, VALUES, zero, zero),
            k_steps,
            value_descriptor,
        )

    def sync_warpgroups(should_wait: Value) -> None:
        cores.wait_for_async_copies(pipeline.plan.prefetch_depth - 1)
        cores.sync_named_barrier(1, pipeline.plan.thread_count, should_wait)

    is_second_warpgroup = pipeline.thread >= 128
    sync_warpgroups(is_second_warpgroup)
    for block_start in loop(kv_start, kv_stop, block_kv, unroll=0):
        sync_warpgroups(~is_second_warpgroup)
        pipeline.prefetch_block(block_start + pipeline.plan.prefetch_depth * block_kv)
        k_steps = [
            (_get_lhs_fragment(query_registers, dim), dim * block_kv)
            for dim in range(0, 8 * len(query_registers[0]), 16)
        ]
        key_pointer = pipeline.get_stage_pointer(block_start, KEYS, zero, zero)
        hopper.start_wgmma(
            get_registers(scores), key_pointer, k_steps, key_descriptor, zero_initialize=True
        )
        # In the first iteration the pending probabilities are zero, so this adds nothing.
        accumulate_values(maximum(block_start - block_kv, kv_start))
        sync_warpgroups(is_second_warpgroup)
        hopper.finish_wgmma(get_registers(scores), max_pending_groups=1)
        rescale_factors = apply_softmax(block_start, scores)
        hopper.finish_wgmma(get_registers(accumulators) + get_registers(scores))
        with when(minimum(*rescale_factors) < 1.0):  # the maximum rarely changes after many keys
            for i, rescale_factor in enumerate(rescale_factors):
                accumulators.scale_row(i, rescale_factor)
        for i, words in enumerate(pending_probabilities):
            for word, packed_pair in zip(words, _pack_halves(scores.get_row(i))):
                word.set(packed_pair)
    sync_warpgroups(~is_second_warpgroup)
    accumulate_values((kv_stop - 1) // block_kv * block_kv)
    hopper.finish_wgmma(get_registers(accumulators))


def _pack_halves(row: list[Value]) -> list[Value]:
    return [gpu().to_halves(a, b) for a, b in zip(row[::2], row[1::2])]


def _get_lhs_fragment(lhs: Sequence[Sequence[Value]], k_offset: int) -> list[Value]:
    """Return the MMA A fragment for the 16 columns of `lhs` that start at `k_offset`."""
    zero = as_value(0, u32)
    return [lhs[i][k_offset // 8 + j] if i < len(lhs) else zero for j in (0, 1) for i in (0, 1)]


def _load_query(pointer: Pointer, head_size: int) -> tuple[list[Value], Value]:
    """Return this lane's packed f16 words of a query, and the scale that divides the query.

    The scale maps the query to (-2, 2), so the query cannot overflow f16. The scale is a power of
    two, so multiplying a score by the scale is exact.
    """
    pairs = [(pointer + dim).read(2) for dim in range(0, head_size, 8)]
    lane_max = fold(maximum, [abs(x) for pair in pairs for x in pair])
    query_scale = maximum(gpu().reduce_neighbours(maximum, lane_max, 4), 1e-20)
    query_scale = (query_scale.bitcast(u32) & 0x7F800000).bitcast(f32)
    inverse_scale = 1.0 / query_scale
    return [gpu().to_halves(a * inverse_scale, b * inverse_scale) for a, b in pairs], query_scale


def _accumulate_mma(
    accumulators: RegisterTile,
    column: int,
    lhs: Sequence[Sequence[Value]],
    k_offset: int,
    rhs: list[Value],
) -> None:
    """Add `lhs[:, k_offset:][:, :16] @ rhs` to the 16 accumulator columns starting at `column`."""
    a = _get_lhs_fragment(lhs, k_offset)
    for half_index in (0, 1):
        output_fragment = [
            accumulators[i, column // 4 + 2 * half_index + j] for i in (0, 1) for j in (0, 1)
        ]
        cores.mma(output_fragment, a, rhs[2 * half_index : 2 * half_index + 2])
