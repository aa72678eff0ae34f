"""Llama 2 and 3, SmolLM2, Mistral and Mixtral, which share the GGUF architecture `llama`."""

from quantlane.models.config.fields import Metadata, count, flag, optional_count
from quantlane.models.config.hf_config import HFConfig
from quantlane.models.family import ATTENTION_LAYER_TYPES, Family


class Llama(Family):
    architecture = "llama"
    model_types = ("llama",)
    config_defaults = Family.config_defaults | {"attention_bias": False, "mlp_bias": False}
    config_supported = Family.config_supported | {
        "rope_type": ("default", "linear", "yarn", "llama3")
    }

    sliding_window = optional_count("attention.sliding_window", portable=False)
    is_sliding = flag("attention.sliding_window_pattern", True, per_layer=True)
    # Ollama's `rope.dimension_count` ignores a custom head size, stored in `attention.head_dim`.
    raw_rotary_dim = Family.rotary_dim
    rotary_dim = count("attention.head_dim", lambda self: self.raw_rotary_dim)

    def variant(self) -> type[Family]:
        if not all(self.get_layer_config(i).is_sliding for i in self.layer_indices):
            return Ministral
        if self.num_experts:
            return Mixtral
        # transformers' Llama has no sliding window, and its head count must divide `hidden_size`.
        head_remainder = self.hidden_size % self.num_attention_heads
        return Mistral if self.sliding_window or head_remainder else Llama


class Mistral(Llama):
    model_types = ("mistral",)
    config_defaults = Family.config_defaults | {
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    }

    def derived_keys(self, config: HFConfig) -> Metadata:
        sliding_flags = None
        if not self.num_experts:
            sliding_flags = self.parse_layer_flags(config, *ATTENTION_LAYER_TYPES)
        return super().derived_keys(config) | {"attention.sliding_window_pattern": sliding_flags}

    def to_config(self) -> HFConfig:
        return super().to_config() | {"sliding_window": self.sliding_window or None}


class Ministral(Mistral):
    """The model type that transformers uses for a Mistral config with `layer_types`."""

    model_types = ("ministral",)

    def to_config(self) -> HFConfig:
        return super().to_config() | {"layer_types": self.get_attention_layer_types()}


class Mixtral(Mistral):
    model_types = ("mixtral",)
    config_defaults = Mistral.config_defaults | {
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "sliding_window": None,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    }
    config_names = {
        "num_experts": "num_local_experts",
        "moe_intermediate_size": "intermediate_size",
    }
    checkpoint_names = {
        r"\.block_sparse_moe\.": ".mlp.",
        r"\.w1\.": ".gate_proj.",
        r"\.w2\.": ".down_proj.",
        r"\.w3\.": ".up_proj.",
    }
