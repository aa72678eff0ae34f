"""Portable GPU decode attention: a workgroup processes a few query heads over one KV split."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from quantlane.lang import (
    Pointer,
    Value,
    Variable,
    barrier,
    f32,
    fold,
    loop,
    maximum,
    minimum,
    select,
    shared,
    total,
    when,
    workgroup,
)
from quantlane.lang.gpu.targets import Gpu
from quantlane.lang.tiles import RegisterTile
from quantlane.ops.attention.cache import KEYS, PAGE_SIZE, VALUES
from quantlane.ops.attention.params import AttentionParams, QueryTile
from quantlane.ops.attention.preprocess import (
    can_fuse_kv_store,
    stage_queries,
    store_batch_kv,
    store_tile_kv,
)
from quantlane.ops.attention.softmax import MIN_EXP_SUM, OnlineSoftmax


@dataclass(frozen=True)
class DecodePlan:
    thread_count: int
    heads_per_block: int  # query heads per workgroup, which share each key and value load
    block_kv: int  # positions per iteration, sized for about 32 key elements per thread
    key_slice_count: int  # threads per key, each computing a partial dot product
    columns_per_thread: int  # value columns per thread
    value_slice_count: int  # partitions of a block's value rows, each with separate threads


def select_plan(params: AttentionParams) -> DecodePlan:
    target = params.device.target
    layout = params.cache.layout
    key_size, value_size = layout.head_sizes
    thread_count = min(256, target.max_threads)
    block_kv = max(
        (
            candidate
            for candidate in (8, 16, 32, PAGE_SIZE)
            if candidate * max(layout.head_sizes) <= 36 * thread_count
        ),
        default=8,
    )
    key_slice_count = max(
        candidate
        for candidate in range(1, thread_count // block_kv + 1)
        if key_size // 8 % candidate == 0
    )
    columns_per_thread = min(
        candidate
        for candidate in (2, 4, 8)
        if value_size <= candidate * thread_count and candidate > 2 * layout.is_quantized
    )
    value_slice_count = max(
        candidate
        for candidate in (1, 2, 4, 8, 16)
        if candidate * value_size <= thread_count * columns_per_thread and 4 * candidate <= block_kv
    )
    hadamard_floats = 2 * max(layout.head_sizes) * layout.is_quantized
    floats_per_head = (
        key_size
        + hadamard_floats
        + max(key_slice_count * block_kv, value_slice_count * value_size)
        + 2 * block_kv
        + 4
    )
    kv_store_floats = sum(layout.head_sizes) + hadamard_floats + 2 * thread_count
    max_heads = min(8, max((target.shared_bytes // 4 - kv_store_floats) // floats_per_head, 1))
    head_count_candidates = [
        candidate
        for candidate in range(max_heads, 0, -1)
        if params.head_shape.group_size % candidate == 0
    ]
    # Prefer 4 heads: enough to amortize the KV loads, with twice as many workgroups as 8 heads.
    heads_per_block = min(
        head_count_candidates, key=lambda candidate: max(candidate / 4, 4 / candidate)
    )
    return DecodePlan(
        thread_count,
        heads_per_block,
        block_kv,
        key_slice_count,
        columns_per_thread,
        value_slice_count,
    )


def get_target_workgroup_count(params: AttentionParams) -> int:
    """Return the workgroup count that saturates the GPU, divided by the query tiles per KV head.

    The minimum of 256 covers drivers that do not report their core count.
    """
    target = params.device.target
    assert isinstance(target, Gpu)
    workgroup_count = max(2 * target.cores, 256)
    return workgroup_count * select_plan(params).heads_per_block // params.head_shape.group_size


def launch_decode(params: AttentionParams) -> None:
    plan = select_plan(params)
    if not can_fuse_kv_store(params, plan.heads_per_block):
        store_batch_kv(params)
    params.device.launch(decode_kernel, params.get_grid(plan.heads_per_block), params, plan)


def decode_kernel(params: AttentionParams, plan: DecodePlan) -> None:
    """Attend to one KV split. The next KV block is prefetched once the current block is used."""
    thread = workgroup(plan.thread_count)
    layout = params.cache.layout
    heads_per_block = plan.heads_per_block
    key_size, value_size = layout.head_sizes
    tile = QueryTile(params, heads_per_block)
    kv_start = tile.kv_range.start // plan.block_kv * plan.block_kv
    kv_stop = tile.kv_range.stop
    tile.emit_prologue()
    if can_fuse_kv_store(params, heads_per_block):
        store_tile_kv(tile)
    dims_per_slice = key_size // plan.key_slice_count
    values_per_slice = plan.block_kv // plan.value_slice_count
    threads_per_value = value_size // plan.columns_per_thread
    key_index = thread % plan.block_kv
    key_slice = minimum(thread // plan.block_kv, plan.key_slice_count - 1)
    column = thread % threads_per_value * plan.columns_per_thread
    value_slice = minimum(thread // threads_per_value, plan.value_slice_count - 1)
    dim_offsets = [key_slice * dims_per_slice + dim for dim in range(0, dims_per_slice, 8)]

    def fetch_keys(page: Pointer, block_start: Value) -> list[list[Value]]:
        return [
            layout.load_words(page, KEYS, block_start % PAGE_SIZE + key_index, dim, 8)
            for dim in dim_offsets
        ]

    def fetch_values(page: Pointer, block_start: Value) -> list[list[Value]]:
        row_start = block_start % PAGE_SIZE + value_slice * values_per_slice
        return [
            layout.load_words(page, VALUES, row_start + i, column, plan.columns_per_thread)
            for i in range(values_per_slice)
        ]

    keys = _PrefetchBuffer(fetch_keys, tile.get_page(kv_start), kv_start)
    values = _PrefetchBuffer(fetch_values, tile.get_page(kv_start), kv_start)
    queries = shared(f32, heads_per_block * key_size)
    partial_sums_per_head = max(
        plan.key_slice_count * plan.block_kv, plan.value_slice_count * value_size
    )
    partial_sums = shared(f32, heads_per_block * partial_sums_per_head)
    stage_queries(tile, heads_per_block, queries)
    softmax = _WorkgroupSoftmax(plan, thread)
    accumulators = RegisterTile.zeros(heads_per_block, plan.columns_per_thread)

    def compute_score(product: Value, block_start: Value) -> Value:
        score = params.variant.apply_softcap(product)
        score = tile.apply_sparse_mask(0, score, block_start, key_index)
        return tile.kv_range.mask_score(score, block_start + key_index)

    for block_start in loop(kv_start, kv_stop, plan.block_kv):
        next_page = tile.get_page(block_start + plan.block_kv)
        scores = RegisterTile.zeros(heads_per_block, 1)
        for dim, words in zip(dim_offsets, keys.get_words()):
            query_rows = [(queries + i * key_size + dim).read(8) for i in range(heads_per_block)]
            scores.add_dot_products(query_rows, [layout.decode_floats(words, dim, 8)])
        keys.prefetch_next(next_page, block_start + plan.block_kv, kv_stop)
        with when(thread < plan.key_slice_count * plan.block_kv):
            for i, _, product in scores:
                index = (key_slice * heads_per_block + i) * plan.block_kv + key_index
                partial_sums[index] = product
        softmax.update_block(partial_sums, partial(compute_score, block_start=block_start))

        for i in range(heads_per_block):
            accumulators.scale_row(i, softmax.rescale_factors[i])
        loaded_words = values.get_words()
        valid_count = kv_stop - block_start - value_slice * values_per_slice
        for row_start in range(0, values_per_slice, 4):
            # Zero the values past `kv_stop`: stale data may be NaN, and 0 * NaN is NaN.
            masked_words = [
                [select(i < valid_count, word, 0) for word in loaded_words[i]]
                for i in range(row_start, row_start + 4)
            ]
            value_rows = [
                layout.decode_floats(words, column, plan.columns_per_thread)
                for words in masked_words
            ]
            probabilities = softmax.probabilities + value_slice * values_per_slice + row_start
            probability_rows = [
                (probabilities + i * plan.block_kv).read(4) for i in range(heads_per_block)
            ]
            accumulators.add_dot_products(probability_rows, list(zip(*value_rows)))
        values.prefetch_next(next_page, block_start + plan.block_kv, kv_stop)

    with when(thread < plan.value_slice_count * threads_per_value):
        for i in range(heads_per_block):
            (partial_sums + (value_slice * heads_per_block + i) * value_size + column).write(
                accumulators.get_row(i)
            )
    softmax.finalize_sums(tile)
    for element_index in loop(thread, heads_per_block * value_size, plan.thread_count):
        head = element_index // value_size
        dim = element_index % value_size
        result = total(
            [
                partial_sums[element_index + slice_index * heads_per_block * value_size]
                for slice_index in range(plan.value_slice_count)
            ]
        )
        tile.get_output_pointer(head)[dim] = result * softmax.rescale_factors[head]


class _PrefetchBuffer:
    """Registers that receive a thread's prefetched words of the next KV block."""

    def __init__(
        self, fetch: Callable[[Pointer, Value], list[list[Value]]], page: Pointer, start: Value
    ) -> None:
        self._fetch = fetch
        self._words = [[Variable(word) for word in words] for words in fetch(page, start)]

    def get_words(self) -> list[list[Value]]:
        return [[word.get() for word in words] for words in self._words]

    def prefetch_next(self, page: Pointer, start: Value, kv_stop: Value) -> None:
        with when(start < kv_stop):
            for registers, loaded_words in zip(self._words, self._fetch(page, start)):
                for word, value in zip(registers, loaded_words):
                    word.set(value)


class _WorkgroupSoftmax:
    """The online softmax of a workgroup's heads. A thread handles one key for one or more heads."""

    def __init__(self, plan: DecodePlan, thread: Value) -> None:
        self.plan = plan
        self.thread = thread
        self.score_count = plan.heads_per_block * plan.block_kv
        self.scores = shared(f32, self.score_count)
        self.probabilities = shared(f32, self.score_count)
        self.rescale_factors = shared(f32, plan.heads_per_block)  # one per head
        self.online_softmaxes = {
            start: OnlineSoftmax() for start in range(0, self.score_count, plan.thread_count)
        }

    def iter_thread_entries(self) -> Iterator[tuple[Value, OnlineSoftmax]]:
        for start, softmax in self.online_softmaxes.items():
            with when(self.thread + start < self.score_count):
                yield self.thread + start, softmax

    def update_block(
        self, partial_scores: Pointer, compute_score: Callable[[Value], Value]
    ) -> None:
        block_kv = self.plan.block_kv
        barrier()
        for i, _ in self.iter_thread_entries():
            partial_sums = [
                partial_scores[i + slice_index * self.score_count]
                for slice_index in range(self.plan.key_slice_count)
            ]
            self.scores[i] = compute_score(total(partial_sums))
        barrier()
        for i, softmax in self.iter_thread_entries():
            rescale_factor = softmax.update_max(
                fold(maximum, (self.scores + i // block_kv * block_kv).read(block_kv))
            )
            [self.probabilities[i]] = softmax.compute_probabilities([self.scores[i]])
            with when(i % block_kv == 0):
                self.rescale_factors[i // block_kv] = rescale_factor
        barrier()

    def finalize_sums(self, tile: QueryTile) -> None:
        block_kv = self.plan.block_kv
        for i, softmax in self.iter_thread_entries():
            self.scores[i] = softmax.exp_sum.get()
        barrier()
        for i, softmax in self.iter_thread_entries():
            with when(i % block_kv == 0):
                exp_sum = maximum(total((self.scores + i).read(block_kv)), MIN_EXP_SUM)
                self.rescale_factors[i // block_kv] = 1.0 / exp_sum
                tile.store_lse(i // block_kv, softmax, exp_sum)
        barrier()
