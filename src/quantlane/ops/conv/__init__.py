"""Depthwise 2-D convolution: one filter per channel."""

from functools import partial
from typing import Any

import numpy as np

from quantlane.arrays import Array, empty, to_contiguous
from quantlane.arrays.interop import is_autograd_tracked
from quantlane.devices.registry import get_cpu_device
from quantlane.ops.call import OpCall
from quantlane.ops.conv import cpu, gpu, gpu_vectorized
from quantlane.ops.conv.window import Window
from quantlane.ops.gradients import call_with_reference_gradients, should_track_gradients
from quantlane.ops.launch_cache import call_with_launch_cache

IntPair = tuple[int, int]
_MAX_AXIS_LENGTH = 2**30  # including padding, so that GPU tile offsets fit in int32
_launch_cache: dict[Any, Any] = {}


def depthwise_conv2d(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    stride: int | IntPair = 1,
    padding: int | IntPair = 0,
    dilation: int | IntPair = 1,
    out: Any = None,
) -> Any:
    """Convolve `x[N, C, H, W]` with `w[C, 1, KH, KW]`, like `torch.conv2d` with `groups=C`.

    Return `[N, C, H', W']`, in channels-last layout if `x` is channels-last. `stride`, `padding`
    and `dilation` are integers or (height, width) pairs.
    """
    conv_params = (
        _parse_pair("stride", stride, 1),
        _parse_pair("padding", padding, 0),
        _parse_pair("dilation", dilation, 1),
    )
    if should_track_gradients(out, x, w, bias):
        return call_with_reference_gradients(
            lambda torch, x, w, bias: torch.conv2d(x, w, bias, *conv_params, groups=len(w)),
            partial(depthwise_conv2d, stride=stride, padding=padding, dilation=dilation),
            *(x, w, bias),
        )
    run_validated = partial(_run_depthwise_conv2d, x, w, bias, conv_params, out)
    inputs = (x, w) if bias is None else (x, w, bias)
    if out is not None or is_autograd_tracked(*inputs):
        return run_validated()
    return call_with_launch_cache(
        _launch_cache, get_cpu_device(), run_validated, inputs, conv_params
    )


def _run_depthwise_conv2d(
    x: Any, w: Any, bias: Any, conv_params: tuple[IntPair, IntPair, IntPair], out: Any
) -> Any:
    call = OpCall()
    image = call.add_input("x", x)
    weights = call.add_input("w", w)
    bias_array = None if bias is None else call.add_input("bias", bias)
    _validate_shapes(image, weights, bias_array)
    shape = _compute_output_shape(image, weights, *conv_params)
    batch_size, channel_count, height, width = shape
    use_channels_last = out is None and _is_channels_last(image)
    if use_channels_last:
        result = call.prepare_output(None, (batch_size, height, width, channel_count), image.dtype)
        result = result.transpose(0, 3, 1, 2)
    else:
        result = call.prepare_output(out, shape, image.dtype)
    launch_depthwise_conv2d(
        image,
        weights,
        bias_array,
        stride=conv_params[0],
        padding=conv_params[1],
        dilation=conv_params[2],
        out=result,
    )
    y = call.finalize_result()
    return getattr(y, "permute", y.transpose)(0, 3, 1, 2) if use_channels_last else y


def launch_depthwise_conv2d(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    stride: IntPair = (1, 1),
    padding: IntPair = (0, 0),
    dilation: IntPair = (1, 1),
    out: Array | None = None,
) -> Array:
    """Launch `depthwise_conv2d` without validation. A graph can record the launch.

    If `x` is channels-last, a channels-last `w` avoids a copy.
    """
    channels_last = _is_channels_last(x)
    if out is None:
        shape = _compute_output_shape(x, w, stride, padding, dilation)
        batch_size, channel_count, height, width = shape
        out = empty(shape, x.dtype, x.device)
        if channels_last:
            out = out.reshape(batch_size, height, width, channel_count).transpose(0, 3, 1, 2)
    if out.size == 0:
        return out
    backend = gpu if x.device.target.is_gpu else cpu
    w = w[:, 0]
    windows = list(map(Window, w.shape[1:], stride, dilation))
    if backend is gpu and gpu_vectorized.is_supported(x, out, *windows):
        gpu_vectorized.launch_nhwc(x, w, bias, out, padding, *windows)
    elif channels_last:
        if w.strides[0] != 1:
            w = to_contiguous(w.transpose(1, 2, 0), np.float32).transpose(2, 0, 1)
        backend.launch_nhwc(x, w, bias, out, padding, *windows)
    else:
        backend.launch_nchw(x, w, bias, out, padding, *windows)
    return out


def _is_channels_last(x: Array) -> bool:
    spatial_strides = [abs(stride) for size, stride in zip(x.shape[2:], x.strides[2:]) if size > 1]
    return x.shape[1] > 1 and all(0 < abs(x.strides[1]) < stride for stride in spatial_strides)


def _parse_pair(name: str, value: Any, min_value: int) -> IntPair:
    value = value.tolist() if isinstance(value, np.ndarray) else value
    pair = tuple(value) if isinstance(value, tuple | list) else (value, value)
    if len(pair) != 2 or not all(
        type(element) is int or isinstance(element, np.integer) for element in pair
    ):
        raise TypeError(f"{name} must be an integer or a pair of integers, not {value!r}")
    if not all(min_value <= element <= _MAX_AXIS_LENGTH for element in pair):
        raise ValueError(f"{name} must be from {min_value} to 2^30, not {value!r}")
    return int(pair[0]), int(pair[1])


def _validate_shapes(x: Array, w: Array, bias: Array | None) -> None:
    if x.ndim != 4 or 0 in x.shape[2:]:
        raise ValueError(
            "x must have shape [batch_size, channel_count, height, width] "
            f"with height and width above 0, got {x.shape}"
        )
    channel_count = x.shape[1]
    if w.ndim != 4 or w.shape[:2] != (channel_count, 1) or 0 in w.shape[2:]:
        raise ValueError(
            f"w must have shape [{channel_count}, 1, kernel_height, kernel_width] with kernel "
            f"sizes above 0, for x with {channel_count} channels, got {w.shape}"
        )
    if bias is not None and bias.shape != (channel_count,):
        raise ValueError(
            f"bias must have shape [{channel_count}] to match the channel count of x, "
            f"got {bias.shape}"
        )


def _compute_output_shape(
    x: Array, w: Array, stride: IntPair, padding: IntPair, dilation: IntPair
) -> tuple[int, ...]:
    output_sizes = []
    for i, axis in enumerate(("height", "width")):
        padded_size = x.shape[2 + i] + 2 * padding[i]
        kernel_extent = Window(w.shape[2 + i], stride[i], dilation[i]).get_input_extent()
        if kernel_extent > padded_size:
            raise ValueError(
                f"w has a dilated kernel {axis} of {kernel_extent}, "
                f"expected at most the padded {axis} of x, {padded_size}"
            )
        if padded_size > _MAX_AXIS_LENGTH:
            raise ValueError(f"the padded {axis} of x is {padded_size}, expected at most 2^30")
        output_sizes.append((padded_size - kernel_extent) // stride[i] + 1)
    return *x.shape[:2], *output_sizes
