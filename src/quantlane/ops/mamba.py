"""Mamba-2's selective scan, followed by its gated RMS norm.

Each channel has a state of `state_size` floats. With `step = softplus(dt + bias)` per head, a token
updates it to `state * exp(decay * step) + step * x * B` and outputs `state @ C + skip * x`.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from quantlane.arrays import Array, empty
from quantlane.lang import (
    Pointer,
    Target,
    Team,
    Tensor,
    Value,
    Variable,
    as_value,
    f32,
    fast_exp,
    fast_silu,
    fma,
    grid_position,
    loop,
    minimum,
    select,
    shared,
    sqrt,
    target,
    total,
)
from quantlane.ops.batch import Batch
from quantlane.ops.elementwise import softplus

_CHUNK_SIZE = 16  # tokens processed per load of a state block into registers


@dataclass(frozen=True)
class MambaSizes:
    head_count: int
    head_size: int
    group_count: int  # the heads of a group share B and C and are normalized together
    state_size: int
    conv_kernel_size: int  # of the causal convolution that precedes the scan

    def __post_init__(self) -> None:
        if self.head_count % self.group_count:
            raise ValueError(
                f"head_count is {self.head_count}, "
                f"expected a multiple of group_count = {self.group_count}"
            )
        if self.head_size % 8 or self.state_size % 8:
            raise ValueError(
                f"head_size is {self.head_size} and state_size is {self.state_size}, "
                "expected multiples of 8"
            )

    @property
    def inner_size(self) -> int:
        return self.head_count * self.head_size

    @property
    def channel_count(self) -> int:
        """The number of convolution channels: x, then B of each group, then C of each group."""
        return self.inner_size + 2 * self.group_count * self.state_size

    @property
    def state_shape(self) -> tuple[int]:
        """The shape of one sequence's state: the SSM state followed by the conv state."""
        conv_state_size = (self.conv_kernel_size - 1) * self.channel_count
        return (self.inner_size * self.state_size + conv_state_size,)

    def get_conv_state(self, states: Array) -> Array:
        conv_states = states[:, self.inner_size * self.state_size :]
        return conv_states.reshape(len(states), -1, self.channel_count)


class MambaWeights(NamedTuple):
    head_params: Any  # f32 [3, heads]: decay (-exp(A_log)), dt bias and skip (D)
    norm_weight: Any  # f32 [inner_size]
    eps: Any


def mamba(
    xbc: Array,
    dt: Array,
    z: Array,
    weights: MambaWeights,
    sizes: MambaSizes,
    batch: Batch,
    states: Array,
) -> Array:
    """Update each sequence's state with its tokens; return the output, gated by `z` and normalized.

    `xbc` is [tokens, sizes.channel_count], `dt` is [tokens, heads], and `states` is [state slots,
    *sizes.state_shape].
    """
    device = z.device
    token_count = len(batch.token_to_sequence)
    states.require("states", (len(states), *sizes.state_shape), np.float32)
    xbc.require("xbc", (token_count, sizes.channel_count), np.float32)
    dt.require("dt", (token_count, sizes.head_count), np.float32)
    z.require("z", (token_count, sizes.inner_size), np.float32)
    # One thread per channel would underutilize a GPU, so each state is split across threads.
    split_count = math.gcd(sizes.state_size // 8, 8 if device.target.is_gpu else 1)
    partial_outputs = empty((split_count, *z.shape), np.float32, device)
    out = empty(z.shape, np.float32, device)
    grid = (
        len(batch.sequences),
        sizes.inner_size // _get_block_channels(sizes, device.target),
        split_count,
    )
    device.launch(
        selective_scan_kernel,
        grid,
        xbc,
        dt,
        weights.head_params,
        batch,
        states,
        partial_outputs,
        sizes,
        split_count=split_count,
    )
    device.launch(
        gated_norm_kernel,
        (token_count, sizes.group_count),
        partial_outputs,
        z,
        weights,
        out,
        sizes,
        split_count=split_count,
    )
    return out


def _get_block_channels(sizes: MambaSizes, target: Target) -> int:
    """Return the channels per workgroup, whose states are stored as [state_size, channels]."""
    if target.is_gpu:
        return math.gcd(sizes.inner_size, 64)
    return math.gcd(sizes.head_size, target.lanes)


def _make_thread_group(sizes: MambaSizes, thread_count: int) -> Team:
    thread_group = Team(thread_count)
    # Vectors must not cross a head boundary.
    thread_group.lanes = math.gcd(thread_group.lanes, sizes.head_size)
    return thread_group


def selective_scan_kernel(
    xbc: Tensor,
    dt: Tensor,
    head_params: Tensor,
    batch: Batch,
    states: Tensor,
    partial_outputs: Tensor,
    sizes: MambaSizes,
    *,
    split_count: int,
) -> None:
    """Scan one channel per SIMD lane or GPU thread, without synchronization."""
    sequence_index, channel_block, split_index = grid_position()
    block_channels = _get_block_channels(sizes, target())
    thread_group = _make_thread_group(sizes, block_channels)
    sequence = batch.get_sequence(sequence_index)
    states_per_split = sizes.state_size // split_count
    lane_count = thread_group.lanes
    channel = channel_block * block_channels + thread_group.thread_id
    head = channel // sizes.head_size
    register_count = math.gcd(states_per_split, 8 if lane_count in (4, 8) else 16)
    decay, bias, skip = (head_params[i, head] for i in range(3))
    b_offset = sizes.inner_size + head // (sizes.head_count // sizes.group_count) * sizes.state_size
    scaled_inputs = shared(f32, _CHUNK_SIZE * block_channels) + thread_group.thread_id
    decays = shared(f32, _CHUNK_SIZE * block_channels) + thread_group.thread_id
    outputs = shared(f32, _CHUNK_SIZE * block_channels) + thread_group.thread_id

    def load_vector(scratch: Pointer, i: Value) -> Value:
        return (scratch + i * block_channels).load(lane_count)

    for chunk_offset in loop(0, sequence.query_length, _CHUNK_SIZE):
        token_start = sequence.query_start + chunk_offset
        token_count = minimum(sequence.query_length - chunk_offset, _CHUNK_SIZE)
        for token_offset in loop(token_count):
            x = xbc.at(token_start + token_offset, channel).load(lane_count)
            time_step = softplus(dt[token_start + token_offset, head] + bias)
            scaled_input = x * time_step
            skip_output = x * select(split_index == 0, skip, 0.0)
            scaled_inputs[token_offset * block_channels] = scaled_input
            outputs[token_offset * block_channels] = skip_output
            decays[token_offset * block_channels] = as_value(fast_exp(decay * time_step), x.type)
        for state_offset in loop(
            split_index * states_per_split, (split_index + 1) * states_per_split, register_count
        ):
            state_pointer = states.at(
                sequence.state_index,
                (channel_block * sizes.state_size + state_offset) * block_channels
                + thread_group.thread_id,
            )
            state = [
                Variable((state_pointer + i * block_channels).load(lane_count))
                for i in range(register_count)
            ]
            for token_offset in loop(token_count):
                x = load_vector(scaled_inputs, token_offset)
                token_decay = load_vector(decays, token_offset)
                b_pointer = xbc.at(token_start + token_offset, b_offset + state_offset)
                c_pointer = b_pointer + sizes.group_count * sizes.state_size
                terms = [load_vector(outputs, token_offset), x * 0.0]
                for i, state_value in enumerate(state):
                    state_value.set(fma(state_value, token_decay, x * b_pointer[i]))
                    terms[i % 2] = fma(state_value, c_pointer[i], terms[i % 2])
                outputs[token_offset * block_channels] = total(terms)
            for i, state_value in enumerate(state):
                state_pointer[i * block_channels] = state_value.get()
        for token_offset in loop(token_count):
            output = load_vector(outputs, token_offset)
            partial_outputs[split_index, token_start + token_offset, channel] = output


def gated_norm_kernel(
    partial_outputs: Tensor,
    z: Tensor,
    weights: MambaWeights,
    out: Tensor,
    sizes: MambaSizes,
    *,
    split_count: int,
) -> None:
    token_index, group = grid_position()
    thread_group = _make_thread_group(sizes, 512)
    group_size = sizes.inner_size // sizes.group_count
    sum_of_squares = thread_group.variable()
    lane_count = thread_group.lanes
    for i in thread_group.columns(group * group_size, (group + 1) * group_size):
        y = total(
            [
                partial_outputs.at(split_index, token_index, i).load(lane_count)
                for split_index in range(split_count)
            ]
        )
        gated_output = y * fast_silu(z.at(token_index, i).load(lane_count))
        out[token_index, i] = gated_output
        sum_of_squares.set(fma(gated_output, gated_output, sum_of_squares))
    inverse_rms = 1.0 / sqrt(thread_group.sum(sum_of_squares.get()) / group_size + weights.eps)
    for i in thread_group.columns(group * group_size, (group + 1) * group_size):
        out[token_index, i] = (
            out.at(token_index, i).load(lane_count)
            * inverse_rms
            * weights.norm_weight.at(i).load(lane_count)
        )
