"""Pooling of the final hidden states into one embedding or logit vector per sequence."""

from typing import Any

from quantlane.arrays import Array
from quantlane.errors import FormatError
from quantlane.models.config.fields import MetadataField, choice, flag, optional_count
from quantlane.models.config.model_config import ModelConfig
from quantlane.models.layers.residual import Normalization
from quantlane.models.weights.loader import WeightLoader
from quantlane.models.weights.matrices import FusedLinear
from quantlane.ops.batch import Batch
from quantlane.ops.elementwise import apply_softcap
from quantlane.ops.pooling import Pooling, pool_sequences

POOLING_TYPES: dict[int, Pooling] = {1: "mean", 2: "cls", 3: "last"}  # keyed by `pooling_type`
POOLING_TYPE_RANK = 4
DENSE_LAYERS = ("dense_2", "dense_3")  # sentence-transformers' third and fourth modules


def _is_label_list(value: object) -> bool:
    return (
        isinstance(value, list) and bool(value) and all(isinstance(label, str) for label in value)
    )


class PoolingConfig(ModelConfig):
    is_causal = flag("attention.causal", True)
    pooling_type = choice("pooling_type", 0, *POOLING_TYPES, POOLING_TYPE_RANK)
    labels: Any = MetadataField(
        "classifier.output_labels",
        ["LABEL_0"],
        _is_label_list,
        "must be a non-empty list of strings",
    )
    embedding_size = optional_count("embedding_length_out", lambda self: self.hidden_size)
    # sentence-transformers' settings
    max_seq_length = optional_count("max_seq_length")
    truncate_dim = optional_count("truncate_dim")
    default_prompt: Any = MetadataField(
        "default_prompt", "", lambda value: isinstance(value, str), "must be a string"
    )
    dense_2_in = optional_count("dense_2_feat_in")
    dense_2_out = optional_count("dense_2_feat_out", lambda self: self.embedding_size)
    dense_2_tanh = flag("dense_2_tanh", False, portable=False)
    dense_3_in = optional_count("dense_3_feat_in")
    dense_3_out = optional_count("dense_3_feat_out", lambda self: self.embedding_size)
    dense_3_tanh = flag("dense_3_tanh", False, portable=False)


class Pooler:
    """Pooling and dense layers with `output_size` outputs: the logits of `labels`, if any."""

    def __init__(
        self, config: PoolingConfig, weights: WeightLoader, norm: Normalization | None
    ) -> None:
        self._norm = norm
        self.max_seq_length = config.max_seq_length
        self.truncate_dim = config.truncate_dim
        self.default_prompt: str = config.default_prompt
        self.pooling = POOLING_TYPES.get(config.pooling_type)
        self.labels: list[str] = []
        layer_specs = {
            name: (getattr(config, f"{name}_out"), getattr(config, f"{name}_tanh"))
            for name in DENSE_LAYERS
        }
        if config.pooling_type == POOLING_TYPE_RANK or weights.has_tensor("cls.output.weight"):
            self.labels = config.labels
            self.pooling = "last" if config.is_causal else "cls"
            layer_specs = {
                "cls": (config.hidden_size, True),
                "cls.output": (len(self.labels), False),
            }
            if not config.is_causal and not weights.has_tensor("cls.weight"):
                raise FormatError(
                    "the reranker has no pooler tensor (cls.weight), without which its scores are "
                    "wrong. llama.cpp's converter drops the tensor: load or convert the original "
                    "safetensors checkpoint instead"
                )
        self.output_size = config.hidden_size
        self._layers: list[tuple[FusedLinear, bool]] = []
        for name, (output_size, has_tanh) in layer_specs.items():
            if name == "cls.output" or weights.has_tensor(f"{name}.weight"):
                linear = weights.build_linear({name: output_size}, self.output_size)
                self._layers.append((linear, has_tanh))
                self.output_size = output_size

    def __call__(self, hidden_states: Array, batch: Batch, pooling: Pooling) -> Array:
        if self._norm:
            hidden_states = self._norm(hidden_states)
        x = pool_sequences(hidden_states, batch, pooling)
        for linear, has_tanh in self._layers:
            x = linear(x, lora_indices=None)
            if has_tanh:
                x = apply_softcap(x, 1.0)
        return x
