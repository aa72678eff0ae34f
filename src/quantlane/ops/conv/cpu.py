"""CPU depthwise convolution, vectorized along image rows (NCHW) or channels (NHWC)."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from quantlane.arrays import Array
from quantlane.lang import (
    Index,
    Pointer,
    Tensor,
    Value,
    Variable,
    ceil_div,
    f32,
    grid_position,
    i32,
    i64,
    lane_numbers,
    loop,
    minimum,
    otherwise,
    shared,
    shuffle,
    target,
    when,
)
from quantlane.ops.conv.window import Window

_ACCUMULATOR_COUNT = 8  # saturates two FMA units with a latency of 4 cycles
_OUTPUTS_PER_TASK = 16384
_FLOATS_PER_CACHE_LINE = 16


@dataclass(frozen=True)
class Patch:
    """The output region that is computed from one zero-padded, cache-resident input copy.

    The copy is deinterleaved by column modulo the stride, so that every tap loads contiguous
    vectors.
    """

    window_y: Window
    window_x: Window
    tile_height: int  # rows per register tile, each one vector wide
    height: int
    width: int

    @property
    def halo(self) -> int:
        return (self.window_x.get_input_extent() - 1) // self.window_x.stride

    @property
    def phase_pitch(self) -> int:
        line_count: int = ceil_div(self.width + self.halo, _FLOATS_PER_CACHE_LINE)
        # An odd number of cache lines distributes the rows over all cache sets.
        return (line_count | 1) * _FLOATS_PER_CACHE_LINE

    @property
    def pitch(self) -> int:
        return self.phase_pitch * self.window_x.stride

    @property
    def float_count(self) -> int:
        return self.window_y.get_input_extent(self.height) * self.pitch


def launch_nchw(
    x: Array, w: Array, bias: Array | None, out: Array, padding: tuple[int, int], *windows: Window
) -> None:
    """Launch the channels-first kernel. `w` is [C, KH, KW]."""
    device = x.device
    batch_size, channel_count, height, width = out.shape
    window_y, window_x = windows
    if height >= _ACCUMULATOR_COUNT // 2:
        patch = Patch(window_y, window_x, _ACCUMULATOR_COUNT, 4 * _ACCUMULATOR_COUNT, 256)
    else:
        patch = Patch(window_y, window_x, 1, 1, 2048)
    tap_count = window_y.kernel_size * window_x.kernel_size
    scratch_bytes = 4 * (patch.float_count + tap_count + _FLOATS_PER_CACHE_LINE)
    if scratch_bytes > device.target.shared_bytes:
        # The NHWC kernel accepts any strides and needs no scratch memory.
        return launch_nhwc(x, w, bias, out, padding, *windows)
    rows_per_task = patch.height * ceil_div(_OUTPUTS_PER_TASK, patch.height * width)
    planes_per_task = max(1, _OUTPUTS_PER_TASK // (height * width))
    grid = batch_size, ceil_div(channel_count, planes_per_task), ceil_div(height, rows_per_task)
    device.launch(
        conv_nchw_kernel,
        grid,
        x,
        w,
        bias,
        out,
        padding,
        planes_per_task,
        rows_per_task,
        patch=patch,
    )


def conv_nchw_kernel(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    out: Tensor,
    padding: tuple[Value, Value],
    planes_per_task: Value,
    rows_per_task: Value,
    *,
    patch: Patch,
) -> None:
    image_index, channel_block, row_block = grid_position()
    window_y = patch.window_y
    window_x = patch.window_x
    staged_input = shared(f32, patch.float_count)
    weights = shared(f32, window_y.kernel_size * window_x.kernel_size)
    lane_count = target().lanes
    _, channel_count, height, width = out.shape
    for channel in loop(
        channel_block * planes_per_task,
        minimum((channel_block + 1) * planes_per_task, channel_count),
    ):
        for kx in loop(window_x.kernel_size):
            for ky in loop(window_y.kernel_size):
                weights[kx * window_y.kernel_size + ky] = w[channel, ky, kx]
        initial_value = 0.0 if bias is None else bias[channel]
        for row_start in loop(
            row_block * rows_per_task,
            minimum((row_block + 1) * rows_per_task, height),
            patch.height,
        ):
            for column_start in loop(0, width, patch.width):
                patch_height = minimum(height - row_start, patch.height)
                patch_width = minimum(width - column_start, patch.width)
                origin = (
                    row_start * window_y.stride - padding[0],
                    column_start * window_x.stride - padding[1],
                )
                _stage_patch(
                    x,
                    (image_index, channel),
                    origin,
                    (patch_height, patch_width),
                    staged_input,
                    patch,
                )
                for row in loop(0, patch_height, patch.tile_height):
                    for column_offset in loop(0, patch_width, lane_count):
                        # Masked stores are slow on AMD, so the last vector overlaps the previous.
                        column = minimum(
                            column_offset,
                            (patch_width - lane_count) * (patch_width >= lane_count).to(i64),
                        )
                        accumulators = _compute_tile(
                            staged_input + row * window_y.stride * patch.pitch + column,
                            weights,
                            initial_value,
                            patch,
                        )
                        output_index = (
                            image_index,
                            channel,
                            row_start + row,
                            column_start + column,
                        )
                        _store_tile(out, output_index, accumulators)


def _stage_patch(
    x: Tensor,
    plane: tuple[Value, Value],
    origin: tuple[Value, Value],
    output_shape: tuple[Value, Value],
    staged_input: Pointer,
    patch: Patch,
) -> None:
    """Copy the inputs of `output_shape` outputs, starting at `origin`, with zero padding."""
    lane_count = target().lanes
    stride = patch.window_x.stride
    window_y = patch.window_y
    padded_height = ceil_div(output_shape[0], patch.tile_height) * patch.tile_height
    for row in loop((padded_height - 1) * window_y.stride + window_y.get_input_extent()):
        y = origin[0] + row
        width = x.shape[3] * ((y >= 0) & (y < x.shape[2])).to(i64)
        source = x.at(*plane, y)
        for column in loop(0, output_shape[1] + patch.halo, lane_count):
            start = origin[1] + column * stride
            destination = staged_input + row * patch.pitch + column
            if stride > 2 or not x.is_dense:
                for phase in loop(stride):
                    input_column = lane_numbers(lane_count, i64) * stride + start + phase
                    values = (source + input_column * x.strides[3]).load(
                        lane_count, (input_column >= 0) & (input_column < width)
                    )
                    (destination + phase * patch.phase_pitch).store(values)
                continue
            vectors = [_load_padded(source, start + i * lane_count, width) for i in range(stride)]
            for i in range(stride):
                values = shuffle(vectors[0], range(i, stride * lane_count, stride), vectors[-1])
                (destination + i * patch.phase_pitch).store(values)


def _load_padded(row: Pointer, start: Value, width: Value) -> Value:
    lane_count = target().lanes
    values = Variable(0.0, f32.x(lane_count))
    with when((start >= 0) & (start + lane_count <= width)):
        values.set((row + start).load(lane_count))
    with otherwise():
        input_column = lane_numbers(lane_count) + start.to(i32)
        values.set(
            (row + start).load(lane_count, (input_column >= 0) & (input_column < width.to(i32)))
        )
    return values.get()


def _compute_tile(
    staged_input: Pointer, weights: Pointer, initial_value: Value | float, patch: Patch
) -> list[Variable]:
    lane_count = target().lanes
    window_x = patch.window_x
    accumulators = [Variable(initial_value, f32.x(lane_count)) for _ in range(patch.tile_height)]

    def load_inputs(column: Pointer, row: Index) -> list[Value]:
        return [(column + row * patch.pitch).load(lane_count)]

    tap_loop = range if window_x.kernel_size <= 4 else loop  # `range` unrolls at trace time
    for kx in tap_loop(window_x.kernel_size):
        tap_offset = kx * window_x.dilation
        column = (
            staged_input
            + tap_offset % window_x.stride * patch.phase_pitch
            + tap_offset // window_x.stride
        )
        tap_weights = weights + kx * patch.window_y.kernel_size
        patch.window_y.accumulate_window(
            accumulators, tap_weights.__getitem__, partial(load_inputs, column)
        )
    return accumulators


def _store_tile(out: Tensor, output_index: tuple[Value, ...], accumulators: list[Variable]) -> None:
    *plane, row, column = output_index
    with when(
        (row + len(accumulators) <= out.shape[2]) & (column + target().lanes <= out.shape[3])
    ):
        for i, accumulator in enumerate(accumulators):
            out.store(*plane, row + i, column, value=accumulator)
    with otherwise():
        for i, accumulator in enumerate(accumulators):
            with when(row + i < out.shape[2]):
                out.store(*plane, row + i, column, value=accumulator, ragged=True)


def launch_nhwc(
    x: Array, w: Array, bias: Array | None, out: Array, padding: tuple[int, int], *windows: Window
) -> None:
    """Launch the channels-last kernel. `w` is [C, KH, KW]."""
    batch_size, channel_count, height, width = out.shape
    window_y, window_x = windows
    # With a stride, halve the tile so that the inputs of the current and the next tile fit in L1.
    tile_width = (
        _ACCUMULATOR_COUNT // min(window_x.stride, 2) if width >= _ACCUMULATOR_COUNT // 2 else 1
    )
    columns_per_task = tile_width * ceil_div(_OUTPUTS_PER_TASK, tile_width * channel_count)
    rows_per_task = max(1, _OUTPUTS_PER_TASK // (width * channel_count))
    grid = batch_size, ceil_div(height, rows_per_task), ceil_div(width, columns_per_task)
    x = x.transpose(0, 2, 3, 1)
    w = w.transpose(1, 2, 0)
    out = out.transpose(0, 2, 3, 1)
    arguments = x, w, bias, out, padding, (rows_per_task, columns_per_task)
    x.device.launch(
        conv_nhwc_kernel,
        grid,
        *arguments,
        window_y=window_y,
        window_x=window_x,
        tile_width=tile_width,
    )


def conv_nhwc_kernel(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    out: Tensor,
    padding: tuple[Value, Value],
    task_shape: tuple[Value, Value],
    *,
    window_y: Window,
    window_x: Window,
    tile_width: int,
) -> None:
    """Convolve channels-last tensors, in tiles of `tile_width` pixels by one channel vector."""
    image_index, row_block, column_block = grid_position()
    lane_count = target().lanes
    _, height, width, channel_count = out.shape

    def prefetch_tile(row: Value, column: Value, channel: Value) -> None:
        """Prefetch the part of the next tile's cache lines that is assigned to `channel`.

        The hardware prefetcher cannot predict this access pattern.
        """
        last_input_row = row * window_y.stride - padding[0] + window_y.get_input_extent() - 1
        column_start = (
            column * window_x.stride - padding[1] + window_x.get_input_extent() - window_x.stride
        )
        sources = [
            (x.at(image_index, last_input_row - i, column_start), window_x.stride)
            for i in range(min(window_y.stride, 2))
        ]
        for start, stride in [*sources, (out.at(image_index, row, column), 1)]:
            prefetch_length = tile_width * min(stride, 2)
            for i in range(0, prefetch_length * lane_count, _FLOATS_PER_CACHE_LINE):
                (start + channel * prefetch_length + i).prefetch()

    def compute_tile(row: Value, column: Value, channel: Value, check_bounds: bool) -> None:
        def load_channels(tensor: Tensor, *index: Index) -> Value:
            return tensor.load(*index, channel, lanes=lane_count, ragged=check_bounds)

        def load_inputs(y: Value, offset: Index) -> Iterator[Value]:
            input_column = column * window_x.stride - padding[1] + offset
            with when((input_column >= 0) & (input_column < x.shape[2]) if check_bounds else True):
                yield load_channels(x, image_index, y, input_column)

        prefetch_tile(row, column + tile_width, channel)
        initial_value = 0.0 if bias is None else load_channels(bias)
        accumulators = [Variable(initial_value, f32.x(lane_count)) for _ in range(tile_width)]
        for ky in loop(window_y.kernel_size):
            y = row * window_y.stride - padding[0] + ky * window_y.dilation
            with when((y >= 0) & (y < x.shape[1])):
                window_x.accumulate_window(
                    accumulators, partial(load_channels, w, ky), partial(load_inputs, y)
                )
        for i, accumulator in enumerate(accumulators):
            with when(column + i < width if check_bounds else True):
                out.store(
                    image_index, row, column + i, channel, value=accumulator, ragged=check_bounds
                )

    for row in loop(row_block * task_shape[0], minimum((row_block + 1) * task_shape[0], height)):
        for column in loop(
            column_block * task_shape[1],
            minimum((column_block + 1) * task_shape[1], width),
            tile_width,
        ):
            column_start = column * window_x.stride - padding[1]
            is_interior = (column_start >= 0) & (
                column_start + window_x.get_input_extent(tile_width) <= x.shape[2]
            )
            unchecked_channel_count = channel_count // lane_count * lane_count * is_interior.to(i64)
            for channel in loop(0, unchecked_channel_count, lane_count):
                compute_tile(row, column, channel, check_bounds=False)
            for channel in loop(unchecked_channel_count, channel_count, lane_count):
                compute_tile(row, column, channel, check_bounds=True)
