"""Tests of `grouped_linear` and `expert_linear` against a float64 reference."""

import numpy as np
import pytest
from harness import (
    compute_nmse,
    layouts,
    run_guarded,
    seeded_settings,
    upload_guarded,
    use_guard_pages,
)
from hypothesis import given
from hypothesis import strategies as st
from references import matmul as reference
from weights import (
    NMSE_BOUNDS,
    get_block_size,
    get_format_params,
    make_gaussian,
    make_random_weight,
)

import quantlane as ql


def check_expert_linear(
    x, w, dense_w, ids, device, bias=None, precision="fast", layout="contiguous"
):
    ids = np.asarray(ids, np.int32)
    expected = reference.expert_linear(x, dense_w, ids, bias)
    inputs = (upload_guarded(x, device, layout), w, upload_guarded(ids, device, layout), bias)
    options = {"device": device, "layout": layout, "precision": precision}
    actual = run_guarded(ql.expert_linear, *inputs, shape=expected.shape, **options)
    assert compute_nmse(actual, expected) <= NMSE_BOUNDS[precision]
    assert (actual[ids < 0] == 0).all()


def check_grouped_linear(group_sizes, format, device, precision="fast", column_count=512):
    w, dense_w = make_random_weight(format, (len(group_sizes), 43, column_count), device)
    offsets = np.cumsum([0, *group_sizes])
    x = make_gaussian(int(offsets[-1]), column_count)
    expected = reference.grouped_linear(x, dense_w, offsets)
    inputs = upload_guarded(x, device), w, upload_guarded(offsets, device)
    actual = run_guarded(
        ql.grouped_linear, *inputs, shape=expected.shape, device=device, precision=precision
    )
    assert compute_nmse(actual, expected) <= NMSE_BOUNDS[precision]


def make_random_ids(token_count, top_k, expert_count):
    return np.random.default_rng(0).integers(-1, expert_count, (token_count, top_k))


@pytest.mark.parametrize("format", get_format_params("Q4_K", "F16"))
@pytest.mark.parametrize("precision", ["fast", "exact"])
def test_expert_matmuls_match_reference_for_every_format(format, precision, device):
    w, dense_w = make_random_weight(format, (5, 43, 512), device)
    for token_count in (1, 37):
        x = make_gaussian(token_count, 512)
        ids = make_random_ids(token_count, 3, 5)
        check_expert_linear(x, w, dense_w, ids, device, precision=precision)
    check_grouped_linear([0, 1, 30, 0, 2], format, device, precision)


@pytest.mark.parametrize("group_sizes", [[1] * 9, [0, 0, 600], [257, 0], [1], [0, 0]])
def test_grouped_linear_supports_groups_of_any_size(group_sizes, device):
    check_grouped_linear(group_sizes, "Q4_0", device, column_count=96)


@pytest.mark.parametrize("token_count", [1, 9, 33, 256])
def test_duplicate_ids_route_more_rows_than_tokens_to_one_expert(token_count, device):
    w, dense_w = make_random_weight("Q4_0", (4, 43, 96), device)
    ids = [[2, 2, 0, 2]] * token_count
    check_expert_linear(make_gaussian(token_count, 96), w, dense_w, ids, device)
    check_expert_linear(make_gaussian(token_count, 4, 96), w, dense_w, ids, device)


@pytest.mark.parametrize("token_count", [1, 50])
def test_expert_linear_routes_all_tokens_to_last_expert(token_count, device):
    w, dense_w = make_random_weight("Q4_0", (37, 65, 96), device)
    x = make_gaussian(token_count, 96)
    check_expert_linear(x, w, dense_w, [[36]] * token_count, device, make_gaussian(37, 65) / 50)


@pytest.mark.parametrize("repeat_count", [1, 20])
def test_negative_id_produces_zeros_despite_bias_and_nan_input(repeat_count, device):
    w, dense_w = make_random_weight("Q4_0", (4, 43, 96), device)
    x = make_gaussian(2 * repeat_count, 96)
    x[1::2] = np.nan
    ids = [[0, -1], [-1, -1]] * repeat_count
    check_expert_linear(x, w, dense_w, ids, device, make_gaussian(4, 43) / 50)


@pytest.mark.parametrize("token_count", [512, 8191, 8192])
def test_expert_linear_supports_large_token_counts(token_count, device):
    w, dense_w = make_random_weight("Q4_0", (16, 32, 32), device)
    ids = make_random_ids(token_count, 8, 16)
    check_expert_linear(make_gaussian(token_count, 32), w, dense_w, ids, device)


@pytest.mark.many_kernels
@seeded_settings(20)
@given(st.integers(1, 40), st.integers(1, 5), st.integers(1, 9), st.booleans(), layouts)
def test_expert_linear_matches_reference_on_random_shapes(
    device, token_count, top_k, expert_count, has_row_per_expert, layout
):
    w, dense_w = make_random_weight("Q4_0", (expert_count, 51, 64), device)
    x_shape = (token_count, top_k, 64) if has_row_per_expert else (token_count, 64)
    ids = make_random_ids(token_count, top_k, expert_count)
    check_expert_linear(make_gaussian(*x_shape), w, dense_w, ids, device, layout=layout)


@pytest.mark.parametrize("end", ["start", "end"])
@pytest.mark.parametrize("format", get_format_params("Q4_0", "F16"))
def test_expert_matmul_accesses_are_in_bounds(format, end):
    with use_guard_pages(end) as device:
        column_count = 3 * get_block_size(format)
        w, dense_w = make_random_weight(format, (37, 65, column_count), device)
        for ids in ([[36]], [[36]] * 11, make_random_ids(13, 3, 37), make_random_ids(113, 3, 37)):
            x = make_gaussian(len(ids), column_count)
            check_expert_linear(x, w, dense_w, ids, device, make_gaussian(37, 65) / 50)
        check_grouped_linear([1, 0, 7], format, device, column_count=column_count)


def test_graph_replay_reads_updated_expert_ids(device):
    w, dense_w = make_random_weight("Q4_0", (4, 43, 96), device)
    x = make_gaussian(20, 96)
    ids = ql.asarray(np.zeros((20, 2), np.int32), device)
    device_x = ql.asarray(x, device)
    with device.record() as graph:
        out = ql.expert_linear(device_x, w, ids)
    new_ids = make_random_ids(20, 2, 4)
    ids.fill_from(new_ids)
    graph.replay()
    assert compute_nmse(out, reference.expert_linear(x, dense_w, new_ids)) <= NMSE_BOUNDS["fast"]


@pytest.mark.parametrize("token_count", [1, 20])
def test_out_of_range_ids_and_offsets_raise_or_produce_zeros(token_count, device):
    """Host arrays raise ValueError. GPU arrays give zeros, since validation would synchronize."""
    w = make_random_weight("Q4_0", (4, 43, 96), device)[0]
    x = make_gaussian(token_count, 96)
    ids = np.int32([[4, -2]] * token_count)
    offsets = np.int32([99, -5, 0, 7, 1000])
    with pytest.raises(ValueError, match="from -1 to 3"):
        ql.expert_linear(x, w, ids)
    with pytest.raises(ValueError, match="offsets must be non-decreasing"):
        ql.grouped_linear(x, w, offsets)
    if device.target.is_gpu:
        assert (ql.expert_linear(x, w, ql.asarray(ids, device)) == 0).all()
        assert (ql.grouped_linear(x, w, ql.asarray(offsets, device)) == 0).all()


def test_expert_matmuls_reject_invalid_arguments():
    w = make_random_weight("Q4_0", (4, 43, 96), "cpu")[0]
    x = make_gaussian(2, 96)
    with pytest.raises(ValueError, match=r"offsets has shape .* = \(5,\)"):
        ql.grouped_linear(x, w, [0, 2])
    with pytest.raises(ValueError, match=r"ids has shape .* expected \[token_count, top_k\]"):
        ql.expert_linear(x, w, [0, 1])
    with pytest.raises(ValueError, match=r"x has shape .* expected \[token_count, in_features\]"):
        ql.expert_linear(x, w, [[0]])
    with pytest.raises(ValueError, match=r"bias has shape .* expected \(4, 43\)"):
        ql.expert_linear(x, w, [[0], [1]], make_gaussian(43))
    with pytest.raises(ValueError, match="3 axes"):
        ql.expert_linear(x, make_random_weight("Q4_0", (43, 96), "cpu")[0], [[0], [1]])
    assert ql.expert_linear(x[:0], w, np.zeros((0, 2), np.int64)).shape == (0, 2, 43)
