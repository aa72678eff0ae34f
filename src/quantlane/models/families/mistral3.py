"""Ministral 3, Devstral 2 and Mistral Small 3: Llama with position-dependent query scaling."""

from typing import Self

from quantlane.files import GGUFFile
from quantlane.models.config.fields import Metadata, factor, number
from quantlane.models.config.hf_config import HFConfig
from quantlane.models.families.llama import Mistral
from quantlane.models.family import Family
from quantlane.models.rope import compute_yarn_mscale

_DEFAULT_YARN_PARAMETERS = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


class Mistral3(Family):
    architecture = "mistral3"
    model_types = ("ministral3",)
    config_defaults = Mistral.config_defaults | {
        "vocab_size": 131072,
        "num_hidden_layers": 34,
        "head_dim": 128,
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
    }
    other_keys = {
        "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
        "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
        "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
        "rope.scaling_beta": "attention.temperature_scale",
    }
    neutral_keys = Family.neutral_keys | {"rope.scaling.mscale": (0, 1)}
    ignored_keys = Family.ignored_keys | {"image_token_index", "spatial_merge_size"}

    sliding_window = Mistral.sliding_window
    beta_fast = factor("rope.scaling.yarn_beta_fast", 32.0)
    beta_slow = factor("rope.scaling.yarn_beta_slow", 1.0)
    llama_4_scaling_beta = number("attention.temperature_scale", 0.0)
    yarn_log_multiplier = number("rope.scaling.yarn_log_multiplier", 0.0)
    raw_rope_magnitude = Family.rope_magnitude

    @property
    def rope_magnitude(self) -> float:  # type: ignore[override]
        mscale = self.yarn_log_multiplier if self.rope_type == "yarn" else 0
        return self.raw_rope_magnitude / compute_yarn_mscale(self.rope_factor, mscale)

    @classmethod
    def from_file(cls, file: GGUFFile) -> Self:
        family = super().from_file(file)
        # Ollama writes these values for "none".
        if family.metadata.get("rope.scaling.type") in ("", "default"):
            family.metadata["rope.scaling.type"] = "none"
        return family

    @classmethod
    def complete(cls, config: HFConfig) -> HFConfig:
        rope_parameters = config.get("rope_parameters") or _DEFAULT_YARN_PARAMETERS
        return super().complete(config | {"rope_parameters": rope_parameters})

    def derived_keys(self, config: HFConfig) -> Metadata:
        return {
            "attention.temperature_scale": config.get("llama_4_scaling_beta"),
            "rope.scaling.original_context_length": config.get("original_max_position_embeddings"),
        } | super().derived_keys(config)

    def to_config(self) -> HFConfig:
        config = super().to_config()
        config["rope_parameters"] |= {
            "llama_4_scaling_beta": self.llama_4_scaling_beta,
            "original_max_position_embeddings": self.original_max_position_embeddings,
            "rope_theta": self.rope_theta,
        }
        return config | {"sliding_window": self.sliding_window or None}
