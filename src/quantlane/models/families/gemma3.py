"""Gemma 3: sandwich norms, and mostly sliding-window layers, which have a separate RoPE base."""

import copy
from typing import Self

from quantlane.files import GGUFFile
from quantlane.models.config.fields import Metadata, count, factor, number, optional_count, pattern
from quantlane.models.config.hf_config import HFConfig, get_int, get_section, make_config_error
from quantlane.models.family import ATTENTION_LAYER_TYPES, Family
from quantlane.models.layers import Attention, Norms, Sublayer
from quantlane.models.weights.loader import WeightLoader
from quantlane.models.weights.tensor_mapping import PLUS_ONE, Origin

NORM_TENSORS = {
    "attn_norm": "input_layernorm",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}


def _infer_query_scalar(config: "Gemma3") -> int:
    """Infer `query_pre_attn_scalar`, which published files omit.

    The value is `head_dim`, or `hidden_size // num_attention_heads` for the 27B model.
    """
    is_27b = config.num_hidden_layers == 62
    return config.hidden_size // config.num_attention_heads if is_27b else config.head_dim


class Gemma(Family):
    """The base class of Gemma 3 and Gemma 4."""

    config_defaults = Family.config_defaults | {
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "sliding_window": 4096,
        "final_logit_softcapping": None,
        "attention_bias": False,
        "tie_word_embeddings": True,
    }
    config_supported = Family.config_supported | {
        "hidden_act": ("gelu_pytorch_tanh",),
        "hidden_activation": ("gelu_pytorch_tanh",),
        "attn_logit_softcapping": (),
    }
    non_portable_settings = ("attention_bias",)
    neutral_keys = Family.neutral_keys | {"hidden_activation": ("gelu_pytorch_tanh",)}

    neox = True
    allows_extra_tokens = True
    activation = "gelu_tanh"
    attention_norms = Norms(input="attn_norm", output="post_attention_norm")
    feed_forward_norms = Norms(input="ffn_norm", output="post_ffw_norm")
    rms_norm_eps = number("attention.layer_norm_rms_epsilon", 1e-6)
    rope_theta = factor("rope.freq_base", 1e6)
    rope_local_base_freq = factor("rope.freq_base_swa", 1e4)
    sliding_window = optional_count("attention.sliding_window")
    is_sliding = pattern("attention.sliding_window_pattern", 6)
    final_logit_softcapping = number("final_logit_softcapping", 0.0)

    @property
    def embedding_multiplier(self) -> float:  # type: ignore[override]
        return float(self.hidden_size**0.5)

    def get_sliding_config(self) -> Self:
        """Return the config of sliding-window layers: the local RoPE base, without scaling."""
        sliding_config = copy.copy(self)
        unscaled_metadata = {
            key: value for key, value in self.metadata.items() if not key.startswith("rope.scal")
        }
        sliding_config.metadata = unscaled_metadata | {"rope.freq_base": self.rope_local_base_freq}
        sliding_config.uses_rope_freqs = False
        return sliding_config

    @classmethod
    def complete(cls, config: HFConfig) -> HFConfig:
        rope_parameters = get_section(config, "rope_parameters")
        full_rope = get_section(rope_parameters, "full_attention")
        full_rope |= get_section(config, "rope_scaling")
        sliding_rope = get_section(rope_parameters, "sliding_attention")
        if (rope_type := sliding_rope.get("rope_type", "default")) != "default":
            raise make_config_error(
                "rope_type",
                rope_type,
                "is not supported in sliding-window layers, expected 'default'",
            )
        if "rope_theta" in sliding_rope:
            config = config | {"rope_local_base_freq": sliding_rope["rope_theta"]}
        return super().complete(config | {"rope_scaling": None, "rope_parameters": full_rope})

    def to_config(self) -> HFConfig:
        config = super().to_config()
        return config | {
            "rope_parameters": {"full_attention": config["rope_parameters"]},
            "layer_types": self.get_attention_layer_types(),
            "sliding_window": self.sliding_window or self.max_position_embeddings,
            "final_logit_softcapping": self.final_logit_softcapping or None,
        }


class Gemma3(Gemma):
    architecture = "gemma3"
    model_types = ("gemma3_text", "gemma3")
    config_defaults = Gemma.config_defaults | {"query_pre_attn_scalar": 256}
    config_supported = Gemma.config_supported | {"use_bidirectional_attention": (False,)}
    tensors = Family.tensors | {"output_norm": Origin("model.norm", transform=PLUS_ONE)}
    layer_tensors = Family.layer_tensors | {
        name: Origin(module, transform=PLUS_ONE) for name, module in NORM_TENSORS.items()
    }
    other_keys = {
        "rope.global.freq_base": "rope.freq_base",
        "rope.local.freq_base": "rope.freq_base_swa",
        "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
        "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
        "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
    }

    query_pre_attn_scalar = count(
        "attention.query_pre_attn_scalar", _infer_query_scalar, portable=False
    )

    @property
    def attention_multiplier(self) -> float:  # type: ignore[override]
        return float(self.query_pre_attn_scalar**-0.5)

    def attention(self, weights: WeightLoader) -> Sublayer:
        is_sliding = self.sliding_window and self.is_sliding
        layer_config = self.get_sliding_config() if is_sliding else self
        return Attention(layer_config, weights, use_qk_norm=True)

    @classmethod
    def from_file(cls, file: GGUFFile) -> Self:
        family = super().from_file(file)
        # Ollama omits the RoPE scaling factor of vision-language models.
        if "vision.block_count" in family.metadata:
            family.metadata.setdefault("rope.scaling.factor", 8.0)
        # Early Ollama files have this key, and Gemma 2's logit softcap, which does not apply.
        if "gemma3.rope.global.freq_base" in file.metadata:
            family.metadata.pop("final_logit_softcapping", None)
        return family

    def derived_keys(self, config: HFConfig) -> Metadata:
        sliding_flags = self.parse_layer_flags(config, *ATTENTION_LAYER_TYPES)
        sliding_flags = sliding_flags or self.make_periodic_flags(
            get_int(config, "sliding_window_pattern", 6)
        )
        return super().derived_keys(config) | {"attention.sliding_window_pattern": sliding_flags}
