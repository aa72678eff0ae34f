"""A model's plan: its validated layers and memory sizes, before any matrix is loaded."""

import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self, cast

from quantlane.arrays.streaming import StreamedTensor
from quantlane.engine.config import DEFAULT_CONTEXT_LENGTH, EngineConfig
from quantlane.errors import FormatError, prefix_errors
from quantlane.files import GGUFFile
from quantlane.models.decoder import Decoder
from quantlane.models.families import plan_model
from quantlane.models.family import Family
from quantlane.models.forward_context import ModelStateSpec
from quantlane.models.weights.loader import WeightLoader
from quantlane.models.weights.lora import LoraAdapter, get_lora_targets
from quantlane.models.weights.placement import Placement
from quantlane.process import lazy_import
from quantlane.quantizing.convert.base_weights import BaseWeight, read_gguf_weight


@dataclass(frozen=True)
class ModelSpec:
    """Everything that determines a model, except its placement."""

    file: GGUFFile
    config: EngineConfig = field(default_factory=EngineConfig)
    adapters: Mapping[str, LoraAdapter] = field(default_factory=dict)

    def create_plan(self, placement: Placement) -> "ModelPlan":
        config = self.config
        with prefix_errors(f"cannot run {self.file.path}", FormatError):
            use_mtp = config.draft == "mtp"
            decoder, weights = plan_model(self.file, placement, config.precision, use_mtp)
        context_length = config.context or min(
            DEFAULT_CONTEXT_LENGTH, decoder.trained_context_length
        )
        context_length = min(
            context_length, decoder.max_context_length, config.cache_tokens or context_length
        )
        state_spec = decoder.get_state_spec(context_length, config.cache_format)
        return ModelPlan(self, decoder, weights, state_spec)

    def with_token_budget(self, token_budget: int) -> Self:
        return replace(self, config=replace(self.config, token_budget=token_budget))


class ModelPlan(NamedTuple):
    """A validated model whose matrices are still in the file."""

    spec: ModelSpec
    decoder: Decoder
    weights: WeightLoader
    state_spec: ModelStateSpec

    @property
    def placement(self) -> Placement:
        return self.weights.placement

    @property
    def nbytes(self) -> int:
        """The bytes of the weights and of one sequence's KV cache."""
        return self.weights.nbytes + self.state_spec.nbytes

    @property
    def weight_bytes_by_device(self) -> Counter[str]:
        return self.placement.count_bytes_by_location(self.weights.tensors, self.weights.matrices)

    def with_adapters(self, paths: Mapping[str, str | os.PathLike[str]]) -> Self:
        """Read LoRA adapters by name, and validate them against the model's shapes."""
        if not self.decoder.is_causal:
            raise ValueError(
                f"adapters require a generative model, but {self.spec.file.path} is an encoder: "
                "merge the adapter with `convert --lora` instead"
            )
        family = cast(Family, self.weights.config)
        targets = get_lora_targets(self.weights)
        shapes = {name: target.shape for name, target in targets.items()}
        read_adapter = lazy_import("quantlane.quantizing.convert.adapter").read_adapter

        def read_weight(name: str) -> BaseWeight:
            return read_gguf_weight(self.spec.file, targets[name].stored_name)

        adapters = {
            name: read_adapter(path, family, shapes, read_weight) for name, path in paths.items()
        }
        return self._replace(spec=replace(self.spec, adapters=adapters))

    def get_largest_streamed_tensors(self) -> list[StreamedTensor]:
        """Return each GPU's largest streamed expert tensor and dense matrix, once loaded."""
        largest_tensors = {}
        for matrix in sorted(self.weights.matrices, key=lambda matrix: matrix.nbytes):
            if matrix.name in self.placement.streamed:
                tensor = cast(StreamedTensor, matrix.tensor)
                largest_tensors[tensor.staging, tensor.ndim] = tensor
        return list(largest_tensors.values())
