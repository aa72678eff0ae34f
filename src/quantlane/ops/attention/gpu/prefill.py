"""Portable GPU prefill attention: a query tile stays in shared memory for the loop over pages."""

from quantlane.lang import (
    Tensor,
    Value,
    barrier,
    f32,
    fold,
    loop,
    maximum,
    minimum,
    shared,
    total,
    when,
    workgroup,
)
from quantlane.lang.tiles import RegisterTile
from quantlane.ops.attention.cache import KEYS, PAGE_SIZE, VALUES
from quantlane.ops.attention.params import AttentionParams, QueryTile
from quantlane.ops.attention.preprocess import store_batch_kv
from quantlane.ops.attention.softmax import OnlineSoftmax

# Each of a query's threads computes 4 scores per page and a slice of the output columns.
_THREADS_PER_QUERY = 16


def launch_prefill(params: AttentionParams) -> None:
    target = params.device.target
    key_size, value_size = params.cache.layout.head_sizes
    max_query_count = target.shared_bytes // (4 * (key_size + PAGE_SIZE + _THREADS_PER_QUERY))
    thread_count = 128 if max_query_count >= 32 and target.max_threads >= 128 else 64
    queries_per_thread = min(
        4, 1024 // value_size, max_query_count * _THREADS_PER_QUERY // thread_count
    )
    queries = store_batch_kv(params, prepare_queries=True)
    grid = params.get_grid(thread_count // _THREADS_PER_QUERY * queries_per_thread)
    params.device.launch(
        prefill_kernel,
        grid,
        params,
        queries,
        thread_count=thread_count,
        queries_per_thread=queries_per_thread,
    )


def prefill_kernel(
    params: AttentionParams, queries: Tensor, *, thread_count: int, queries_per_thread: int
) -> None:
    """Attend with one query tile, holding `queries_per_thread` output rows in each thread."""
    thread = workgroup(thread_count)
    layout = params.cache.layout
    block_q = thread_count // _THREADS_PER_QUERY * queries_per_thread
    key_size, value_size = layout.head_sizes
    tile = QueryTile(params, block_q)
    tile.emit_prologue()
    lane = thread % _THREADS_PER_QUERY
    first_query = thread // _THREADS_PER_QUERY * queries_per_thread
    shared_queries = shared(f32, block_q * key_size)
    probabilities = shared(f32, block_q * PAGE_SIZE)
    exchange_buffer = shared(f32, block_q * _THREADS_PER_QUERY)
    for offset in loop(4 * thread, block_q * key_size, 4 * thread_count):
        query = queries.at(
            tile.get_token_index(offset // key_size), tile.get_head(offset // key_size)
        )
        (shared_queries + offset).write((query + offset % key_size).read(4))

    def all_gather(values: list[Value]) -> list[list[Value]]:
        for i, value in enumerate(values):
            exchange_buffer[(first_query + i) * _THREADS_PER_QUERY + lane] = value
        barrier()
        return [
            (exchange_buffer + (first_query + i) * _THREADS_PER_QUERY).read(_THREADS_PER_QUERY)
            for i in range(queries_per_thread)
        ]

    def load_floats(kv_index: int, page_offset: Value, dim: Value, value_count: int) -> list[Value]:
        return layout.decode_floats(
            layout.load_words(page, kv_index, page_offset, dim, value_count), dim, value_count
        )

    def compute_score(i: int, product: Value, page_start: Value, page_offset: int) -> Value:
        masked_score = tile.apply_sparse_mask(
            first_query + i, params.variant.apply_softcap(product), page_start, lane + page_offset
        )
        return kv_ranges[i].mask_score(masked_score, page_start + lane + page_offset)

    def load_thread_columns(page_offset: Value) -> list[Value]:
        vectors = [
            load_floats(VALUES, page_offset, minimum(dim, value_size - vector_width), vector_width)
            for dim in columns
        ]
        return [x for vector in vectors for x in vector]

    vector_width = 8 if value_size >= 8 * _THREADS_PER_QUERY else 4
    columns = [
        lane * vector_width + column_start
        for column_start in range(0, value_size, _THREADS_PER_QUERY * vector_width)
    ]
    kv_ranges = [tile.get_kv_range(first_query + i) for i in range(queries_per_thread)]
    page_offsets = range(0, PAGE_SIZE, _THREADS_PER_QUERY)
    accumulators = RegisterTile.zeros(queries_per_thread, len(columns) * vector_width)
    softmaxes = [OnlineSoftmax() for _ in range(queries_per_thread)]
    barrier()

    for page_start in loop(
        tile.kv_range.start // PAGE_SIZE * PAGE_SIZE, tile.kv_range.stop, PAGE_SIZE
    ):
        page = tile.get_page(page_start)
        products = RegisterTile.zeros(queries_per_thread, len(page_offsets))
        for dim in loop(0, key_size, 8, unroll=2):
            products.add_dot_products(
                [
                    (shared_queries + (first_query + i) * key_size + dim).read(8)
                    for i in range(queries_per_thread)
                ],
                [load_floats(KEYS, lane + page_offset, dim, 8) for page_offset in page_offsets],
            )
        scores = [
            [
                compute_score(i, x, page_start, page_offset)
                for x, page_offset in zip(products.get_row(i), page_offsets)
            ]
            for i in range(queries_per_thread)
        ]
        for i, thread_maxima in enumerate(all_gather([fold(maximum, row) for row in scores])):
            accumulators.scale_row(i, softmaxes[i].update_max(fold(maximum, thread_maxima)))
            row = softmaxes[i].compute_probabilities(scores[i])
            for page_offset, probability in zip(page_offsets, row):
                probabilities[(first_query + i) * PAGE_SIZE + lane + page_offset] = probability
        barrier()
        value_count = minimum(tile.kv_range.stop - page_start, PAGE_SIZE)
        for key_index in loop(0, value_count, 4, unroll=2):
            # Clamp to the last value: stale data past the end may be NaN, and 0 * NaN is NaN.
            value_rows = [
                load_thread_columns(minimum(key_index + i, value_count - 1)) for i in range(4)
            ]
            probability_rows = [
                (probabilities + (first_query + i) * PAGE_SIZE + key_index).read(4)
                for i in range(queries_per_thread)
            ]
            accumulators.add_dot_products(probability_rows, list(zip(*value_rows)))

    for i, partial_sums in enumerate(all_gather([softmax.exp_sum.get() for softmax in softmaxes])):
        exp_sum = total(partial_sums)
        is_valid = first_query + i < tile.query_count
        with when(is_valid & (lane == 0)):
            tile.store_lse(first_query + i, softmaxes[i], exp_sum)
        for vector_index, dim in enumerate(columns):
            with when(is_valid & (dim < value_size)):
                vector = accumulators.get_row(i)[vector_index * vector_width :][:vector_width]
                (tile.get_output_pointer(first_query + i) + dim).write(
                    [x * (1.0 / exp_sum) for x in vector]
                )
