"""Norms, addition, multiplication and activations, against NumPy."""

import numpy as np
import pytest
from harness import compute_nmse
from numpy_models import ACTIVATIONS, norm
from weights import make_gaussian

import quantlane as ql
from quantlane.ops import elementwise

SHAPES = [(1, 5), (3, 1027)]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("subtract_mean", [False, True], ids=["rms", "layer"])
def test_norm_matches_numpy(shape, subtract_mean, device):
    x = 30 + make_gaussian(*shape)  # a large mean distinguishes layer norm from RMS norm
    weight, bias = make_gaussian(2, shape[1])
    actual = elementwise.norm(
        ql.asarray(x, device),
        ql.asarray(weight, device),
        0.1,
        bias=ql.asarray(bias, device) if subtract_mean else None,
        subtract_mean=subtract_mean,
    )
    expected = norm(x.astype(float), 0.1, subtract_mean) * weight + bias * subtract_mean
    assert compute_nmse(actual, expected) < 1e-10


@pytest.mark.parametrize("shape", SHAPES)
def test_add_rms_norm_matches_numpy(shape, device):
    x, y = make_gaussian(2, *shape)
    weight = make_gaussian(shape[1])
    device_arrays = [ql.asarray(array, device) for array in (x, y, weight)]
    actual = elementwise.add_rms_norm(*device_arrays, 0.1, (0.5, 3))
    assert compute_nmse(actual, 0.5 * x + 3 * norm(y.astype(float), 0.1, False) * weight) < 1e-10


@pytest.mark.parametrize("shape", SHAPES)
def test_add_and_multiply_accept_strided_views(shape, device):
    concatenated_input = make_gaussian(shape[0], 2 * shape[1])
    x, y = np.split(concatenated_input, 2, axis=1)
    device_array = ql.asarray(concatenated_input, device)
    views = device_array[:, : shape[1]], device_array[:, shape[1] :]
    assert compute_nmse(elementwise.add(*views, scale=0.3), x + 0.3 * y) < 1e-12
    np.testing.assert_array_equal(elementwise.multiply(*views), x * y)


@pytest.mark.parametrize("activation", elementwise.ACTIVATIONS)
def test_activation_matches_numpy(activation, device):
    x = np.float32([[*np.linspace(-12, 12, 1201), -1e6, -100, 100, 1e6]])
    actual = elementwise.activate(ql.asarray(x, device), activation)
    np.testing.assert_allclose(
        actual, ACTIVATIONS[activation](x.astype(float)), rtol=1e-5, atol=1e-6
    )
