"""Gated DeltaNet: linear attention with a recurrent state of constant size."""

from quantlane.arrays import Array
from quantlane.errors import FormatError
from quantlane.models.config.fields import count
from quantlane.models.config.model_config import ModelConfig
from quantlane.models.forward_context import ForwardContext, LayerStateSpec
from quantlane.models.layers.residual import FusedNormResidual, split_columns
from quantlane.models.weights.loader import WeightLoader
from quantlane.ops import delta_net


class DeltaNetConfig(ModelConfig):
    linear_num_key_heads = count("ssm.group_count")
    linear_num_value_heads = count("ssm.time_step_rank")
    linear_key_head_dim = count("ssm.state_size")
    linear_conv_kernel_dim = count("ssm.conv_kernel")
    linear_value_dim = count("ssm.inner_size")


class GatedDeltaNet:
    # Options of `delta_net.DeltaNetSizes`, which subclasses override.
    is_grouped = False
    use_sigmoid_gate = False

    def __init__(self, config: DeltaNetConfig, weights: WeightLoader) -> None:
        key_head_count = config.linear_num_key_heads
        head_count = config.linear_num_value_heads
        head_dim = config.linear_key_head_dim
        value_dim = config.linear_value_dim
        if value_dim != head_count * head_dim:
            reason = f"is not supported, expected {head_count} value heads of size {head_dim}"
            raise config.make_error("ssm.inner_size", reason)
        if head_count % key_head_count:
            raise config.make_error(
                "ssm.group_count", f"must divide the value head count {head_count}"
            )
        try:
            options = config.linear_conv_kernel_dim, self.is_grouped, self.use_sigmoid_gate
            sizes = delta_net.DeltaNetSizes(
                key_head_count, head_count, head_dim, head_dim, *options
            )
        except ValueError as error:
            raise FormatError(
                f"the Gated DeltaNet configuration is not supported: {error}"
            ) from None
        self.needs = LayerStateSpec(config.layer, recurrent_state=sizes)

        self._split_sizes = [sizes.channel_count, value_dim, head_count, head_count]
        self._build_input_proj(config, weights)
        self._output_proj = weights.build_linear({"ssm_out": config.hidden_size}, value_dim)
        self._parameters = delta_net.DeltaNetWeights(
            sizes,
            conv_weight=weights.read_tensor(
                "ssm_conv1d.weight", sizes.channel_count, sizes.conv_kernel_size
            ),
            decay=weights.read_tensor("ssm_a", head_count),
            bias=weights.read_tensor("ssm_dt.bias", head_count, alias="ssm_dt"),
            norm_weight=weights.read_tensor("ssm_norm.weight", head_dim),
            eps=config.rms_norm_eps,
            device=weights.device,
        )

    def __call__(self, x: Array, context: ForwardContext, fusion: FusedNormResidual) -> Array:
        qkv, z, beta, alpha = self._project_inputs(x, context, fusion)
        recurrent_states = context.recurrent_states[self.needs.layer_index]
        mixer_output = delta_net.delta_net(
            qkv, z, beta, alpha, self._parameters, context.batch, recurrent_states
        )
        return self._output_proj.add_to_residual(
            fusion.residual, mixer_output, fusion.scale, context.lora_indices
        )

    def _build_input_proj(self, config: DeltaNetConfig, weights: WeightLoader) -> None:
        channel_count, value_dim, head_count, _ = self._split_sizes
        qkvz_row_counts = weights.resolve_merged_rows(
            "attn_qkv_gate", {"attn_qkv": channel_count, "attn_gate": value_dim}
        )
        beta_alpha_row_counts = weights.resolve_merged_rows(
            "ssm_beta_alpha", {"ssm_beta": head_count, "ssm_alpha": head_count}
        )
        self._input_proj = weights.build_linear(
            {**qkvz_row_counts, **beta_alpha_row_counts}, config.hidden_size
        )

    def _project_inputs(
        self, x: Array, context: ForwardContext, fusion: FusedNormResidual
    ) -> list[Array]:
        projections = self._input_proj(x, context.lora_indices, norm=fusion.norm)
        return split_columns(projections, self._split_sizes)
