"""argmax matches its reference on every device, for each tie-breaking rule and NaN policy."""

import ml_dtypes
import numpy as np
import pytest
from harness import (
    LAYOUTS,
    layouts,
    mark_many_kernels,
    run_guarded,
    seeded_settings,
    upload_guarded,
    use_guard_pages,
)
from hypothesis import given
from hypothesis import strategies as st
from references import argmax as reference

import quantlane as ql

nan = np.nan
inf = np.inf
NUMPY_RULE = {}
GGML_RULE = {"ties": "last", "ignore_nan": True}
RULES = {
    "numpy": NUMPY_RULE,
    "ggml": GGML_RULE,
    "last": {"ties": "last"},
    "skip": {"ignore_nan": True},
}
SHAPES = [(1,), (7, 3), (5, 33), (37, 128), (3, 1025), (2, 50257), (1, 151936), (2, 270001)]
SPECIAL_VALUES = [0.0, -0.0, 1.0, -1.0, 1e-45, -1e-45, inf, -inf, nan, -nan]


def run_argmax(x, device, axis=-1, layout="contiguous", out_layout="contiguous", **rule):
    shape = tuple(np.delete(x.shape, axis).tolist())
    x = upload_guarded(x, device, layout)
    return run_guarded(
        ql.argmax, x, axis, shape=shape, dtype=np.int32, device=device, layout=out_layout, **rule
    )


def make_rows_with_ties(shape, dtype=np.float32):
    """Return rows with repeated maxima, and with up to two NaNs in every second row."""
    rng = np.random.default_rng(shape)
    x = rng.integers(-shape[-1] // 3 - 2, 0, shape).astype(dtype)
    rows = x.reshape(-1, shape[-1])[1::2]
    np.put_along_axis(rows, rng.integers(0, shape[-1], (len(rows), 2)), nan, -1)
    return x


def make_multi_hot(length, *indices):
    return np.isin(np.arange(length), indices)


@pytest.mark.parametrize("rule", ["numpy", "ggml", *mark_many_kernels("last", "skip")])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_shapes_match_reference(device, shape, rule):
    x = make_rows_with_ties(shape)
    np.testing.assert_array_equal(
        run_argmax(x, device, **RULES[rule]), reference.argmax(x, **RULES[rule])
    )


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("shape", [(5, 33), (3, 1024)], ids=str)
def test_16_bit_floats_match_numpy(device, shape, dtype):
    x = make_rows_with_ties(shape, dtype)
    np.testing.assert_array_equal(run_argmax(x, device), x.astype(np.float32).argmax(-1))


@pytest.mark.many_kernels
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("axis", [0, 1, 2, -1])
def test_every_axis_and_layout_matches_numpy(device, axis, layout):
    x = make_rows_with_ties((3, 70, 2, 41))
    np.testing.assert_array_equal(run_argmax(x, device, axis, layout, layout), x.argmax(axis))


@pytest.mark.parametrize(
    ("row", "rule", "expected"),
    [
        ([7, 7, 0, 0], NUMPY_RULE, 0),
        ([0, 7, 7, 0], NUMPY_RULE, 1),
        ([-0.0, 0.0], NUMPY_RULE, 0),
        ([0.0, -0.0], GGML_RULE, 1),
        (make_multi_hot(151936, 1, 1024, 151935), NUMPY_RULE, 1),
        (make_multi_hot(151936, 1, 1024, 151935), GGML_RULE, 151935),
        ([-inf] * 5, NUMPY_RULE, 0),
        ([-inf] * 270000, NUMPY_RULE, 0),
        ([-3e9, -2e9, -4e9], NUMPY_RULE, 1),
        (np.arange(-33, 0), NUMPY_RULE, 32),
        ([9, nan, 1, 2], NUMPY_RULE, 1),
        ([nan] * 4, NUMPY_RULE, 0),
        ([nan] * 270000, NUMPY_RULE, 0),
        ([7, 7, 0, 0], GGML_RULE, 1),
        ([9, nan, 1, 2], GGML_RULE, 0),
        ([-inf] * 5, GGML_RULE, 4),
        ([nan] * 4, GGML_RULE, 0),
        ([nan] * 270000, GGML_RULE, 0),
        ([nan] * 269999 + [-inf], RULES["skip"], 269999),
        ([-inf] + [nan] * 269999, GGML_RULE, 0),
    ],
)
def test_argmax_matches_hard_coded_indices(device, row, rule, expected):
    x = np.array(row, np.float32)
    assert run_argmax(x, device, **rule) == reference.argmax(x, **rule) == expected


def test_row_count_can_exceed_grid_limit(device):
    x = make_rows_with_ties((70000, 2, 3))
    np.testing.assert_array_equal(run_argmax(x, device, 1), x.argmax(1))
    np.testing.assert_array_equal(run_argmax(x[:, 0], device), x[:, 0].argmax(1))


@pytest.mark.many_kernels
@seeded_settings(25)
@given(
    shape=st.lists(st.sampled_from([1, 2, 9, 33, 130]), min_size=1, max_size=3),
    value_pool=st.lists(st.sampled_from(SPECIAL_VALUES), min_size=1, max_size=4),
    rule=st.sampled_from([NUMPY_RULE, GGML_RULE]),
    axis=st.integers(0, 2),
    layout=layouts,
)
def test_random_shapes_and_values_match_reference(device, shape, value_pool, rule, axis, layout):
    x = np.random.default_rng(shape).choice(np.float32(value_pool), shape)
    axis = axis % len(shape)
    actual = run_argmax(x, device, axis, layout, **rule)
    np.testing.assert_array_equal(
        actual, reference.argmax(x, axis, **rule) if rule else x.argmax(axis)
    )


@pytest.mark.parametrize("column_count", [5, 300, 270001])
def test_graph_replay_detects_nan_written_after_recording(device, column_count):
    host_array = np.random.default_rng(0).standard_normal((3, column_count), np.float32)
    x = upload_guarded(host_array, device)
    with device.record() as graph:
        out = ql.argmax(x)
    host_array[1, -2] = nan
    x.fill_from(host_array)
    graph.replay()
    np.testing.assert_array_equal(out, host_array.argmax(1))


def test_empty_input_returns_empty_output(device):
    assert run_argmax(np.zeros((0, 5), np.float32), device).shape == (0,)


@pytest.mark.parametrize("guard_side", ["start", "end"])
@pytest.mark.parametrize("layout", ["contiguous", "column-major", "reversed"])
def test_memory_accesses_are_in_bounds(guard_side, layout):
    with use_guard_pages(guard_side) as device:
        for shape in [(1,), (7, 3), (9, 31), (5, 33), (35, 67), (3, 1025), (2, 262145)]:
            x = make_rows_with_ties(shape)
            np.testing.assert_array_equal(run_argmax(x, device, -1, layout, layout), x.argmax(-1))
