"""DeepSeek V2, V3 and R1, Kimi K2 and GLM-4.7-Flash: shared-expert MoE with latent attention."""

import math
from typing import Any, Self

from quantlane.errors import FormatError
from quantlane.files import GGUFFile
from quantlane.models.config.fields import Metadata, factor, is_non_negative_number, optional_count
from quantlane.models.config.hf_config import HFConfig, get_int, make_config_error
from quantlane.models.families.glm4moe import SIGMOID_GATING, SOFTMAX_GATING, SharedExpertFamily
from quantlane.models.family import Family
from quantlane.models.layers import Sublayer
from quantlane.models.layers.latent_attention import LatentAttention, LatentAttentionConfig
from quantlane.models.rope import compute_yarn_mscale
from quantlane.models.weights.loader import WeightLoader
from quantlane.models.weights.tensor_mapping import Origin, RowSegments


def _map_kv_b_half(half_index: int) -> Origin:
    def select_rows(config: LatentAttentionConfig) -> RowSegments:
        segment_sizes = config.qk_nope_head_dim, config.v_head_dim
        return RowSegments(
            config.num_attention_heads, segment_sizes, (half_index,), is_transposed=half_index == 0
        )

    return Origin("self_attn.kv_b_proj", part=select_rows)


class DeepSeekV3(SharedExpertFamily, LatentAttentionConfig):
    architecture = "deepseek2"
    model_types = ("deepseek_v3",)
    config_defaults = SharedExpertFamily.config_defaults | {
        "vocab_size": 129280,
        "hidden_size": 7168,
        "intermediate_size": 18432,
        "num_hidden_layers": 61,
        "num_attention_heads": 128,
        "max_position_embeddings": 4096,
        "kv_lora_rank": 512,
        "q_lora_rank": 1536,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "moe_intermediate_size": 2048,
        "n_routed_experts": 256,
        "routed_scaling_factor": 2.5,
        "n_group": 8,
        "topk_group": 4,
        "first_k_dense_replace": 3,
    }
    del config_defaults["head_dim"]  # in transformers, it is only the rotary part of a head
    config_names = SharedExpertFamily.config_names | {
        "rotary_dim": "qk_rope_head_dim",
        "head_dim": "qk_nope_head_dim + qk_rope_head_dim",
    }
    config_supported = SharedExpertFamily.config_supported | {"rope_interleave": (True,)}
    non_portable_settings = ("attention_bias", "mlp_bias")
    layer_tensors = SharedExpertFamily.layer_tensors | {
        "attn_q": "self_attn.q_proj",
        "attn_q_a": Origin("self_attn.q_a_proj", bias="attention_bias"),
        "attn_q_a_norm": "self_attn.q_a_layernorm",
        "attn_q_b": "self_attn.q_b_proj",
        "attn_kv_a_mqa": Origin("self_attn.kv_a_proj_with_mqa", bias="attention_bias"),
        "attn_kv_a_norm": "self_attn.kv_a_layernorm",
        "attn_kv_b": "self_attn.kv_b_proj",
        "attn_k_b": _map_kv_b_half(0),
        "attn_v_b": _map_kv_b_half(1),
    }

    # With this key, the YaRN magnitude scales the whole attention score, not only its RoPE part.
    yarn_log_multiplier = factor("rope.scaling.yarn_log_multiplier", 0.0)
    raw_rope_magnitude = factor("rope.scaling.attn_factor", portable=False)
    # Early GLM-4.7-Flash files omit this key, and are identified by their vocabulary size.
    expert_gating_func = optional_count(
        "expert_gating_func",
        lambda self: SIGMOID_GATING if self.vocab_size == 154880 else SOFTMAX_GATING,
    )

    def attention(self, weights: WeightLoader) -> Sublayer:
        return LatentAttention(self, weights)

    @property
    def rope_magnitude(self) -> float:  # type: ignore[override]
        multiplier = 0.1 if self.yarn_log_multiplier else 0
        return self.raw_rope_magnitude / self._compute_yarn_mscale(multiplier)

    @property
    def attention_multiplier(self) -> float:  # type: ignore[override]
        return self._compute_yarn_mscale(self.yarn_log_multiplier) ** 2 / math.sqrt(self.head_dim)

    def _compute_yarn_mscale(self, multiplier: float) -> float:
        scaling_factor = max(self.rope_factor, 1) if self.rope_type == "yarn" else 1
        return 1 + multiplier * math.log(scaling_factor)

    def variant(self) -> type[Family]:
        return type(self) if self.scoring_func == "sigmoid" else DeepSeekV2

    def derived_keys(self, config: HFConfig) -> Metadata:
        nope_dim = get_int(config, "qk_nope_head_dim")
        mscale_all_dim = config.get("mscale_all_dim") or 0
        if not is_non_negative_number(mscale_all_dim) or (
            mscale_all_dim and config["rope_type"] == "linear"
        ):
            reason = "is not supported, expected a non-negative number, and 0 with linear RoPE"
            raise make_config_error("mscale_all_dim", mscale_all_dim, reason)
        self.metadata["attention.key_length_mla"] = nope_dim + self.rotary_dim
        metadata = super().derived_keys(config) | {
            "attention.head_count_kv": 1,
            "attention.key_length": self.kv_lora_rank + self.rotary_dim,
            "attention.value_length": self.kv_lora_rank,
            "attention.q_lora_rank": self.q_lora_rank,
            "rope.dimension_count": self.rotary_dim,
        }
        if mscale_all_dim and config["rope_type"] == "yarn":
            default_mscale = compute_yarn_mscale(metadata["rope.scaling.factor"])
            metadata["rope.scaling.attn_factor"] = round(
                metadata["rope.scaling.attn_factor"] * default_mscale, 9
            )
            metadata["rope.scaling.yarn_log_multiplier"] = 0.1 * mscale_all_dim
        return metadata

    @classmethod
    def _supports_partial_rotary(cls) -> bool:
        return True

    def to_config(self) -> HFConfig:
        config = super().to_config()
        if self.rope_type == "yarn":
            config["rope_parameters"]["mscale_all_dim"] = 10 * self.yarn_log_multiplier
        return config | {
            "num_key_value_heads": self.num_attention_heads,
            "q_lora_rank": self.q_lora_rank or None,
            "qk_nope_head_dim": self.qk_nope_head_dim,
        }


class DeepSeekV2(DeepSeekV3):
    model_types = ("deepseek_v2",)
    config_defaults = DeepSeekV3.config_defaults | {
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "max_position_embeddings": 2048,
        "vocab_size": 102400,
        "moe_intermediate_size": 1407,
        "n_routed_experts": 64,
        "n_shared_experts": 2,
        "num_experts_per_tok": None,
        "routed_scaling_factor": 1.0,
        "norm_topk_prob": False,
        "n_group": None,
        "topk_group": None,
        "first_k_dense_replace": 0,
        "mlp_bias": False,
    }
    config_supported = DeepSeekV3.config_supported | {
        "scoring_func": ("softmax",),
        "topk_method": ("greedy", "group_limited_greedy"),
        "norm_topk_prob": (False,),
    }

    @classmethod
    def complete(cls, config: HFConfig) -> HFConfig:
        is_grouped = config.get("topk_method") == "group_limited_greedy"
        return super().complete(config if is_grouped else config | {"n_group": 1, "topk_group": 1})

    def to_config(self) -> HFConfig:
        if self.norm_topk_prob:
            raise self.make_error(
                "expert_weights_norm", "is not supported by the transformers model"
            )
        return super().to_config() | {"topk_method": "group_limited_greedy"}


class Glm4MoeLite(DeepSeekV3):
    """GLM-4.7-Flash as Ollama writes it, with the latent sizes in the `_mla` keys."""

    architecture = "glm4moelite"

    @classmethod
    def from_file(cls, file: GGUFFile) -> Self:
        family = super().from_file(file)
        if family.head_dim == family.kv_lora_rank + family.rotary_dim:
            family.metadata |= {
                f"attention.{projection}_length_mla": 0 for projection in ("key", "value")
            }
        return family


class Glm47Flash(DeepSeekV3):
    model_types = ("glm4_moe_lite",)
    config_defaults = DeepSeekV3.config_defaults | {
        "vocab_size": 154880,
        "hidden_size": 2048,
        "intermediate_size": 10240,
        "num_hidden_layers": 47,
        "num_attention_heads": 20,
        "max_position_embeddings": 202752,
        "rms_norm_eps": 1e-5,
        "q_lora_rank": 768,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "moe_intermediate_size": 1536,
        "n_routed_experts": 64,
        "num_experts_per_tok": 4,
        "routed_scaling_factor": 1.8,
        "n_group": 1,
        "topk_group": 1,
    }

    @classmethod
    def complete(cls, config: HFConfig) -> HFConfig:
        layer_types: Any = config.get("mlp_layer_types") or ["dense"]
        dense_layer_count = layer_types.count("dense") if isinstance(layer_types, list) else None
        if dense_layer_count is None or any(
            layer_type != "sparse" for layer_type in layer_types[dense_layer_count:]
        ):
            raise FormatError(
                "config.json: mlp_layer_types must list 'dense' layers before 'sparse' layers, "
                f"got {layer_types!r:.80}"
            )
        return super().complete(config | {"first_k_dense_replace": dense_layer_count})
