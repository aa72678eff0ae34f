"""Derives a checkpoint's GGUF metadata and tensors by building its model without loading weights.

The layers are the only definition of tensor shapes, so every converted model is loadable.
"""

import warnings
from pathlib import Path
from typing import cast

import numpy as np

from quantlane.errors import FormatError
from quantlane.files import GGUFFile, TensorInfo
from quantlane.files.hub import SafetensorsHeaders
from quantlane.models.config.fields import Metadata
from quantlane.models.config.hf_config import HFConfig, get_int, get_section
from quantlane.models.encoder import PoolingFamily
from quantlane.models.families import MODEL_TYPES, find_family_by_marker
from quantlane.models.family import Family
from quantlane.models.layers.pooler import POOLING_TYPE_RANK
from quantlane.models.rope import get_rope_tensor_factories
from quantlane.models.weights.loader import WeightLoader
from quantlane.models.weights.placement import Placement
from quantlane.models.weights.tensor_mapping import MappedTensor
from quantlane.quantizing.convert.checkpoint import Checkpoint
from quantlane.quantizing.convert.json_files import read_json
from quantlane.quantizing.convert.pooling import PoolingConverter

# For vision-language models that accept any text model: default text model_type, config defaults.
_VISION_LANGUAGE_MODELS = {"mistral3": ("mistral", {"tie_word_embeddings": True})}
_MAX_MTP_LAYERS = 4


class ConversionPlan:
    """The output tensors: `tensors` come from the checkpoint, `computed_tensors` are derived."""

    def __init__(self, model_directory: Path, headers: SafetensorsHeaders | None = None) -> None:
        family_class, self.config = _resolve_text_model(read_json(model_directory / "config.json"))
        self.checkpoint = Checkpoint(
            model_directory, family_class.get_checkpoint_renames(self.config), headers
        )
        # Validate the layer count first, because the family allocates lists of that length.
        layer_count = get_int(self.config, "num_hidden_layers")
        self.checkpoint.require_modules(map(family_class.layer_prefix.format, range(layer_count)))
        self.family = family = family_class.from_config(self.config)
        self.tensors: dict[str, MappedTensor] = {}
        self.tensor_factories = get_rope_tensor_factories(family, self.config)
        self._has_tied_embeddings = self.config["tie_word_embeddings"]
        self.tokenizer_metadata: Metadata = {}
        if isinstance(family, PoolingFamily):
            pooling_converter = PoolingConverter(
                model_directory, self.config, family, self.checkpoint
            )
            self.tensor_factories = self.tensor_factories | pooling_converter.tensor_factories
            self.tokenizer_metadata = pooling_converter.metadata
            # Pooling models are saved without an LM head.
            has_lm_head = "lm_head.weight" in self.checkpoint
            self._has_tied_embeddings |= bool(family.pooling_type) and not has_lm_head

        embedding_origin = family.get_origin("token_embd.weight")
        head_origin = family.get_origin("output.weight")
        # A checkpoint may store a tied matrix under either name.
        if self._has_tied_embeddings and embedding_origin and head_origin:
            self.checkpoint.rename_if_missing(embedding_origin.name, head_origin.name)

        family.build_model(_TensorCollector(self))
        self._add_mtp_layer(layer_count)
        for name, values in family.get_constants().items():
            self.checkpoint.validate_constant(name, None if headers else values)
        self.checkpoint.validate_all_used()
        self.computed_tensors = {
            name: tensor_factory() for name, tensor_factory in self.tensor_factories.items()
        }
        # Some checkpoints store a tied matrix under both names.
        if self._has_tied_embeddings and "output.weight" in self.tensors:
            tied_tensors = self.tensors["output.weight"], self.tensors["token_embd.weight"]
            if headers or all(map(np.array_equal, *map(self.checkpoint.iter_slices, tied_tensors))):
                del self.tensors["output.weight"]

    def _add_mtp_layer(self, layer_index: int) -> None:
        """Add the first MTP layer, for `draft="mtp"`, and skip any others."""
        family = self.family
        names = ("eh_proj", "enorm", "hnorm")
        if "nextn.eh_proj" not in family.layer_tensors:
            return
        if all(self.has_tensor(f"blk.{layer_index}.nextn.{name}.weight") for name in names):
            for key in family.get_fields().values():
                if key.per_layer and isinstance(values := family.metadata.get(key.name), list):
                    # Only boolean fields vary by layer, and the MTP layer uses full attention.
                    family.metadata[key.name] = [*values, False]
            family.metadata |= {"block_count": layer_index + 1, "nextn_predict_layers": 1}
            family.build_mtp_head(_TensorCollector(self))
        for mtp_layer_index in range(layer_index, layer_index + _MAX_MTP_LAYERS):
            self.checkpoint.ignore_module(family.layer_prefix.format(mtp_layer_index))

    def build_metadata(self) -> Metadata:
        """Build the architecture's GGUF metadata, warning about settings that llama.cpp ignores."""
        family = self.family
        metadata = {}
        for attribute, key in family.get_fields().items():
            if (
                key.name not in family.metadata
                or f"tokenizer.ggml.{key.name}" in self.tokenizer_metadata
            ):
                continue
            value = family.metadata[key.name]
            if not (key.per_layer and isinstance(value, list)):
                value = getattr(family, attribute)
            if not key.portable:
                if value == key.get_default(family):
                    continue
                problem = "is stored, but llama.cpp ignores it and will give other results"
                warnings.warn(str(family.make_error(key.name, problem)), stacklevel=2)
            metadata[family.key_prefix + key.name] = value
        for name in filter(self.config.get, family.non_portable_settings):
            message = f"config.json: {name} is supported, but llama.cpp cannot load such a file"
            warnings.warn(message, stacklevel=2)
        return metadata

    def has_tensor(self, name: str) -> bool:
        """Return whether transformers would load the optional tensor `name`."""
        origin = self.family.get_origin(name)
        if origin is None or (
            name.startswith("cls.")
            and self.family.metadata.get("pooling_type") != POOLING_TYPE_RANK
        ):
            return name in self.tensor_factories
        if name == "output.weight" and not self._has_tied_embeddings:
            return True
        if name.endswith(".bias") and origin.bias is not True:
            has_config_flag = origin.bias in self.family.config_defaults
            return (
                has_config_flag
                and bool(self.config[str(origin.bias)])
                and origin.name in self.checkpoint
            )
        return origin.name in self.checkpoint

    def add_tensor(self, name: str, shape: tuple[int, ...]) -> None:
        shape = shape[1:] if shape[:-1] == (1,) else shape  # llama.cpp stores a single row as 1-D
        # Validate the shape before map_tensor allocates a permutation of that size.
        if origin := self.family.get_origin(name):
            self.checkpoint.require_tensor(origin.to_mapped_tensor(self.family, name, shape))
        self.tensors[name] = self.family.map_tensor(name, shape)


class _TensorCollector(WeightLoader):
    """A WeightLoader that adds each requested tensor to a ConversionPlan and reads no file."""

    def __init__(self, plan: ConversionPlan) -> None:
        super().__init__(cast(GGUFFile, None), plan.family, Placement.from_devices("cpu"), "fast")
        self._plan = plan

    @property
    def vocabulary_size(self) -> int:
        return self.config.vocab_size

    def has_tensor(self, name: str) -> bool:
        return self._plan.has_tensor(self._prefix + name)

    def skip_tensors(self, *names: str) -> None:
        for name in names:
            if origin := self._plan.family.get_origin(self._prefix + name):
                self._plan.checkpoint.ignore_tensor(origin.name)

    def get_tensor_info(self, name: str, shape: tuple[int, ...]) -> TensorInfo:
        if name not in self._plan.tensor_factories:
            self._plan.add_tensor(name, shape)
        return TensorInfo(name, "F32", shape, 0)

    def read_tensor(self, name: str, *shape: int, alias: str | None = None) -> np.ndarray:
        self.register_tensor(name, shape)
        return np.ones(shape, np.float32)


def _resolve_text_model(config: HFConfig) -> tuple[type[Family], HFConfig]:
    """Return the family and the config, with defaults, of the checkpoint's text model."""
    model_type = config.get("model_type")
    text_config = get_section(config, "text_config")
    if isinstance(model_type, str) and model_type in _VISION_LANGUAGE_MODELS:
        default_model_type, defaults = _VISION_LANGUAGE_MODELS[model_type]
        model_type = text_config.get("model_type", default_model_type)
        config = defaults | config
    if not isinstance(model_type, str) or model_type not in MODEL_TYPES:
        raise FormatError(
            f"cannot convert model_type {model_type!r}: only {', '.join(MODEL_TYPES)}"
        )
    family = find_family_by_marker(model_type, config) or MODEL_TYPES[model_type]
    has_tied_embeddings = config.get("tie_word_embeddings")
    config = config | text_config | ({"tie_word_embeddings": True} if has_tied_embeddings else {})
    if expert_count := config.get("num_local_experts") or config.get("num_experts"):
        # transformers accepts either key.
        config |= {"num_local_experts": expert_count, "num_experts": expert_count}
    return family, family.complete(config)
