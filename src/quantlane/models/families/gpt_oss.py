"""gpt-oss: attention sinks, a sliding window in every other layer, and clamped SwiGLU experts."""

from typing import Self

from quantlane.errors import FormatError
from quantlane.files import GGUFFile
from quantlane.models.config.fields import Metadata, choice, count, flag, pattern
from quantlane.models.config.hf_config import HFConfig, get_section
from quantlane.models.family import ATTENTION_LAYER_TYPES, Family
from quantlane.models.layers import Attention, Norms, Sublayer
from quantlane.models.weights.loader import WeightLoader
from quantlane.models.weights.tensor_mapping import Origin

_DEFAULT_YARN_PARAMETERS = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}
_EXPERT_PROJECTIONS = {
    "gate": ("gate_up_proj", 0),
    "up": ("gate_up_proj", 1),
    "down": ("down_proj", None),
}


class GptOss(Family):
    architecture = "gpt-oss"
    model_types = ("gpt_oss",)
    config_defaults = Family.config_defaults | {
        "vocab_size": 201088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 36,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000.0,
        "sliding_window": 128,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "attention_bias": True,
    }
    config_names = {
        "num_experts": "num_local_experts",
        "moe_intermediate_size": "intermediate_size",
    }
    config_supported = Family.config_supported | {
        "attention_bias": (True,),
        "swiglu_alpha": (1.702,),
        "swiglu_limit": (7.0,),
    }
    layer_tensors = Family.layer_tensors | {
        "attn_sinks.weight": "self_attn.sinks",
        "post_attention_norm": "post_attention_layernorm",
        "ffn_gate_inp": Origin("mlp.router", bias=True, quantize=False),
        **{
            f"ffn_{projection}_exps.{parameter_type}": Origin(
                f"mlp.experts.{name}{suffix}",
                half_index=half_index,
                quantize=not suffix,
                is_interleaved=True,
            )
            for projection, (name, half_index) in _EXPERT_PROJECTIONS.items()
            for parameter_type, suffix in (("weight", ""), ("bias", "_bias"))
        },
    }

    neox = True
    activation = "clamped_swiglu"
    feed_forward_norms = Norms(input="post_attention_norm")
    sliding_window = count("attention.sliding_window")
    is_sliding = pattern("attention.sliding_window_pattern", 2)
    truncate = flag("rope.scaling.yarn_truncate", False)  # most files omit this key

    def attention(self, weights: WeightLoader) -> Sublayer:
        return Attention(self, weights, use_sinks=True)

    @classmethod
    def complete(cls, config: HFConfig) -> HFConfig:
        if get_section(config, "quantization_config").get("quant_method") == "mxfp4":
            config = config | {"quantization_config": None}
        if config.get("rope_parameters") is None:
            config = config | {"rope_parameters": _DEFAULT_YARN_PARAMETERS}
        return {"truncate": True} | super().complete(config)

    def derived_keys(self, config: HFConfig) -> Metadata:
        sliding_flags = self.parse_layer_flags(config, *ATTENTION_LAYER_TYPES)
        sliding_flags = sliding_flags or self.make_periodic_flags(2)
        return super().derived_keys(config) | {"attention.sliding_window_pattern": sliding_flags}

    def to_config(self) -> HFConfig:
        return super().to_config() | {"layer_types": self.get_attention_layer_types()}


class OllamaGptOss(GptOss):
    architecture = "gptoss"
    aliases = {"attn_output": "attn_out", "post_attention_norm": "ffn_norm"}

    rope_type = choice("rope.scaling.type", "yarn")

    @classmethod
    def from_file(cls, file: GGUFFile) -> Self:
        if (name := "blk.0.ffn_gate_up_exps.weight") in file.tensors:  # interleaves gate and up
            raise FormatError(
                f"tensor {name!r} has Ollama's legacy layout, which is not supported: pull the "
                "model again"
            )
        return super().from_file(file)
