"""Nemotron-H and Nano: each layer has one sublayer, which is Mamba-2, attention, MLP or MoE."""

from typing import Self

from quantlane.errors import FormatError
from quantlane.models.config.fields import Metadata, number, optional_count
from quantlane.models.config.hf_config import HFConfig, get_int
from quantlane.models.families.glm4moe import SharedExpertFamily
from quantlane.models.family import Family
from quantlane.models.layers import Layer, Residual, Sublayer
from quantlane.models.layers.mamba import (
    UNBOUNDED_TIME_STEP_LIMITS,
    Mamba,
    MambaConfig,
    map_mamba_tensors,
)
from quantlane.models.weights.loader import WeightLoader
from quantlane.models.weights.tensor_mapping import Origin

_LAYER_TYPE_CODES = {"linear_attention": "M", "full_attention": "*", "mlp": "-", "moe": "E"}
_LEGACY_LAYER_TYPE_CODES = {"mamba": "M", "attention": "*"}


class NemotronH(SharedExpertFamily, MambaConfig):
    architecture = "nemotron_h"
    model_types = ("nemotron_h",)
    config_defaults = SharedExpertFamily.config_defaults | {
        "vocab_size": 131072,
        "intermediate_size": 21504,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 4096,
        "layer_norm_epsilon": 1e-5,
        "mlp_bias": False,
        "mamba_num_heads": 128,
        "mamba_head_dim": 64,
        "n_groups": 8,
        "ssm_state_size": 128,
        "conv_kernel": 4,
        "use_conv_bias": True,
        "use_bias": False,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 7688,
        "moe_shared_expert_intermediate_size": 7688,
    }
    del config_defaults["first_k_dense_replace"], config_defaults["rope_theta"]
    config_names = SharedExpertFamily.config_names | {
        "rms_norm_eps": "layer_norm_epsilon",
        "mamba_n_heads": "mamba_num_heads",
        "mamba_n_groups": "n_groups",
        "mamba_d_state": "ssm_state_size",
        "mamba_d_conv": "conv_kernel",
        "shared_expert_intermediate_size": "moe_shared_expert_intermediate_size",
    }
    config_supported = SharedExpertFamily.config_supported | {
        "mlp_hidden_act": ("relu2",),
        "mamba_hidden_act": ("silu",),
        "time_step_limit": UNBOUNDED_TIME_STEP_LIMITS,
        "moe_latent_size": (),
    }
    non_portable_settings = ("use_bias",)
    tensors = Family.tensors | {"token_embd": "model.embeddings", "output_norm": "model.norm_f"}
    layer_tensors = map_mamba_tensors("mixer", "use_bias", "use_conv_bias") | {
        "attn_norm": "norm",
        **{
            f"attn_{projection}": f"mixer.{projection[0]}_proj"
            for projection in ("q", "k", "v", "output")
        },
        "ffn_gate_inp": Origin("mixer.gate", quantize=False),
        "exp_probs_b.bias": "mixer.gate.e_score_correction_bias",
        **{
            f"ffn_{projection}_exps.weight": f"mixer.experts.{projection}_proj"
            for projection in ("up", "down")
        },
        **{
            f"ffn_{projection}{suffix}": Origin(f"mixer.{module}{projection}_proj", bias="mlp_bias")
            for projection in ("up", "down")
            for suffix, module in (("", ""), ("_shexp", "shared_experts."))
        },
    }
    checkpoint_names = {r"^mtp\.": None, r"^backbone\.": "model.", r"\.embedding\.": ".embeddings."}
    ignored_keys = Family.ignored_keys | {"rope.scaling.finetuned", "rope.dimension_count"}

    uses_rope = False
    gated_feed_forward = False
    activation = "relu2"
    layer_norm_eps = number("attention.layer_norm_epsilon")
    rms_norm_eps = number("attention.layer_norm_rms_epsilon", lambda self: self.layer_norm_eps)
    intermediate_size = optional_count("feed_forward_length", per_layer=True)
    num_experts_per_tok = optional_count("expert_used_count", per_layer=True)

    @property
    def rotary_dim(self) -> int:  # type: ignore[override]
        """The head size. The model has no RoPE, so the value in a file is arbitrary."""
        return self.head_dim

    @property
    def layer_type(self) -> str:
        if self.intermediate_size:
            return "moe" if self.num_experts else "mlp"
        is_recurrent = self.is_zero_for_layer("attention.head_count_kv")
        return "linear_attention" if is_recurrent else "full_attention"

    def block(self, weights: WeightLoader) -> list[Layer]:
        build_mixer = self.feed_forward if self.intermediate_size else self.attention
        return [Residual(self, weights, build_mixer(weights), self.attention_norms)]

    def attention(self, weights: WeightLoader) -> Sublayer:
        if self.layer_type == "linear_attention":
            return Mamba(self, weights)
        return super().attention(weights)

    @classmethod
    def complete(cls, config: HFConfig) -> HFConfig:
        layer_types = config.get("layers_block_type") or config.get("layer_types")
        pattern = config.get("hybrid_override_pattern")
        if isinstance(layer_types, list):
            pattern = "".join(
                (_LAYER_TYPE_CODES | _LEGACY_LAYER_TYPE_CODES).get(str(layer_type), "?")
                for layer_type in layer_types
            )
        if not isinstance(pattern, str) or not any(
            {*pattern} <= {*"M*" + ffn_code} for ffn_code in "-E"
        ):
            raise FormatError(
                "config.json: layers_block_type must list only Mamba layers, attention layers, "
                f"and either MLP or MoE layers, got {layer_types or pattern!r:.80}"
            )
        expert_settings = "n_routed_experts", "num_experts_per_tok", "n_shared_experts", "n_group"
        cleared_settings = {} if "E" in pattern else dict.fromkeys((*expert_settings, "topk_group"))
        layer_settings = {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}
        return super().complete(config | cleared_settings | layer_settings)

    @classmethod
    def from_config(cls, config: HFConfig) -> Self:
        if cls is NemotronH and config["n_routed_experts"]:
            return NemotronHMoe.from_config(config)  # type: ignore[return-value]
        return super().from_config(config)

    def derived_keys(self, config: HFConfig) -> Metadata:
        pattern = config["hybrid_override_pattern"]
        head_dim = get_int(config, "mamba_head_dim")
        intermediate_sizes = {"-": self.intermediate_size, "E": self.moe_intermediate_size}
        return super().derived_keys(config) | {
            "attention.head_count_kv": [
                self.num_key_value_heads * (layer_code == "*") for layer_code in pattern
            ],
            "attention.layer_norm_epsilon": self.rms_norm_eps,
            "feed_forward_length": [
                intermediate_sizes.get(layer_code, 0) for layer_code in pattern
            ],
            "ssm.inner_size": self.mamba_n_heads * head_dim,
        }

    def to_config(self) -> HFConfig:
        config = super().to_config()
        del config["rope_parameters"], config["num_hidden_layers"]
        return config | {
            "layers_block_type": [
                self.get_layer_config(layer_index).layer_type for layer_index in self.layer_indices
            ],
            "mamba_head_dim": self.mamba_d_inner // self.mamba_n_heads,
        }


class NemotronHMoe(NemotronH):
    architecture = "nemotron_h_moe"
