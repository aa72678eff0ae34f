"""Feed-forward sublayers: a dense MLP and a mixture of experts (MoE)."""

from collections.abc import Mapping
from typing import Any

from quantlane.arrays import Array, asarray
from quantlane.models.config.model_config import ModelConfig
from quantlane.models.forward_context import ForwardContext, LayerStateSpec
from quantlane.models.layers.residual import FusedNormResidual, Normalization
from quantlane.models.weights.loader import WeightLoader
from quantlane.ops.fused import RmsNormParams
from quantlane.ops.moe.forward import SharedExpert, fused_mixture_of_experts
from quantlane.ops.moe.routing import RouterConfig


class FeedForward:
    """`down(activation(gate(x)) * up(x))`, or without a gate `down(activation(up(x)))`."""

    needs = LayerStateSpec()

    def __init__(
        self,
        config: ModelConfig,
        weights: WeightLoader,
        intermediate_size: int,
        suffix: str = "",
        expert_count: int = 0,
    ) -> None:
        hidden_size = config.hidden_size
        is_gated = config.gated_feed_forward
        row_counts: Mapping[str, int] = {f"ffn_up{suffix}": intermediate_size}
        if is_gated:
            row_counts = weights.resolve_merged_rows(
                f"ffn_gate_up{suffix}", {f"ffn_gate{suffix}": intermediate_size, **row_counts}
            )
        self.up_proj = weights.build_linear(
            row_counts,
            hidden_size,
            expert_count=expert_count,
            gated=is_gated,
            activation=config.activation,
        )
        self.down_proj = weights.build_linear(
            {f"ffn_down{suffix}": hidden_size}, intermediate_size, expert_count=expert_count
        )

    def __call__(self, x: Array, context: ForwardContext, fusion: FusedNormResidual) -> Array:
        cls_batch = context.full_precision_cls_rows
        hidden_states = self.up_proj(
            x, context.lora_indices, full_precision_cls_rows=cls_batch, norm=fusion.norm
        )
        return self.down_proj.add_to_residual(
            fusion.residual,
            hidden_states,
            fusion.scale,
            context.lora_indices,
            full_precision_cls_rows=cls_batch,
        )


class MixtureOfExperts:
    """Top-k routed experts, with an optional shared expert that may have its own gate."""

    needs = LayerStateSpec()

    def __init__(
        self,
        config: ModelConfig,
        weights: WeightLoader,
        *,
        use_shared_expert_gate: bool = False,
        router_norm: RmsNormParams | None = None,
    ) -> None:
        expert_count = config.num_experts
        self._top_k = config.num_experts_per_tok
        if not 0 < self._top_k <= expert_count:
            raise config.make_error(
                "expert_used_count", f"must be from 1 to expert_count = {expert_count}"
            )
        group_count = config.n_group
        selected_group_count = config.topk_group
        if expert_count % group_count or (group_count > 1 and expert_count < 2 * group_count):
            reason = f"must divide expert_count = {expert_count} into groups of at least 2"
            raise config.make_error("expert_group_count", reason)
        if (
            selected_group_count > group_count
            or selected_group_count * expert_count // group_count < self._top_k
        ):
            raise config.make_error(
                "expert_group_used_count",
                f"must be at most expert_group_count = {group_count}, "
                f"and cover at least expert_used_count = {self._top_k} experts",
            )
        self._router_norm = router_norm
        # With `router_norm`, the router's `.scale` tensor is that norm's weight.
        router_options: dict[str, Any] = {"row_scales": None} if router_norm else {}
        self._router = weights.build_linear(
            {"ffn_gate_inp": expert_count}, config.hidden_size, **router_options
        )
        self._scoring = RouterConfig(
            config.scoring_func,
            config.norm_topk_prob,
            weights.load_vector("exp_probs_b.bias", expert_count) if config.router_bias else None,
            config.routed_scaling_factor,
            (group_count, selected_group_count) if selected_group_count < group_count else None,
        )
        self._experts = FeedForward(
            config, weights, config.moe_intermediate_size, "_exps", expert_count
        )
        self._shared_expert = None
        self._shared_expert_gate = None
        if shared_intermediate_size := config.shared_expert_intermediate_size:
            self._shared_expert = FeedForward(config, weights, shared_intermediate_size, "_shexp")
        if use_shared_expert_gate:
            self._shared_expert_gate = weights.build_linear(
                {"ffn_gate_inp_shexp": 1}, config.hidden_size
            )

    def __call__(self, x: Array, context: ForwardContext, fusion: FusedNormResidual) -> Array:
        lora_indices = context.lora_indices
        shared_expert = None
        if self._shared_expert is not None:
            gate = self._shared_expert_gate
            shared_expert = SharedExpert(
                self._shared_expert.up_proj.get_projection(lora_indices),
                self._shared_expert.down_proj.get_projection(lora_indices),
                None if gate is None else gate.get_projection(lora_indices),
            )
        return fused_mixture_of_experts(
            x,
            self._router.get_projection(lora_indices),
            self._experts.up_proj.get_projection(lora_indices),
            self._experts.down_proj.get_projection(lora_indices),
            top_k=self._top_k,
            router_config=self._scoring,
            precision=self._router.precision,
            router_norm=self._router_norm,
            shared_expert=shared_expert,
            **fusion._asdict(),
        )


class ParallelDenseMoE:
    """The sum of a dense MLP and an MoE, each with its own input and output norm.

    It ignores `fusion.residual`, so the enclosing `Residual` must have an output norm.
    """

    needs = LayerStateSpec()

    def __init__(self, config: ModelConfig, weights: WeightLoader) -> None:
        router_scale = weights.read_tensor("ffn_gate_inp.scale", config.hidden_size)
        router_norm_weight = asarray(router_scale * config.hidden_size**-0.5, weights.device)
        router_norm = RmsNormParams(router_norm_weight, config.rms_norm_eps)
        self._dense_mlp = FeedForward(config, weights, config.intermediate_size)
        self._experts = MixtureOfExperts(config, weights, router_norm=router_norm)
        self._experts_input_norm = Normalization(config, weights, "pre_ffw_norm_2")
        self._dense_output_norm = Normalization(config, weights, "post_ffw_norm_1")
        self._experts_output_norm = Normalization(config, weights, "post_ffw_norm_2")

    def __call__(self, x: Array, context: ForwardContext, fusion: FusedNormResidual) -> Array:
        dense_output = self._dense_output_norm(
            self._dense_mlp(x, context, FusedNormResidual(fusion.norm))
        )
        inputs, norm = self._experts_input_norm.prepare_matmul_input(x)
        return self._experts_output_norm.add_to_residual(
            dense_output, self._experts(inputs, context, FusedNormResidual(norm))
        )
