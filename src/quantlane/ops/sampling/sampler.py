"""Sorting-free top-k, top-p and min-p sampling on the device, with parameters per row.

Each filter is a threshold on the logits, found by bisection. The vocabulary is partitioned into
strided slices, whose two largest logits are precomputed. A bisection pass skips a slice whose
maximum is below the threshold, and reads only the maximum of a slice whose second largest logit is
below the threshold.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from quantlane.arrays import Array, empty
from quantlane.lang import (
    Team,
    Tensor,
    Value,
    Variable,
    as_value,
    break_if,
    ceil_div,
    f32,
    fast_exp,
    forever,
    grid_position,
    i32,
    lane_numbers,
    loop,
    max_lanes,
    maximum,
    minimum,
    otherwise,
    select,
    target,
    when,
)
from quantlane.ops.argmax.order import INT32_MAX, INT32_MIN, ArgmaxOrder

INVALID_TOKEN = -1  # sampled for a row that contains NaN, or whose maximum is infinite
_SLICE_SIZE = 16  # logits per slice
_SLICES_PER_BLOCK = 256
_MAX_FINITE_KEY = 0x7F7FFFFF  # the sort key of the largest finite float
# The first stage finds a threshold that the maxima of `top_k` slices reach. That threshold is a
# lower bound for the top-k threshold, so later passes can skip most slices.
_STAGE_TOP_K_SLICES, _STAGE_TOP_K, _STAGE_TOP_P, _STAGE_SAMPLE = range(4)
_MAX_KEY, _MAX_ID, _SECOND_MAX_KEY = range(3)  # fields of a slice's summary
to_sort_key = ArgmaxOrder(select_last_index=False, nan_policy="propagate").to_sort_key


class SamplingMetadata(NamedTuple):
    """The sampling parameters of one row. The default is greedy and skips `last_tokens`."""

    state_index: Any = -1  # index into `last_tokens`, which the next step reads; -1 for none
    top_k: Any = 1  # 0 disables top-k
    top_p: Any = 1.0
    log_min_p: Any = -1e38
    inverse_temperature: Any = 1.0
    # A random number in (0, 1], compared with the probability summed from the highest token id
    # downward.
    uniform_sample: Any = 1.0


def sample_tokens(
    logits: Array, sampling_metadata: Array, last_tokens: Array, sampled_tokens: Array
) -> None:
    """Sample `sampled_tokens[row]` from `logits[row]`.

    `sampling_metadata[row]` holds the fields of a `SamplingMetadata` as floats.
    """
    row_count, vocab_size = logits.shape
    device = logits.device
    slice_count = ceil_div(vocab_size, 16 * _SLICE_SIZE) * 16  # a multiple of any CPU's lane count
    maxima = empty((row_count, 3, slice_count), np.int32, device)
    device.launch(
        slice_maxima_kernel, (row_count, ceil_div(slice_count, _SLICES_PER_BLOCK)), logits, maxima
    )
    device.launch(
        sample_kernel, (row_count,), logits, maxima, sampling_metadata, last_tokens, sampled_tokens
    )


def _has_wide_subgroups() -> bool:
    """Return whether subgroups are wide enough for large reductions to compile and run fast."""
    return getattr(target(), "subgroup", 0) >= 16


def make_row_thread_group() -> Team:
    return Team(1024 if _has_wide_subgroups() else 256)


def to_logit(sort_key: Value) -> Value:
    return select(sort_key < 0, -sort_key | INT32_MIN, sort_key).bitcast(f32)


class _Token(NamedTuple):
    id: Value
    logit: Value
    sort_key: Value  # an int32 with the same order as `logit`


class _RowLogits:
    """One row of logits, in strided slices: slice s holds the tokens s + i * slice_count."""

    def __init__(self, thread_group: Team, logits: Tensor, maxima: Tensor, row: Value) -> None:
        self.thread_group = thread_group
        self.logits = logits
        self.maxima = maxima
        self.row = row

    def iter_tokens(self, column: Value) -> Iterator[_Token]:
        vocab_size = self.logits.shape[1]
        lane_count = self.thread_group.lanes
        for i in loop(_SLICE_SIZE, unroll=_SLICE_SIZE if _has_wide_subgroups() else 0):
            start_id = column + i * self.maxima.shape[2]
            logit = self.thread_group.load(self.logits, self.row, minimum(start_id, vocab_size - 1))
            token_id = start_id.to(i32) + lane_numbers(lane_count)
            yield _Token(
                token_id,
                logit,
                select(token_id < vocab_size.to(i32), to_sort_key(logit), INT32_MIN),
            )

    def visit_tokens(self, min_key: Value, visitor: Callable[[_Token, Value], None]) -> None:
        """Call `visitor(token, is_candidate)` on at least all tokens with sort key >= `min_key`."""
        for column in self.thread_group.columns(self.maxima.shape[2]):
            max_key = self.load_summary(_MAX_KEY, column)
            with when(max_lanes(max_key) >= min_key):
                with when(max_lanes(self.load_summary(_SECOND_MAX_KEY, column)) < min_key):
                    token = _Token(self.load_summary(_MAX_ID, column), to_logit(max_key), max_key)
                    visitor(token, max_key >= min_key)
                with otherwise():
                    for token in self.iter_tokens(column):
                        visitor(token, token.sort_key >= min_key)

    def compute_count_and_mass(
        self,
        min_key: Value,
        min_id: Value,
        compute_mass: Callable[[Value], Value],
        should_count_slices: Value,
    ) -> tuple[Value, Value]:
        """Return the count and total mass of tokens with sort key >= `min_key` and id >= `min_id`.

        If `should_count_slices` is set, count slice maxima instead; the mass is then 0.
        """
        token_count = self.thread_group.variable()
        total_mass = self.thread_group.variable()

        def accumulate_token(token: _Token, is_candidate: Value) -> None:
            is_candidate &= token.id >= min_id
            token_count.set(token_count + select(is_candidate, as_value(1.0), 0.0))
            total_mass.set(total_mass + select(is_candidate, compute_mass(token.logit), 0.0))

        with when(should_count_slices):
            for maxima in self.iter_maxima():
                token_count += select(maxima >= min_key, as_value(1.0), 0.0)
        with otherwise():
            self.visit_tokens(min_key, accumulate_token)
        return self.thread_group.sum(token_count.get()), self.thread_group.sum(total_mass.get())

    def iter_maxima(self) -> Iterator[Value]:
        for column in self.thread_group.columns(self.maxima.shape[2]):
            yield self.load_summary(_MAX_KEY, column)

    def load_summary(self, field_index: int, column: Value) -> Value:
        return self.maxima.load(self.row, field_index, column, lanes=self.thread_group.lanes)

    def compute_max_key(self) -> Value:
        max_key = self.thread_group.variable(INT32_MIN, i32)
        for maxima in self.iter_maxima():
            max_key.set(maximum(max_key, maxima))
        return self.thread_group.max(max_key.get())

    def find_first_id(self, min_key: Value, min_id: Value) -> Value:
        first_id = self.thread_group.variable(INT32_MAX, i32)

        def update_first_id(token: _Token, is_candidate: Value) -> None:
            first_id.set(
                minimum(first_id, select(is_candidate & (token.id >= min_id), token.id, INT32_MAX))
            )

        self.visit_tokens(min_key, update_first_id)
        return self.thread_group.reduce(minimum, first_id.get())


def slice_maxima_kernel(logits: Tensor, maxima: Tensor) -> None:
    thread_group = Team(_SLICES_PER_BLOCK)
    row, block_index = grid_position()
    for column in thread_group.columns_of(block_index, _SLICES_PER_BLOCK, maxima.shape[2]):
        max_key = thread_group.variable(INT32_MIN, i32)
        token_id = thread_group.variable(INT32_MIN, i32)
        second_max_key = thread_group.variable(INT32_MIN, i32)
        for token in _RowLogits(thread_group, logits, maxima, row).iter_tokens(column):
            second_max_key.set(maximum(second_max_key, minimum(max_key, token.sort_key)))
            token_id.set(select(token.sort_key > max_key, token.id, token_id))
            max_key.set(maximum(max_key, token.sort_key))
        for field_index, value in (
            (_MAX_KEY, max_key),
            (_MAX_ID, token_id),
            (_SECOND_MAX_KEY, second_max_key),
        ):
            maxima[row, field_index, column] = value.get()


class _Bisection:
    """A binary search for the highest threshold that meets a target. The first probe is `low`."""

    def __init__(self, low: Value, high: Value) -> None:
        self.low = Variable(low)
        self.high = Variable(high)
        self.probe = Variable(low)
        self.count_from_low = Variable(0.0)
        self.count_from_high = Variable(0.0)

    def narrow_interval(self, token_count: Value, meets_target: Value, lower_bound: Value) -> Value:
        """Update the bounds with the result at `probe`, and return whether the search is done.

        `token_count` is the count at or above `probe`. The search ends when at most one token
        remains between `low` and `high`, or when they are adjacent.
        """
        self.count_from_low.set(select(meets_target, token_count, self.count_from_low))
        self.count_from_high.set(select(meets_target, self.count_from_high, token_count))
        self.high.set(select(meets_target, self.high, self.probe))
        low = self.low.set(maximum(select(meets_target, self.probe, self.low), lower_bound)).get()
        self.probe.set((low >> 1) + (self.high >> 1) + (low & self.high & 1))
        return (self.probe <= low) | (self.count_from_low - self.count_from_high <= 1.0)


def sample_kernel(
    logits: Tensor,
    maxima: Tensor,
    sampling_metadata: Tensor,
    last_tokens: Tensor,
    sampled_tokens: Tensor,
) -> None:
    """Apply top-k, top-p and min-p, then sample by inverse CDF in token id order.

    Tokens with equal logits are all kept or all removed.
    """
    thread_group = make_row_thread_group()
    (row_index,) = grid_position()
    row_logits = _RowLogits(thread_group, logits, maxima, row_index)
    metadata = SamplingMetadata(
        *(sampling_metadata[row_index, i] for i in range(len(SamplingMetadata._fields)))
    )
    max_key = row_logits.compute_max_key()
    max_logit = to_logit(max_key)
    is_finite = (max_key <= _MAX_FINITE_KEY) & (max_key >= -_MAX_FINITE_KEY)
    should_sample = is_finite & (metadata.top_k != 1.0)
    min_key = Variable(select(should_sample, -_MAX_FINITE_KEY, max_key))
    min_id = Variable(0, i32)

    # All stages share one loop, because some compilers fail on several loops with barriers.
    for stage in loop(select(should_sample, _STAGE_SAMPLE + 1, 0), unroll=0):
        is_top_k_stage = stage < _STAGE_TOP_P
        is_sample_stage = stage == _STAGE_SAMPLE
        inverse_temperature = select(is_sample_stage, metadata.inverse_temperature, 1.0)
        mass_fraction = select(is_sample_stage, metadata.uniform_sample, metadata.top_p)
        required_mass = Variable(0.0)
        lower_bound = select(
            stage == _STAGE_TOP_P, to_sort_key(max_logit + metadata.log_min_p), INT32_MIN
        )
        stage_parameter = select(
            is_top_k_stage, metadata.top_k, select(is_sample_stage, 1.0, 1.0 - mass_fraction)
        )
        is_disabled = stage_parameter == 0.0
        start = select(is_sample_stage, min_id, min_key)
        bisection = _Bisection(start, select(is_sample_stage, logits.shape[1].to(i32), max_key + 1))
        with forever():
            token_count, mass = row_logits.compute_count_and_mass(
                select(is_sample_stage, min_key, bisection.probe),
                select(is_sample_stage, bisection.probe, min_id),
                lambda logit: fast_exp((logit - max_logit) * inverse_temperature),  # noqa: B023
                stage == _STAGE_TOP_K_SLICES,
            )
            required_mass.set(select(bisection.probe == start, mass_fraction * mass, required_mass))
            meets_target = (
                select(is_top_k_stage, token_count - metadata.top_k, mass - required_mass) >= 0.0
            )
            break_if(
                bisection.narrow_interval(token_count, meets_target, lower_bound) | is_disabled
            )
        min_key.set(select(is_sample_stage, min_key, bisection.low))
        min_id.set(select(is_sample_stage, bisection.low, min_id))

    token = select(is_finite, row_logits.find_first_id(min_key.get(), min_id.get()), INVALID_TOKEN)
    with when(thread_group.is_first):
        sampled_tokens[row_index] = token
        with when(metadata.state_index >= 0.0):
            last_tokens[metadata.state_index.to(i32)] = maximum(token, 0)
