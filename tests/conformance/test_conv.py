"""depthwise_conv2d on every device, against NumPy and PyTorch references in float64."""

from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
from harness import (
    LAYOUTS,
    compute_nmse,
    mark_many_kernels,
    run_guarded,
    seeded_settings,
    upload_guarded,
    use_guard_pages,
)
from hypothesis import given
from hypothesis import strategies as st
from references import conv as reference

import quantlane as ql
from quantlane.ops.conv import launch_depthwise_conv2d

IMAGE_LAYOUTS = ["contiguous", "channels-last"]
MAX_NMSE = 1e-10  # f32 accumulation alone gives an NMSE of about 1e-14


class ConvCase(NamedTuple):
    image_shape: tuple
    kernel_size: tuple
    stride: tuple = (1, 1)
    padding: tuple = (0, 0)
    dilation: tuple = (1, 1)

    @property
    def conv_options(self):
        return {"stride": self.stride, "padding": self.padding, "dilation": self.dilation}

    def make_inputs(self):
        rng = np.random.default_rng(self.image_shape)
        channel_count = self.image_shape[1]
        shapes = self.image_shape, (channel_count, 1, *self.kernel_size), (channel_count,)
        return [rng.standard_normal(shape, np.float32) for shape in shapes]


CASES = {
    "one pixel": ConvCase((1, 1, 1, 1), (1, 1)),
    "3x3": ConvCase((2, 19, 37, 29), (3, 3), padding=(1, 1)),
    "3x3 narrow": ConvCase((3, 40, 7, 7), (3, 3), padding=(1, 1)),
    "3x3 vectorized": ConvCase((2, 44, 13, 9), (3, 3), (2, 2), (1, 2)),
    "7x5 vectorized": ConvCase((1, 32, 14, 11), (7, 5), (1, 2), (3, 2), (1, 2)),
    "3x3 large": ConvCase((1, 2, 150, 530), (3, 3), padding=(1, 1)),
    "3x3 stride 2": ConvCase((2, 17, 35, 47), (3, 3), (2, 2), (1, 1)),
    "7x7": ConvCase((1, 9, 20, 23), (7, 7), padding=(3, 3)),
    "9x9 stride 4": ConvCase((1, 3, 40, 70), (9, 9), (4, 4), (2, 2)),
    "17x31": ConvCase((1, 3, 25, 45), (17, 31), padding=(8, 15)),
    "asymmetric": ConvCase((2, 9, 11, 13), (3, 2), (2, 1), (0, 3)),
    "dilated": ConvCase((1, 9, 21, 40), (2, 3), (1, 3), (4, 1), (3, 2)),
    "mostly padding": ConvCase((1, 3, 2, 2), (2, 2), padding=(9, 20)),
    "causal": ConvCase((1, 200, 1, 70), (1, 4)),
    "one causal step": ConvCase((1, 200, 1, 4), (1, 4)),
    "long row": ConvCase((1, 2, 1, 20011), (1, 4)),
    "exceeds scratch memory": ConvCase((1, 2, 2001, 9), (2, 1), dilation=(1990, 1)),
    "70000 images": ConvCase((70000, 1, 2, 3), (1, 2)),
    "70000 channels": ConvCase((1, 70000, 2, 3), (1, 2)),
}


def run_torch_conv(x, w, bias=None, **conv_options):
    torch = pytest.importorskip("torch")
    tensors = [torch.from_numpy(v.astype(np.float64)) for v in (x, w, bias) if v is not None]
    return torch.conv2d(*tensors, groups=x.shape[1], **conv_options).numpy()


def run_conv(device, x, w, bias=None, *, layouts=("contiguous",) * 3, **conv_options):
    """Run with guarded buffers. `layouts` gives the layouts of `x`, the weights and the output."""
    shape = reference.depthwise_conv2d(x[:0], w, **conv_options).shape[1:]
    inputs = [upload_guarded(x, device, layouts[0]), upload_guarded(w, device, layouts[1])]
    if bias is not None:
        inputs.append(
            upload_guarded(bias, device, layouts[1].replace("channels-last", "contiguous"))
        )
    output_spec = {"shape": (len(x), *shape), "dtype": x.dtype, "layout": layouts[2]}
    return run_guarded(ql.depthwise_conv2d, *inputs, device=device, **output_spec, **conv_options)


def check_conv(device, case, layouts):
    inputs = case.make_inputs()
    actual = run_conv(device, *inputs, layouts=layouts, **case.conv_options)
    assert (
        compute_nmse(actual, reference.depthwise_conv2d(*inputs, **case.conv_options)) <= MAX_NMSE
    )


@pytest.mark.parametrize("name", [name for name in CASES if "70000" not in name])
def test_reference_matches_pytorch(name):
    inputs = CASES[name].make_inputs()
    conv_options = CASES[name].conv_options
    actual = reference.depthwise_conv2d(*inputs, **conv_options)
    assert compute_nmse(actual, run_torch_conv(*inputs, **conv_options)) <= 1e-28


@pytest.mark.parametrize("layout", ["contiguous", *mark_many_kernels("channels-last")])
@pytest.mark.parametrize("name", CASES)
def test_shapes_match_reference(device, name, layout):
    check_conv(device, CASES[name], (layout, "contiguous", layout))


@pytest.mark.parametrize(
    "layout", ["reversed", *mark_many_kernels("column-major", "spaced", "offset", "channels-last")]
)
def test_strided_views_match_reference(device, layout):
    check_conv(device, CASES["3x3 stride 2"], (layout, layout, "contiguous"))
    check_conv(device, CASES["3x3 stride 2"], ("channels-last", layout, layout))


@pytest.mark.parametrize("layout", IMAGE_LAYOUTS)
@pytest.mark.parametrize("dtype", [np.float16, *mark_many_kernels(ml_dtypes.bfloat16)])
def test_16_bit_output_is_rounded_once(device, dtype, layout):
    case = CASES["3x3"]
    inputs = [values.astype(dtype) for values in case.make_inputs()]
    actual = run_conv(device, *inputs, layouts=(layout,) * 3, **case.conv_options)
    unit_roundoff = float(ml_dtypes.finfo(dtype).eps) / 2  # the output is rounded once
    assert compute_nmse(actual, run_torch_conv(*inputs, **case.conv_options)) <= unit_roundoff**2


@pytest.mark.parametrize("layout", IMAGE_LAYOUTS)
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("channel_count", [1, 9, 17])
def test_filter_of_ones_counts_unpadded_pixels(device, channel_count, dtype, layout):
    x = np.ones((1, channel_count, 3, 3), np.float32)
    w = np.ones((channel_count, 1, 3, 3), dtype)
    padded_output = run_conv(device, x, w, layouts=(layout,) * 3, padding=1)
    assert padded_output.tolist() == [[[[4, 6, 4], [6, 9, 6], [4, 6, 4]]] * channel_count]
    assert run_conv(device, x, w, layouts=(layout,) * 3).tolist() == [[[[9]]] * channel_count]


def test_dilation_skips_inputs(device):
    x = np.float32([[[[1, 2, 3, 4, 5]]]])
    w = np.float32([[[[1, 10]]]])
    assert run_conv(device, x, w, dilation=2).tolist() == [[[[31, 42, 53]]]]


@pytest.mark.parametrize("layout", IMAGE_LAYOUTS)
def test_nan_propagates_only_within_receptive_field(device, layout):
    case = CASES["3x3"]
    x, w, bias = case.make_inputs()
    x[0, 3, 0, 0] = x[1, 18, -1, -1] = x[1, 0, 8, 16] = np.nan
    actual = run_conv(
        device, x, w, bias, layouts=(layout, "contiguous", layout), **case.conv_options
    )
    np.testing.assert_array_equal(
        np.isnan(actual), np.isnan(run_torch_conv(x, w, bias, **case.conv_options))
    )


@st.composite
def conv_cases(draw):
    def draw_pair(min_value, max_value):
        return draw(st.tuples(*[st.integers(min_value, max_value)] * 2))

    kernel_size = draw_pair(1, 4)
    stride = draw_pair(1, 3)
    padding = draw_pair(0, 3)
    dilation = draw_pair(1, 2)
    min_sizes = [(k - 1) * d + 1 - 2 * p for k, d, p in zip(kernel_size, dilation, padding)]
    sizes = [
        max(min_size, 1) + extra_size for min_size, extra_size in zip(min_sizes, draw_pair(0, 30))
    ]
    image_shape = draw(st.integers(1, 2)), draw(st.integers(1, 20)), *sizes
    return ConvCase(image_shape, kernel_size, stride, padding, dilation)


@pytest.mark.many_kernels
@seeded_settings(15)
@given(conv_cases(), st.tuples(*[st.sampled_from([*LAYOUTS, *IMAGE_LAYOUTS, "channels-last"])] * 3))
def test_random_shapes_and_strides_match_reference(device, case, layouts):
    check_conv(device, case, layouts)


def test_channels_last_input_returns_channels_last_output(device):
    x, w, bias = CASES["causal"].make_inputs()
    inputs = (
        upload_guarded(x, device, "channels-last"),
        upload_guarded(w, device),
        upload_guarded(bias, device),
    )
    with device.record() as graph:
        graph_output = launch_depthwise_conv2d(*inputs)
    graph.replay()
    for y in (graph_output, ql.depthwise_conv2d(*inputs)):
        assert y.strides[1] == 1
        assert compute_nmse(y, run_torch_conv(x, w, bias)) <= MAX_NMSE


def test_empty_batch_returns_empty_output(device):
    x = np.zeros((0, 2, 5, 5), np.float32)
    w = np.ones((2, 1, 3, 3), np.float32)
    assert run_conv(device, x, w).shape == (0, 2, 3, 3)


@pytest.mark.parametrize("guard_side", ["start", "end"])
@pytest.mark.parametrize("layout", IMAGE_LAYOUTS)
def test_memory_accesses_are_in_bounds(guard_side, layout):
    with use_guard_pages(guard_side) as device:
        for case in CASES.values():
            check_conv(device, case, (layout, "contiguous", layout))
        check_conv(device, CASES["3x3 stride 2"], ("reversed", "reversed", "contiguous"))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("channel_start", [0, 1])
def test_channel_slice_matches_reference(device, dtype, channel_start):
    """With `channel_start` = 1, no pixel is aligned for vector loads."""
    x, w, bias = ConvCase((1, 48, 9, 6), (3, 3)).make_inputs()
    image = ql.asarray(x.astype(dtype).transpose(0, 2, 3, 1).copy(), device).transpose(0, 3, 1, 2)
    out = ql.asarray(np.zeros((1, 7, 4, 48), dtype), device).transpose(0, 3, 1, 2)
    channel_slice = slice(channel_start, channel_start + 40)
    ql.depthwise_conv2d(
        image[:, channel_slice], w[channel_slice], bias[channel_slice], out=out[:, channel_slice]
    )
    expected = np.zeros(out.shape)
    expected[:, channel_slice] = reference.depthwise_conv2d(
        x.astype(dtype)[:, channel_slice], w[channel_slice], bias[channel_slice]
    )
    assert compute_nmse(np.asarray(out), expected) <= max(MAX_NMSE, np.finfo(dtype).eps ** 2)
