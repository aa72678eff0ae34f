"""Tests of argument validation and result types of argmax, convolution and triangular solve."""

from functools import partial

import numpy as np
import pytest
from weights import make_gaussian

import quantlane as ql
from quantlane.devices import get_device


def ones(*shape):
    return np.ones(shape, np.float32)


def make_random_array(*shape):
    return np.random.default_rng(0).uniform(0, 0.01, shape).astype(np.float32)


conv = ql.depthwise_conv2d
solve = partial(ql.solve_triangular, lower=True, unit_diagonal=True)
X = ones(1, 2, 5, 5)
W = ones(2, 1, 3, 3)
CALLS = {
    "argmax": (ql.argmax, [make_random_array(3, 270000)]),
    "conv": (
        partial(conv, padding=1),
        [make_random_array(2, 9, 70, 70), make_random_array(9, 1, 3, 3)],
    ),
    "solve": (solve, [make_random_array(3, 300, 300), make_random_array(3, 300, 70)]),
}
parametrize_operations = pytest.mark.parametrize(("operation", "inputs"), CALLS.values(), ids=CALLS)


@pytest.mark.parametrize(
    ("call", "error_type", "message"),
    [
        (lambda: ql.argmax("abc"), TypeError, "x must be an array"),
        (lambda: ql.argmax(ones()), ValueError, "axis -1 is out of bounds"),
        (lambda: ql.argmax(ones(2, 3), 2), ValueError, "axis 2 is out of bounds"),
        (lambda: ql.argmax(ones(2, 3), None), TypeError, "axis must be an integer"),
        (lambda: ql.argmax(ones(2, 0)), ValueError, "axis 1 of x must have 1 to"),
        (lambda: ql.argmax(np.broadcast_to(ones(), 2**31)), ValueError, "must have 1 to 2"),
        (lambda: ql.argmax(ones(3), ties="any"), ValueError, "'first' or 'last'"),
        (lambda: conv(X[0], W), ValueError, r"x must have shape \[batch_size, channel_count,"),
        (lambda: conv(X[..., :0], W, padding=2), ValueError, "height and width above 0"),
        (lambda: conv(X, W[:, 0]), ValueError, r"w must have shape \[2, 1, kernel_height,"),
        (lambda: conv(X, ones(4, 1, 3, 3)), ValueError, "w must have shape"),
        (lambda: conv(X, ones(2, 2, 3, 3)), ValueError, "w must have shape"),
        (lambda: conv(X, ones(2, 1, 0, 3)), ValueError, "w must have shape"),
        (lambda: conv(X, W, ones(3)), ValueError, r"bias must have shape \[2\]"),
        (lambda: conv(X, W, stride=0), ValueError, "stride must be from 1"),
        (lambda: conv(X, W, stride=2**70), ValueError, "stride must be from 1"),
        (lambda: conv(X, W, stride=1.5), TypeError, "stride must be an integer or a pair"),
        (lambda: conv(X, W, padding="same"), TypeError, "padding must be an integer or a pair"),
        (lambda: conv(X, W, padding=(1, -1)), ValueError, "padding must be from 0"),
        (lambda: conv(X, W, padding=2**30), ValueError, "padded height of x"),
        (lambda: conv(X, W, dilation=(1, 1, 1)), TypeError, "dilation must be an integer or"),
        (lambda: conv(X, W, dilation=(1, 3)), ValueError, "kernel width of 7, expected at most"),
        (lambda: solve(ones(3, 4), ones(4, 1)), ValueError, r"a must have shape \[..., n, n\]"),
        (
            lambda: solve(ones(3, 3), ones(3)),
            ValueError,
            r"b must have shape \[..., 3, column_count\]",
        ),
        (lambda: solve(ones(3, 3), ones(4, 3)), ValueError, "b must have shape"),
        (lambda: solve(ones(2, 3, 3), ones(4, 3, 1)), ValueError, "do not broadcast"),
        (lambda: solve(ones(3, 3), ones(3, 1), lower="U"), TypeError, "lower must be True or"),
    ],
)
def test_invalid_argument_error_names_parameter(call, error_type, message):
    with pytest.raises(error_type, match=message):
        call()


@parametrize_operations
@pytest.mark.parametrize("dtype", [np.float64, np.int32, np.complex64, ">f4"])
def test_unsupported_dtype_raises_type_error(operation, inputs, dtype):
    for i, array in enumerate(inputs):
        with pytest.raises(TypeError, match="must be float32"):
            operation(*inputs[:i], array.astype(dtype), *inputs[i + 1 :])


@parametrize_operations
def test_invalid_out_is_rejected_and_unmodified(operation, inputs):
    valid_out = np.zeros_like(operation(*inputs))
    read_only_out = valid_out.copy()
    aliased_input = inputs[-1 if operation is solve else 0]
    read_only_out.flags.writeable = False
    zero_strides = [0] * valid_out.ndim
    zero_stride_out = np.ndarray(valid_out.shape, valid_out.dtype, valid_out, 0, zero_strides)
    for out, error_type, message in [
        (valid_out[1:], ValueError, "out has shape"),
        (valid_out.astype(np.float64), TypeError, "out must be"),
        (read_only_out, ValueError, "writable"),
        (valid_out.tolist(), ValueError, "writable"),
        (zero_stride_out, ValueError, "share memory"),
        (np.ndarray(valid_out.shape, valid_out.dtype, aliased_input), ValueError, "out overlaps"),
    ]:
        original_out = np.array(out)
        with pytest.raises(error_type, match=message):
            operation(*inputs, out=out)
        np.testing.assert_array_equal(out, original_out)


@parametrize_operations
def test_result_array_type_matches_input(operation, inputs):
    torch = pytest.importorskip("torch")
    expected = operation(*inputs)
    assert type(expected) is np.ndarray
    for convert, array_type in [(torch.from_numpy, torch.Tensor), (ql.asarray, ql.Array)]:
        actual = operation(*map(convert, inputs))
        assert type(actual) is array_type
        np.testing.assert_array_equal(actual, expected)


def test_conv_preserves_channels_last_layout():
    torch = pytest.importorskip("torch")
    x = torch.from_numpy(make_random_array(2, 9, 6, 7)).contiguous(
        memory_format=torch.channels_last
    )
    w = torch.from_numpy(make_random_array(9, 1, 3, 3))
    y = conv(x, w)
    expected = torch.conv2d(x, w, groups=9)
    assert y.stride() == expected.stride()
    assert conv(x.numpy(), w.numpy()).strides == expected.numpy().strides
    torch.testing.assert_close(y, expected, rtol=1e-6, atol=0)


@parametrize_operations
def test_results_are_bit_identical_across_thread_counts(operation, inputs):
    original_thread_count = get_device("cpu").thread_pool.thread_count
    results = set()
    try:
        for thread_count in (1, 3):
            ql.set_num_threads(thread_count)
            results.add(operation(*inputs).tobytes())
    finally:
        ql.set_num_threads(original_thread_count)
    assert len(results) == 1


@parametrize_operations
def test_result_device_matches_first_input(device, operation, inputs):
    actual = operation(ql.asarray(inputs[0], device), *inputs[1:])
    assert actual.device is device
    np.testing.assert_allclose(actual, operation(*inputs), 1e-5, 1e-8)


@pytest.mark.parametrize("int_type", [np.uint8, np.int16, np.uint32, np.int64, np.uint64])
def test_numpy_integer_scalars_are_accepted_as_ints(int_type):
    w = ql.quantize(make_gaussian(2, 40, 32), "Q8_0")
    x = make_gaussian(2, 32)
    table = ql.quantize(make_gaussian(40, 32), "Q8_0")
    image = make_gaussian(1, 1, 9, 9)
    for call in [
        lambda n: ql.embedding(n(3), table),
        lambda n: ql.embedding([n(3), n(39)], table),
        lambda n: ql.linear([n(1)] * 32, table),
        lambda n: ql.expert_linear(x, w, [[n(1)], [n(0)]]),
        lambda n: ql.grouped_linear(x, w, [n(0), n(1), n(2)]),
        lambda n: ql.argmax(x, n(0)),
        lambda n: ql.depthwise_conv2d(image, image, stride=n(2), padding=(n(200), n(1))),
        lambda n: ql.dequantize(table.row_slice(n(16), n(40))),
        lambda n: ql.linear(ql.asarray(x).reshape(n(1), n(2), n(32))[n(0)], table),
        lambda n: ql.QuantizedTensor.from_bytes(table.to_bytes(), "Q8_0", (n(40), n(32))).nbytes,
    ]:
        np.testing.assert_array_equal(call(int_type), call(int))
