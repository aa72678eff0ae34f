"""Short causal convolutions: weight loading for several layer types, and the LFM2 sublayer."""

from typing import NamedTuple

import numpy as np

from quantlane.arrays import Array, asarray
from quantlane.models.config.model_config import ModelConfig
from quantlane.models.forward_context import ForwardContext, LayerStateSpec
from quantlane.models.layers.residual import FusedNormResidual, split_columns
from quantlane.models.weights.loader import WeightLoader
from quantlane.ops.elementwise import Activation
from quantlane.ops.short_conv import Filter, short_conv


class ConvStateSpec(NamedTuple):
    state_shape: tuple[int, int]  # (token_count, channel_count)


def load_conv_filter(
    weights: WeightLoader,
    name: str,
    channel_count: int,
    kernel_size: int,
    activation: Activation | None = None,
) -> Filter:
    conv_weight = weights.read_tensor(f"{name}.weight", channel_count, kernel_size)
    bias = None
    if weights.has_tensor(f"{name}.bias"):
        bias = weights.load_vector(f"{name}.bias", channel_count)
    return Filter(asarray(np.ascontiguousarray(conv_weight.T), weights.device), bias, activation)


class GatedShortConv:
    """The LFM2 mixer: a short convolution with an input gate and an output gate."""

    def __init__(self, config: ModelConfig, weights: WeightLoader, kernel_size: int) -> None:
        hidden_size = config.hidden_size
        self._hidden_size = hidden_size
        self._input_proj = weights.build_linear({"shortconv.in_proj": 3 * hidden_size}, hidden_size)
        self._conv_filter = load_conv_filter(weights, "shortconv.conv", hidden_size, kernel_size)
        self._output_proj = weights.build_linear({"shortconv.out_proj": hidden_size}, hidden_size)
        self.needs = LayerStateSpec(
            config.layer, recurrent_state=ConvStateSpec((kernel_size - 1, hidden_size))
        )

    def __call__(self, x: Array, context: ForwardContext, fusion: FusedNormResidual) -> Array:
        projections = self._input_proj(x, context.lora_indices, norm=fusion.norm)
        input_gate, output_gate, x = split_columns(projections, [self._hidden_size] * 3)
        conv_state = context.recurrent_states[self.needs.layer_index]
        conv_output = short_conv(
            x,
            self._conv_filter,
            context.batch,
            conv_state,
            input_gate=input_gate,
            output_gate=output_gate,
        )
        return self._output_proj.add_to_residual(
            fusion.residual, conv_output, fusion.scale, context.lora_indices
        )
