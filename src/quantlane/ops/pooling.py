"""Encoder input and output kernels: learned position embeddings, and sequence pooling."""

from typing import Literal

import numpy as np

from quantlane.arrays import Array, empty
from quantlane.lang import (
    Team,
    Tensor,
    as_value,
    f32,
    grid_position,
    loop,
    maximum,
    minimum,
    select,
    when,
)
from quantlane.ops.batch import Batch

Pooling = Literal["mean", "cls", "last"]


def add_position_embeddings(
    x: Array, batch: Batch, position_embeddings: Array | None, type_embeddings: Array
) -> None:
    """Add position and token-type embeddings to `x` in place.

    Here a sequence's `state_index` holds the position where its second segment (token type 1)
    starts.
    """
    x.device.launch(
        _position_embeddings_kernel, (len(x),), x, batch, position_embeddings, type_embeddings
    )


def pool_sequences(x: Array, batch: Batch, pooling: Pooling) -> Array:
    """Return the mean, the first token or the last token of each sequence."""
    out = empty((len(batch.sequences), x.shape[1]), np.float32, x.device)
    x.device.launch(_pool_kernel, (len(out),), x, batch, out, pooling=pooling)
    return out


def scatter_first_tokens(x: Array, batch: Batch, first_hidden: Array) -> None:
    x.device.launch(_scatter_first_tokens_kernel, (len(first_hidden),), x, batch, first_hidden)


def _position_embeddings_kernel(
    x: Tensor, batch: Batch, position_embeddings: Tensor | None, type_embeddings: Tensor
) -> None:
    thread_group = Team()
    (token_index,) = grid_position()
    sequence = batch.get_token_sequence(token_index)
    position = sequence.get_position(token_index)
    token_type = minimum(
        select(position < sequence.state_index, as_value(0), 1), type_embeddings.shape[0] - 1
    )
    for column in thread_group.columns(x.shape[1]):
        value = thread_group.load(x, token_index, column)
        value += thread_group.load(type_embeddings, token_type, column)
        if position_embeddings is not None:
            value += thread_group.load(
                position_embeddings, minimum(position, position_embeddings.shape[0] - 1), column
            )
        thread_group.store(x, token_index, column, value=value)


def _pool_kernel(x: Tensor, batch: Batch, out: Tensor, *, pooling: Pooling) -> None:
    thread_group = Team()
    (sequence_index,) = grid_position()
    sequence = batch.get_sequence(sequence_index)
    # A padding sequence has a `token_count` of 0.
    token_count = sequence.query_length if pooling == "mean" else minimum(sequence.query_length, 1)
    token_start = sequence.query_start + (
        sequence.query_length - token_count if pooling == "last" else 0
    )
    for column in thread_group.columns(x.shape[1]):
        accumulator = thread_group.variable()
        for token_index in loop(token_start, token_start + token_count):
            accumulator += thread_group.load(x, token_index, column)
        thread_group.store(
            out, sequence_index, column, value=accumulator.get() / maximum(token_count, 1).to(f32)
        )


def _scatter_first_tokens_kernel(x: Tensor, batch: Batch, first_hidden: Tensor) -> None:
    thread_group = Team()
    (sequence_index,) = grid_position()
    sequence = batch.get_sequence(sequence_index)
    with when(sequence.query_length > 0):
        for column in thread_group.columns(x.shape[1]):
            value = thread_group.load(first_hidden, sequence_index, column)
            thread_group.store(x, sequence.query_start, column, value=value)
