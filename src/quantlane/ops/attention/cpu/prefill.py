"""CPU prefill attention, vectorized across queries.

With one query per SIMD lane, attention is two ordinary matmuls, and the softmax needs no cross-lane
reduction.
"""

# `RegisterTile` calls its callbacks immediately, so closures over loop variables are safe.
# ruff: noqa: B023

from quantlane.lang import (
    Index,
    Pointer,
    Target,
    Value,
    Variable,
    as_value,
    ceil_div,
    f32,
    i32,
    loop,
    maximum,
    minimum,
    shared,
    when,
)
from quantlane.lang.cpu.targets import get_cpu_target
from quantlane.lang.tiles import RegisterTile, load_transposed, transpose_8x8
from quantlane.ops.attention.cache import KEYS, PAGE_SIZE, VALUES
from quantlane.ops.attention.params import AttentionParams, QueryTile
from quantlane.ops.attention.preprocess import HeadPreprocessor, store_batch_kv
from quantlane.ops.attention.softmax import INITIAL_MAX, OnlineSoftmax
from quantlane.ops.attention.thread_group import HeadThreadGroup
from quantlane.ops.attention.variant import KVRange, Variant

TARGET_TASK_COUNT = 32  # tasks per launch; enough to balance the load of up to 16 threads
_VECTOR_COUNT = 3  # query vectors per register tile


def get_panel_width(target: Target) -> int:
    """Return the number of queries per panel.

    Queries are transposed 8 at a time, so two 4-lane vectors are treated as one 8-lane vector.
    """
    return _VECTOR_COUNT * max(target.lanes, 8)


def _get_max_panel_count(params: AttentionParams) -> int:
    """Return the maximum panel count of a task. The panels share one f32 conversion per page."""
    head_sizes = params.cache.layout.head_sizes
    return 8 if sum(head_sizes) <= 256 else 4 if max(head_sizes) <= 256 else 1


def launch_prefill(params: AttentionParams) -> None:
    store_batch_kv(params)
    panel_width = get_panel_width(params.device.target)
    token_count, head_count, _ = params.q.shape
    panel_count = (
        ceil_div(token_count * params.head_shape.group_size, panel_width)
        * head_count
        // params.head_shape.group_size
    )
    panels_per_task = min(ceil_div(panel_count, TARGET_TASK_COUNT), _get_max_panel_count(params))
    block_q = panels_per_task * panel_width
    params.device.launch(prefill_kernel, params.get_grid(block_q), params, block_q)


class _QueryPanel:
    """`_VECTOR_COUNT` vectors of queries, with their accumulators and online softmax state."""

    def __init__(self, scratch: Pointer, panel_index: Value, head_sizes: tuple[int, int]) -> None:
        self.head_sizes = head_sizes
        self.width = get_panel_width(get_cpu_target())
        self.lane_count = self.width // _VECTOR_COUNT
        width = self.width
        target = get_cpu_target()
        # Rows per register tile.
        self.tile_height = target.register_count * target.lanes // self.lane_count // 4
        # The queries and the accumulators are [head_size, width].
        self.queries = scratch + panel_index * self.get_float_count(head_sizes)
        self.accumulators = self.queries + head_sizes[KEYS] * width
        self.maxima = self.accumulators + head_sizes[VALUES] * width
        self.exp_sums = self.accumulators + (head_sizes[VALUES] + 1) * width
        # The KV range of each query.
        self.kv_starts = (self.accumulators + (head_sizes[VALUES] + 2) * width).cast(i32)
        self.kv_stops = (self.accumulators + (head_sizes[VALUES] + 3) * width).cast(i32)

    @staticmethod
    def get_float_count(head_sizes: tuple[int, int]) -> int:
        return (sum(head_sizes) + 4) * get_panel_width(get_cpu_target())

    def load_vector(self, row: Pointer, j: int) -> Value:
        return (row + j * self.lane_count).load(self.lane_count)

    def process_page(
        self, keys: Pointer, values: Pointer, scores: Pointer, page_start: Value, variant: Variant
    ) -> None:
        """Attend to the page at `page_start`. `keys` and `values` come from `_pack_f32_panels`."""
        lane_count = self.lane_count
        width = self.width
        tile_height = self.tile_height
        vector_indices = range(_VECTOR_COUNT)
        visible_range = KVRange(self.kv_starts[0], self.kv_stops[width - 1]).intersect_range(
            page_start, PAGE_SIZE
        )
        key_start = visible_range.start - page_start
        key_stop = visible_range.stop - page_start
        key_size = self.head_sizes[KEYS]
        with when(key_start < key_stop):
            for key_index in loop(key_start // tile_height * tile_height, key_stop, tile_height):
                tile = RegisterTile.zeros(tile_height, _VECTOR_COUNT, lane_count)
                key_panel = keys + key_index // 8 * 8 * key_size + key_index % 8
                self.accumulate_product(tile, key_panel, self.queries, 0, key_size)
                for i, j, value in tile:
                    (scores + key_index * width)[i * width + j * lane_count] = value
            is_unmasked = KVRange(self.kv_starts[width - 1], self.kv_stops[0]).contains_range(
                page_start, PAGE_SIZE
            )
            with when(variant.softcap is not None or ~is_unmasked):
                for key_index in loop(key_start, key_stop):
                    row = scores + key_index * width
                    position = (page_start + key_index).to(i32)
                    for j in vector_indices:
                        kv_range = KVRange(
                            self.load_vector(self.kv_starts, j), self.load_vector(self.kv_stops, j)
                        )
                        row[j * lane_count] = kv_range.mask_score(
                            variant.apply_softcap(self.load_vector(row, j)), position
                        )

            rescale_factors = self.update_softmax(scores, key_start, key_stop)
            for dim in loop(0, self.head_sizes[VALUES], tile_height):
                accumulators = self.accumulators + dim * width
                tile = RegisterTile(
                    tile_height,
                    _VECTOR_COUNT,
                    lambda i, j: self.load_vector(accumulators + i * width, j) * rescale_factors[j],
                )
                self.accumulate_product(
                    tile, values + dim // 8 * 8 * PAGE_SIZE + dim % 8, scores, key_start, key_stop
                )
                for i, j, value in tile:
                    accumulators[i * width + j * lane_count] = value

    def update_softmax(self, scores: Pointer, key_start: Value, key_stop: Value) -> list[Value]:
        """Replace `scores` with probabilities and return the accumulators' rescale factors."""
        running_maxima = [Variable(self.load_vector(self.maxima, j)) for j in range(_VECTOR_COUNT)]
        rescale_factors = []
        for key_index in loop(key_start, key_stop):
            for j, running_max in enumerate(running_maxima):
                running_max.set(
                    maximum(running_max, self.load_vector(scores + key_index * self.width, j))
                )
        # Process one vector at a time, so that the `exp2` coefficients stay in registers.
        for j, running_max in enumerate(running_maxima):
            softmax = OnlineSoftmax(
                self.load_vector(self.maxima, j), self.load_vector(self.exp_sums, j)
            )
            rescale_factors.append(softmax.update_max(running_max.get()))
            for key_index in loop(key_start, key_stop):
                row = scores + key_index * self.width
                [row[j * self.lane_count]] = softmax.compute_probabilities(
                    [self.load_vector(row, j)]
                )
            self.maxima[j * self.lane_count] = softmax.running_max.get()
            self.exp_sums[j * self.lane_count] = softmax.exp_sum.get()
        return rescale_factors

    def accumulate_product(
        self, tile: RegisterTile, lhs: Pointer, rhs: Pointer, start: Index, stop: Index
    ) -> None:
        for k in loop(start, stop):
            lhs_column = lhs + k * 8
            row = rhs + k * self.width
            tile.add_outer_product(lambda i: lhs_column[i], lambda j: self.load_vector(row, j))


def _pack_f32_panels(matrix: Pointer, row_count: int, column_count: int) -> Pointer:
    """Convert `matrix` to f32 panels of 8 columns, which a register tile reads sequentially."""
    packed_panels = shared(f32, row_count * column_count)
    for row in loop(row_count):
        for column in range(0, column_count, 8):
            vector = (matrix + row * column_count + column).load(8)
            (packed_panels + row * 8)[column * row_count] = vector
    return packed_panels


def prefill_kernel(params: AttentionParams, block_q: Value) -> None:
    tile = QueryTile(params, block_q)
    layout = params.cache.layout
    panel_width = get_panel_width(get_cpu_target())
    tile.emit_prologue()
    head_sizes = layout.head_sizes
    key_size, value_size = head_sizes
    panel_count = ceil_div(tile.query_count, panel_width)
    preprocessor = HeadPreprocessor(params, HeadThreadGroup())
    scratch = shared(f32, _get_max_panel_count(params) * _QueryPanel.get_float_count(head_sizes))
    transpose_buffer = shared(f32, 8 * max(head_sizes))
    scores = shared(f32, PAGE_SIZE * panel_width)
    zero = as_value(0.0, f32.x(8))

    for query_start in loop(0, panel_count * panel_width, 8):
        panel = _QueryPanel(scratch, query_start // panel_width, head_sizes)
        lane = query_start % panel_width
        for query_offset in loop(8):
            i = query_start + query_offset
            preprocessor.prepare_query(
                tile.get_token_index(i),
                tile.get_position(i),
                tile.get_head(i),
                transpose_buffer + query_offset * key_size,
            )
            kv_range = tile.get_kv_range(i)
            panel.kv_starts[lane + query_offset] = kv_range.start
            panel.kv_stops[lane + query_offset] = kv_range.stop
        for dim in loop(0, key_size, 8):
            for row, value in enumerate(load_transposed(transpose_buffer + dim, key_size)):
                (panel.queries + dim * panel_width + lane)[row * panel_width] = value
        for dim in loop(value_size):
            panel.accumulators[dim * panel_width + lane] = zero
        panel.maxima[lane] = zero + INITIAL_MAX
        panel.exp_sums[lane] = zero

    for page_start in loop(
        tile.kv_range.start // PAGE_SIZE * PAGE_SIZE, tile.kv_range.stop, PAGE_SIZE
    ):
        page = tile.get_page(page_start)
        keys = _pack_f32_panels(layout.load_matrix(page, KEYS), key_size, PAGE_SIZE)
        values = _pack_f32_panels(layout.load_matrix(page, VALUES), PAGE_SIZE, value_size)
        for panel_index in loop(panel_count):
            _QueryPanel(scratch, panel_index, head_sizes).process_page(
                keys, values, scores, page_start, params.variant
            )

    for query_start in loop(0, tile.query_count, 8):
        panel = _QueryPanel(scratch, query_start // panel_width, head_sizes)
        lane = query_start % panel_width
        inverse_sums = 1.0 / (panel.exp_sums + lane).load(8)
        for dim in loop(0, value_size, 8):
            accumulators = panel.accumulators + dim * panel_width + lane
            transposed_rows = transpose_8x8(
                [(accumulators + i * panel_width).load(8) * inverse_sums for i in range(8)]
            )
            for row, value in enumerate(transposed_rows):
                (transpose_buffer + dim)[row * value_size] = value
        for query_offset in loop(minimum(tile.query_count - query_start, 8)):
            output_pointer = tile.get_output_pointer(query_start + query_offset)
            exp_sum = panel.exp_sums[lane + query_offset]
            tile.store_lse(
                query_start + query_offset,
                OnlineSoftmax(panel.maxima[lane + query_offset]),
                exp_sum,
            )
            for dim in loop(0, value_size, 8):
                output_pointer[dim] = (transpose_buffer + query_offset * value_size + dim).load(8)
