"""Causal depthwise 1-D convolution over tokens, with a conv state that persists between steps."""

from typing import Any, NamedTuple

import numpy as np

from quantlane.arrays import Array, empty
from quantlane.lang import (
    Index,
    Team,
    Tensor,
    Value,
    as_value,
    ceil_div,
    grid_position,
    loop,
    maximum,
    minimum,
    select,
    total,
    when,
)
from quantlane.ops.batch import Batch
from quantlane.ops.elementwise import ACTIVATIONS, Activation

_CHANNELS_PER_BLOCK = 256


class Filter(NamedTuple):
    taps: Any  # f32 [kernel_size, channels]; tap 0 multiplies the oldest token
    bias: Any = None
    activation: Activation | None = None


def short_conv(
    x: Array,
    filter: Filter,
    batch: Batch,
    conv_state: Array,
    *,
    input_gate: Array | None = None,
    output_gate: Array | None = None,
) -> Array:
    """Return `output_gate * activation(conv(input_gate * x) + bias)`, all [tokens, channels].

    `conv_state` is [state slots, (kernel_size - 1) * dilation, channels]. `conv_state` must be
    zero-initialized, and is updated in place.
    """
    kernel_size, channel_count = filter.taps.shape
    state_length = conv_state.shape[1]
    x.require("x", (len(batch.token_to_sequence), channel_count), np.float32)
    conv_state.require("conv_state", (len(conv_state), state_length, channel_count), np.float32)
    if kernel_size < 2:
        raise ValueError(f"filter.taps has kernel_size {kernel_size}, expected at least 2")
    if not state_length or state_length % (kernel_size - 1):
        raise ValueError(
            f"conv_state has length {state_length}, "
            f"expected a positive multiple of kernel_size - 1 = {kernel_size - 1}"
        )
    out = empty(x.shape, np.float32, x.device)
    tile_size = max(state_length, 8)
    grid = batch.get_tile_count(tile_size), ceil_div(channel_count, _CHANNELS_PER_BLOCK)
    arguments = x, input_gate, output_gate, filter, batch, conv_state, out, tile_size
    x.device.launch(short_conv_kernel, grid, *arguments, kernel_size=kernel_size)
    return out


def short_conv_kernel(
    x: Tensor,
    input_gate: Tensor | None,
    output_gate: Tensor | None,
    filter: Filter,
    batch: Batch,
    conv_state: Tensor,
    out: Tensor,
    tile_size: Value,
    *,
    kernel_size: int,
) -> None:
    """Convolve one tile. Only a sequence's first tile reads and updates `conv_state`."""
    thread_group = Team(_CHANNELS_PER_BLOCK)
    tile_index, channel_block = grid_position()
    state_length = conv_state.shape[1]
    sequence, tile_start = batch.locate_tile(tile_index, tile_size)
    channel_range = (
        channel_block * _CHANNELS_PER_BLOCK,
        minimum((channel_block + 1) * _CHANNELS_PER_BLOCK, x.shape[1]),
    )

    def load_input(token_offset: Index, channel: Value) -> Value:
        token_index = sequence.query_start + maximum(token_offset, 0)
        current_input = thread_group.load(x, token_index, channel)
        if input_gate is not None:
            current_input = current_input * thread_group.load(input_gate, token_index, channel)
        cached_input = thread_group.load(
            conv_state, sequence.state_index, state_length + minimum(token_offset, -1), channel
        )
        return select(as_value(token_offset) < 0, cached_input, current_input)

    for token_offset in loop(tile_start, minimum(tile_start + tile_size, sequence.query_length)):
        token_index = sequence.query_start + token_offset
        delays = [state_length // (kernel_size - 1) * i for i in range(kernel_size)]
        for channel in thread_group.columns(*channel_range):
            weights = [
                thread_group.load(filter.taps, tap, channel) for tap in reversed(range(kernel_size))
            ]
            value = total(
                [load_input(token_offset - delay, channel) * w for delay, w in zip(delays, weights)]
            )
            if filter.bias is not None:
                value += thread_group.load(filter.bias, channel)
            if filter.activation:
                value = ACTIVATIONS[filter.activation](value)
            if output_gate is not None:
                value *= thread_group.load(output_gate, token_index, channel)
            thread_group.store(out, token_index, channel, value=value)
    with when((tile_start == 0) & (sequence.query_length > 0)):
        for state_offset in loop(state_length):
            for channel in thread_group.columns(*channel_range):
                value = load_input(sequence.query_length - state_length + state_offset, channel)
                thread_group.store(
                    conv_state, sequence.state_index, state_offset, channel, value=value
                )
