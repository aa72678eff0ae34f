"""SmolLM3: Llama without RoPE in every fourth layer."""

from quantlane.models.config.fields import Metadata, flag, optional_count, pattern
from quantlane.models.config.hf_config import HFConfig, get_int, make_config_error
from quantlane.models.families.llama import Llama
from quantlane.models.family import ATTENTION_LAYER_TYPES, Family

_NO_ROPE_INTERVAL = 4


class SmolLM3(Family):
    architecture = "smollm3"
    model_types = ("smollm3",)
    config_defaults = Llama.config_defaults | {
        "vocab_size": 128256,
        "hidden_size": 2048,
        "num_hidden_layers": 36,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    }
    config_names = {"uses_rope": "no_rope_layers"}
    non_portable_settings = ("attention_bias", "mlp_bias")

    uses_rope = pattern("attention.rope_pattern", _NO_ROPE_INTERVAL, portable=False)
    sliding_window = optional_count("attention.sliding_window", portable=False)
    is_sliding = flag("attention.sliding_window_pattern", None, per_layer=True)

    def derived_keys(self, config: HFConfig) -> Metadata:
        metadata = super().derived_keys(config)
        rope_flags = self._get_rope_flags(config)
        if rope_flags != self.make_periodic_flags(_NO_ROPE_INTERVAL):
            metadata["attention.rope_pattern"] = rope_flags
        default_sliding_flags = [
            bool(config.get("use_sliding_window")) and not uses_rope for uses_rope in rope_flags
        ]
        sliding_flags = self.parse_layer_flags(config, *ATTENTION_LAYER_TYPES)
        sliding_flags = sliding_flags or default_sliding_flags
        if any(sliding_flags):
            metadata["attention.sliding_window"] = config.get("sliding_window")
            metadata["attention.sliding_window_pattern"] = sliding_flags
        return metadata

    def _get_rope_flags(self, config: HFConfig) -> list[bool]:
        flags = config.get("no_rope_layers")  # despite the name, 1 for a layer with RoPE
        if flags is None:
            return self.make_periodic_flags(
                get_int(config, "no_rope_layer_interval", _NO_ROPE_INTERVAL)
            )
        if not isinstance(flags, list) or len(flags) < len(self.layer_indices):
            reason = f"must list one value for each of {len(self.layer_indices)} layers"
            raise make_config_error("no_rope_layers", flags, reason)
        return [bool(flags[layer_index]) for layer_index in self.layer_indices]

    def to_config(self) -> HFConfig:
        return super().to_config() | {
            "no_rope_layers": [
                int(self.get_layer_config(layer_index).uses_rope)
                for layer_index in self.layer_indices
            ],
            "use_sliding_window": self.sliding_window > 0,
            "sliding_window": self.sliding_window or None,
            "layer_types": self.get_attention_layer_types(),
        }
