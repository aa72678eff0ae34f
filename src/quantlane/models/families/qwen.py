"""Qwen 2, and Qwen 3, which adds QK norm and has MoE variants."""

from typing import ClassVar, Self

from quantlane.files import GGUFFile
from quantlane.models.config.fields import Metadata, MetadataField, flag, optional_count
from quantlane.models.config.hf_config import HFConfig, make_config_error
from quantlane.models.decoder import Decoder
from quantlane.models.encoder import PoolingFamily
from quantlane.models.family import ATTENTION_LAYER_TYPES, Family
from quantlane.models.layers import Attention, Sublayer
from quantlane.models.weights.loader import WeightLoader
from quantlane.models.weights.tensor_mapping import Origin


def _is_int_list(values: object) -> bool:
    return isinstance(values, list) and all(type(value) is int for value in values)


class MultimodalRope(Family):
    """M-RoPE: sections of a head rotate by time, height and width, which are equal for text."""

    default_mrope_sections: ClassVar[tuple[int, int, int]]
    mrope_section = MetadataField(
        "rope.dimension_sections", [], _is_int_list, "must be a list of integers"
    )

    def build_model(self, weights: WeightLoader) -> Decoder:
        if any(self.mrope_section[3:]):
            raise self.make_error(
                "rope.dimension_sections", "is not supported, expected at most 3 nonzero sections"
            )
        return super().build_model(weights)

    def derived_keys(self, config: HFConfig) -> Metadata:
        sections = config.get("mrope_section", list(self.default_mrope_sections))
        padded_sections = [*sections, 0, 0, 0, 0][:4] if _is_int_list(sections) else sections
        return super().derived_keys(config) | {"rope.dimension_sections": padded_sections}


class Qwen2(Family):
    architecture = "qwen2"
    model_types: ClassVar[tuple[str, ...]] = ("qwen2",)
    config_defaults = Family.config_defaults | {
        "vocab_size": 151936,
        "intermediate_size": 22016,
        "num_key_value_heads": 32,
        "max_position_embeddings": 32768,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "max_window_layers": 28,
    }
    layer_tensors = Family.layer_tensors | {
        f"attn_{projection}": Origin(f"self_attn.{projection}_proj", bias=True)
        for projection in "qkv"
    }

    neox = True
    sliding_window = optional_count("attention.sliding_window", portable=False)
    is_sliding = flag("attention.sliding_window_pattern", None, per_layer=True)

    @classmethod
    def from_config(cls, config: HFConfig) -> Self:
        overrides = {} if config["use_sliding_window"] else {"sliding_window": None}
        return super().from_config(config | overrides)

    def derived_keys(self, config: HFConfig) -> Metadata:
        sliding_flags = self.get_sliding_flags(config) if self.sliding_window else None
        return super().derived_keys(config) | {"attention.sliding_window_pattern": sliding_flags}

    def get_sliding_flags(self, config: HFConfig) -> list[bool]:
        if type(first_sliding_layer := config["max_window_layers"]) is not int:
            raise make_config_error("max_window_layers", first_sliding_layer, "must be an integer")
        return self.parse_layer_flags(config, *ATTENTION_LAYER_TYPES) or [
            layer_index >= first_sliding_layer for layer_index in self.layer_indices
        ]

    def to_config(self) -> HFConfig:
        return super().to_config() | {
            "use_sliding_window": self.sliding_window > 0,
            "layer_types": self.get_attention_layer_types(),
        }


class Qwen3(Qwen2, PoolingFamily):
    architecture = "qwen3"
    model_types: ClassVar[tuple[str, ...]] = ("qwen3",)
    config_defaults = Qwen2.config_defaults | {"head_dim": 128, "attention_bias": False}
    non_portable_settings = ("attention_bias",)
    portable_dense_tensors = ("dense_2.weight", "dense_2.bias")
    tensors = Family.tensors | {"cls.output": Origin("score", quantize=False)}
    layer_tensors = Family.layer_tensors | {
        "attn_q_norm": "self_attn.q_norm",
        "attn_k_norm": "self_attn.k_norm",
    }

    def attention(self, weights: WeightLoader) -> Sublayer:
        return Attention(self, weights, use_qk_norm=True)

    def variant(self) -> type[Family]:
        return Qwen3Moe if self.num_experts else Qwen3


class Qwen3Moe(Qwen3):
    architecture = "qwen3moe"
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_moe",)
    config_defaults = Qwen3.config_defaults | {
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
        "num_key_value_heads": 4,
        "head_dim": None,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": False,
    }
    config_names = {"intermediate_size": "moe_intermediate_size"}
    config_supported = Qwen3.config_supported | {
        "decoder_sparse_step": (1,),
        "mlp_only_layers": ([],),
    }

    ollama_norm_topk_prob = flag("norm_top_k_prob", True)
    norm_topk_prob = flag(
        "expert_weights_norm", lambda self: self.ollama_norm_topk_prob, portable=False
    )

    @classmethod
    def from_file(cls, file: GGUFFile) -> Self:
        family = super().from_file(file)
        # Ollama omits `expert_feed_forward_length`, so infer it from a tensor shape.
        down_info = file.tensors.get("blk.0.ffn_down_exps.weight")
        has_per_layer_sizes = isinstance(family.metadata.get("feed_forward_length"), list)
        if down_info and down_info.shape and not has_per_layer_sizes:
            family.metadata.setdefault("expert_feed_forward_length", down_info.shape[-1])
        return family

    def get_sliding_flags(self, config: HFConfig) -> list[bool]:
        return [True] * self.num_hidden_layers

    def to_config(self) -> HFConfig:
        config = super().to_config()
        if len(set(config.pop("layer_types"))) > 1:
            raise self.make_error(
                "attention.sliding_window_pattern", "must be equal for all layers in transformers"
            )
        return config | {
            "use_sliding_window": self.get_attention_layer_types()[0] == "sliding_attention"
        }
