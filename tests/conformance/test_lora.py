"""Tests of matmuls with a LoRA adapter per token, against a NumPy reference."""

import numpy as np
import pytest
from conformance.test_fused import make_concatenated_weights, rms_norm, swiglu
from harness import compute_nmse, mark_many_kernels
from weights import NMSE_BOUNDS, make_gaussian

import quantlane as ql
from quantlane.ops.fused import Projection, RmsNormParams, apply_projection
from quantlane.ops.lora import LoraWeights
from quantlane.ops.matmul.lora_update import LORA_B_TILE_ROWS, LoraMapping


@pytest.mark.parametrize("token_count", [1, 21, *mark_many_kernels(3)])
@pytest.mark.parametrize(
    ("row_counts", "group_offsets", "is_gated"),
    [
        ({"Q8_0": 64, "F16": 21}, (32, 64), False),
        ({"Q8_0": 96}, (48,), True),
        ({"F32": 37}, (5,), False),
    ],
)
def test_adapter_is_selected_per_token(token_count, row_counts, group_offsets, is_gated, device):
    column_count = 601 if "F32" in row_counts else 608
    rank = 12
    row_count = sum(row_counts.values())
    weights, dense_w = make_concatenated_weights(row_counts.items(), column_count, device)
    x = 3 * make_gaussian(token_count, column_count)
    norm_weight = 1 + make_gaussian(column_count) / 9
    lora_a = make_gaussian(2, (len(group_offsets) + 1) * rank, column_count).astype(np.float16)
    lora_b = make_gaussian(2, 96, rank).astype(np.float16)
    lora_indices = np.resize(np.int32([1, -1, 0]), token_count)
    inputs = rms_norm(x, norm_weight) if is_gated else x
    expected = inputs @ dense_w.T
    lora_b *= expected.std() / np.sqrt(rank * column_count) / inputs.std()
    group_indices = np.searchsorted(group_offsets, range(row_count), "right")
    for token_index in np.flatnonzero(lora_indices >= 0):
        lora_index = lora_indices[token_index]
        shrink_output = (lora_a[lora_index] @ inputs[token_index].astype(float)).reshape(-1, rank)
        products = shrink_output[group_indices] * lora_b[lora_index, :row_count]
        expected[token_index] += products.sum(axis=1)
    if is_gated:
        expected = swiglu(expected)

    lora_b = np.ascontiguousarray(lora_b.reshape(2, -1, LORA_B_TILE_ROWS, rank).swapaxes(2, 3))
    mapping = LoraMapping(ql.asarray(lora_indices, device))
    lora = LoraWeights(
        ql.asarray(lora_a, device), ql.asarray(lora_b, device), group_offsets, mapping
    )
    device_x = ql.asarray(x, device)
    norm = RmsNormParams(ql.asarray(norm_weight, device), 1e-5) if is_gated else None
    base_projection = Projection(weights, gated=is_gated)
    actual = apply_projection(device_x, base_projection._replace(lora=lora), norm=norm)
    assert compute_nmse(actual, expected) <= 3 * NMSE_BOUNDS["fast"]
    # Tokens without an adapter must match the base projection bit for bit.
    base_output = apply_projection(device_x, base_projection, norm=norm)
    assert np.array_equal(np.asarray(actual)[1::3], np.asarray(base_output)[1::3])
