"""Phi-3, 3.5 and 4: merged projections, and LongRoPE, which depends on the context length."""

import math
from typing import Self

from quantlane.files import GGUFFile
from quantlane.models import rope
from quantlane.models.config.fields import Metadata, optional_count
from quantlane.models.config.hf_config import HFConfig, get_positive_float
from quantlane.models.family import Family


class Phi3(Family):
    architecture = "phi3"
    model_types = ("phi3",)
    config_defaults = Family.config_defaults | {
        "vocab_size": 32064,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 1.0,
        "sliding_window": None,
    }
    config_supported = Family.config_supported | {"rope_type": ("default", "longrope")}
    layer_tensors = {
        "attn_norm": "input_layernorm",
        "attn_qkv": "self_attn.qkv_proj",
        "attn_output": "self_attn.o_proj",
        "ffn_norm": "post_attention_layernorm",
        "ffn_down": "mlp.down_proj",
        **dict.fromkeys(["ffn_gate_up", "ffn_up"], "mlp.gate_up_proj"),
    }
    aliases = {"ffn_gate_up": "ffn_up"}

    neox = True
    long_rope = True
    sliding_window = optional_count("attention.sliding_window", portable=False)
    _long_rope_factors: HFConfig  # `short_factor` and `long_factor`, as in config.json

    @classmethod
    def from_file(cls, file: GGUFFile) -> Self:
        family = super().from_file(file)
        factor_tensors = {
            setting: file.tensors.get(name) for name, setting in rope.LONG_ROPE_TENSORS.items()
        }
        family._long_rope_factors = {
            setting: file.read(info.name).ravel().tolist()
            for setting, info in factor_tensors.items()
            if info and info.nbytes
        }
        return family

    @classmethod
    def complete(cls, config: HFConfig) -> HFConfig:
        config = super().complete(config)
        if config["rope_type"] in ("su", "yarn"):  # legacy names of "longrope"
            config["rope_type"] = "longrope"
        window_size = config["sliding_window"]
        context_length = config["max_position_embeddings"]
        if (
            type(window_size) is int
            and type(context_length) is int
            and window_size >= context_length
        ):
            config["sliding_window"] = None
        return config

    def derived_keys(self, config: HFConfig) -> Metadata:
        if config["rope_type"] != "longrope":
            return super().derived_keys(config)
        original_context_length = self.original_max_position_embeddings
        scaling_factor = get_positive_float(
            config, "factor", self.max_position_embeddings / original_context_length
        )
        default_magnitude = math.sqrt(
            1 + math.log(max(scaling_factor, 1), max(original_context_length, 2))
        )
        magnitude = get_positive_float(config, "attention_factor", default_magnitude)
        return super().derived_keys(config) | {"rope.scaling.attn_factor": magnitude}

    def to_config(self) -> HFConfig:
        config = super().to_config()
        config["rope_parameters"]["partial_rotary_factor"] = self.rotary_dim / self.head_dim
        if self._long_rope_factors:
            config["rope_parameters"] |= self._long_rope_factors | {
                "rope_type": "longrope",
                "factor": self.max_position_embeddings / self.original_max_position_embeddings,
                "attention_factor": self.rope_magnitude,
            }
        return config | {"sliding_window": self.sliding_window or None}
