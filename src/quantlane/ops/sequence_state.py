"""Kernels that read and update per-sequence state that stays on the device between steps."""

import numpy as np

from quantlane.arrays import Array, empty
from quantlane.lang import (
    Team,
    Tensor,
    ceil_div,
    grid_position,
    loop,
    maximum,
    select,
    when,
)
from quantlane.ops.batch import Batch

PLACEHOLDER_TOKEN = -1  # a token from the previous step that is not yet copied to the host
ZERO_FILL_INDEX = -1  # the source index that makes `copy_entry` write zeros
_BLOCK_SIZE = 4096  # words copied per workgroup


def resolve_tokens(tokens: Array, batch: Batch, last_tokens: Array) -> Array:
    """Return `tokens` with each `PLACEHOLDER_TOKEN` replaced by `last_tokens[state_index]`."""
    out = empty(tokens.shape, np.int32, tokens.device)
    tokens.device.launch(_resolve_tokens_kernel, (1,), tokens, batch, last_tokens, out)
    return out


def _resolve_tokens_kernel(tokens: Tensor, batch: Batch, last_tokens: Tensor, out: Tensor) -> None:
    thread_group = Team()
    for token_index in loop(thread_group.thread_id, tokens.shape[0], thread_group.thread_count):
        out[token_index] = select(
            tokens[token_index] == PLACEHOLDER_TOKEN,
            last_tokens[batch.get_token_sequence(token_index).state_index],
            tokens[token_index],
        )


def update_last_hidden(x: Array, batch: Batch, saved_hidden: Array) -> Array:
    """Return each sequence's last hidden state, and save it in `saved_hidden[state_index]`.

    For a sequence with no new tokens, return the saved hidden state.
    """
    out = empty((len(batch.sequences), x.shape[1]), np.float32, x.device)
    x.device.launch(
        _update_last_hidden_kernel,
        (len(out), ceil_div(x.shape[1], 1024)),
        x,
        batch,
        saved_hidden,
        out,
    )
    return out


def _update_last_hidden_kernel(x: Tensor, batch: Batch, saved_hidden: Tensor, out: Tensor) -> None:
    thread_group = Team(1024)
    sequence_index, block_index = grid_position()
    sequence = batch.get_sequence(sequence_index)
    token_index = maximum(sequence.last_token_index, 0)
    has_tokens = sequence.query_length > 0
    for column in thread_group.columns_of(block_index, 1024, x.shape[1]):
        value = select(
            has_tokens,
            thread_group.load(x, token_index, column),
            thread_group.load(saved_hidden, sequence.state_index, column),
        )
        thread_group.store(out, sequence_index, column, value=value)
        with when(has_tokens):
            thread_group.store(saved_hidden, sequence.state_index, column, value=value)


def gather_previous_hidden(x: Array, batch: Batch, saved_hidden: Array) -> Array:
    """Return the hidden state of each token's predecessor.

    For the first new token of a sequence, that is `saved_hidden[state_index]`.
    """
    out = empty(x.shape, np.float32, x.device)
    x.device.launch(_previous_hidden_kernel, (len(x),), x, batch, saved_hidden, out)
    return out


def _previous_hidden_kernel(x: Tensor, batch: Batch, saved_hidden: Tensor, out: Tensor) -> None:
    thread_group = Team(1024)
    (token_index,) = grid_position()
    sequence = batch.get_token_sequence(token_index)
    for column in thread_group.columns(x.shape[1]):
        saved_value = thread_group.load(saved_hidden, sequence.state_index, column)
        previous_value = thread_group.load(x, maximum(token_index - 1, 0), column)
        value = select(token_index == sequence.query_start, saved_value, previous_value)
        thread_group.store(out, token_index, column, value=value)


def copy_entry(array: Array, copy_indices: Array) -> None:
    """Copy `array[copy_indices[0]]` to `array[copy_indices[1]]`, for a 32-bit dtype.

    A source index of `ZERO_FILL_INDEX` writes zeros.
    """
    words = array.view(np.uint32).reshape(len(array), array.size // len(array))
    array.device.launch(
        _copy_entry_kernel, (ceil_div(words.shape[1], _BLOCK_SIZE),), words, copy_indices
    )


def _copy_entry_kernel(words: Tensor, copy_indices: Tensor) -> None:
    thread_group = Team(256)
    (block_index,) = grid_position()
    source_index = copy_indices[0]
    destination_index = copy_indices[1]
    for column in thread_group.columns_of(block_index, _BLOCK_SIZE, words.shape[1]):
        value = select(
            source_index == ZERO_FILL_INDEX,
            0,
            thread_group.load(words, maximum(source_index, 0), column),
        )
        thread_group.store(words, destination_index, column, value=value)
