"""Qwen 3.5, dense or MoE: Gated DeltaNet layers, with gated attention every few layers."""

import re
from typing import ClassVar

import numpy as np

from quantlane.models.config.fields import Metadata, count, flag, optional_count
from quantlane.models.config.hf_config import HFConfig, make_config_error
from quantlane.models.families.qwen import MultimodalRope
from quantlane.models.family import Family
from quantlane.models.layers import Attention, GatedDeltaNet, MixtureOfExperts, Norms, Sublayer
from quantlane.models.layers.delta_net import DeltaNetConfig
from quantlane.models.weights.loader import WeightLoader
from quantlane.models.weights.tensor_mapping import (
    NEGATED_EXP,
    PLUS_ONE,
    Origin,
    Permutation,
    map_mtp_tensors,
)

_LAYER_TYPES = ("full_attention", "linear_attention")


def permute_value_heads(config: DeltaNetConfig, channels: Permutation) -> Permutation:
    """Permute value heads so that head h uses key head `h % linear_num_key_heads`, as in GGUF.

    In transformers, the value heads of one key head are adjacent.
    """
    head_dim = len(channels) // config.linear_num_value_heads
    return channels.reshape(config.linear_num_key_heads, -1, head_dim).swapaxes(0, 1).ravel()


def permute_qkv_channels(config: DeltaNetConfig, channels: Permutation) -> Permutation:
    qk_channels, value_channels = np.split(channels, [-config.linear_value_dim])
    return np.concatenate([qk_channels, permute_value_heads(config, value_channels)])


def _is_recurrent_layer(config: "Qwen35") -> bool:
    """Return whether this layer is recurrent. Ollama marks such layers with zero KV heads."""
    kv_head_counts = config.metadata.get("attention.head_count_kv")
    layer_index = config.layer or 0
    if isinstance(kv_head_counts, list) and 0 in kv_head_counts:
        return not config.get_layer_value("attention.head_count_kv")
    return (
        layer_index in config.layer_indices
        and (layer_index + 1) % config.full_attention_interval != 0
    )


class Qwen35(MultimodalRope, DeltaNetConfig):
    architecture = "qwen35"
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_5_text", "qwen3_5")
    config_defaults = Family.config_defaults | {
        "vocab_size": 248320,
        "intermediate_size": 12288,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 32768,
        "partial_rotary_factor": 0.25,
        "attention_bias": False,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
    }
    non_portable_settings = ("attention_bias",)
    tensors = Family.tensors | {"output_norm": Origin("model.norm", transform=PLUS_ONE)}
    layer_tensors = Family.layer_tensors | {
        "attn_norm": Origin("input_layernorm", transform=PLUS_ONE),
        "post_attention_norm": Origin("post_attention_layernorm", transform=PLUS_ONE),
        "attn_q_norm": Origin("self_attn.q_norm", transform=PLUS_ONE),
        "attn_k_norm": Origin("self_attn.k_norm", transform=PLUS_ONE),
        "attn_qkv": Origin("linear_attn.in_proj_qkv", rows=permute_qkv_channels),
        "attn_gate": Origin("linear_attn.in_proj_z", rows=permute_value_heads),
        "ssm_alpha": Origin("linear_attn.in_proj_a", rows=permute_value_heads),
        "ssm_beta": Origin("linear_attn.in_proj_b", rows=permute_value_heads),
        "ssm_conv1d": Origin("linear_attn.conv1d", rows=permute_qkv_channels, quantize=False),
        "ssm_dt.bias": Origin("linear_attn.dt_bias", rows=permute_value_heads),
        "ssm_a": Origin("linear_attn.A_log", rows=permute_value_heads, transform=NEGATED_EXP),
        "ssm_norm": "linear_attn.norm",
        "ssm_out": Origin("linear_attn.out_proj", columns=permute_value_heads),
        **map_mtp_tensors(PLUS_ONE),
    }

    neox = True
    feed_forward_norms = Norms(input="post_attention_norm")
    default_mrope_sections = (11, 11, 10)
    full_attention_interval = count("full_attention_interval", 4)
    is_recurrent = flag("attention.recurrent_layers", _is_recurrent_layer, per_layer=True)
    # True means the order that `permute_value_heads` produces.
    neutral_keys = Family.neutral_keys | {"ssm.v_head_reordered": (True,)}
    shared_expert_intermediate_size = optional_count(
        "expert_shared_feed_forward_length", lambda self: self.intermediate_size
    )

    def attention(self, weights: WeightLoader) -> Sublayer:
        if self.is_recurrent:
            return GatedDeltaNet(self, weights)
        return Attention(self, weights, use_qk_norm=True, is_gated=True)

    def feed_forward(self, weights: WeightLoader) -> Sublayer:
        if self.num_experts:
            return MixtureOfExperts(self, weights, use_shared_expert_gate=True)
        return super().feed_forward(weights)

    @classmethod
    def get_checkpoint_renames(cls, config: HFConfig) -> dict[str, str | None]:
        """Rename the MTP layer to layer index `num_hidden_layers`, as in GGUF."""
        layer_prefix = cls.layer_prefix.format(re.escape(str(config["num_hidden_layers"])))
        replacements = {
            r"layers\.0\.": "",
            r"fc\.": "eh_proj.",
            r"pre_fc_norm_embedding\.": "enorm.",
            r"pre_fc_norm_hidden\.": "hnorm.",
            r"norm\.": "shared_head.norm.",
        }
        mtp_pattern = r"^(model\.)?mtp\."
        return {
            mtp_pattern + pattern: layer_prefix + replacement
            for pattern, replacement in replacements.items()
        } | {mtp_pattern: None}

    def variant(self) -> type[Family]:
        return Qwen35Moe if self.num_experts else Qwen35

    def derived_keys(self, config: HFConfig) -> Metadata:
        if (value_head_dim := config["linear_value_head_dim"]) != self.linear_key_head_dim:
            reason = f"is not supported, expected linear_key_head_dim = {self.linear_key_head_dim}"
            raise make_config_error("linear_value_head_dim", value_head_dim, reason)
        metadata = super().derived_keys(config) | {
            "ssm.inner_size": self.linear_num_value_heads * self.linear_key_head_dim,
        }
        recurrent_flags = self.parse_layer_flags(config, *_LAYER_TYPES)
        if recurrent_flags is None:
            return metadata | {"full_attention_interval": config.get("full_attention_interval", 4)}
        interval = [*recurrent_flags, False].index(False) + 1
        if recurrent_flags == self.make_periodic_flags(interval):
            return metadata | {"full_attention_interval": interval}
        return metadata | {"attention.recurrent_layers": recurrent_flags}

    def to_config(self) -> HFConfig:
        config = super().to_config()
        config["rope_parameters"] |= {
            "partial_rotary_factor": self.rotary_dim / self.head_dim,
            "mrope_section": self.mrope_section[:3] or list(self.default_mrope_sections),
            "mrope_interleaved": True,
        }
        return config | {
            "linear_value_head_dim": self.linear_key_head_dim,
            "layer_types": [
                _LAYER_TYPES[self.get_layer_config(layer_index).is_recurrent]
                for layer_index in self.layer_indices
            ],
        }


class Qwen35Moe(Qwen35):
    architecture = "qwen35moe"
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_5_moe_text", "qwen3_5_moe")
    config_defaults = Qwen35.config_defaults | {
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "num_key_value_heads": 2,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "num_experts": 256,
        "num_experts_per_tok": 8,
    }
    config_names = {"intermediate_size": "moe_intermediate_size"}
    layer_tensors = Qwen35.layer_tensors | {
        "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
        "ffn_up_shexp": "mlp.shared_expert.up_proj",
        "ffn_down_shexp": "mlp.shared_expert.down_proj",
        "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    }
