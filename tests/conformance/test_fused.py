"""Tests of matmuls with fused norms, gates and residuals against unfused NumPy references."""

from functools import partial

import numpy as np
import pytest
from harness import compute_nmse, mark_many_kernels
from numpy_models import ACTIVATIONS
from references import matmul as reference
from scipy.special import expit, softmax
from weights import NMSE_BOUNDS, make_gaussian, make_random_weight

import quantlane as ql
from quantlane.ops.fused import Projection, RmsNormParams, apply_head_projection, apply_projection
from quantlane.ops.moe.forward import SharedExpert, fused_mixture_of_experts
from quantlane.ops.moe.routing import RouterConfig, select_experts


def rms_norm(x, weight):
    return x / np.sqrt(np.mean(np.square(x, dtype=float), -1, keepdims=True) + 1e-5) * weight


def swiglu(y):
    gate, up = np.split(y, 2, axis=-1)
    return gate * expit(gate) * up


def make_concatenated_weights(formats_and_row_counts, column_count, device):
    """Return one random weight per (format, row count), and all their dequantized rows."""
    weights, dense_weights = zip(
        *(
            make_random_weight(format, (row_count, column_count), device)
            for format, row_count in formats_and_row_counts
        )
    )
    return list(weights), np.concatenate(dense_weights)


@pytest.mark.parametrize("token_count", [1, 21, *mark_many_kernels(2)])
@pytest.mark.parametrize("precision", ["fast", *mark_many_kernels("exact")])
def test_projection_concatenates_weights_of_different_formats(token_count, precision, device):
    row_counts = {"Q4_K": 64, "Q6_K": 19, "F16": 5}
    weights, dense_w = make_concatenated_weights(row_counts.items(), 512, device)
    x = 9 * make_gaussian(token_count, 512)
    norm_weight = 1 + make_gaussian(512) / 9
    bias = make_gaussian(88)
    row_scales = 1 + make_gaussian(1, 88)[0] / 9
    residual = make_gaussian(token_count, 88)
    product = reference.linear(rms_norm(x, norm_weight), dense_w)
    expected = residual + 0.5 * (product * row_scales + bias)
    projection = Projection(weights, ql.asarray(bias, device), ql.asarray(row_scales, device))
    norm = RmsNormParams(ql.asarray(norm_weight, device), 1e-5)
    out = ql.asarray(residual, device)
    options = {"norm": norm, "scale": 0.5, "precision": precision}
    apply_projection(ql.asarray(x, device), projection, residual=out, out=out, **options)
    assert compute_nmse(out, expected) <= NMSE_BOUNDS[precision]


@pytest.mark.parametrize("token_count", [1, 21])
@pytest.mark.parametrize("row_counts", [[96], [38], [160], [48, 48]])
@pytest.mark.parametrize("precision", ["fast", *mark_many_kernels("exact")])
def test_gated_projection_matches_reference(token_count, row_counts, precision, device):
    weights, dense_w = make_concatenated_weights(zip(["Q8_0", "Q4_K"], row_counts), 256, device)
    x = make_gaussian(token_count, 256)
    bias = make_gaussian(sum(row_counts))
    expected = swiglu(reference.linear(x, dense_w, bias))
    projection = Projection(weights, ql.asarray(bias, device), gated=True)
    actual = apply_projection(ql.asarray(x, device), projection, precision=precision)
    # The output is the product of two matmul results, so it has the errors of both.
    assert compute_nmse(actual, expected) <= 3 * NMSE_BOUNDS[precision]


@pytest.mark.parametrize("token_count", [1, 21])
@pytest.mark.parametrize(("expert_count", "top_k"), [(5, 2), (130, 8)])
@pytest.mark.parametrize("precision", ["fast", *mark_many_kernels("exact")])
def test_mixture_of_experts_matches_reference(token_count, expert_count, top_k, precision, device):
    router, dense_router = make_random_weight("F32", (expert_count, 96), device)
    gate_up, dense_gate_up = make_random_weight("Q8_0", (expert_count, 128, 96), device)
    down, dense_down = make_random_weight("Q4_0", (expert_count, 96, 64), device)
    x = make_gaussian(token_count, 96)
    norm_weight = 1 + make_gaussian(96) / 9
    logits = rms_norm(x, norm_weight) @ dense_router.T
    ids = np.argsort(-logits)[:, :top_k]
    hidden_states = swiglu(reference.expert_linear(rms_norm(x, norm_weight), dense_gate_up, ids))
    routing_weights = softmax(np.take_along_axis(logits, ids, -1), -1)
    expert_outputs = reference.expert_linear(hidden_states, dense_down, ids)
    expected = 2 * np.einsum("tuk,tu->tk", expert_outputs, routing_weights)
    device_x = ql.asarray(x, device)
    norm = RmsNormParams(ql.asarray(norm_weight, device), 1e-5)
    projections = Projection([router]), Projection([gate_up], gated=True), Projection([down])
    options = {"top_k": top_k, "norm": norm, "scale": 2, "precision": precision}
    actual = fused_mixture_of_experts(device_x, *projections, residual=device_x, **options)
    # The errors of three matmuls accumulate.
    assert compute_nmse(np.asarray(actual) - x, expected) <= 4 * NMSE_BOUNDS[precision]


@pytest.mark.parametrize(
    "case", [(1, 160, False), *mark_many_kernels((1, 38, True), (21, 160, True))]
)
def test_shared_expert_is_added_to_routed_output(case, device):
    token_count, intermediate_size, has_gate = case
    router, _ = make_random_weight("F32", (21, 96), device)
    gate_up, _ = make_random_weight("Q8_0", (21, 128, 96), device)
    down, _ = make_random_weight("Q4_0", (21, 112, 64), device)
    shared_gate_up, dense_gate_up = make_random_weight("Q5_0", (2 * intermediate_size, 96), device)
    shared_down, dense_down = make_random_weight("F16", (112, intermediate_size), device)
    shared_gate, dense_gate = make_random_weight("F32", (1, 96), device)
    x = make_gaussian(token_count, 96)
    residual = make_gaussian(token_count, 112)
    gate_scale = expit(x @ dense_gate.T) if has_gate else 1
    shared_output = swiglu(x @ dense_gate_up.T) @ dense_down.T * gate_scale
    shared_expert = SharedExpert(
        Projection([shared_gate_up], gated=True),
        Projection([shared_down]),
        Projection([shared_gate]) if has_gate else None,
    )
    projections = (Projection([router]), Projection([gate_up], gated=True), Projection([down]))
    router_config = RouterConfig("sigmoid", scale=1.5)
    options = {"top_k": 3, "router_config": router_config, "scale": 2, "precision": "exact"}
    run_experts = partial(fused_mixture_of_experts, ql.asarray(x, device), *projections, **options)
    actual = run_experts(residual=ql.asarray(residual, device), shared_expert=shared_expert)
    expected = residual + np.asarray(run_experts()) + 2 * shared_output
    assert compute_nmse(np.asarray(actual), expected) <= 4 * NMSE_BOUNDS["exact"]


@pytest.mark.parametrize("token_count", [1, *mark_many_kernels(21)])
def test_experts_apply_bias_and_row_scales(token_count, device):
    router, dense_router = make_random_weight("F32", (5, 96), device)
    gate_up, dense_gate_up = make_random_weight("MXFP4", (5, 128, 96), device)
    down, dense_down = make_random_weight("MXFP4", (5, 90, 64), device)
    x = make_gaussian(token_count, 96)
    gate_up_bias, gate_up_scales = make_gaussian(2, 5, 128)
    down_bias, down_scales = make_gaussian(2, 5, 90)
    logits = x @ dense_router.T
    ids = np.argsort(-logits)[:, :3]
    gate_up_output = reference.expert_linear(x, dense_gate_up, ids)
    hidden_states = swiglu(gate_up_output * gate_up_scales[ids] + gate_up_bias[ids])
    down_output = reference.expert_linear(hidden_states, dense_down, ids)
    expert_outputs = down_output * down_scales[ids] + down_bias[ids]
    routing_weights = softmax(np.take_along_axis(logits, ids, -1), -1)
    expected = np.einsum("tuk,tu->tk", expert_outputs, routing_weights)
    upload = partial(ql.asarray, device=device)
    projections = (
        Projection([router]),
        Projection([gate_up], upload(gate_up_bias), upload(gate_up_scales), gated=True),
        Projection([down], upload(down_bias), upload(down_scales)),
    )
    actual = fused_mixture_of_experts(upload(x), *projections, top_k=3, precision="exact")
    assert compute_nmse(actual, expected) <= 4 * NMSE_BOUNDS["exact"]


@pytest.mark.parametrize("token_count", [1, 21])
@pytest.mark.parametrize("activation", ["gelu_tanh", *mark_many_kernels("gelu", "relu2")])
@pytest.mark.parametrize(("is_gated", "row_count"), [(False, 38), (True, 96), (True, 38)])
def test_projection_applies_activation(token_count, activation, is_gated, row_count, device):
    w, dense_w = make_random_weight("Q8_0", (row_count, 256), device)
    x = make_gaussian(token_count, 256)
    bias = make_gaussian(row_count)
    gate, *up = np.split(reference.linear(x, dense_w, bias), 1 + is_gated, axis=-1)
    projection = Projection([w], ql.asarray(bias, device), gated=is_gated, activation=activation)
    actual = apply_projection(ql.asarray(x, device), projection, precision="exact")
    expected = ACTIVATIONS[activation](gate) * np.prod(up, 0)
    assert compute_nmse(actual, expected) <= NMSE_BOUNDS["exact"]


@pytest.mark.parametrize("scoring_func", ["softmax", "sigmoid"])
@pytest.mark.parametrize(("should_normalize", "has_bias"), [(True, True), (False, False)])
@pytest.mark.parametrize(("expert_count", "top_k"), [(5, 2), (130, 8)])
def test_router_returns_top_k_ids_and_weights(
    scoring_func, should_normalize, has_bias, expert_count, top_k, device
):
    logits = 2 * make_gaussian(21, expert_count)
    bias = make_gaussian(expert_count) / 9 * has_bias
    scores = softmax(logits, -1) if scoring_func == "softmax" else expit(logits)
    expected_ids = np.argsort(-(scores + bias))[:, :top_k]
    expected = np.take_along_axis(scores, expected_ids, -1)
    device_bias = ql.asarray(bias, device) if has_bias else None
    router_config = RouterConfig(scoring_func, should_normalize, device_bias)
    ids, routing_weights = select_experts(ql.asarray(logits, device), top_k, router_config)
    np.testing.assert_array_equal(ids, expected_ids)
    if should_normalize:
        expected /= expected.sum(-1, keepdims=True)
    assert compute_nmse(routing_weights, expected) <= 1e-10


@pytest.mark.parametrize("scoring_func", ["softmax", "sigmoid"])
def test_group_limited_router_selects_from_top_groups(scoring_func, device):
    logits = make_gaussian(21, 160)
    bias = make_gaussian(160) / 9 * (scoring_func == "sigmoid")
    scores = softmax(logits, -1) if scoring_func == "softmax" else expit(logits)
    grouped_scores = (scores + bias).reshape(21, 8, 20)
    group_scores = np.sort(grouped_scores)[..., -1 if scoring_func == "softmax" else -2 :].sum(-1)
    grouped_scores[group_scores < np.sort(group_scores)[:, -3, None]] = -np.inf
    expected_ids = np.argsort(-grouped_scores.reshape(21, 160))[:, :6]
    router_config = RouterConfig(scoring_func, False, ql.asarray(bias, device), group_limits=(8, 3))
    ids, routing_weights = select_experts(ql.asarray(logits, device), 6, router_config)
    np.testing.assert_array_equal(ids, expected_ids)
    assert compute_nmse(routing_weights, np.take_along_axis(scores, expected_ids, -1)) <= 1e-10


@pytest.mark.parametrize("token_count", [1, 3, 300])
def test_head_projection_uses_one_matrix_per_head(token_count, device):
    w, dense_w = make_random_weight("Q8_0", (5, 40, 96), device)
    x = make_gaussian(token_count, 5, 128)
    actual = apply_head_projection(ql.asarray(x, device)[:, :, :96], Projection([w]))
    expected = np.einsum("nhk,hmk->nhm", x[..., :96], dense_w)
    assert compute_nmse(actual, expected) <= NMSE_BOUNDS["fast"]
