"""The Mamba-2 mixer: a short causal convolution followed by a selective scan."""

import numpy as np

from quantlane.arrays import Array, asarray
from quantlane.errors import FormatError
from quantlane.models.config.fields import count, kernel_size_field
from quantlane.models.config.model_config import ModelConfig
from quantlane.models.forward_context import ForwardContext, LayerStateSpec
from quantlane.models.layers.residual import FusedNormResidual, split_columns
from quantlane.models.layers.short_conv import load_conv_filter
from quantlane.models.weights.loader import WeightLoader
from quantlane.models.weights.tensor_mapping import NEGATED_EXP, Origin, TensorMap
from quantlane.ops import mamba
from quantlane.ops.short_conv import short_conv

# An unbounded `time_step_limit`, as different transformers versions serialize it.
UNBOUNDED_TIME_STEP_LIMITS = ([0, float("inf")], [0, {"__float__": "Infinity"}])


class MambaConfig(ModelConfig):
    mamba_n_heads = count("ssm.time_step_rank")
    mamba_n_groups = count("ssm.group_count")
    mamba_d_state = count("ssm.state_size")
    mamba_d_conv = kernel_size_field("ssm.conv_kernel")
    mamba_d_inner = count("ssm.inner_size")


def map_mamba_tensors(module: str, bias_setting: str, conv_bias_setting: str) -> TensorMap:
    """Return the tensor map of a Mamba mixer. The settings are config.json's flags for biases."""
    return {
        "ssm_in": Origin(f"{module}.in_proj", bias=bias_setting),
        "ssm_conv1d": Origin(f"{module}.conv1d", bias=conv_bias_setting, quantize=False),
        "ssm_dt.bias": f"{module}.dt_bias",
        "ssm_a": Origin(f"{module}.A_log", transform=NEGATED_EXP, quantize=False),
        "ssm_d": Origin(f"{module}.D", quantize=False),
        "ssm_norm": Origin(f"{module}.norm", quantize=False),
        "ssm_out": Origin(f"{module}.out_proj", bias=bias_setting),
    }


class Mamba:
    def __init__(self, config: MambaConfig, weights: WeightLoader) -> None:
        head_count = config.mamba_n_heads
        group_count = config.mamba_n_groups
        inner_size = config.mamba_d_inner
        if inner_size % head_count:
            raise config.make_error(
                "ssm.time_step_rank", f"must divide ssm.inner_size = {inner_size}"
            )
        try:
            sizes = mamba.MambaSizes(
                head_count,
                inner_size // head_count,
                group_count,
                config.mamba_d_state,
                config.mamba_d_conv,
            )
        except ValueError as error:
            raise FormatError(f"the Mamba configuration is not supported: {error}") from None
        self.needs = LayerStateSpec(config.layer, recurrent_state=sizes)

        self._sizes = sizes
        self._split_sizes = [inner_size, sizes.channel_count, head_count]
        self._input_proj = weights.build_linear(
            {"ssm_in": sum(self._split_sizes)}, config.hidden_size
        )
        self._conv_filter = load_conv_filter(
            weights, "ssm_conv1d", sizes.channel_count, sizes.conv_kernel_size, "silu"
        )
        decay = weights.read_tensor("ssm_a", head_count, 1)[:, 0]
        skip_weight = weights.read_tensor("ssm_d", head_count, 1)[:, 0]
        dt_bias = weights.read_tensor("ssm_dt.bias", head_count, alias="ssm_dt")
        head_parameters = np.stack([decay, dt_bias, skip_weight])
        norm_weight = weights.read_tensor(
            "ssm_norm.weight", group_count, inner_size // group_count
        ).ravel()
        self._weights = mamba.MambaWeights(
            asarray(head_parameters, weights.device),
            asarray(norm_weight, weights.device),
            config.rms_norm_eps,
        )
        self._output_proj = weights.build_linear({"ssm_out": config.hidden_size}, inner_size)

    def __call__(self, x: Array, context: ForwardContext, fusion: FusedNormResidual) -> Array:
        projections = self._input_proj(x, context.lora_indices, norm=fusion.norm)
        z, xbc, dt = split_columns(projections, self._split_sizes)
        recurrent_states = context.recurrent_states[self.needs.layer_index]
        xbc = short_conv(
            xbc, self._conv_filter, context.batch, self._sizes.get_conv_state(recurrent_states)
        )
        mixer_output = mamba.mamba(
            xbc, dt, z, self._weights, self._sizes, context.batch, recurrent_states
        )
        return self._output_proj.add_to_residual(
            fusion.residual, mixer_output, fusion.scale, context.lora_indices
        )
