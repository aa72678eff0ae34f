"""The base class of model architectures, which declares metadata keys, tensor names and layers.

The runner, the converter and the transformers integration all use the same class. This module also
exports the field constructors, `Norms` and `Origin`, with which a subclass is declared.
"""

import re
from typing import Any, ClassVar, Self

import numpy as np

from quantlane.errors import FormatError
from quantlane.files import GGUFFile
from quantlane.models import rope
from quantlane.models.config.fields import (
    Metadata,
    choice,
    count,
    factor,
    flag,
    number,
    optional_count,
    pattern,
)
from quantlane.models.config.hf_config import HFConfig, make_config_error
from quantlane.models.config.model_config import ModelConfig
from quantlane.models.decoder import Decoder
from quantlane.models.layers import (
    Attention,
    FeedForward,
    Layer,
    MixtureOfExperts,
    Norms,
    Residual,
    Sublayer,
)
from quantlane.models.layers.mtp import MTPHead
from quantlane.models.weights.loader import WeightLoader
from quantlane.models.weights.tensor_mapping import (
    MappedTensor,
    Origin,
    TensorMap,
    map_expert_tensors,
    permute_rope_rows,
)

__all__ = [
    "ATTENTION_LAYER_TYPES",
    "Family",
    "Norms",
    "Origin",
    "choice",
    "count",
    "factor",
    "flag",
    "number",
    "optional_count",
    "pattern",
]

ATTENTION_LAYER_TYPES = ("full_attention", "sliding_attention")


class Family(ModelConfig):
    """A standard decoder-only transformer. Subclasses override what differs in an architecture."""

    architecture: ClassVar[str]  # GGUF's `general.architecture`
    model_types: ClassVar[tuple[str, ...]] = ()  # in config.json; the first is the text model

    # The settings of the transformers config class, with its defaults. A setting maps to the field
    # of the same name, or to the field for which `config_names` gives that name.
    config_defaults: ClassVar[HFConfig] = {
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": None,
        "head_dim": None,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e4,
        "tie_word_embeddings": False,
    }
    config_names: ClassVar[dict[str, str]] = {}
    # The supported values of settings. Any other value raises FormatError.
    config_supported: ClassVar[dict[str, tuple[object, ...]]] = {
        "quantization_config": (),
        "hidden_act": ("silu", "swish"),
        "rope_type": ("default", "linear", "yarn"),
    }
    # llama.cpp cannot load a file that was converted with one of these settings enabled.
    non_portable_settings: ClassVar[tuple[str, ...]] = ()

    # Maps GGUF names to transformers names. An entry without `.weight` covers weight and bias.
    tensors: ClassVar[TensorMap] = {
        "token_embd": "model.embed_tokens",
        "output_norm": "model.norm",
        "output": "lm_head",
    }
    layer_prefix = "model.layers.{}."
    layer_tensors: ClassVar[TensorMap] = {
        "attn_norm": "input_layernorm",
        "attn_q": Origin("self_attn.q_proj", rows=permute_rope_rows, bias="attention_bias"),
        "attn_k": Origin("self_attn.k_proj", rows=permute_rope_rows, bias="attention_bias"),
        "attn_v": Origin("self_attn.v_proj", bias="attention_bias"),
        "attn_output": Origin("self_attn.o_proj", bias="attention_bias"),
        "ffn_norm": "post_attention_layernorm",
        "ffn_gate": Origin("mlp.gate_proj", bias="mlp_bias"),
        "ffn_up": Origin("mlp.up_proj", bias="mlp_bias"),
        "ffn_down": Origin("mlp.down_proj", bias="mlp_bias"),
        **map_expert_tensors("mlp", router="gate"),
    }
    # Regex substitutions from checkpoint names to transformers names. None drops the tensor.
    checkpoint_names: ClassVar[dict[str, str | None]] = {}

    other_keys: ClassVar[dict[str, str]] = {}  # maps Ollama's metadata keys to llama.cpp's

    attention_norms = Norms(input="attn_norm")
    feed_forward_norms = Norms(input="ffn_norm")

    def build_model(self, weights: WeightLoader) -> Decoder:
        return Decoder(self, weights, self.build_blocks(weights, self.layer_indices))

    def build_blocks(self, weights: WeightLoader, layer_indices: range) -> list[Layer]:
        return [
            layer
            for i in layer_indices
            for layer in self.get_layer_config(i).block(weights.with_prefix(f"blk.{i}."))
        ]

    @property
    def max_split_layer(self) -> int:
        """The largest layer index at which the model may be split between devices."""
        return len(self.layer_indices) - 1

    def build_mtp_head(self, weights: WeightLoader) -> MTPHead:
        """Build the MTP head from the first MTP layer. Any further MTP layers are unused."""
        layer_config = self.get_layer_config(len(self.layer_indices))
        weights = weights.with_prefix(f"blk.{layer_config.layer}.")
        if "nextn.eh_proj" not in self.layer_tensors:
            raise FormatError(
                f'draft="mtp" is not supported for {self.key_prefix[:-1]}: try "ngram"'
            )
        if not self.mtp_layer_count or not weights.has_tensor("nextn.eh_proj.weight"):
            raise FormatError('draft="mtp" requires MTP layers, but the file has none: try "ngram"')
        return MTPHead(layer_config, weights, layer_config.block(weights))

    def block(self, weights: WeightLoader) -> list[Layer]:
        """Build transformer block `self.layer`. Per-layer fields return that block's values."""
        return [
            Residual(self, weights, self.attention(weights), self.attention_norms),
            Residual(self, weights, self.feed_forward(weights), self.feed_forward_norms),
        ]

    def attention(self, weights: WeightLoader) -> Sublayer:
        return Attention(self, weights)

    def feed_forward(self, weights: WeightLoader) -> Sublayer:
        if self.num_experts:
            return MixtureOfExperts(self, weights)
        return FeedForward(self, weights, self.intermediate_size)

    def variant(self) -> type["Family"]:
        """Return the subclass whose transformers model can represent this file."""
        return type(self)

    def get_constants(self) -> dict[str, Any]:
        """Return integer metadata values, keyed by transformers buffer or attribute path."""
        return {}

    @classmethod
    def from_file(cls, file: GGUFFile) -> Self:
        family = cls(file.metadata)
        for alias, canonical_name in cls.other_keys.items():
            if alias in family.metadata:
                family.metadata.setdefault(canonical_name, family.metadata.pop(alias))
        return family

    @classmethod
    def get_checkpoint_renames(cls, config: HFConfig) -> dict[str, str | None]:
        """Return `checkpoint_names`. Override this if the renames depend on `config`."""
        return cls.checkpoint_names

    @classmethod
    def complete(cls, config: HFConfig) -> HFConfig:
        """Return `config` with defaults filled in and the RoPE settings flattened."""
        return rope.flatten_rope_config(cls.config_defaults | config)

    @classmethod
    def from_config(cls, config: HFConfig) -> Self:
        """Build the GGUF metadata from `config`, which `complete` has already processed."""
        supported_settings = dict(cls.config_supported)
        if not cls._supports_partial_rotary():
            supported_settings["partial_rotary_factor"] = (1,)
        for name, supported_values in supported_settings.items():
            if config.get(name) is not None and config[name] not in supported_values:
                expected_values = " or ".join(map(repr, supported_values)) or "null"
                reason = f"is not supported, expected {expected_values}"
                raise make_config_error(name, config[name], reason)
        family = cls({"general.architecture": cls.architecture})
        fields = cls.get_fields()
        family.config_names_by_key = {
            field.name: cls._get_config_name(attribute) for attribute, field in fields.items()
        }
        for attribute, name in cls._get_config_attributes().items():
            if config[name] is not None:
                family.metadata[fields[attribute].name] = config[name]
                if getattr(family, attribute) != config[name]:  # a zero, which means unset in GGUF
                    raise family.make_error(
                        fields[attribute].name, "is not supported, expected a nonzero value"
                    )
        derived_metadata = family.derived_keys(config)
        family.metadata |= {
            name: value for name, value in derived_metadata.items() if value is not None
        }
        return family

    def derived_keys(self, config: HFConfig) -> Metadata:
        """Return the metadata that is computed from `config`, rather than only renamed."""
        return rope.derive_rope_metadata(self, config) | {
            "attention.head_count_kv": self.num_key_value_heads,
            "attention.key_length": self.head_dim,
            "attention.value_length": self.head_dim,
        }

    def parse_layer_flags(
        self, config: HFConfig, false_type: str, true_type: str
    ) -> list[bool] | None:
        """Return whether each entry of `layer_types` is `true_type`, or None if it is absent."""
        layer_types = config.get("layer_types")
        if layer_types is None:
            return None
        if not isinstance(layer_types, list) or len(layer_types) != self.num_hidden_layers:
            expected = f"must list one value for each of {self.num_hidden_layers} layers"
            raise make_config_error("layer_types", layer_types, expected)
        if unknown_types := [
            layer_type for layer_type in layer_types if layer_type not in (false_type, true_type)
        ]:
            raise FormatError(
                f"config.json: {unknown_types[0]!r:.80} in layer_types is not supported, "
                f"expected {false_type!r} or {true_type!r}"
            )
        return [layer_type == true_type for layer_type in layer_types]

    def make_periodic_flags(self, period: int) -> list[bool]:
        """Return a flag for each layer, which is False in every `period`-th layer."""
        return [(layer_index + 1) % period != 0 for layer_index in self.layer_indices]

    def get_attention_layer_types(self) -> list[str]:
        layer_configs = map(self.get_layer_config, self.layer_indices)
        return [
            ATTENTION_LAYER_TYPES[bool(layer_config.sliding_window and layer_config.is_sliding)]
            for layer_config in layer_configs
        ]

    def to_config(self) -> HFConfig:
        if not self.model_types:
            raise FormatError(
                f"transformers has no model class for architecture {self.key_prefix[:-1]}"
            )
        config_names = self._get_config_attributes()
        for attribute in "num_experts", "attention_multiplier":
            field = self.get_fields().get(attribute)
            if (
                field
                and attribute not in config_names
                and getattr(self, attribute) != field.get_default(self)
            ):
                raise self.make_error(field.name, "is not supported by the transformers model")
        if self.rotary_dim != self.head_dim and not self._supports_partial_rotary():
            raise self.make_error(
                "rope.dimension_count", f"must equal head_dim = {self.head_dim} in transformers"
            )
        # If several attributes map to one setting, the last declared attribute is used.
        attributes = {name: attribute for attribute, name in config_names.items()}
        return {name: getattr(self, attribute) for name, attribute in attributes.items()} | {
            "model_type": self.model_types[0],
            "num_hidden_layers": len(self.layer_indices),
            "rope_parameters": rope.build_rope_parameters(self),
        }

    def get_origin(self, name: str) -> Origin | None:
        """Return the `Origin` of the GGUF tensor `name`, with its full parameter name."""
        tensor_map = self.tensors
        prefix = ""
        if layer_match := re.fullmatch(r"blk\.(\d+)\.(.*)", name):
            tensor_map = self.layer_tensors
            prefix = self.layer_prefix.format(layer_match[1])
            name = layer_match[2]
        stem, separator, suffix = (name, "", "") if name in tensor_map else name.rpartition(".")
        if stem not in tensor_map or suffix not in ("", "weight", "bias"):
            return None
        entry = tensor_map[stem]
        origin = Origin(entry) if isinstance(entry, str) else entry
        return origin._replace(
            name=prefix + origin.name + separator + suffix, bias=not suffix or origin.bias
        )

    def map_tensor(self, name: str, shape: tuple[int, ...]) -> MappedTensor:
        if (origin := self.get_origin(name)) is None:
            raise FormatError(f"the tensor map of {type(self).__name__} has no entry for {name!r}")
        row_permutation = origin.rows(self, np.arange(shape[0])) if origin.rows else None
        column_permutation = origin.columns(self, np.arange(shape[-1])) if origin.columns else None
        return origin.to_mapped_tensor(self, name, shape)._replace(
            row_permutation=row_permutation, column_permutation=column_permutation
        )

    @classmethod
    def _supports_partial_rotary(cls) -> bool:
        return "partial_rotary_factor" in cls.config_defaults

    @classmethod
    def _get_config_name(cls, attribute: str) -> str:
        return cls.config_names.get(attribute, attribute)

    @classmethod
    def _get_config_attributes(cls) -> dict[str, str]:
        """Return the config.json name of each attribute that corresponds to a setting."""
        config_names = {
            attribute: cls._get_config_name(attribute) for attribute in cls.get_fields()
        }
        return {
            attribute: name
            for attribute, name in config_names.items()
            if name in cls.config_defaults
        }
