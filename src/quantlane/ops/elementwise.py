"""Unfused kernels for norms, addition, multiplication and activations of f32 rows.

A new model architecture can use these kernels first and be fused later. The functions do not
validate their arguments, and can be recorded in a graph.
"""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from quantlane.arrays import Array, empty
from quantlane.lang import (
    Team,
    Tensor,
    Value,
    as_value,
    ceil_div,
    fast_exp,
    fast_log,
    fast_sigmoid,
    fast_silu,
    fma,
    grid_position,
    lane_numbers,
    loop,
    maximum,
    minimum,
    select,
    sqrt,
    target,
    total,
    when,
)

Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "relu2", "clamped_swiglu"]

_BLOCK_SIZE = 1024  # columns per workgroup
_SWIGLU_LIMIT = 7.0  # gpt-oss clamps its gate and up projections to this limit
_ERFC_COEFFICIENTS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


def _gelu(x: Value) -> Value:
    """Compute GELU with Abramowitz and Stegun's erfc (7.1.26), whose error is below 1.5e-7."""
    z = maximum(x, -x) * 0.5**0.5
    t = 1.0 / fma(z, 0.3275911, 1.0)
    polynomial = t * _ERFC_COEFFICIENTS[0]
    for coefficient in _ERFC_COEFFICIENTS[1:]:
        polynomial = (polynomial + coefficient) * t
    tail_probability = 0.5 * polynomial * fast_exp(-z * z)
    return x * select(x < 0.0, tail_probability, 1.0 - tail_probability)


def softplus(x: Value) -> Value:
    """Compute log(1 + exp(x)), with a Taylor series where 1 + exp(-|x|) would lose precision."""
    exp_negative_abs = fast_exp(-abs(x))
    return maximum(0.0, x) + select(
        exp_negative_abs < 0.004,
        exp_negative_abs * (1.0 - 0.5 * exp_negative_abs),
        fast_log(1.0 + exp_negative_abs),
    )


ACTIVATIONS: dict[Activation, Callable[[Value], Value]] = {
    "silu": fast_silu,
    "gelu": _gelu,
    "gelu_tanh": lambda x: x * fast_sigmoid((8 / np.pi) ** 0.5 * x * fma(0.044715 * x, x, 1.0)),
    "relu": lambda x: maximum(x, 0.0),
    "relu2": lambda x: maximum(x, 0.0) * x,
    "clamped_swiglu": lambda x: fast_silu(1.702 * minimum(x, _SWIGLU_LIMIT)) / 1.702,
}


def transform_up_projection(activation: Activation | None, up: Value) -> Value:
    """Return the operand that the activated gate multiplies: `up`, except in clamped SwiGLU."""
    if activation == "clamped_swiglu":
        return maximum(minimum(up, _SWIGLU_LIMIT), -_SWIGLU_LIMIT) + 1.0
    return up


def norm(
    x: Array, weight: Array, eps: float, *, bias: Array | None = None, subtract_mean: bool = False
) -> Array:
    """Return the RMS norm of each row of `x[N, M]`, or the layer norm if `subtract_mean`.

    If `weight` is 2-D, row i uses `weight[i % len(weight)]`.
    """
    if bias is None and not subtract_mean and weight.ndim == 1:
        return add_rms_norm(None, x, weight, eps)
    out = empty(x.shape, np.float32, x.device)
    x.device.launch(
        _norm_kernel, (len(x),), x, weight, bias, float(eps), out, subtract_mean=subtract_mean
    )
    return out


def add_rms_norm(
    x: Array | None, y: Array, weight: Array, eps: float, scales: tuple[float, float] = (1.0, 1.0)
) -> Array:
    """Return `scales[0] * x + scales[1] * rms_norm(y)`: a post-norm and its residual add."""
    out = empty(y.shape, np.float32, y.device)
    float_scales = (float(scales[0]), float(scales[1]))
    y.device.launch(
        _add_rms_norm_kernel,
        (len(y),),
        x,
        y,
        weight,
        float(eps),
        float_scales,
        out,
        hidden_size=y.shape[1],
    )
    return out


def add(x: Array, y: Array, scale: float = 1.0) -> Array:
    """Return `x + scale * y`."""
    return _launch_elementwise(_add_scaled, x, y, float(scale))


def multiply(x: Array, y: Array) -> Array:
    return _launch_elementwise(Value.__mul__, x, y)


def activate(x: Array, activation: Activation) -> Array:
    return _launch_elementwise(ACTIVATIONS[activation], x)


def apply_softcap(x: Array, cap: float) -> Array:
    """Compute `cap * tanh(x / cap)` in place, and return `x`."""
    return _launch_elementwise(_softcap, x, float(cap), out=x)


def apply_sigmoid_gate(x: Array, gates: Array) -> None:
    """Compute `x[N, M] *= sigmoid(gates[N, 1])` in place."""
    x.device.launch(_sigmoid_gate_kernel, (len(x),), x, gates)


def gather_columns(x: Array, column_indices: Array) -> Array:
    """Return `x[:, column_indices]`."""
    out = empty((len(x), len(column_indices)), np.float32, x.device)
    x.device.launch(
        _gather_columns_kernel,
        (len(x), ceil_div(len(column_indices), _BLOCK_SIZE)),
        x,
        column_indices,
        out,
    )
    return out


def _gather_columns_kernel(x: Tensor, column_indices: Tensor, out: Tensor) -> None:
    thread_group = Team()
    row, block_index = grid_position()
    stop = minimum((block_index + 1) * _BLOCK_SIZE, out.shape[1])
    for column in loop(
        block_index * _BLOCK_SIZE + thread_group.thread_id, stop, thread_group.thread_count
    ):
        out[row, column] = x[row, column_indices[column]]


def _norm_kernel(
    x: Tensor, weight: Tensor, bias: Tensor | None, eps: Value, out: Tensor, *, subtract_mean: bool
) -> None:
    thread_group = Team()
    (row,) = grid_position()
    hidden_size = x.shape[1]

    def compute_mean(transform: Callable[[Value], Value]) -> Value:
        accumulator = thread_group.variable()
        for column in thread_group.columns(hidden_size):
            is_in_bounds = column + lane_numbers(thread_group.lanes, column.type) < hidden_size
            accumulator += select(is_in_bounds, transform(thread_group.load(x, row, column)), 0.0)
        return thread_group.sum(accumulator) / hidden_size

    weight_index = [row % row_count for row_count in weight.shape[:-1]]
    row_mean = compute_mean(lambda value: value) if subtract_mean else 0.0
    norm_scale = 1.0 / sqrt(
        compute_mean(lambda value: (value - row_mean) * (value - row_mean)) + eps
    )
    for column in thread_group.columns(hidden_size):
        value = (
            (thread_group.load(x, row, column) - row_mean)
            * norm_scale
            * thread_group.load(weight, *weight_index, column)
        )
        if bias is not None:
            value = value + thread_group.load(bias, column)
        thread_group.store(out, row, column, value=value)


def _add_rms_norm_kernel(
    x: Tensor | None,
    y: Tensor,
    weight: Tensor,
    eps: Value,
    scales: tuple[Value, Value],
    out: Tensor,
    *,
    hidden_size: int,
) -> None:
    thread_group = Team(min(max(1 << (hidden_size // 4).bit_length(), 32), 512))
    (row,) = grid_position()

    def store_output(column: Value, residual: Value, value: Value, norm_weight: Value) -> None:
        thread_group.store(
            out, row, column, value=fma(value * norm_scale, norm_weight, residual * scales[0])
        )

    def load_operands(column: Value) -> list[Value]:
        residual = as_value(0.0) if x is None else thread_group.load(x, row, column)
        return [residual, thread_group.load(y, row, column), thread_group.load(weight, column)]

    if not target().is_gpu:
        sum_of_squares = thread_group.variable()
        for column in thread_group.columns(hidden_size):
            value = thread_group.load(y, row, column)
            sum_of_squares.set(fma(value, value, sum_of_squares))
        norm_scale = scales[1] / sqrt(thread_group.sum(sum_of_squares) / hidden_size + eps)
        for column in thread_group.columns(hidden_size):
            store_output(column, *load_operands(column))
        return
    # A single row is bound by memory latency, so issue all loads first to overlap them.
    columns = [
        as_value(thread_group.thread_id) + start
        for start in range(0, hidden_size, thread_group.thread_count)
    ]
    loaded_operands = [load_operands(minimum(column, hidden_size - 1)) for column in columns]
    squared_values = [
        select(column < hidden_size, y * y, 0.0)
        for column, (_, y, _) in zip(columns, loaded_operands)
    ]
    norm_scale = scales[1] / sqrt(thread_group.sum(total(squared_values)) / hidden_size + eps)
    for column, values in zip(columns, loaded_operands):
        with when(column < hidden_size):
            store_output(column, *values)


def _add_scaled(x: Value, y: Value, scale: Value) -> Value:
    return fma(y, scale, x)


def _softcap(x: Value, cap: Value) -> Value:
    # x - x turns inf into NaN, so that an overflow remains detectable.
    return (2.0 * fast_sigmoid(2.0 * x / cap) - 1.0) * cap + (x - x)


def _launch_elementwise(
    function: Callable[..., Value],
    x: Array,
    *extra_operands: Array | float,
    out: Array | None = None,
) -> Array:
    out = empty(x.shape, np.float32, x.device) if out is None else out
    grid = len(x), ceil_div(x.shape[1], _BLOCK_SIZE)
    x.device.launch(_elementwise_kernel, grid, (x, *extra_operands), out, function=function)
    return out


def _elementwise_kernel(
    operands: tuple[Any, ...], out: Tensor, *, function: Callable[..., Value]
) -> None:
    thread_group = Team()
    row, block_index = grid_position()
    for column in thread_group.columns_of(block_index, _BLOCK_SIZE, out.shape[1]):
        values = (
            thread_group.load(x, row, column) if isinstance(x, Tensor) else x for x in operands
        )
        thread_group.store(out, row, column, value=function(*values))


def _sigmoid_gate_kernel(x: Tensor, gates: Tensor) -> None:
    thread_group = Team()
    (row,) = grid_position()
    gate = fast_sigmoid(gates[row, 0])
    for column in thread_group.columns(x.shape[1]):
        thread_group.store(x, row, column, value=thread_group.load(x, row, column) * gate)
