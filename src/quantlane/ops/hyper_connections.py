"""Hyper-connection kernels, for a residual of several streams: [tokens, streams, hidden_size]."""

import numpy as np

from quantlane.arrays import Array, empty
from quantlane.lang import (
    Team,
    Tensor,
    fast_sigmoid,
    fma,
    grid_position,
    loop,
    maximum,
    select,
    sqrt,
)


def mix_streams(x: Array, gates: Array) -> Array:
    """Return the mean of `x * sigmoid(gates)` over the streams."""
    out = empty((len(x), x.shape[2]), np.float32, x.device)
    x.device.launch(_mix_streams_kernel, (len(x),), x, gates, out)
    return out


def add_to_streams(x: Array, y: Array, gates: Array) -> None:
    """Compute `x += y[tokens, hidden_size] * 2 * sigmoid(gates[tokens, streams])` in place."""
    x.device.launch(_add_to_streams_kernel, x.shape[:2], x, y, gates)


def apply_similarity_gate(queries: Array, keys: Array, value: Array) -> Array:
    """Return `value[tokens, hidden_size]` per stream, gated by the stream's query-key product."""
    out = empty(queries.shape, np.float32, queries.device)
    queries.device.launch(_similarity_gate_kernel, queries.shape[:2], queries, keys, value, out)
    return out


def _mix_streams_kernel(x: Tensor, gates: Tensor, out: Tensor) -> None:
    thread_group = Team(1024)
    (token_index,) = grid_position()
    for column in thread_group.columns(x.shape[2]):
        accumulator = thread_group.variable()
        for stream in loop(x.shape[1], unroll=4):
            value = thread_group.load(x, token_index, stream, column)
            gate = thread_group.load(gates, token_index, stream, column)
            accumulator += value * fast_sigmoid(gate)
        thread_group.store(out, token_index, column, value=accumulator / x.shape[1])


def _add_to_streams_kernel(x: Tensor, y: Tensor, gates: Tensor) -> None:
    thread_group = Team(1024)
    token_index, stream = grid_position()
    gate = 2.0 * fast_sigmoid(gates[token_index, stream])
    for column in thread_group.columns(x.shape[2]):
        accumulator = fma(
            thread_group.load(y, token_index, column),
            gate,
            thread_group.load(x, token_index, stream, column),
        )
        thread_group.store(x, token_index, stream, column, value=accumulator)


def _similarity_gate_kernel(queries: Tensor, keys: Tensor, value: Tensor, out: Tensor) -> None:
    thread_group = Team()
    token_index, stream = grid_position()
    hidden_size = value.shape[1]
    dot_product = thread_group.variable()
    for column in thread_group.columns(hidden_size):
        query = thread_group.load(queries, token_index, stream, column)
        key = thread_group.load(keys, token_index, stream, column)
        dot_product += query * key
    score = thread_group.sum(dot_product.get()) / sqrt(hidden_size * 1.0)
    sqrt_score = sqrt(maximum(abs(score), 1e-6))
    gate = fast_sigmoid(select(score < 0.0, -sqrt_score, sqrt_score))
    for column in thread_group.columns(hidden_size):
        gated_value = thread_group.load(value, token_index, column) * gate
        thread_group.store(out, token_index, stream, column, value=gated_value)
