"""The text model of Qwen3-VL. It is equivalent to Qwen 3, and loads as Qwen 3 in transformers."""

from typing import Self

from quantlane.models.config.hf_config import HFConfig
from quantlane.models.families.qwen import MultimodalRope, Qwen3, Qwen3Moe

_CONFIG_DEFAULTS = {"max_position_embeddings": 128000, "rope_theta": 5e5}


class Qwen3VL(MultimodalRope, Qwen3):
    architecture = "qwen3vl"
    model_types = ("qwen3_vl_text", "qwen3_vl")
    config_defaults = Qwen3.config_defaults | _CONFIG_DEFAULTS
    default_mrope_sections = (24, 20, 20)

    @classmethod
    def from_config(cls, config: HFConfig) -> Self:
        return super().from_config(config | {"use_sliding_window": False, "norm_topk_prob": True})


class Qwen3VLMoe(Qwen3VL, Qwen3Moe):
    architecture = "qwen3vlmoe"
    model_types = ("qwen3_vl_moe_text", "qwen3_vl_moe")
    config_defaults = Qwen3Moe.config_defaults | {
        **_CONFIG_DEFAULTS,
        "intermediate_size": 5632,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "moe_intermediate_size": 1408,
        "num_experts": 60,
        "num_experts_per_tok": 4,
        "tie_word_embeddings": True,
    }
