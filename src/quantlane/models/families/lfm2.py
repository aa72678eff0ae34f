"""LFM2: gated short convolutions, with attention in the layers that have KV heads."""

import math
from typing import Self

from quantlane.files import GGUFFile
from quantlane.models.config.fields import Metadata, kernel_size_field
from quantlane.models.config.hf_config import HFConfig, get_int, get_positive_float
from quantlane.models.family import Family
from quantlane.models.layers import Attention, Sublayer
from quantlane.models.layers.short_conv import GatedShortConv
from quantlane.models.weights.loader import WeightLoader
from quantlane.models.weights.tensor_mapping import Origin

_LAYER_TYPES = ("full_attention", "conv")


class Lfm2(Family):
    architecture = "lfm2"
    model_types = ("lfm2",)
    config_defaults = Family.config_defaults | {
        "vocab_size": 65536,
        "hidden_size": 2560,
        "intermediate_size": 12288,
        "num_key_value_heads": 8,
        "max_position_embeddings": 128000,
        "norm_eps": 1e-5,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
        "conv_L_cache": 3,
        "conv_bias": False,
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1.0,
        "block_multiple_of": 256,
    }
    config_names = {"rms_norm_eps": "norm_eps", "conv_kernel_size": "conv_L_cache"}
    non_portable_settings = ("conv_bias",)
    tensors = Family.tensors | dict.fromkeys(
        ("token_embd_norm", "output_norm"), "model.embedding_norm"
    )
    layer_tensors = Family.layer_tensors | {
        "attn_norm": "operator_norm",
        "attn_output": "self_attn.out_proj",
        "attn_q_norm": "self_attn.q_layernorm",
        "attn_k_norm": "self_attn.k_layernorm",
        "shortconv.in_proj": Origin("conv.in_proj", bias="conv_bias"),
        "shortconv.conv": Origin("conv.conv", bias="conv_bias", quantize=False),
        "shortconv.out_proj": Origin("conv.out_proj", bias="conv_bias"),
        "ffn_norm": "ffn_norm",
        "ffn_gate": "feed_forward.w1",
        "ffn_down": "feed_forward.w2",
        "ffn_up": "feed_forward.w3",
    }

    neox = True
    output_norm = "token_embd_norm"
    conv_kernel_size = kernel_size_field("shortconv.l_cache")

    def attention(self, weights: WeightLoader) -> Sublayer:
        if self.is_zero_for_layer("attention.head_count_kv"):
            return GatedShortConv(self, weights, self.conv_kernel_size)
        return Attention(self, weights, use_qk_norm=True)

    @classmethod
    def from_file(cls, file: GGUFFile) -> Self:
        family = super().from_file(file)
        # Ollama's files have this tensor name, and store `feed_forward_length` before rounding.
        if "output_norm.weight" in file.tensors:
            family.output_norm = "output_norm"
            if (down_info := file.tensors.get("blk.0.ffn_down.weight")) and down_info.shape:
                family.metadata["feed_forward_length"] = down_info.shape[-1]
        return family

    @classmethod
    def complete(cls, config: HFConfig) -> HFConfig:
        legacy_names = {"tie_embedding": "tie_word_embeddings", "block_ff_dim": "intermediate_size"}
        return super().complete(
            config | {legacy_names[key]: config[key] for key in legacy_names.keys() & config}
        )

    def derived_keys(self, config: HFConfig) -> Metadata:
        conv_flags = self.parse_layer_flags(config, *_LAYER_TYPES)
        if conv_flags is None:
            attention_layers = config.get("full_attn_idxs")
            conv_flags = [
                isinstance(attention_layers, list) and i not in attention_layers
                for i in self.layer_indices
            ]
        return super().derived_keys(config) | {
            "attention.head_count_kv": [
                0 if is_conv else self.num_key_value_heads for is_conv in conv_flags
            ],
            "feed_forward_length": self._compute_intermediate_size(config),
        }

    def _compute_intermediate_size(self, config: HFConfig) -> int:
        if not config["block_auto_adjust_ff_dim"]:
            return self.intermediate_size
        size = 2 * self.intermediate_size // 3
        if config["block_ffn_dim_multiplier"] is None:
            return size
        multiplier = get_positive_float(config, "block_ffn_dim_multiplier")
        alignment = get_int(config, "block_multiple_of")
        return alignment * math.ceil(int(multiplier * size) / alignment)

    def to_config(self) -> HFConfig:
        conv_flags = [
            self.get_layer_config(layer_index).is_zero_for_layer("attention.head_count_kv")
            for layer_index in self.layer_indices
        ]
        return super().to_config() | {
            "layer_types": [_LAYER_TYPES[is_conv] for is_conv in conv_flags],
            "block_auto_adjust_ff_dim": False,
        }
