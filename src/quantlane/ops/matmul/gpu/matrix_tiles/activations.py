"""Conversion of activations to scaled f16.

Each group of four columns is stored in the order 0, 2, 1, 3, to match the decoded weights.
"""

from typing import Any, NamedTuple

import numpy as np

from quantlane.arrays import empty
from quantlane.lang import (
    Team,
    Value,
    Variable,
    ceil_div,
    f32,
    fold,
    grid_position,
    i32,
    loop,
    maximum,
    minimum,
    select,
    when,
)
from quantlane.ops.matmul.gpu.microkernels import FloatDot
from quantlane.ops.matmul.gpu.staging import ActivationSlice
from quantlane.ops.matmul.problem import Prologue

_MAX_ITERATION_K = 256


class Float16Activations(NamedTuple):
    values: Any  # [token, column], zero-padded to a multiple of _MAX_ITERATION_K
    scales: Any  # [token]: multiplies the token's accumulators


def compute_float16_scale(max_abs: Value) -> tuple[Value, Value]:
    """Return the power of two that scales `max_abs` into [2^13, 2^14), and its inverse."""
    exponent = minimum(maximum(max_abs.bitcast(i32) >> 23, 15), 254)
    return (267 - exponent << 23).bitcast(f32), (exponent - 13 << 23).bitcast(f32)


def convert_to_float16(prologue: Prologue) -> Float16Activations:
    row_count, column_count = prologue.x.shape
    device = prologue.x.device
    padded_column_count = ceil_div(column_count, _MAX_ITERATION_K) * _MAX_ITERATION_K
    out = Float16Activations(
        empty((row_count, padded_column_count), np.float16, device),
        empty((row_count,), np.float32, device),
    )
    device.launch(convert_to_float16_kernel, (row_count,), prologue, out)
    return out


def convert_to_float16_kernel(prologue: Prologue, out: Float16Activations) -> None:
    thread_group = Team(512)
    (row,) = grid_position()
    column_range = 4 * thread_group.thread_id, out.values.shape[1], 4 * thread_group.thread_count

    def load_slice(column: Value) -> tuple[list[Value], Value]:
        x_slice = ActivationSlice.from_prologue(prologue, row, column, FloatDot(), is_aligned=True)
        x_values = x_slice.values
        if x_slice.norm_weights:
            x_values = [x * weight for x, weight in zip(x_values, x_slice.norm_weights)]
        x_values = [select(mask, x, 0.0) for x, mask in zip(x_values, x_slice.in_bounds_mask)]
        return x_values, x_slice.sum_of_squares

    max_abs = Variable(0.0)
    sum_of_squares = Variable(0.0)
    for column in loop(*column_range, unroll=2):
        x_values, slice_squares = load_slice(column)
        max_abs.set(fold(maximum, [max_abs, *map(abs, x_values)]))
        sum_of_squares += slice_squares
    input_scale, output_scale = compute_float16_scale(thread_group.max(max_abs.get()))
    for column in loop(*column_range, unroll=2):
        x_values, _ = load_slice(column)
        out.values.at(row, column).write([x_values[i] * input_scale for i in (0, 2, 1, 3)])
    if prologue.norm is not None:
        output_scale *= prologue.compute_inverse_rms(thread_group.sum(sum_of_squares.get()))
    with when(thread_group.is_first):
        out.scales[row] = output_scale
