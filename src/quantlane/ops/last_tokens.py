"""Gather and scatter of each sequence's last token, to process part of a prefill as a decode."""

import numpy as np

from quantlane.arrays import Array, empty
from quantlane.lang import Team, Tensor, grid_position, loop, maximum, minimum, select, when
from quantlane.ops.batch import Batch


def to_decode_batch(batch: Batch) -> Batch:
    sequences = empty(batch.sequences.shape, np.int32, batch.sequences.device)
    token_to_sequence = empty((len(sequences),), np.int32, sequences.device)
    sequences.device.launch(_decode_metadata_kernel, (1,), batch, sequences, token_to_sequence)
    return batch._replace(sequences=sequences, token_to_sequence=token_to_sequence, is_decode=True)


def gather_last_tokens(x: Array, batch: Batch) -> Array:
    last_hidden = empty((len(batch.sequences), x.shape[1]), np.float32, x.device)
    x.device.launch(_gather_last_tokens_kernel, (len(last_hidden),), x, batch, last_hidden)
    return last_hidden


def scatter_last_tokens(last_hidden: Array, batch: Batch, x: Array) -> None:
    x.device.launch(_scatter_last_tokens_kernel, (len(last_hidden),), last_hidden, batch, x)


def _decode_metadata_kernel(batch: Batch, sequences: Tensor, token_to_sequence: Tensor) -> None:
    thread_group = Team()
    for sequence_index in loop(
        thread_group.thread_id, sequences.shape[0], thread_group.thread_count
    ):
        sequence = batch.get_sequence(sequence_index)
        position = select(
            sequence.query_length > 0, sequence.start_position + sequence.query_length - 1, 0
        )
        fields = [sequence_index, minimum(sequence.query_length, 1), position, sequence.state_index]
        for i, value in enumerate(fields):
            sequences[sequence_index, i] = value
        token_to_sequence[sequence_index] = sequence_index


def _gather_last_tokens_kernel(x: Tensor, batch: Batch, last_hidden: Tensor) -> None:
    thread_group = Team(1024)
    (sequence_index,) = grid_position()
    sequence = batch.get_sequence(sequence_index)
    token_index = maximum(sequence.last_token_index, 0)
    for column in thread_group.columns(x.shape[1]):
        thread_group.store(
            last_hidden, sequence_index, column, value=thread_group.load(x, token_index, column)
        )


def _scatter_last_tokens_kernel(last_hidden: Tensor, batch: Batch, x: Tensor) -> None:
    thread_group = Team(1024)
    (sequence_index,) = grid_position()
    sequence = batch.get_sequence(sequence_index)
    with when(sequence.query_length > 0):
        for column in thread_group.columns(x.shape[1]):
            value = thread_group.load(last_hidden, sequence_index, column)
            thread_group.store(x, sequence.last_token_index, column, value=value)
