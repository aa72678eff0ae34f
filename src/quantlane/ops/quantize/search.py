"""The quantization search for all formats. Each lane processes one row's blocks in order.

For each block: fit a float scale to each sub-block, derive the block scale from them, select each
sub-block's best sub-scale near its fit, and round the weights. The objective is the sum of
`importance * error²`.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from quantlane.formats.encoding import BlockEncoder, ScaleTable
from quantlane.formats.levels import Codebook
from quantlane.lang import (
    Index,
    Value,
    Variable,
    as_value,
    f32,
    fma,
    grid_position,
    i32,
    loop,
    maximum,
    minimum,
    select,
    sqrt,
    target,
    u32,
)
from quantlane.ops.quantize.records import NOT_FINITE, TOO_LARGE, BlockRecord, TileView

FEEDBACK_BLOCK_COLUMNS = 16  # number of columns that error propagation updates together
# The number of initial scales that `fit_sub_block` evaluates per initializer.
_TRIAL_COUNT = 8
_CODEBOOK_TRIAL_COUNT = 4
FLOAT16_MAX = 65504.0


class SearchProblem(NamedTuple):
    """The inputs of `search_kernel`: Arrays on the host, and Tensors inside the kernel."""

    weights: Any  # [tile, column, row of the tile]
    importance: Any  # [column]
    codebook_entries: Any = None  # `Codebook.entries`
    codebook_indices: Any = None  # `Codebook.index_table`
    # With error feedback, columns are in quantization order, and column i's error is subtracted
    # from a later column j with the factor at [j // n, i, j % n], where n = FEEDBACK_BLOCK_COLUMNS.
    feedback_factors: Any = None
    permutation: Any = None  # [column]: the column's index in the original row


class _AffineParams(NamedTuple):
    """Parameters that approximate a sub-block as `scale * (level + level_shift) - min_offset`."""

    scale: Value
    min_offset: Value | float = 0.0
    level_shift: Value | float = 0.0


class _BestCandidate:
    """Tracks the candidate with the minimum error, independently in each lane."""

    def __init__(self, value_count: int) -> None:
        dtype = f32.x(target().lanes)
        self._min_error = Variable(3e38, dtype)
        self._best_values = [Variable(0.0, dtype) for _ in range(value_count)]

    def update(self, error: Value, *candidate: Value | float) -> None:
        is_better = error < self._min_error
        for best_value, value in zip((self._min_error, *self._best_values), (error, *candidate)):
            best_value.set(select(is_better, value, best_value))

    def __iter__(self) -> Iterator[Value]:
        return (best_value.get() for best_value in self._best_values)


def search_kernel(
    problem: SearchProblem, records: Any, blocks_per_task: Value, encoder: BlockEncoder
) -> None:
    """Quantize `blocks_per_task` blocks of one tile of rows."""
    tile_index, task_index = grid_position()
    start_block = task_index * blocks_per_task
    stop_block = minimum((task_index + 1) * blocks_per_task, records.shape[1])
    for block_index in loop(start_block, stop_block):
        _BlockSearch(problem, records, encoder, tile_index, block_index).quantize_block()


class _BlockSearch:
    def __init__(
        self,
        problem: SearchProblem,
        records: Any,
        encoder: BlockEncoder,
        tile_index: Value,
        block_index: Value,
    ) -> None:
        self.problem = problem
        self.encoder = encoder
        self.levels = encoder.levels
        self.x = TileView(problem.weights, tile_index)
        self.block_size = encoder.format.block_size
        self.start_column = block_index * self.block_size
        self.has_minimum = encoder.format.traits.has_minimum
        source_block_index = self.get_source_column(self.start_column) // self.block_size
        self.record = BlockRecord(records, tile_index, source_block_index, encoder)
        # Below 3 bits, refining a scale takes 25% of the time and reduces the error by 0.1%.
        is_coarse = isinstance(self.levels, Codebook) and self.levels.entry_size == 8
        self.should_refine = not is_coarse or problem.feedback_factors is not None

    def quantize_block(self) -> None:
        self.propagate_errors(0, self.start_column, self.block_size)
        max_abs_bits = Variable(0, i32.x(target().lanes))  # as an integer, NaN exceeds infinity
        for k in loop(self.start_column, self.start_column + self.block_size):
            max_abs_bits.set(maximum(max_abs_bits, abs(self.x[k]).bitcast(i32)))
        self.max_abs = maximum(max_abs_bits.get().bitcast(f32), 1e-30)
        max_scale = Variable(0.0, self.max_abs.type)
        max_min_offset = Variable(0.0, self.max_abs.type)
        for start_column in self.iter_sub_blocks():
            scale, min_offset, level_shift = self.fit_sub_block(start_column)
            self.store_sub_block(
                start_column, scale, min_offset if self.has_minimum else level_shift
            )
            max_scale.set(select(abs(scale) > abs(max_scale), scale, max_scale))
            min_offset = as_value(min_offset)
            max_min_offset.set(
                select(abs(min_offset) > abs(max_min_offset), min_offset, max_min_offset)
            )

        sub_scale_range = self.encoder.sub_scale_range or range(1, 2)
        d = max_scale / float(max(sub_scale_range, key=abs))
        dmin = max_min_offset / float(sub_scale_range[-1])
        is_representable = maximum(abs(d), abs(dmin)) <= FLOAT16_MAX
        if scale_table := self.encoder.scale_table:
            table_size, decode_scale = scale_table
            is_representable = d <= 1.5 * decode_scale(as_value(table_size - 1, u32))
        error_code = select(
            max_abs_bits >= 0x7F800000,
            NOT_FINITE,
            select(is_representable, as_value(0, i32), TOO_LARGE),
        )
        float16_scales = [target().to_half(block_scale) for block_scale in (d, dmin)]
        self.record.store_header(*float16_scales, error_code)
        d, dmin = (
            as_value(1.0) if scale_table else target().from_half(block_scale)
            for block_scale in float16_scales
        )
        for start_column in self.iter_sub_blocks():
            self.propagate_errors(self.start_column, start_column, self.encoder.sub_block_size)
            self.round_sub_block(start_column, self.select_sub_scales(start_column, d, dmin))

    def iter_sub_blocks(self) -> Iterator[Value]:
        return loop(
            self.start_column, self.start_column + self.block_size, self.encoder.sub_block_size
        )

    def get_source_column(self, column: Value) -> Value:
        permutation = self.problem.permutation
        return column if permutation is None else permutation[column].to(target().index_type)

    def store_sub_block(
        self, start_column: Value, sub_scale: Value, sub_min: Value | float
    ) -> None:
        self.record.store_sub_block(
            self.get_source_column(start_column) % self.block_size, sub_scale, as_value(sub_min)
        )

    def fit_sub_block(self, start_column: Value) -> _AffineParams:
        """Fit a sub-block's affine parameters by least squares, from several initial values."""
        best_candidate = _BestCandidate(3)
        initializers, trial_count = self.build_initializers(start_column)
        refinement_count = (1 if self.encoder.sub_scale_range else 2) if self.should_refine else 0
        # Initial trials and refinements share one loop, to reduce code size.
        for trial_index in loop(len(initializers) * trial_count + refinement_count):
            params = _AffineParams(*best_candidate)
            fraction = (trial_index % trial_count).to(f32) / float(trial_count - 1)
            for initializer_index, initializer in enumerate(initializers):
                pairs = zip(initializer(fraction), params)
                is_selected = trial_index // trial_count == initializer_index
                params = _AffineParams(*(select(is_selected, *pair) for pair in pairs))
            self.refine_params(start_column, params, best_candidate)
        return _AffineParams(*best_candidate)

    def build_initializers(
        self, start_column: Value
    ) -> tuple[Sequence[Callable[[Value], _AffineParams]], int]:
        """Return functions from [0, 1] to initial parameters, and the trial count for each."""
        min_value = Variable(self.x[start_column])
        max_value = Variable(self.x[start_column])
        sum_of_squares = Variable(0.0, min_value.type)
        total_importance = Variable(0.0)
        for k in loop(start_column, start_column + self.encoder.sub_block_size):
            # Use sqrt(importance), or one important weight would dominate the scale estimate.
            x = self.x[k]
            importance = sqrt(self.problem.importance[k])
            min_value.set(minimum(min_value, x))
            max_value.set(maximum(max_value, x))
            normalized_x = x / self.max_abs
            sum_of_squares += importance * normalized_x * normalized_x
            total_importance += importance
        if isinstance(levels := self.levels, Codebook):
            rms = self.max_abs * sqrt(sum_of_squares / total_importance)
            entries = levels.entries
            rms_scale = rms / float(np.sqrt(np.mean(entries**2)))
            constant_entries = entries[np.ptp(entries, axis=1) == 0]
            constant_scale = rms / float(np.abs(constant_entries).max(initial=1e-3))

            def build_codebook_params(level_shift: float, fraction: Value) -> _AffineParams:
                """Return initial parameters. The last trial fits a sub-block of equal weights."""
                scale = select(fraction < 0.9, rms_scale * (0.7 + 0.9 * fraction), constant_scale)
                return _AffineParams(scale, 0.0, level_shift)

            initializers = [partial(build_codebook_params, shift) for shift in levels.shifts]
            return initializers, _CODEBOOK_TRIAL_COUNT
        min_level, max_level, level_spacing = levels.range_and_max_gap
        level_range = max_level - min_level if self.has_minimum else max(max_level, -min_level)
        # A divisor below 1 leaves the extreme levels unused; a divisor above 1 clips the extreme
        # weights.
        min_divisor = 1 - min(0.25, 4 * level_spacing / level_range)
        max_divisor = 1 + min(1.4 * level_spacing / level_range, 1.6)

        def build_params(
            unclipped_scale: Value, margin: float | None, fraction: Value
        ) -> _AffineParams:
            scale = unclipped_scale / (min_divisor + (max_divisor - min_divisor) * fraction)
            if margin is None:
                return _AffineParams(scale)
            return _AffineParams(scale, margin * (level_range * scale - value_range) - range_start)

        if self.has_minimum:
            range_start = (
                minimum(min_value, 0.0) if self.encoder.sub_scale_range else min_value.get()
            )
            value_range = max_value - range_start
            initializers = [
                partial(build_params, value_range / level_range, margin_ratio)
                for margin_ratio in (0.0, 0.5, 1.0)
            ]
            return initializers, _TRIAL_COUNT
        positive_scale = maximum(max_value / max_level, min_value / min(min_level, -1e-9))
        negative_scale = -maximum(-min_value / max_level, -max_value / min(min_level, -1e-9))
        sub_scale_range = self.encoder.sub_scale_range
        can_negate_scale = (
            max_level != -min_level
            and not self.encoder.scale_table
            and not (sub_scale_range and sub_scale_range[0] >= 0)
        )
        scales = [positive_scale, negative_scale] if can_negate_scale else [positive_scale]
        return [partial(build_params, scale, None) for scale in scales], _TRIAL_COUNT

    def refine_params(
        self, start_column: Value, params: _AffineParams, best_candidate: _BestCandidate
    ) -> None:
        """Round with `params`, refit them by least squares, and update `best_candidate`.

        The sums are in units of `params.scale`.
        """
        scale = self.clamp_scale(params.scale)
        sums = self.compute_weighted_sums(start_column, params)
        sum_ee, sum_eq, sum_qq, sum_e, sum_q, total_importance = sums
        offset_delta = as_value(0.0)
        offset_error = as_value(0.0)
        if self.has_minimum:
            determinant = total_importance * sum_qq - sum_q * sum_q
            offset_delta = select(
                determinant > 1e-4 * total_importance * sum_qq,
                (sum_e * sum_qq - sum_eq * sum_q) / determinant,
                sum_e / total_importance,
            )
            if self.encoder.sub_scale_range:
                offset_delta = minimum(offset_delta, params.min_offset / scale)
            sum_eq = sum_eq - offset_delta * sum_q
            offset_error = offset_delta * (offset_delta * total_importance - 2 * sum_e)
        scale_delta = maximum(sum_eq / maximum(sum_qq, 1e-30), -1.0)
        error = sum_ee + scale_delta * (scale_delta * sum_qq - 2 * sum_eq) + offset_error
        # Break ties between exact fits by the smallest scale, so equal sub-blocks get equal scales.
        error = error + 1e-5 * (sum_ee + total_importance)
        relative_scale = scale / self.max_abs
        best_candidate.update(
            error * relative_scale * relative_scale,
            scale * (1 + scale_delta),
            params.min_offset - offset_delta * scale,
            params.level_shift,
        )

    def compute_weighted_sums(self, start_column: Value, params: _AffineParams) -> list[Value]:
        """Return the importance-weighted sums of e², eq, q², e, q and 1 (e: error, q: level)."""
        accumulators = [Variable(0.0, self.max_abs.type) for _ in range(6)]
        group_size = self.levels.group_size
        inverse_scale = 1.0 / self.clamp_scale(params.scale)
        stop_column = start_column + self.encoder.sub_block_size
        for k in loop(start_column, stop_column, group_size, unroll=4 if group_size == 1 else 0):
            for i, (error, level, _) in enumerate(self.quantize_group(k, params, inverse_scale)):
                importance = self.problem.importance[k + i]
                factor_pairs = [
                    (importance * error, error),
                    (importance * error, level),
                    (importance * level, level),
                    (importance, error),
                    (importance, level),
                ]
                for accumulator, (a, b) in zip(accumulators, factor_pairs):
                    accumulator.set(fma(a, b, accumulator))
                accumulators[-1] += importance
        return [accumulator.get() for accumulator in accumulators]

    def quantize_group(
        self, k: Value, params: _AffineParams, inverse_scale: Value
    ) -> list[tuple[Value, Value, Value]]:
        """Return the error, the level and the code of each weight in the group at column `k`."""
        problem = self.problem
        levels = self.levels
        if not isinstance(levels, Codebook):
            y = (self.x[k] + params.min_offset if self.has_minimum else self.x[k]) * inverse_scale
            level, code = levels.find_nearest(y)
            return [(y - level, level, code)]
        scaled_values = [
            self.x[k + i] * inverse_scale - params.level_shift for i in range(levels.group_size)
        ]
        importances = [self.problem.importance[k + i] for i in range(levels.group_size)]
        nearest_levels = levels.find_nearest(
            scaled_values,
            importances,
            problem.codebook_entries.base_pointer,
            problem.codebook_indices.base_pointer,
        )
        return [
            (y - level, level + params.level_shift, code)
            for y, (level, code) in zip(scaled_values, nearest_levels)
        ]

    def clamp_scale(self, scale: Value) -> Value:
        """Replace a near-zero `scale` with a safe divisor, which barely changes the errors."""
        return select(abs(scale) < 1e-6 * self.max_abs, 1e-6 * self.max_abs, scale)

    def select_sub_scales(self, start_column: Value, d: Value, dmin: Value) -> _AffineParams:
        """Search the sub-scales and sub-minimums near the sub-block's fit, and store the best."""
        if not (scale_table := self.encoder.scale_candidates):
            return _AffineParams(d, dmin)
        scale, offset_or_shift = self.record.load_sub_block(
            self.get_source_column(start_column) % self.block_size
        )
        level_shift = offset_or_shift if len(self.levels.shifts) > 1 else 0.0
        table_size, decode_scale = scale_table
        best_candidate = _BestCandidate(2)
        if self.should_refine:
            scale_trial_count = 5 if self.has_minimum or table_size <= 16 else 7
        else:
            scale_trial_count = 3
        min_trial_count = 3 if self.has_minimum else 1
        scale_ratio = scale / select(d == 0, 1.0, d)
        start_scale_index = _find_nearest_index(scale_table, scale_ratio) - scale_trial_count // 2
        min_ratio = offset_or_shift / select(dmin == 0, 1.0, dmin)
        start_min_index = _find_nearest_index(scale_table, min_ratio) - min_trial_count // 2

        def build_params(sub_scale: Value, sub_min: Value) -> _AffineParams:
            min_offset = dmin * decode_scale(sub_min.bitcast(u32)) if self.has_minimum else 0.0
            return _AffineParams(d * decode_scale(sub_scale.bitcast(u32)), min_offset, level_shift)

        for trial_index in loop(scale_trial_count * min_trial_count):
            scale_index = start_scale_index + trial_index.to(i32) // min_trial_count
            min_index = start_min_index + trial_index.to(i32) % min_trial_count
            sub_scale = minimum(maximum(scale_index, 0), table_size - 1)
            sub_min = minimum(maximum(min_index, 0), table_size - 1)
            candidate = build_params(sub_scale, sub_min)
            relative_scale = self.clamp_scale(candidate.scale) / self.max_abs
            squared_error = self.compute_weighted_sums(start_column, candidate)[0]
            relative_error = squared_error * relative_scale * relative_scale
            best_candidate.update(relative_error, sub_scale.to(f32), sub_min.to(f32))
        sub_scale, sub_min = (index.to(i32) for index in best_candidate)
        if len(self.levels.shifts) > 1:
            for shift_index, shift in enumerate(self.levels.shifts):
                sub_min = select(level_shift == shift, shift_index, sub_min)
        self.store_sub_block(start_column, sub_scale, sub_min)
        return build_params(sub_scale, sub_min)

    def round_sub_block(self, start_column: Value, params: _AffineParams) -> None:
        inverse_scale = 1.0 / self.clamp_scale(params.scale)
        group_size = self.levels.group_size
        for k in loop(start_column, start_column + self.encoder.sub_block_size, group_size):
            self.propagate_errors(start_column, k, group_size)
            for i, (_, level, code) in enumerate(self.quantize_group(k, params, inverse_scale)):
                self.record.store_code(self.get_source_column(k + i) % self.block_size, code)
                # Replace the weight with its quantization error, for `propagate_errors`.
                if self.problem.feedback_factors is not None:
                    self.x[k + i] = self.x[k + i] - (params.scale * level - params.min_offset)

    def propagate_errors(self, source_start: Index, start_column: Value, column_count: int) -> None:
        """Apply error feedback to the `column_count` columns at `start_column`.

        The errors are those of the columns in [source_start, start_column).
        """
        if (feedback_factors := self.problem.feedback_factors) is None:
            return
        for k in loop(start_column, start_column + column_count, FEEDBACK_BLOCK_COLUMNS):
            values = [
                Variable(self.x[k + i]) for i in range(min(column_count, FEEDBACK_BLOCK_COLUMNS))
            ]
            for source_column in loop(source_start, start_column):
                factors = feedback_factors.at(
                    k // FEEDBACK_BLOCK_COLUMNS, source_column, k % FEEDBACK_BLOCK_COLUMNS
                )
                error = -self.x[source_column]
                for i, value in enumerate(values):
                    value.set(fma(error, factors[i], value))
            for i, value in enumerate(values):
                self.x[k + i] = value.get()


def _find_nearest_index(scale_table: ScaleTable, target_value: Value) -> Value:
    """Return the index of the scale nearest to `target_value`, by binary search."""
    table_size, decode_scale = scale_table
    index = as_value(0, i32.x(target_value.lanes))
    for bit in reversed(range((table_size - 1).bit_length())):
        upper_index = minimum(index + (1 << bit), table_size - 1)
        half_upper_scale = 0.5 * decode_scale(upper_index.bitcast(u32))
        midpoint = half_upper_scale + 0.5 * decode_scale((upper_index - 1).bitcast(u32))
        index = select(target_value > midpoint, upper_index, index)
    return index
