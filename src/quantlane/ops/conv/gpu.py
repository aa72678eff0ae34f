"""GPU depthwise convolution: each thread accumulates a column of outputs in registers.

Consecutive threads access consecutive addresses, so loads and stores coalesce. A thread loads each
input once for its entire column, and reuse between columns relies on the L1 cache.
"""

from functools import partial

from quantlane.arrays import Array
from quantlane.lang import (
    Index,
    Tensor,
    Value,
    Variable,
    ceil_div,
    f32,
    grid_position,
    loop,
    select,
    target,
    when,
    workgroup,
)
from quantlane.ops.conv.window import Window, clamp_index, unravel_index

_THREAD_COUNT = 128


def launch_nchw(
    x: Array, w: Array, bias: Array | None, out: Array, padding: tuple[int, int], *windows: Window
) -> None:
    """Launch the channels-first kernel. `w` is [C, KH, KW]."""
    _launch_conv((x, w, bias, out, padding), *windows, channels_last=False)


def launch_nhwc(
    x: Array, w: Array, bias: Array | None, out: Array, padding: tuple[int, int], *windows: Window
) -> None:
    # transpose so that a thread's outputs run along the longer axis
    if out.shape[3] > out.shape[2]:
        x = x.transpose(0, 1, 3, 2)
        w = w.transpose(0, 2, 1)
        out = out.transpose(0, 1, 3, 2)
        padding = padding[::-1]
        windows = windows[::-1]
    _launch_conv((x, w, bias, out, padding), *windows, channels_last=True)


def _launch_conv(
    arguments: tuple[Array, Array, Array | None, Array, tuple[int, int]],
    *windows: Window,
    channels_last: bool,
) -> None:
    device = arguments[3].device
    batch_size, channel_count, height, width = arguments[3].shape
    rows_per_thread = windows[0].outputs_per_thread
    rows_per_thread = rows_per_thread if height >= rows_per_thread // 2 + 1 else 1
    column_count = batch_size * channel_count * ceil_div(height, rows_per_thread) * width
    grid = (ceil_div(column_count, min(_THREAD_COUNT, device.target.max_threads)),)
    device.launch(
        conv_columns_kernel,
        grid,
        *arguments,
        windows=windows,
        rows_per_thread=rows_per_thread,
        channels_last=channels_last,
    )


def conv_columns_kernel(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    out: Tensor,
    padding: tuple[Value, Value],
    *,
    windows: tuple[Window, Window],
    rows_per_thread: int,
    channels_last: bool,
) -> None:
    window_y, window_x = windows
    thread_count = min(_THREAD_COUNT, target().max_threads)
    batch_size, channel_count, height, width = out.shape
    global_thread_index = grid_position()[0] * thread_count + workgroup(thread_count)
    row_block_count = ceil_div(height, rows_per_thread)
    if channels_last:
        image_index, row_block, column, channel = unravel_index(
            global_thread_index, row_block_count, width, channel_count
        )
    else:
        image_index, channel, row_block, column = unravel_index(
            global_thread_index, channel_count, row_block_count, width
        )
    row_start = row_block * (rows_per_thread * window_y.stride) - padding[0]
    column_start = column * window_x.stride - padding[1]

    def load_inputs(input_column: Value, offset: Index) -> list[Value]:
        # Clamp indices instead of branching, so that all loads are in flight together.
        y = row_start + offset
        clamped_y = clamp_index(y, x.shape[2])
        clamped_x = clamp_index(input_column, x.shape[3])
        is_valid = (clamped_y == y) & (clamped_x == input_column)
        return [select(is_valid, x[image_index, channel, clamped_y, clamped_x], 0.0)]

    def load_weight(kx: Index, ky: Index) -> Value:
        return w[channel, ky, kx]

    with when(image_index < batch_size):
        accumulators = [
            Variable(0.0 if bias is None else bias[channel], f32) for _ in range(rows_per_thread)
        ]
        tap_loop = range if window_x.kernel_size <= 3 else loop  # `range` unrolls at trace time
        for kx in tap_loop(window_x.kernel_size):
            window_y.accumulate_window(
                accumulators,
                partial(load_weight, kx),
                partial(load_inputs, column_start + kx * window_x.dilation),
            )
        for i, accumulator in enumerate(accumulators):
            with when(row_block * rows_per_thread + i < height):
                out[image_index, channel, row_block * rows_per_thread + i, column] = accumulator
