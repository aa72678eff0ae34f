"""The chunkwise-parallel form of Gated DeltaNet, used for prefill.

Let S be the state before a chunk, D[i, j] the cumulative decay from token j to token i, and g[i]
the cumulative decay of S at token i. The state updates U, one row per token, satisfy

    (I + beta * D * strictly_lower(K K^T)) U = beta * (V - g * K S).

The system matrix on the left does not depend on S, so all chunks solve their triangular systems in
parallel. A serial scan of matmuls remains: the outputs are g * Q S + (D * Q K^T) U, and the next
state is g[-1] S + K^T (D[-1] * U).
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from quantlane.arrays import Array, empty
from quantlane.lang import (
    Index,
    Tensor,
    Value,
    as_value,
    fast_silu,
    grid_position,
    loop,
    maximum,
    minimum,
    select,
    total,
    when,
)
from quantlane.ops.batch import Batch, SequenceInfo
from quantlane.ops.delta_net.head_ops import HeadOps, Operands
from quantlane.ops.delta_net.layer import DeltaNetSizes
from quantlane.ops.solve import launch_triangular_solve


class ChunkBuffers[Data](NamedTuple):
    """Intermediate buffers of prefill. Padding tokens have decay 1 and beta 0, so are no-ops."""

    conv_output: Data  # [tokens, channels], before SiLU
    normalized_qk: Data  # [chunks, key_heads, 2, chunk_size, key_size]: Q, then K
    matrices: Data  # [chunks, value_heads, 4, chunk_size, chunk_size]


# Indices into axis 2 of `ChunkBuffers.matrices`. BETA_MATRIX is diagonal. DECAY_MATRIX holds g in
# row 0 and D[-1] in row 1.
SYSTEM_MATRIX, BETA_MATRIX, QK_MATRIX, DECAY_MATRIX = range(4)


class Chunk:
    """Up to `chunk_size` consecutive tokens of one sequence."""

    def __init__(self, sequence: SequenceInfo, token_offset: Value, chunk_index: Value) -> None:
        self.index = chunk_index
        self.start = sequence.query_start + token_offset
        self.end = sequence.query_start + sequence.query_length

    @staticmethod
    def from_index(batch: Batch, chunk_index: Value, chunk_size: int) -> "Chunk":
        return Chunk(*batch.locate_tile(chunk_index, chunk_size), chunk_index)

    @staticmethod
    def iter_chunks(batch: Batch, sequence: SequenceInfo, chunk_size: int) -> Iterator["Chunk"]:
        first_chunk = batch.get_first_tile(sequence.sequence_index, chunk_size)
        for token_offset in loop(0, sequence.query_length, chunk_size):
            yield Chunk(sequence, token_offset, first_chunk + token_offset // chunk_size)

    def get_token_index(self, i: Index) -> tuple[Value, Value]:
        """Return the batch index of token `i`, clamped to the sequence, and whether it is valid."""
        is_valid = self.start + i < self.end
        return select(is_valid, self.start + i, maximum(self.end - 1, 0)), is_valid


def launch_conv(
    operands: Operands[Array], sizes: DeltaNetSizes, chunk_size: int
) -> ChunkBuffers[Array]:
    """Allocate the chunk buffers, run the causal convolution and update the conv states."""
    device = operands.out.device
    batch = operands.batch
    chunk_count = batch.get_tile_count(chunk_size)
    conv_output = empty(operands.qkv.shape, np.float32, device)
    normalized_qk = empty(
        (chunk_count, sizes.key_head_count, 2, chunk_size, sizes.key_size), np.float32, device
    )
    matrices = empty(
        (chunk_count, sizes.value_head_count, 4, chunk_size, chunk_size), np.float32, device
    )
    device.launch(causal_conv_kernel, (len(conv_output),), operands, conv_output, sizes)
    device.launch(
        update_conv_state_kernel,
        (len(batch.sequences), sizes.value_head_count),
        operands,
        conv_output,
        sizes,
    )
    return ChunkBuffers(conv_output, normalized_qk, matrices)


def _compute_conv(head_ops: HeadOps, sequence: SequenceInfo, token: Index, channel: Value) -> Value:
    """Return the convolution at offset `token`, using only the sequence's tokens in this batch.

    `token` may be past the end of the sequence, which gives a partial sum for the conv state.
    """
    terms = []
    lane_count = head_ops.lane_count
    kernel_size = head_ops.sizes.conv_kernel_size
    for tap in range(kernel_size):
        source_token = as_value(token - (kernel_size - 1 - tap))
        is_valid = (source_token >= 0) & (source_token < sequence.query_length)
        source_index = sequence.query_start + select(is_valid, source_token, 0)
        x = head_ops.operands.qkv.at(source_index, channel).load(lane_count)
        weight_pointer = head_ops.conv_weight + channel + tap * head_ops.sizes.channel_count
        weight = weight_pointer.load(lane_count)
        terms.append(select(is_valid, x, 0.0) * weight)
    return total(terms)


def causal_conv_kernel(
    operands: Operands[Tensor], conv_output: Tensor, sizes: DeltaNetSizes
) -> None:
    (token_index,) = grid_position()
    head_ops = HeadOps(operands, sizes, 256)
    sequence = operands.batch.get_token_sequence(token_index)
    for channel in head_ops.thread_group.columns(sizes.channel_count):
        conv_output[token_index, channel] = _compute_conv(
            head_ops, sequence, token_index - sequence.query_start, channel
        )


def update_conv_state_kernel(
    operands: Operands[Tensor], conv_output: Tensor, sizes: DeltaNetSizes
) -> None:
    """Add the conv state to the outputs of a sequence's first tokens, then store the new state."""
    sequence_index, head = grid_position()
    head_ops = HeadOps(operands, sizes, 256)
    sequence = operands.batch.get_sequence(sequence_index)
    history_length = sizes.conv_kernel_size - 1
    for i in head_ops.thread_group.columns(
        select(sequence.query_length > 0, sizes.channels_per_head, 0)
    ):
        channel = head_ops.get_channel(head, i)
        is_group_leader = head == sizes.get_value_head(sizes.get_key_head(head), 0)
        for delay in range(history_length):
            with when(
                (is_group_leader | (i >= 2 * sizes.key_size)) & (delay < sequence.query_length)
            ):
                pointer = conv_output.at(sequence.query_start + delay, channel)
                pointer.store(
                    pointer.load(head_ops.lane_count)
                    + (head_ops.get_conv_state(sequence, head, delay) + i).load(head_ops.lane_count)
                )
            token = as_value(sequence.query_length + delay)
            previous_sum = (
                head_ops.get_conv_state(sequence, head, minimum(token, history_length - 1)) + i
            ).load(head_ops.lane_count)
            new_sum = _compute_conv(head_ops, sequence, token, channel)
            head_ops.get_conv_state(sequence, head, delay)[i] = (
                select(token < history_length, previous_sum, 0.0) + new_sum
            )


def normalize_qk(
    head_ops: HeadOps, chunks: ChunkBuffers[Tensor], chunk: Chunk, head: Value, i: Value
) -> None:
    """Write row `i` of the chunk's Q and K, after SiLU and L2 normalization."""
    key_size = head_ops.sizes.key_size
    lane_count = head_ops.lane_count
    token_index, is_valid = chunk.get_token_index(i)
    for qk_index in (0, 1):
        source = chunks.conv_output.at(
            token_index, (qk_index * head_ops.sizes.key_head_count + head) * key_size
        )
        normalized_pointer = chunks.normalized_qk.at(chunk.index, head, qk_index, i)
        for dim in head_ops.thread_group.columns(key_size):
            normalized_pointer[dim] = select(
                is_valid, fast_silu((source + dim).load(lane_count)), 0.0
            )
        norm_scale = select(
            is_valid, head_ops.compute_norm_scale(normalized_pointer, is_query=not qk_index), 0.0
        )
        for dim in head_ops.thread_group.columns(key_size):
            normalized_pointer[dim] = (normalized_pointer + dim).load(lane_count) * norm_scale


def compute_padded_gates(
    head_ops: HeadOps, chunk: Chunk, i: Value, head: Value
) -> tuple[Value, Value]:
    token_index, is_valid = chunk.get_token_index(i)
    decay, beta = head_ops.compute_gates(token_index, head)
    return select(is_valid, decay, 1.0), select(is_valid, beta, 0.0)


def apply_decay(cumulative_decay: Value, decay: Value) -> Value:
    """Multiply two decays, flushing tiny products to 0 because subnormals are slow on some CPUs."""
    cumulative_decay = cumulative_decay * decay
    return select(cumulative_decay < 1e-15, 0.0, cumulative_decay)


def load_value(
    head_ops: HeadOps, chunks: ChunkBuffers[Tensor], token_index: Value, head: Value, i: Index
) -> Value:
    sizes = head_ops.sizes
    channel = 2 * sizes.key_head_count * sizes.key_size + head * sizes.value_size + i
    return fast_silu(chunks.conv_output.at(token_index, channel).load(head_ops.lane_count))


def solve_chunks(chunks: ChunkBuffers[Array]) -> Array:
    """Return the matrices that map `V - g * K S` to the state updates U.

    The result has shape [chunks, value_heads, chunk_size, chunk_size].
    """
    system_matrix = chunks.matrices[:, :, SYSTEM_MATRIX]
    beta_matrix = chunks.matrices[:, :, BETA_MATRIX]
    return launch_triangular_solve(system_matrix, beta_matrix, lower=True, unit_diagonal=True)
