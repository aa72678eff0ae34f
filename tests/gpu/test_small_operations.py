"""argmax, conv and solve on a GPU with low thread and grid limits and no optional features."""

import numpy as np
import pytest
from harness import compute_nmse, upload_guarded
from references.conv import depthwise_conv2d
from references.solve import solve_triangular

import quantlane as ql

pytestmark = pytest.mark.smoke
rng = np.random.default_rng(0)


@pytest.mark.parametrize("shape", [(2, 50257), (701, 128)], ids=str)
def test_argmax_runs_on_limited_gpu(limited_gpu, shape):
    x = rng.integers(0, 99, shape).astype(np.float32)
    np.testing.assert_array_equal(ql.argmax(upload_guarded(x, limited_gpu)), x.argmax(-1))


@pytest.mark.parametrize("layout", ["contiguous", "channels-last"])
def test_convolution_runs_on_limited_gpu(limited_gpu, layout):
    x = rng.standard_normal((3, 19, 29, 37), np.float32)
    w = rng.standard_normal((19, 1, 3, 5)).astype(np.float16)
    conv_options = {"stride": (2, 1), "padding": (1, 2)}
    y = ql.depthwise_conv2d(upload_guarded(x, limited_gpu, layout), w, **conv_options)
    assert compute_nmse(y, depthwise_conv2d(x, w, **conv_options)) <= 1e-10


def test_blocked_solve_runs_on_limited_gpu(limited_gpu):
    a = (rng.uniform(-0.05, 0.05, (131, 131)) + np.eye(131)).astype(np.float32)
    b = rng.standard_normal((27, 131, 67), np.float32)
    x = ql.solve_triangular(upload_guarded(a, limited_gpu), b, lower=True)
    assert compute_nmse(x, solve_triangular(a, b, lower=True)) <= 1e-10
