"""Channels-last GPU convolution with vectorized loads of 4 channels per thread.

A workgroup processes one cache line of channels for each of several adjacent output columns.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from quantlane.arrays import Array
from quantlane.lang import (
    Index,
    Pointer,
    Tensor,
    Value,
    Variable,
    barrier,
    ceil_div,
    f32,
    grid_position,
    loop,
    minimum,
    select,
    shared,
    when,
    workgroup,
)
from quantlane.ops.conv.window import Window, clamp_index, unravel_index

_CHANNELS_PER_CACHE_LINE = 32
_MAX_TAPS = 9  # per axis, so that the weights fit in the shared memory of any GPU
_MAX_PRELOADED_TAPS = 3  # widest kernel whose input pixels are all loaded in advance
_MAX_REGISTER_PIXELS = 24  # per thread


def is_supported(x: Array, out: Array, window_y: Window, window_x: Window) -> bool:
    channel_count = x.shape[1]
    is_dense = (
        channel_count % 4 == 0
        and channel_count >= _CHANNELS_PER_CACHE_LINE
        and x.strides[1] == out.strides[1] == 1
    )
    if (
        not is_dense
        or out.shape[2] <= window_y.outputs_per_thread // 2
        or max(window_y.kernel_size, window_x.kernel_size) > _MAX_TAPS
    ):
        return False
    preloaded_tap_count = window_x.kernel_size if window_x.kernel_size <= _MAX_PRELOADED_TAPS else 1
    return (
        len(window_y.get_input_offsets(window_y.outputs_per_thread)) * preloaded_tap_count
        <= _MAX_REGISTER_PIXELS
    )


def launch_nhwc(
    x: Array, w: Array, bias: Array | None, out: Array, padding: tuple[int, int], *windows: Window
) -> None:
    """Launch the vectorized kernel. `w` is [C, KH, KW], with any strides."""
    batch_size, channel_count, height, width = out.shape
    rows_per_thread = windows[0].outputs_per_thread
    thread_count = min(256 if rows_per_thread == 8 else 128, out.device.target.max_threads)
    column_count = batch_size * ceil_div(height, rows_per_thread) * width
    grid = (
        ceil_div(column_count * _CHANNELS_PER_CACHE_LINE // 4, thread_count),
        ceil_div(channel_count, _CHANNELS_PER_CACHE_LINE),
    )
    arrays = x.transpose(0, 2, 3, 1), w, bias, out.transpose(0, 2, 3, 1)
    out.device.launch(
        conv_vec4_kernel, grid, *arrays, padding, windows=windows, thread_count=thread_count
    )


def conv_vec4_kernel(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    out: Tensor,
    padding: tuple[Value, Value],
    *,
    windows: tuple[Window, Window],
    thread_count: int,
) -> None:
    """Convolve 4 channels per thread. `x` and `out` are [N, H, W, C]."""
    workgroup_index, channel_block = grid_position()
    thread = workgroup(thread_count)
    window_y, window_x = windows
    batch_size, height, width, channel_count = out.shape
    rows_per_thread = window_y.outputs_per_thread
    index_shape = ceil_div(height, rows_per_thread), width, _CHANNELS_PER_CACHE_LINE // 4
    image_index, row_block, column, vector_index = unravel_index(
        workgroup_index * thread_count + thread, *index_shape
    )
    channel = channel_block * _CHANNELS_PER_CACHE_LINE + 4 * vector_index
    row_start = row_block * (rows_per_thread * window_y.stride) - padding[0]
    column_start = column * window_x.stride - padding[1]

    # Compilers serialize loads that are each followed by a select. So narrow kernels issue clamped
    # loads before the barrier and apply the selects after it, and wide kernels use predicated
    # loads.
    def load_clamped(offset: int, kx: int) -> tuple[Value, list[Value]]:
        input_index = (
            image_index,
            row_start + offset,
            column_start + kx * window_x.dilation,
            channel,
        )
        clamped_index = [
            clamp_index(i, size) for i, size in zip(input_index, (*x.shape[:3], channel_count - 3))
        ]
        is_valid = (clamped_index[1] == input_index[1]) & (clamped_index[2] == input_index[2])
        return is_valid, x.read(*clamped_index, count=4)

    def load_predicated(offset: int, kx: Value) -> Sequence[Value]:
        y = row_start + offset
        input_offset = column_start + kx * window_x.dilation
        registers = [Variable(0.0) for _ in range(4)]
        with when((y >= 0) & (y < x.shape[1]) & (input_offset >= 0) & (input_offset < x.shape[2])):
            vector = x.read(image_index, y, input_offset, channel, count=4)
            for register, value in zip(registers, vector):
                register.set(value)
        return registers

    def accumulate_tap(kx: Index, pixels: Mapping[Index, Sequence[Value]]) -> None:
        def load_weight(i: int, ky: Index) -> Value:
            offset = (ky * window_x.kernel_size + kx) * _CHANNELS_PER_CACHE_LINE + 4 * vector_index
            return (weights + offset).frozen().read(4)[i]

        def load_inputs(i: int, offset: Index) -> list[Value]:
            return [pixels[offset][i]]

        for i, channel_accumulators in enumerate(accumulators):
            window_y.accumulate_window(
                channel_accumulators, partial(load_weight, i), partial(load_inputs, i)
            )

    wait_for_weights = _prefetch_weights(
        w,
        channel_block * _CHANNELS_PER_CACHE_LINE,
        thread,
        thread_count,
        window_y.kernel_size,
        window_x.kernel_size,
    )
    offsets = window_y.get_input_offsets(rows_per_thread)
    preloaded_taps = range(
        window_x.kernel_size if window_x.kernel_size <= _MAX_PRELOADED_TAPS else 0
    )
    preloaded_pixels = [
        {offset: load_clamped(offset, kx) for offset in offsets} for kx in preloaded_taps
    ]
    weights = wait_for_weights()
    with when((image_index < batch_size) & (channel < channel_count)):
        initial_values = [0.0 if bias is None else bias[channel + i] for i in range(4)]
        accumulators = [
            [Variable(start, f32) for _ in range(rows_per_thread)] for start in initial_values
        ]
        for kx, tap_pixels in enumerate(preloaded_pixels):
            masked_pixels: dict[Index, list[Value]] = {
                input_offset: [select(is_valid, element, 0.0) for element in vector]
                for input_offset, (is_valid, vector) in tap_pixels.items()
            }
            accumulate_tap(kx, masked_pixels)
        for tap in () if preloaded_pixels else loop(window_x.kernel_size):
            accumulate_tap(tap, {offset: load_predicated(offset, tap) for offset in offsets})
        for row, values in enumerate(zip(*accumulators)):
            with when(row_block * rows_per_thread + row < height):
                start = out.at(image_index, row_block * rows_per_thread + row, column, channel)
                if out.aligned:
                    start.write(values)
                else:
                    for i, value in enumerate(values):
                        start[i] = value


def _prefetch_weights(
    w: Tensor, channel_start: Value, thread: Value, thread_count: int, height: int, width: int
) -> Callable[[], Pointer]:
    """Start loading the weights of `_CHANNELS_PER_CACHE_LINE` channels into registers.

    Return a function that stores the weights in shared memory as [tap, channel] and returns the
    shared memory pointer.
    """
    weight_count = height * width * _CHANNELS_PER_CACHE_LINE
    registers = []
    for start in range(0, weight_count, thread_count):
        channel, ky, kx = unravel_index(minimum(start + thread, weight_count - 1), height, width)
        value = w[minimum(channel_start + channel, w.shape[0] - 1), ky, kx]
        registers.append(((ky * width + kx) * _CHANNELS_PER_CACHE_LINE + channel, value))

    def wait_for_weights() -> Pointer:
        shared_weights = shared(f32, weight_count)
        for shared_index, value in registers:
            shared_weights[shared_index] = value
        barrier()
        return shared_weights

    return wait_for_weights
