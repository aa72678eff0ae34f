"""Conversion of activations to bf16, with columns permuted to the weights' decoding order.

A K iteration covers four ranges of `k_per_thread` consecutive columns, and each thread of a quad
decodes one range. One MMA step therefore takes four columns from each range. The step's 16 columns
are the first two columns from each range, followed by the last two from each range.
"""

from quantlane.arrays import Array, empty
from quantlane.devices import to_dtype
from quantlane.lang import (
    Tensor,
    Value,
    Variable,
    ceil_div,
    grid_position,
    loop,
    minimum,
    select,
    total,
    when,
    workgroup,
)
from quantlane.lang.gpu.targets import gpu
from quantlane.ops.matmul.gpu.tensor_cores.tiling import BLOCK_N_CANDIDATES
from quantlane.ops.matmul.problem import Prologue

_THREAD_COUNT = 256
_PADDING_ROWS = max(BLOCK_N_CANDIDATES)  # a tile's copy may read this far past the last row


def permute_activations(prologue: Prologue, k_per_thread: int) -> Array:
    """Return bf16 [K iteration, token, column], with the last iteration padded with zeros."""
    row_count, column_count = prologue.x.shape
    device = prologue.x.device
    k_per_iteration = 4 * k_per_thread
    iteration_count = ceil_div(column_count, k_per_iteration)
    padded_shape = (iteration_count * row_count + _PADDING_ROWS, k_per_iteration)
    padded_buffer = empty(padded_shape, to_dtype("bfloat16"), device)
    out = padded_buffer[:-_PADDING_ROWS].reshape(iteration_count, row_count, k_per_iteration)
    grid = (row_count, ceil_div(iteration_count * k_per_iteration, 16 * _THREAD_COUNT))
    device.launch(permute_activations_kernel, grid, prologue, out, k_per_thread=k_per_thread)
    return out


def permute_activations_kernel(prologue: Prologue, out: Tensor, *, k_per_thread: int) -> None:
    row, column_block = grid_position()
    thread_index = workgroup(_THREAD_COUNT)
    column_count = prologue.x.shape[1]
    mma_step = column_block * _THREAD_COUNT + thread_index
    iteration = mma_step // (k_per_thread // 4)
    step_in_iteration = mma_step % (k_per_thread // 4)
    start_column = iteration * (4 * k_per_thread) + 4 * step_in_iteration
    vectors = []
    for column in (start_column + quad_lane * k_per_thread for quad_lane in range(4)):
        clamped_column = minimum(column, column_count - 4)
        vector = prologue.x.read(row, clamped_column, count=4)
        if prologue.norm is not None:
            norm_weights = prologue.norm.weight.read(clamped_column, count=4)
            vector = [x * weight for x, weight in zip(vector, norm_weights)]
        vectors.append([select(column < column_count, x, 0.0) for x in vector])
    norm_scale: Value | float = 1.0
    if prologue.norm is not None:
        sum_of_squares = Variable(0.0)
        for column in loop(4 * thread_index, column_count, 4 * _THREAD_COUNT, unroll=4):
            sum_of_squares += total([x * x for x in prologue.x.read(row, column, count=4)])
        row_sum_of_squares = gpu().reduce_workgroup(Value.__add__, sum_of_squares.get())
        norm_scale = prologue.compute_inverse_rms(row_sum_of_squares)
    with when(iteration < out.shape[0]):
        values = [
            x * norm_scale
            for half_offset in (0, 2)
            for vector in vectors
            for x in vector[half_offset : half_offset + 2]
        ]
        out.at(iteration, row, 16 * step_in_iteration).write(values)
