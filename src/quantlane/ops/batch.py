"""The metadata of a ragged batch, whose sequences' new tokens are concatenated in the activations.

The metadata is in device memory, so that one recorded graph works for any sequences and positions.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from quantlane.arrays import asarray
from quantlane.devices import Device
from quantlane.lang import Index, Value, Variable, as_value, ceil_div, loop, select, target


class SequenceInfo(NamedTuple):
    """The metadata of one sequence of a batch, as values inside a kernel."""

    sequence_index: Value
    query_start: Value
    query_length: Value
    start_position: Value  # position of the first new token
    state_index: Value  # index of the sequence's recurrent state

    @property
    def last_token_index(self) -> Value:
        return self.query_start + self.query_length - 1

    def get_position(self, token_index: Value) -> Value:
        return self.start_position + (token_index - self.query_start)

    def contains_token(self, token_index: Value) -> Value:
        return token_index < self.query_start + self.query_length


class Batch(NamedTuple):
    """Batch metadata: int32 `Array`s on the host, `Tensor`s inside a kernel.

    The batch may end with padding tokens and with padding sequences of length 0.
    """

    sequences: Any  # [sequences, 4]: query_start, query_length, start_position, state_index
    token_to_sequence: Any  # [tokens]; padding tokens map to the last real sequence, past its end
    mean_sequence_length: Any  # [1], including the new tokens
    is_decode: bool  # sequence i has exactly token i, unless it is padding
    is_per_token: bool = False  # kernels treat each token as a separate decode sequence

    @staticmethod
    def of(
        sequences: Sequence[tuple[int, int, int]], device: Device, padding_count: int = 0
    ) -> "Batch":
        """Build a batch from a (query_length, start_position, state_index) per sequence.

        `padding_count` padding tokens and as many padding sequences are appended.
        """
        token_count = sum(query_length for query_length, _, _ in sequences) + padding_count
        sequence_table = np.empty((len(sequences) + padding_count, 4), np.int32)
        token_to_sequence = np.empty(token_count, np.int32)
        mean_length = np.empty(1, np.int32)
        is_decode = all(query_length == 1 for query_length, _, _ in sequences)
        Batch(sequence_table, token_to_sequence, mean_length, is_decode).fill_metadata(sequences)
        return Batch(
            asarray(sequence_table, device),
            asarray(token_to_sequence, device),
            asarray(mean_length, device),
            is_decode,
        )

    def fill_metadata(self, sequences: Sequence[tuple[int, int, int]]) -> None:
        """Write `sequences`, in the format of `Batch.of`, into this batch's NumPy arrays."""
        sequence_table = []
        token_index = 0
        total_length = 0
        for sequence_index, (query_length, start_position, state_index) in enumerate(sequences):
            sequence_table.append((token_index, query_length, start_position, state_index))
            self.token_to_sequence[token_index : token_index + query_length] = sequence_index
            token_index += query_length
            total_length += start_position + query_length
        sequence_count = len(sequence_table)
        self.sequences[:sequence_count] = sequence_table
        self.sequences[sequence_count:] = (token_index, 0, 0, 0)
        self.token_to_sequence[token_index:] = sequence_count - 1
        self.mean_sequence_length[0] = total_length // sequence_count

    def to_per_token(self) -> "Batch":
        """Return a view with one decode sequence per token.

        Attention can use the view only after the keys of all the tokens are in the cache.
        """
        return self._replace(is_decode=True, is_per_token=True)

    def get_sequence(self, sequence_index: Value) -> SequenceInfo:
        if self.is_per_token:
            prefill_batch = self._replace(is_decode=False, is_per_token=False)
            sequence = prefill_batch.get_token_sequence(sequence_index)
            query_length = select(sequence.contains_token(sequence_index), as_value(1), 0)
            start_position = sequence.get_position(sequence_index)
            return SequenceInfo(
                sequence.sequence_index,
                sequence_index,
                query_length,
                select(query_length > 0, start_position, 0),
                sequence.state_index,
            )
        query_start, query_length, start_position, state_index = (
            self.sequences[sequence_index, i].to(target().index_type) for i in range(4)
        )
        return SequenceInfo(
            sequence_index,
            sequence_index if self.is_decode else query_start,
            query_length,
            start_position,
            state_index,
        )

    def get_token_sequence(self, token_index: Value) -> SequenceInfo:
        if self.is_decode:
            return self.get_sequence(token_index)
        return self.get_sequence(self.token_to_sequence[token_index].to(target().index_type))

    def get_tile_count(self, tile_size: int, items_per_token: int = 1) -> int:
        """Return an upper bound on the tiles of `tile_size` items, if no tile spans sequences."""
        if self.is_decode:
            return len(self.token_to_sequence) * int(ceil_div(items_per_token, tile_size))
        item_count = len(self.token_to_sequence) * items_per_token
        return int(ceil_div(item_count, tile_size)) + len(self.sequences) - 1

    def get_first_tile(
        self, sequence_index: Value, tile_size: Index, items_per_token: int = 1
    ) -> Value:
        query_start = self.get_sequence(sequence_index).query_start
        return query_start * items_per_token // tile_size + sequence_index

    def locate_tile(
        self, tile_index: Value, tile_size: Index, items_per_token: int = 1
    ) -> tuple[SequenceInfo, Value]:
        """Return the tile's sequence, and the offset of its first item in that sequence.

        For a padding tile, the offset is past the end of the sequence.
        """
        if self.is_decode:
            tiles_per_token = ceil_div(items_per_token, tile_size)
            sequence = self.get_sequence(tile_index // tiles_per_token)
            return sequence, tile_index % tiles_per_token * tile_size
        sequence_index = Variable(0)
        for candidate_index in loop(1, self.sequences.shape[0], unroll=8):
            candidate_tile = self.get_first_tile(candidate_index, tile_size, items_per_token)
            sequence_index += select(candidate_tile <= tile_index, as_value(1), 0)
        sequence = self.get_sequence(sequence_index.get())
        first_tile = self.get_first_tile(sequence.sequence_index, tile_size, items_per_token)
        return sequence, (tile_index - first_tile) * tile_size
