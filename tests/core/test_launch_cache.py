"""Tests of the launch cache: a replayed call must use its own arguments."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from harness import compute_nmse
from ml_dtypes import bfloat16
from weights import NMSE_BOUNDS, make_gaussian, make_random_weight

import quantlane as ql
from quantlane.devices.cpu.workers import WORDS_PER_LAUNCH

VIEWS = {
    "contiguous": lambda x: x[:3, :96].copy(),
    "reversed": lambda x: x[:3, 95::-1],
    "column-major": lambda x: x[:96, :3].T,
    "one row": lambda x: x[7, 1:97],
}


@pytest.mark.parametrize("make_view", VIEWS.values(), ids=VIEWS)
def test_cached_calls_read_new_inputs_and_preserve_earlier_results(make_view):
    w, dense_w = make_random_weight("Q4_0", (43, 96), "cpu")
    inputs = list(zip(map(make_view, make_gaussian(4, 100, 100)), make_gaussian(4, 43)))
    results = [(ql.linear(x, w, bias), ql.argmax(x), ql.argmax(x, 0)) for x, bias in inputs]
    for (x, bias), (product, row_argmax, column_argmax) in zip(inputs, results):
        np.testing.assert_array_equal(product, ql.linear(ql.asarray(x), w, bias))
        assert compute_nmse(product, x @ dense_w.T + bias) <= NMSE_BOUNDS["fast"]
        np.testing.assert_array_equal(row_argmax, x.argmax(-1))
        np.testing.assert_array_equal(column_argmax, x.argmax(0))


@pytest.mark.parametrize(("n", "column_count", "step"), [(70, 1, 1), (300, 9, -1)])
def test_cached_solve_matches_uncached_solve(n, column_count, step):
    matrices = make_gaussian(2, n, n) / n + np.eye(n, dtype="f4") * 2
    for a, b in zip(matrices, make_gaussian(2, n, column_count)):
        a = a[::step, ::step]
        for lower, unit_diagonal in (True, False), (True, True), (False, False):
            flags = {"lower": lower, "unit_diagonal": unit_diagonal}
            expected = ql.solve_triangular(ql.asarray(a), b, **flags)
            np.testing.assert_array_equal(ql.solve_triangular(a, b, **flags), expected)


@pytest.mark.parametrize(
    ("size", "dtype"), [(5, np.float32), (70, bfloat16)], ids=["small", "large"]
)
@pytest.mark.parametrize(
    "axes", [(0, 3, 1, 2), (0, 1, 2, 3)], ids=["channels-last", "channels-first"]
)
def test_cached_convolution_preserves_output_layout(monkeypatch, size, dtype, axes):
    images = [x.astype(dtype).transpose(axes) for x in make_gaussian(3, 2, size, size, size)]
    inputs = list(zip(images, make_gaussian(3, size, 1, 3, 3), make_gaussian(3, size)))
    for padding in 0, 1:
        expected = [
            ql.depthwise_conv2d(ql.asarray(x), *parameters, padding=padding)
            for x, *parameters in inputs
        ]
        uncached_output = ql.depthwise_conv2d(*inputs[0], padding=padding)
        with monkeypatch.context() as patch:
            patch.setattr(expected[0].device, "launch", None)
            actual = [ql.depthwise_conv2d(*args, padding=padding) for args in inputs]
        np.testing.assert_array_equal(actual, expected)
        assert all(y.strides == uncached_output.strides and y.flags.writeable for y in actual)


def test_cache_hit_does_not_call_device_launch(monkeypatch):
    w, _ = make_random_weight("Q4_0", (43, 96), "cpu")
    first_x, second_x = make_gaussian(2, 96)
    expected = ql.linear(second_x, w), ql.argmax(second_x)
    ql.linear(first_x, w)
    ql.argmax(first_x)
    monkeypatch.setattr(w.device, "launch", None)
    np.testing.assert_equal((ql.linear(second_x, w), ql.argmax(second_x)), expected)


def test_aliased_input_and_bias_are_not_cached():
    w, dense_w = make_random_weight("Q4_0", (96, 96), "cpu")
    x, bias = make_gaussian(2, 96)
    ql.linear(x, w, x)
    assert compute_nmse(ql.linear(x, w, bias), x @ dense_w.T + bias) <= NMSE_BOUNDS["fast"]


def test_cached_call_retains_uploaded_tile_table():
    w, dense_w = make_random_weight("Q4_0", (3, 43, 96), "cpu")
    for x in make_gaussian(3, 6, 5, 96):
        expected = x @ dense_w.repeat(2, 0).swapaxes(1, 2)
        assert compute_nmse(ql.linear(x, w), expected) <= NMSE_BOUNDS["fast"]


def test_cache_holds_no_strong_references_to_arguments():
    w = make_random_weight("Q4_0", (43, 96), "cpu")[0]
    x = make_gaussian(96)
    ql.linear(x, w)
    ql.argmax(x)
    weak_refs = [weakref.ref(x), weakref.ref(w), weakref.ref(w.words.buffer.block.handle)]
    del x, w
    assert [weak_ref() for weak_ref in weak_refs] == [None] * 3


def test_cached_calls_are_thread_safe():
    w = make_random_weight("Q4_0", (43, 96), "cpu")[0]
    rows = make_gaussian(500, 96)
    expected = [ql.linear(ql.asarray(x), w) for x in rows]
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(lambda x: ql.linear(x, w), rows)), expected)


def test_cached_calls_are_reentrant(monkeypatch):
    """A signal handler may call `linear` between two launches that share a scratch buffer."""
    w, _ = make_random_weight("Q4_0", (43, 96), "cpu")
    outer_x, inner_x = make_gaussian(2, 96)
    expected = [ql.linear(inner_x, w), ql.linear(outer_x, w)]
    actual = []
    run_launches = w.device.thread_pool.run_launches

    def run_with_nested_call(table_address, launch_count, **options):
        monkeypatch.undo()
        run_launches(table_address, 1, **options)
        actual.append(ql.linear(inner_x, w))
        run_launches(table_address + 8 * WORDS_PER_LAUNCH, launch_count - 1, **options)

    monkeypatch.setattr(w.device.thread_pool, "run_launches", run_with_nested_call)
    actual.append(ql.linear(outer_x, w))
    np.testing.assert_array_equal(actual, expected)
