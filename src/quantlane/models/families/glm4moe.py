"""GLM-4.5 to 4.7: leading dense layers, then MoE layers with shared experts, as in DeepSeek."""

from typing import Literal, Self

from quantlane.files import GGUFFile
from quantlane.models.config.fields import Metadata, factor, flag, optional_count
from quantlane.models.config.hf_config import HFConfig
from quantlane.models.family import Family
from quantlane.models.layers import Attention, FeedForward, MixtureOfExperts, Norms, Sublayer
from quantlane.models.weights.loader import WeightLoader
from quantlane.models.weights.tensor_mapping import Origin, map_mtp_tensors

# Values of `expert_gating_func`.
SOFTMAX_GATING = 1
SIGMOID_GATING = 2


class SharedExpertFamily(Family):
    config_defaults = Family.config_defaults | {
        "attention_bias": False,
        "moe_intermediate_size": 1408,
        "n_routed_experts": 128,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "routed_scaling_factor": 1.0,
        "norm_topk_prob": True,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 1,
    }
    config_names = {"num_experts": "n_routed_experts"}
    config_supported = Family.config_supported | {
        "scoring_func": ("sigmoid",),
        "moe_layer_freq": (1,),
    }
    layer_tensors = Family.layer_tensors | {
        "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
        **map_mtp_tensors(),
        **{
            f"ffn_{projection}_shexp": Origin(
                f"mlp.shared_experts.{projection}_proj", bias="mlp_bias"
            )
            for projection in ("gate", "up", "down")
        },
    }

    first_k_dense_replace = optional_count("leading_dense_block_count")
    n_shared_experts = optional_count("expert_shared_count")
    expert_gating_func = optional_count("expert_gating_func", SIGMOID_GATING)
    norm_topk_prob = flag("expert_weights_norm", False)
    routed_scaling_factor = factor("expert_weights_scale")
    n_group = optional_count("expert_group_count", 1)
    topk_group = optional_count("expert_group_used_count", 1)
    shared_expert_intermediate_size = optional_count(
        "expert_shared_feed_forward_length",
        lambda self: self.n_shared_experts * self.moe_intermediate_size,
    )

    @property
    def scoring_func(self) -> Literal["softmax", "sigmoid"]:  # type: ignore[override]
        if self.expert_gating_func > SIGMOID_GATING:
            raise self.make_error(
                "expert_gating_func", "is not supported, expected 1 (softmax) or 2 (sigmoid)"
            )
        return "softmax" if self.expert_gating_func == SOFTMAX_GATING else "sigmoid"

    def feed_forward(self, weights: WeightLoader) -> Sublayer:
        if not self.num_experts or (self.layer or 0) < self.first_k_dense_replace:
            return FeedForward(self, weights, self.intermediate_size)
        self.router_bias = weights.has_tensor("exp_probs_b.bias")
        return MixtureOfExperts(self, weights)

    def derived_keys(self, config: HFConfig) -> Metadata:
        is_softmax = self.config_supported["scoring_func"] == ("softmax",)
        gating_func = SOFTMAX_GATING if is_softmax else SIGMOID_GATING
        return super().derived_keys(config) | {"expert_gating_func": gating_func}

    def to_config(self) -> HFConfig:
        if self.scoring_func not in self.config_supported["scoring_func"]:
            raise self.make_error(
                "expert_gating_func", "is not supported by the transformers model"
            )
        return super().to_config()


class Glm4Moe(SharedExpertFamily):
    architecture = "glm4moe"
    model_types = ("glm4_moe",)
    config_defaults = SharedExpertFamily.config_defaults | {
        "vocab_size": 151552,
        "intermediate_size": 10944,
        "num_hidden_layers": 46,
        "num_attention_heads": 96,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 0.5,
    }
    layer_tensors = SharedExpertFamily.layer_tensors | {
        "attn_output": "self_attn.o_proj",
        "attn_q_norm": "self_attn.q_norm",
        "attn_k_norm": "self_attn.k_norm",
        "post_attention_norm": "post_attention_layernorm",
    }

    neox = True
    feed_forward_norms = Norms(input="post_attention_norm")
    use_qk_norm = False

    def attention(self, weights: WeightLoader) -> Sublayer:
        return Attention(self, weights, use_qk_norm=weights.has_tensor("attn_q_norm.weight"))

    @classmethod
    def from_file(cls, file: GGUFFile) -> Self:
        family = super().from_file(file)
        family.use_qk_norm = "blk.0.attn_q_norm.weight" in file.tensors
        return family

    def to_config(self) -> HFConfig:
        config = super().to_config()
        config["rope_parameters"]["partial_rotary_factor"] = self.rotary_dim / self.head_dim
        return config | {"use_qk_norm": self.use_qk_norm}
