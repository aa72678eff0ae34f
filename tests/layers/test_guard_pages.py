"""Attention and DeltaNet with a guard page next to every buffer, to detect out-of-bounds access."""

import pytest
from harness import use_guard_pages
from layers.random_layers import CASES, RandomAttentionLayer, RandomDeltaNetLayer, assert_close

from quantlane.ops.delta_net import DeltaNetSizes


@pytest.mark.parametrize("guard_side", ["start", "end"])
def test_attention_accesses_are_in_bounds(guard_side):
    with use_guard_pages(guard_side) as device:
        layer = RandomAttentionLayer(CASES["odd-window"], device)
        layer.check_in_steps(1, 329, 332, 333)
        RandomAttentionLayer(CASES["odd-window"], device, sequence_count=3).check_batches()


@pytest.mark.parametrize("guard_side", ["start", "end"])
def test_delta_net_accesses_are_in_bounds(guard_side):
    with use_guard_pages(guard_side) as device:
        layer = RandomDeltaNetLayer(DeltaNetSizes(1, 1, 128, 128), device, token_count=72)
        assert_close(layer.run_sequence(0, 1, 68, 71, 72), layer.compute_expected())
