"""Logits processors (token masks, biases and penalties) and log-probabilities."""

from typing import Any, NamedTuple

import numpy as np

from quantlane.arrays import Array, asarray, empty
from quantlane.lang import (
    Team,
    Tensor,
    Value,
    Variable,
    ceil_div,
    fast_exp,
    fast_log,
    grid_position,
    i32,
    lane_numbers,
    loop,
    maximum,
    minimum,
    select,
    when,
)
from quantlane.ops.argmax.order import INT32_MAX, INT32_MIN
from quantlane.ops.sampling.sampler import make_row_thread_group, to_logit, to_sort_key

UNMASKED = -1
_NEGATIVE_INFINITY_KEY = -0x7F800000  # the sort key of -inf, because WGSL has no infinity literal
_BLOCK_SIZE = 4096  # logits or adjustments per workgroup


class LogitAdjustment(NamedTuple):
    """The adjustment of one logit, applied in llama.cpp's order, which is the field order."""

    row: Any
    token_id: Any
    bias: Any
    repeat_penalty: Any
    additive_penalty: Any


def apply_token_masks(logits: Array, masks: np.ndarray, mask_indices: np.ndarray) -> Array:
    """Return a copy of `logits` with disallowed tokens set to -inf.

    `masks[mask_indices[row]]` is a bitmask of allowed tokens in int32 words. A mask index of
    `UNMASKED` allows every token.
    """
    out = empty(logits.shape, np.float32, logits.device)
    device = logits.device
    grid = len(logits), ceil_div(logits.shape[1], _BLOCK_SIZE)
    device.launch(
        _token_mask_kernel, grid, logits, asarray(masks, device), asarray(mask_indices, device), out
    )
    return out


def _token_mask_kernel(logits: Tensor, masks: Tensor, mask_indices: Tensor, out: Tensor) -> None:
    thread_group = Team(1024)
    row, block_index = grid_position()
    mask_index = mask_indices[row]
    for column in thread_group.columns_of(block_index, _BLOCK_SIZE, logits.shape[1]):
        word = select(mask_index == UNMASKED, -1, masks[maximum(mask_index, 0), column // 32])
        is_allowed = (word >> ((column % 32).to(i32) + lane_numbers(thread_group.lanes))) & 1 == 1
        negative_infinity = to_logit(_NEGATIVE_INFINITY_KEY + minimum(mask_index + 1, 0))
        thread_group.store(
            out,
            row,
            column,
            value=select(is_allowed, thread_group.load(logits, row, column), negative_infinity),
        )


def adjust_logits(logits: Array, adjustments: np.ndarray) -> None:
    """Apply `adjustments` in place. Each row holds the fields of a `LogitAdjustment` as floats.

    No two rows may refer to the same logit.
    """
    device = logits.device
    device.launch(
        _adjust_logits_kernel,
        (ceil_div(len(adjustments), _BLOCK_SIZE),),
        logits,
        asarray(adjustments, device),
    )


def _adjust_logits_kernel(logits: Tensor, adjustments: Tensor) -> None:
    thread_group = Team(256)
    (block_index,) = grid_position()
    end = minimum((block_index + 1) * _BLOCK_SIZE, adjustments.shape[0])
    for i in loop(
        block_index * _BLOCK_SIZE + thread_group.thread_id, end, thread_group.thread_count
    ):
        adjustment = LogitAdjustment(
            *(adjustments[i, field_index] for field_index in range(len(LogitAdjustment._fields)))
        )
        logit_index = adjustment.row.to(i32), adjustment.token_id.to(i32)
        x = logits[logit_index] + adjustment.bias
        x = select(x > 0.0, x / adjustment.repeat_penalty, x * adjustment.repeat_penalty)
        logits[logit_index] = x - adjustment.additive_penalty


def compute_logprobs(logits: Array, token_ids: Array, top_count: int) -> Array:
    """Return f32 [rows, 1 + top_count, 2] of (token id, log-probability) pairs.

    The first pair of a row is for `token_ids[row]`, and the rest are for its most likely tokens.
    """
    out = empty((len(logits), 1 + top_count, 2), np.float32, logits.device)
    logits.device.launch(_logprobs_kernel, (len(logits),), logits, token_ids, out)
    return out


def _logprobs_kernel(logits: Tensor, token_ids: Tensor, out: Tensor) -> None:
    thread_group = make_row_thread_group()
    (row,) = grid_position()
    vocab_size = logits.shape[1]

    def load_id_and_key(column: Value) -> tuple[Value, Value]:
        token_id = column.to(i32) + lane_numbers(thread_group.lanes)
        is_valid = token_id < vocab_size.to(i32)
        sort_key = to_sort_key(thread_group.load(logits, row, column))
        return token_id, select(is_valid, sort_key, INT32_MIN)

    # Each pass finds the next most likely token. Pass 1 also computes the log-sum-exp, relative to
    # the maximum from pass 0. All passes share one loop, because some compilers support only one
    # loop that contains barriers.
    previous_key = Variable(INT32_MAX, i32)
    previous_id = Variable(0, i32)
    lse = Variable(0.0)
    for pass_index in loop(maximum(out.shape[1], 2), unroll=0):
        best_key = thread_group.variable(INT32_MIN, i32)
        best_id = thread_group.variable(0, i32)
        exp_sum = thread_group.variable()
        previous_logit = to_logit(previous_key.get())
        for column in thread_group.columns(vocab_size):
            token_id, sort_key = load_id_and_key(column)
            is_better = (sort_key > best_key) & (
                (sort_key < previous_key) | (sort_key == previous_key) & (token_id > previous_id)
            )
            best_id.set(select(is_better, token_id, best_id))
            best_key.set(select(is_better, sort_key, best_key))
            with when(pass_index == 1):
                exp_sum += select(
                    token_id < vocab_size.to(i32),
                    fast_exp(to_logit(sort_key) - previous_logit),
                    0.0,
                )
        lse.set(
            select(pass_index == 1, previous_logit + fast_log(thread_group.sum(exp_sum.get())), lse)
        )
        with when(thread_group.is_first & (pass_index > 0) & (pass_index < out.shape[1])):
            top_id = previous_id.to(previous_logit.type)
            top_logprob = previous_logit - lse
            out[row, pass_index, 0] = top_id
            out[row, pass_index, 1] = top_logprob
        previous_key.set(thread_group.max(best_key.get()))
        previous_id.set(
            thread_group.reduce(minimum, select(best_key == previous_key, best_id, INT32_MAX))
        )

    with when(thread_group.is_first):
        sampled_id = maximum(token_ids[row], 0)
        float_id = sampled_id.to(lse.type)
        logprob = logits[row, sampled_id] - lse
        out[row, 0, 0] = float_id
        out[row, 0, 1] = logprob
