"""Gemma 4. Full-attention layers have larger heads, with partial RoPE.

The large models reuse keys as values, and may run an MoE in parallel with the dense MLP.
The small models share KV caches between layers, and have per-layer embeddings.
"""

from typing import Self

from quantlane.errors import FormatError
from quantlane.files import GGUFFile
from quantlane.models.config.fields import Metadata, count, factor, optional_count
from quantlane.models.config.hf_config import HFConfig, get_section
from quantlane.models.decoder import Decoder
from quantlane.models.families.gemma3 import NORM_TENSORS, Gemma
from quantlane.models.family import ATTENTION_LAYER_TYPES, Family
from quantlane.models.layers import Attention, Layer, Norms, Residual, Sublayer
from quantlane.models.layers.feed_forward import ParallelDenseMoE
from quantlane.models.layers.per_layer_embedding import PerLayerEmbedding, PerLayerInput
from quantlane.models.layers.stateless import StatelessLayers
from quantlane.models.weights.loader import WeightLoader
from quantlane.models.weights.tensor_mapping import Origin

_DEFAULT_ROPE_PARAMETERS = {
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25},
    "sliding_attention": {"rope_type": "default"},
}


class Gemma4(Gemma):
    architecture = "gemma4"
    model_types = ("gemma4_text", "gemma4")
    config_defaults = Gemma.config_defaults | {
        "vocab_size": 262144,
        "num_hidden_layers": 30,
        "sliding_window": 512,
        "global_head_dim": 512,
        "hidden_size_per_layer_input": 256,
        "num_kv_shared_layers": 0,
        "num_experts": None,
    }
    config_names = {
        "head_dim": "global_head_dim",
        "sliding_head_dim": "head_dim",
        "num_experts_per_tok": "top_k_experts",
    }
    config_supported = Gemma.config_supported | {
        "rope_type": ("proportional",),
        "use_bidirectional_attention": ("vision",),
    }
    tensors = Family.tensors | {
        "per_layer_token_embd": "model.embed_tokens_per_layer",
        "per_layer_model_proj": "model.per_layer_model_projection",
        "per_layer_proj_norm": "model.per_layer_projection_norm",
    }
    layer_tensors = Family.layer_tensors | {
        **NORM_TENSORS,
        "layer_output_scale.weight": "layer_scalar",
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        "post_ffw_norm_1": "post_feedforward_layernorm_1",
        "post_ffw_norm_2": "post_feedforward_layernorm_2",
        "ffn_gate_inp": Origin("router.proj", quantize=False),
        "ffn_gate_inp.scale": "router.scale",
        "ffn_gate_exps.weight": Origin("experts.gate_up_proj", half_index=0),
        "ffn_up_exps.weight": Origin("experts.gate_up_proj", half_index=1),
        "ffn_down_exps.weight": "experts.down_proj",
        "ffn_down_exps.scale": "router.per_expert_scale",
    }
    checkpoint_names = {
        r"^(model\.)?(audio_tower|embed_audio|embed_vision|vision_embedder)\.": None,
        r"^(model\.)?(language_model\.)?(?=embed_tokens_per_layer|per_layer_)": "model.",
    }

    attention_multiplier = factor("attention.scale")
    sliding_window = count("attention.sliding_window")
    sliding_head_dim = count("attention.key_length_swa")
    sliding_v_head_dim = count("attention.value_length_swa", lambda self: self.sliding_head_dim)
    sliding_rotary_dim = count("rope.dimension_count_swa", lambda self: self.sliding_head_dim)
    num_kv_shared_layers = optional_count("attention.shared_kv_layers")
    hidden_size_per_layer_input = optional_count("embedding_length_per_layer_input")
    attention_k_eq_v = False  # inferred from a missing value projection

    def build_model(self, weights: WeightLoader) -> Decoder:
        layers = self.build_blocks(weights, self._kv_owner_layers)
        if kv_shared_layers := self.build_blocks(weights, self._kv_shared_layers):
            device = weights.placement.get_layer_device(self.layer_indices[-1])
            layers.append(StatelessLayers(kv_shared_layers, device))
        decoder = Decoder(self, weights, layers)
        if per_layer_input_size := self.hidden_size_per_layer_input:
            decoder.per_layer_embedding = PerLayerEmbedding(self, weights, per_layer_input_size)
        return decoder

    @property
    def max_split_layer(self) -> int:
        return min(
            (self.get_layer_config(i)._find_kv_source_layer() for i in self._kv_shared_layers),
            default=super().max_split_layer,
        )

    def block(self, weights: WeightLoader) -> list[Layer]:
        sublayers = [
            (self.attention(weights), self.attention_norms),
            (self.feed_forward(weights), self.feed_forward_norms),
        ]
        if per_layer_input_size := self.hidden_size_per_layer_input:
            sublayers.append(
                (PerLayerInput(self, weights, per_layer_input_size), Norms(output="post_norm"))
            )
        scale_name = "layer_output_scale.weight"
        scale = 1.0
        if weights.has_tensor(scale_name):
            scale = float(weights.read_tensor(scale_name, 1)[0])
        *leading_sublayers, last_sublayer = sublayers
        return [
            *(Residual(self, weights, *sublayer) for sublayer in leading_sublayers),
            Residual(self, weights, *last_sublayer, scale),
        ]

    def attention(self, weights: WeightLoader) -> Sublayer:
        is_kv_shared = self.layer in self._kv_shared_layers
        return Attention(
            self.get_sliding_config() if self.is_sliding else self,
            weights,
            use_qk_norm=True,
            use_value_norm=True,
            use_keys_as_values=self.attention_k_eq_v and not self.is_sliding,
            kv_source_layer=self._find_kv_source_layer() if is_kv_shared else None,
        )

    def feed_forward(self, weights: WeightLoader) -> Sublayer:
        if self.num_experts:
            return ParallelDenseMoE(self, weights)
        return super().feed_forward(weights)

    def get_sliding_config(self) -> Self:
        if self.sliding_head_dim % 8 or self.sliding_head_dim > 512:
            raise self.make_error("attention.key_length_swa", "must be a multiple of 8 up to 512")
        sliding_config = super().get_sliding_config()
        sliding_config.metadata["attention.key_length"] = self.sliding_head_dim
        sliding_config.metadata["attention.value_length"] = self.sliding_v_head_dim
        sliding_config.metadata["rope.dimension_count"] = self.sliding_rotary_dim
        return sliding_config

    @property
    def _kv_owner_layers(self) -> range:
        return range(len(self.layer_indices) - self.num_kv_shared_layers)

    @property
    def _kv_shared_layers(self) -> range:
        return self.layer_indices[len(self._kv_owner_layers) :]

    def _find_kv_source_layer(self) -> int:
        candidate_layers = [
            i
            for i in self._kv_owner_layers
            if self.get_layer_config(i).is_sliding == self.is_sliding
        ]
        if not candidate_layers:
            reason = f"leaves layer {self.layer} without a KV cache of the same attention type"
            raise self.make_error("attention.shared_kv_layers", reason)
        return candidate_layers[-1]

    @classmethod
    def from_file(cls, file: GGUFFile) -> Self:
        family = super().from_file(file)
        for layer_index in family.layer_indices[: len(file.tensors)]:
            if not family.get_layer_config(layer_index).is_sliding:
                value_tensor_names = {
                    f"blk.{layer_index}.attn_{projection}.weight" for projection in ("v", "qkv")
                }
                family.attention_k_eq_v = value_tensor_names.isdisjoint(file.tensors)
                break
        return family

    @classmethod
    def complete(cls, config: HFConfig) -> HFConfig:
        if not config.get("enable_moe_block"):
            config = config | dict.fromkeys(["num_experts", "top_k_experts"])
        if not config.get("attention_k_eq_v"):
            config = config | {"num_global_key_value_heads": None}
        # Published configs store the full-attention sizes once; transformers saves them per layer.
        if config.get("per_layer_config") is not None:
            per_layer_config = get_section(config, "per_layer_config")
            full_attention_config = get_section(per_layer_config, next(iter(per_layer_config), ""))
            default_head_dim = config.get("head_dim", 256)
            config = config | {
                "num_global_key_value_heads": full_attention_config.get("num_key_value_heads"),
                "global_head_dim": full_attention_config.get("head_dim", default_head_dim),
            }
        rope_parameters = config.get("rope_parameters") or _DEFAULT_ROPE_PARAMETERS
        config = super().complete(config | {"rope_parameters": rope_parameters})
        rotary_fraction = config.pop("partial_rotary_factor", 1)
        if config["rope_type"] == "default":  # llama.cpp requires the `rope_freqs` tensor
            return config | {"rope_type": "proportional"}
        return config | {"rotary_fraction": rotary_fraction}

    def derived_keys(self, config: HFConfig) -> Metadata:
        self.attention_k_eq_v = bool(config.get("attention_k_eq_v"))
        sliding_flags = self.parse_layer_flags(config, *ATTENTION_LAYER_TYPES)
        sliding_flags = sliding_flags or self.make_periodic_flags(6)
        sliding_flags[-1] = False  # transformers forces full attention in the last layer
        metadata = super().derived_keys(config) | {
            "attention.sliding_window_pattern": sliding_flags,
            "attention.value_length_swa": self.sliding_head_dim,
            "rope.dimension_count_swa": self.sliding_head_dim,
            "embedding_length_per_layer_input": self.hidden_size_per_layer_input,
        }
        if self.num_experts:
            metadata["expert_used_count"] = config.get("top_k_experts")
            metadata["expert_feed_forward_length"] = config.get("moe_intermediate_size")
        elif config.get("enable_moe_block"):
            raise FormatError("config.json: enable_moe_block is true, but num_experts is not set")
        if global_kv_head_count := config.get("num_global_key_value_heads"):
            sliding_kv_head_count = self.num_key_value_heads
            metadata["attention.head_count_kv"] = [
                sliding_kv_head_count if is_sliding else global_kv_head_count
                for is_sliding in sliding_flags
            ]
        if config.get("use_double_wide_mlp"):
            intermediate_size = self.intermediate_size
            kv_owner_layers = self._kv_owner_layers
            metadata["feed_forward_length"] = [
                intermediate_size if i in kv_owner_layers else 2 * intermediate_size
                for i in self.layer_indices
            ]
        return metadata

    def to_config(self) -> HFConfig:
        layer_configs = [self.get_layer_config(i) for i in self.layer_indices]
        sliding_config = next(
            (layer_config for layer_config in layer_configs if layer_config.is_sliding),
            layer_configs[0],
        )
        config = Gemma.to_config(sliding_config)
        config["rope_parameters"]["full_attention"]["rope_theta"] = config.pop("rope_theta")
        config["rope_parameters"]["sliding_attention"] = {
            "rope_type": "default",
            "rope_theta": config.pop("rope_local_base_freq"),
        }
        if self.num_experts:
            config["enable_moe_block"] = True
            config["top_k_experts"] = sliding_config.num_experts_per_tok
            config["moe_intermediate_size"] = sliding_config.moe_intermediate_size
        is_double_wide = layer_configs[-1].intermediate_size == 2 * sliding_config.intermediate_size
        return config | {
            "attention_k_eq_v": self.attention_k_eq_v,
            "use_double_wide_mlp": is_double_wide,
            "per_layer_config": {
                layer_config.layer: {
                    "head_dim": self.head_dim,
                    "num_key_value_heads": layer_config.num_key_value_heads,
                }
                for layer_config in layer_configs
                if not layer_config.is_sliding
            },
        }


class Gemma4Unified(Gemma4):
    """The 12B model, whose transformers config class has different defaults."""

    model_types = ("gemma4_unified_text", "gemma4_unified")
    config_defaults = Gemma4.config_defaults | {
        "max_position_embeddings": 262144,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
    }
