"""Prefill attention with cooperative matrices. A subgroup keeps `shape.m` queries in registers.

The mapping from matrix elements to threads is opaque, so the softmax goes through shared memory.
In shared memory, consecutive threads share one query and process interleaved groups of 4 columns.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from quantlane.lang import (
    Index,
    Pointer,
    Tensor,
    Type,
    Value,
    Variable,
    barrier,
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
from quantlane.lang.gpu.matrices import MatrixShape
from quantlane.lang.gpu.targets import Gpu, gpu
from quantlane.ops.attention.cache import KEYS, PAGE_SIZE, VALUES
from quantlane.ops.attention.params import AttentionParams, QueryTile
from quantlane.ops.attention.preprocess import store_batch_kv
from quantlane.ops.attention.softmax import OnlineSoftmax

MAX_SUBGROUP_COUNT = 8
# Padding after each row in shared memory, to avoid bank conflicts between consecutive rows.
_PADDING_BYTES = 16


@dataclass(frozen=True)
class TilePlan:
    shape: MatrixShape
    subgroup_count: int
    block_kv: int  # positions per block in shared memory

    @property
    def block_q(self) -> int:
        return self.subgroup_count * self.shape.m

    def get_shared_bytes(self, head_size: int) -> int:
        """Return the bytes for one block of keys or values, f32 scores and f16 probabilities."""
        kv_bytes = self.block_kv * (2 * head_size + _PADDING_BYTES)
        return kv_bytes + self.block_q * (6 * self.block_kv + 2 * _PADDING_BYTES)


def select_plan(params: AttentionParams) -> TilePlan | None:
    target = params.device.target
    head_sizes = params.cache.layout.head_sizes
    if not isinstance(target, Gpu) or not target.matrix_shapes or params.batch.is_decode:
        return None
    if target.registers < 256:  # too few registers for a tile's queries and accumulators
        return None
    shape = target.matrix_shapes[0]
    alignment = max(shape.n, shape.k, 4 * target.subgroup // shape.m)
    if any(head_size % alignment or head_size > 256 for head_size in head_sizes):
        return None
    max_subgroup_count = min(MAX_SUBGROUP_COUNT, target.max_threads // target.subgroup)
    block_kv_candidates = [
        block_kv for block_kv in (4 * alignment, 2 * alignment, alignment) if block_kv <= PAGE_SIZE
    ]
    plans = [
        TilePlan(shape, subgroup_count, block_kv)
        for subgroup_count in (max_subgroup_count, max(max_subgroup_count // 4, 1))
        for block_kv in block_kv_candidates
    ]
    return next(
        (plan for plan in plans if plan.get_shared_bytes(max(head_sizes)) <= target.shared_bytes),
        None,
    )


def launch_prefill(params: AttentionParams) -> None:
    plan = select_plan(params)
    queries = store_batch_kv(params, prepare_queries=True)
    assert plan is not None
    params.device.launch(tile_prefill_kernel, params.get_grid(plan.block_q), params, queries, plan)


def tile_prefill_kernel(params: AttentionParams, prepared_queries: Tensor, plan: TilePlan) -> None:
    thread = workgroup(plan.subgroup_count * gpu().subgroup)
    shape = plan.shape
    block_kv = plan.block_kv
    tile = QueryTile(params, plan.block_q)
    key_size, value_size = params.cache.layout.head_sizes
    tile.emit_prologue()
    threads_per_query = gpu().subgroup // shape.m
    query = thread // threads_per_query
    column_offsets = [
        thread % threads_per_query * 4 + i for i in range(0, block_kv, 4 * threads_per_query)
    ]
    scores = _SharedRows(f32, plan, thread, column_offsets)
    probabilities = _SharedRows(f16, plan, thread, column_offsets)
    kv_start = tile.kv_range.start // block_kv * block_kv
    stage = _KVStage(tile, plan, thread, kv_start)

    def reduce_query(combine: Callable[[Value, Value], Value], x: Value) -> Value:
        return gpu().reduce_neighbours(combine, x, threads_per_query)

    # Scale each query to [-1, 1] so that it does not overflow f16.
    source = prepared_queries.at(tile.get_token_index(query), tile.get_head(query))
    abs_max = Variable(1e-20)
    for dim in loop(column_offsets[0], key_size, 4 * threads_per_query, unroll=8):
        abs_max.set(fold(maximum, [abs_max, *map(abs, (source + dim).read(4))]))
    query_scale = reduce_query(maximum, abs_max.get())
    queries = []
    for column_start in range(0, key_size, block_kv):
        width = min(block_kv, key_size - column_start)
        thread_values = [
            x
            for dim in column_offsets[: width // (4 * threads_per_query)]
            for x in (source + column_start + dim).read(4)
        ]
        probabilities.write_row([x * (1.0 / query_scale) for x in thread_values])
        barrier()
        queries += [
            shape.left(probabilities.tile_pointer + k, probabilities.pitch)
            for k in range(0, width, shape.k)
        ]
        barrier()

    kv_range = tile.get_kv_range(query)
    softmax = OnlineSoftmax()
    accumulators = [shape.sums() for _ in range(0, value_size, shape.n)]
    for block_start in loop(kv_start, tile.kv_range.stop, block_kv, unroll=0):
        stage.stage_block(KEYS, block_start)
        for key_index in shape.iter_offsets(block_kv, shape.n):
            products = shape.sums()
            for i, fragment in enumerate(queries):
                products.add_product(
                    fragment, stage.load_rhs_fragment(KEYS, key_index, i * shape.k)
                )
            products.store(scores.tile_pointer + key_index, scores.pitch)
        barrier()

        positions = [
            block_start + column_offset + i for column_offset in column_offsets for i in range(4)
        ]
        row = [
            params.variant.apply_softcap(score * query_scale)
            for score in scores.read_row(len(column_offsets))
        ]
        row = [kv_range.mask_score(score, position) for score, position in zip(row, positions)]
        rescale_factor = softmax.update_max(reduce_query(maximum, fold(maximum, row)))
        probabilities.write_row(softmax.compute_probabilities(row))
        scores.write_row([rescale_factor] * (shape.n // threads_per_query))

        stage.stage_block(VALUES, block_start)
        rescale_fragment = accumulators[0].load_scale_tile(scores.tile_pointer, scores.pitch)
        for accumulator in accumulators:
            accumulator.scale(rescale_fragment)
        for key_index in shape.iter_offsets(block_kv, shape.k):
            fragment = shape.left(probabilities.tile_pointer + key_index, probabilities.pitch)
            for j, accumulator in enumerate(accumulators):
                accumulator.add_product(
                    fragment, stage.load_rhs_fragment(VALUES, key_index, j * shape.n)
                )
        barrier()

    exp_sum = reduce_query(Value.__add__, softmax.exp_sum.get())
    with when((query < tile.query_count) & (column_offsets[0] == 0)):
        tile.store_lse(query, softmax, exp_sum)
    for column_start in range(0, value_size, block_kv):
        block_accumulators = accumulators[column_start // shape.n :][: block_kv // shape.n]
        for j, accumulator in enumerate(block_accumulators):
            accumulator.store(scores.tile_pointer + j * shape.n, scores.pitch)
        barrier()
        with when(query < tile.query_count):
            vector_count = len(block_accumulators) * shape.n // (4 * threads_per_query)
            for dim in column_offsets[:vector_count]:
                output_values = (scores.row_pointer + dim).read(4)
                (tile.get_output_pointer(query) + column_start + dim).write(
                    [x * (1.0 / exp_sum) for x in output_values]
                )
        barrier()


class _SharedRows:
    """A [block_q, block_kv] matrix in shared memory.

    `tile_pointer` addresses the subgroup's rows, and `row_pointer` the row of this thread's query.
    """

    def __init__(
        self, dtype: Type, plan: TilePlan, thread: Value, column_offsets: list[Value]
    ) -> None:
        self.pitch = plan.block_kv + _PADDING_BYTES // dtype.nbytes
        self._column_offsets = column_offsets
        base_pointer = shared(dtype, plan.block_q * self.pitch)
        m = plan.shape.m
        self.tile_pointer = base_pointer + thread // gpu().subgroup * (m * self.pitch)
        self.row_pointer = base_pointer + thread // (gpu().subgroup // m) * self.pitch

    def read_row(self, vector_count: int) -> list[Value]:
        return [
            x
            for column in self._column_offsets[:vector_count]
            for x in (self.row_pointer + column).read(4)
        ]

    def write_row(self, values: list[Value]) -> None:
        for i in range(0, len(values), 4):
            (self.row_pointer + self._column_offsets[i // 4]).write(values[i : i + 4])


class _KVStage:
    """A shared-memory f16 buffer that alternates between a block's keys and its values.

    While the keys are staged, the values are prefetched into registers, and vice versa. Positions
    past the end are zeroed, because stale data may be NaN and 0 * NaN is NaN.
    """

    def __init__(self, tile: QueryTile, plan: TilePlan, thread: Value, kv_start: Value) -> None:
        self._tile = tile
        self._plan = plan
        self._thread = thread
        self._layout = tile.params.cache.layout
        self._pitches = [head_size + _PADDING_BYTES // 2 for head_size in self._layout.head_sizes]
        self._shared_buffer = shared(f16, plan.block_kv * max(self._pitches))
        self._page_id = Variable(tile.get_page_id(kv_start))
        self._key_words = [list(map(Variable, words)) for words in self._load_words(KEYS, kv_start)]
        self._value_words: list[list[Value]] = []

    def stage_block(self, kv_index: int, start: Value) -> None:
        """Stage the keys or values of the block at `start`, and prefetch the next operand."""
        registers: Sequence[Sequence[Value]] = (
            self._key_words if kv_index == KEYS else self._value_words
        )
        coordinates = self._get_thread_coordinates(kv_index)
        for (key_index, dim), loaded_words in zip(coordinates, registers):
            words = list(loaded_words)
            pointer = self._shared_buffer + key_index * self._pitches[kv_index] + dim
            if self._layout.is_quantized:
                floats = self._layout.decode_floats(words, dim, 8)
                words = [gpu().to_halves(a, b) for a, b in zip(floats[::2], floats[1::2])]
            pointer.cast(u32).write(
                [select(start + key_index < self._tile.kv_range.stop, word, 0) for word in words]
            )
        if kv_index == KEYS:
            self._value_words = self._load_words(VALUES, start)
            self._page_id.set(self._tile.get_page_id(start + self._plan.block_kv))
        else:
            next_key_words = self._load_words(KEYS, start + self._plan.block_kv)
            for variables, loaded_words in zip(self._key_words, next_key_words):
                for variable, word in zip(variables, loaded_words):
                    variable.set(word)
        barrier()

    def load_rhs_fragment(self, kv_index: int, key_index: Index, dim: int) -> Value:
        pointer: Pointer = self._shared_buffer + key_index * self._pitches[kv_index] + dim
        return self._plan.shape.right(pointer, self._pitches[kv_index], transposed=kv_index == KEYS)

    def _get_thread_coordinates(self, kv_index: int) -> list[tuple[Value, Value]]:
        """Return (key_index, dim) of this thread's 8-element vectors, in coalesced order."""
        block_kv = self._plan.block_kv
        vectors_per_head = self._layout.head_sizes[kv_index] // 8
        vector_count = block_kv * vectors_per_head
        thread_count = self._plan.subgroup_count * gpu().subgroup
        vector_indices = [
            self._thread + i
            if i + thread_count <= vector_count
            else minimum(self._thread + i, vector_count - 1)
            for i in range(0, vector_count, thread_count)
        ]
        if kv_index == VALUES and not self._layout.is_quantized:
            return [
                (vector_index // vectors_per_head, vector_index % vectors_per_head * 8)
                for vector_index in vector_indices
            ]
        return [
            (vector_index % block_kv, vector_index // block_kv * 8)
            for vector_index in vector_indices
        ]

    def _load_words(self, kv_index: int, start: Value) -> list[list[Value]]:
        page = self._tile.get_page_by_id(self._page_id.get())
        coordinates = self._get_thread_coordinates(kv_index)
        return [
            self._layout.load_words(page, kv_index, start % PAGE_SIZE + key_index, dim, 8)
            for key_index, dim in coordinates
        ]
