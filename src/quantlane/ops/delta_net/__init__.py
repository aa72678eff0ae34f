"""Gated DeltaNet, the linear-attention layer of Qwen3.5, with GGUF's tensor conventions."""

import numpy as np

from quantlane.arrays import Array, empty
from quantlane.ops.batch import Batch
from quantlane.ops.delta_net import cpu, gpu
from quantlane.ops.delta_net.head_ops import Operands
from quantlane.ops.delta_net.layer import DeltaNetSizes, DeltaNetWeights

__all__ = ["DeltaNetSizes", "DeltaNetWeights", "delta_net"]


def delta_net(
    qkv: Array,
    z: Array,
    beta: Array,
    alpha: Array,
    layer: DeltaNetWeights,
    batch: Batch,
    states: Array,
) -> Array:
    """Update each sequence's state with its tokens and return the gated, normalized output.

    The inputs are raw projections, as f32 views with a contiguous last axis. `qkv` is [N,
    sizes.channel_count], and `z` and the output are [N, value_heads * value_size]. `beta` and
    `alpha` are [N, value_heads], or [N, key_heads, group_size] if `sizes.has_grouped_heads`.
    `states` is [state slots, *sizes.state_shape].
    """
    sizes = layer.sizes
    token_count = len(batch.token_to_sequence)
    value_head_count = layer.sizes.value_head_count
    states.require("states", (len(states), *sizes.state_shape), np.float32)
    qkv.require("qkv", (token_count, sizes.channel_count), np.float32)
    z.require("z", (token_count, value_head_count * sizes.value_size), np.float32)
    gate_shape = (
        (token_count, sizes.key_head_count, sizes.group_size)
        if sizes.has_grouped_heads
        else (token_count, value_head_count)
    )
    beta.require("beta", gate_shape, np.float32)
    alpha.require("alpha", gate_shape, np.float32)

    out = empty(z.shape, np.float32, z.device)
    operands = Operands(qkv, z, beta, alpha, layer.weights, states, out, layer.eps, batch)
    (gpu if z.device.target.is_gpu else cpu).launch_delta_net(operands, sizes)
    return out
