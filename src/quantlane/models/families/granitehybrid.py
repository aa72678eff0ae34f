"""Granite 4: Mamba-2 in layers without KV heads, and a shared MLP with optional routed experts."""

from quantlane.models.config.fields import Metadata, flag, optional_count
from quantlane.models.config.hf_config import HFConfig
from quantlane.models.families.granite import GraniteMoe
from quantlane.models.family import Family
from quantlane.models.layers import Sublayer
from quantlane.models.layers.mamba import (
    UNBOUNDED_TIME_STEP_LIMITS,
    Mamba,
    MambaConfig,
    map_mamba_tensors,
)
from quantlane.models.weights.loader import WeightLoader
from quantlane.models.weights.tensor_mapping import Origin, RowSegments, TensorMap

_LAYER_TYPES = ("full_attention", "linear_attention")


def _map_shared_mlp_tensors(suffix: str, size_attribute: str) -> TensorMap:
    def map_half(half_index: int) -> Origin:
        return Origin(
            "shared_mlp.input_linear",
            part=lambda config: RowSegments(
                1, (getattr(config, size_attribute),) * 2, (half_index,)
            ),
        )

    origins: TensorMap = {
        "gate": map_half(0),
        "up": map_half(1),
        "down": "shared_mlp.output_linear",
    }
    return {f"ffn_{projection}{suffix}": origin for projection, origin in origins.items()}


class GraniteHybrid(GraniteMoe, MambaConfig):
    architecture = "granitehybrid"
    model_types = ("granitemoehybrid",)
    config_defaults = GraniteMoe.config_defaults | {
        "shared_intermediate_size": 1024,
        "mamba_n_heads": 128,
        "mamba_n_groups": 1,
        "mamba_d_state": 256,
        "mamba_d_conv": 4,
        "mamba_conv_bias": True,
        "mamba_proj_bias": False,
    }
    config_names = GraniteMoe.config_names | {
        "shared_expert_intermediate_size": "shared_intermediate_size"
    }
    config_supported = GraniteMoe.config_supported | {
        "mamba_expand": (2,),  # as in llama.cpp
        "time_step_limit": UNBOUNDED_TIME_STEP_LIMITS,
    }
    non_portable_settings = ("mamba_proj_bias",)
    layer_tensors = (
        GraniteMoe.layer_tensors
        | map_mamba_tensors("mamba", "mamba_proj_bias", "mamba_conv_bias")
        | _map_shared_mlp_tensors("", "intermediate_size")
        | _map_shared_mlp_tensors("_shexp", "shared_expert_intermediate_size")
    )
    checkpoint_names = {
        f"(?<=_moe){pattern}": replacement
        for pattern, replacement in GraniteMoe.checkpoint_names.items()
    }

    uses_rope = flag("rope.scaling.finetuned", True)
    num_experts_per_tok = optional_count("expert_used_count")

    def attention(self, weights: WeightLoader) -> Sublayer:
        if self.is_zero_for_layer("attention.head_count_kv"):
            return Mamba(self, weights)
        return super().attention(weights)

    def variant(self) -> type[Family]:
        return GraniteHybrid

    @classmethod
    def complete(cls, config: HFConfig) -> HFConfig:
        config = super().complete(config)
        if isinstance(layer_types := config.get("layer_types"), list):
            legacy_names = {"attention": _LAYER_TYPES[0], "mamba": _LAYER_TYPES[1]}
            config["layer_types"] = [
                legacy_names.get(str(layer_type), layer_type) for layer_type in layer_types
            ]
        if not config["num_local_experts"]:
            shared_size = config["shared_intermediate_size"]
            config |= {"intermediate_size": shared_size, "num_experts_per_tok": 0}
        return config

    def derived_keys(self, config: HFConfig) -> Metadata:
        recurrent_flags = self.parse_layer_flags(config, *_LAYER_TYPES)
        recurrent_flags = recurrent_flags or [True] * self.num_hidden_layers
        return super().derived_keys(config) | {
            "attention.head_count_kv": [
                0 if is_recurrent else self.num_key_value_heads for is_recurrent in recurrent_flags
            ],
            "rope.scaling.finetuned": config.get("position_embedding_type") == "rope",
            "ssm.inner_size": 2 * self.hidden_size,
        }

    def to_config(self) -> HFConfig:
        if self.mamba_d_inner != 2 * self.hidden_size:
            reason = f"must equal 2 * hidden_size = {2 * self.hidden_size} in transformers"
            raise self.make_error("ssm.inner_size", reason)
        recurrent_flags = [
            self.get_layer_config(layer_index).is_zero_for_layer("attention.head_count_kv")
            for layer_index in self.layer_indices
        ]
        config = super().to_config()
        if not self.num_experts:
            config["shared_intermediate_size"] = self.intermediate_size
        return config | {
            "layer_types": [_LAYER_TYPES[is_recurrent] for is_recurrent in recurrent_flags],
            "position_embedding_type": "rope" if self.uses_rope else "nope",
        }
