"""The weight loader, which validates each tensor of a file against the shape that a layer expects.

Matrices are first only registered, so the whole model is validated and its size is known before
any matrix is loaded.
"""

import copy
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple, Self

import numpy as np

from quantlane.arrays import Array, asarray
from quantlane.errors import FormatError
from quantlane.files import GGUFFile, TensorInfo
from quantlane.formats import list_formats
from quantlane.models.config.model_config import ModelConfig
from quantlane.models.weights.matrices import (
    ConvertedMatrix,
    DiskEmbeddingTable,
    FusedLinear,
    LazyMatrix,
    WeightConverter,
)
from quantlane.models.weights.placement import Placement, parse_layer_index

# Tensors that do not match, such as those of a vision tower, are not part of the text model.
_TEXT_MODEL_TENSOR_PATTERN = re.compile(
    r"blk\.|output[._]|token_|rope_|position_embd|cls\.|dense_|per_layer_"
)


class TensorLocation(NamedTuple):
    """The name under which a file stores a tensor, and its rows if it is merged with others."""

    stored_name: str
    shape: tuple[int, ...]
    row_slice: slice = slice(None)


class WeightLoader:
    """Provides a GGUF file's tensors to layers. Matrix names omit the `.weight` suffix."""

    def __init__(
        self, file: GGUFFile, config: ModelConfig, placement: Placement, precision: str
    ) -> None:
        self.file = file
        self.config = config
        self.placement = placement
        self.precision = precision
        self.device = placement.get_layer_device(None)
        # Every registered tensor, keyed by canonical name.
        self.locations: dict[str, TensorLocation] = {}
        self.linears: list[FusedLinear] = []
        self.disk_tables: dict[str, DiskEmbeddingTable] = {}
        self._prefix = ""
        self._merged_row_counts: dict[str, Mapping[str, int]] = {}
        self._skipped_names: set[str] = set()
        self._used_tensors: dict[str, TensorInfo] = {}
        self._matrices: dict[object, LazyMatrix] = {}

    def with_prefix(self, prefix: str) -> Self:
        """Return a view that prepends `prefix` to tensor names and uses that layer's device."""
        scoped_loader = copy.copy(self)
        scoped_loader._prefix = prefix
        scoped_loader.device = self.placement.get_layer_device(parse_layer_index(prefix))
        return scoped_loader

    def has_tensor(self, name: str) -> bool:
        info = self.file.tensors.get(self._get_stored_name(name))
        return info is not None and info.nbytes > 0  # Ollama writes some absent tensors as empty

    def skip_tensors(self, *names: str) -> None:
        """Mark tensors as ignored, so that a file may contain them although no layer uses them."""
        self._skipped_names.update(map(self._get_stored_name, names))

    def read_tensor(self, name: str, *shape: int, alias: str | None = None) -> np.ndarray:
        """Read a small tensor to the host as float32. `alias` is an alternative tensor name."""
        resolved_name = alias if alias and self.has_tensor(alias) else name
        info = self.register_tensor(resolved_name, shape)
        self.locations[self._prefix + name] = self.locations.pop(self._prefix + resolved_name)
        return self.file.read(info.name).astype(np.float32, copy=False).reshape(shape)

    def load_vector(self, name: str, size: int) -> Array:
        return asarray(self.read_tensor(name, size), self.device)

    def read_scale(self, name: str) -> float:
        """Return the `.scale` factor of a matrix that no `FusedLinear` uses, by default 1."""
        if not self.has_tensor(f"{name}.scale"):
            return 1.0
        return float(self.read_tensor(f"{name}.scale", 1)[0])

    def register_matrices(
        self, row_counts: Mapping[str, int], column_count: int, *leading_dims: int
    ) -> list[LazyMatrix]:
        """Register tensors for loading once, concatenating adjacent ones of the same format."""
        tensor_infos = [
            self.register_tensor(f"{name}.weight", (*leading_dims, row_count, column_count))
            for name, row_count in row_counts.items()
        ]
        format_groups = [
            tuple(group) for _, group in groupby(tensor_infos, lambda info: info.format)
        ]
        return [
            self._matrices.setdefault(group, LazyMatrix(group, self.device))
            for group in format_groups
        ]

    def build_linear(
        self,
        row_counts: Mapping[str, int],
        column_count: int,
        *,
        expert_count: int = 0,
        **epilogue: Any,
    ) -> FusedLinear:
        """Build one linear layer whose output concatenates the outputs of the named tensors."""
        leading_dims = (expert_count,) if expert_count else ()
        matrices = self.register_matrices(row_counts, column_count, *leading_dims)
        for option_name, suffix in ("bias", "bias"), ("row_scales", "scale"):
            if option_name not in epilogue:
                epilogue[option_name] = self._load_row_parameter(suffix, row_counts, leading_dims)
        linear = FusedLinear(matrices, self.precision, **epilogue)
        self.linears.append(linear)
        return linear

    def build_converted_linear(
        self, info: TensorInfo, format: str, shape: tuple[int, ...], converter: WeightConverter
    ) -> FusedLinear:
        """Build a linear layer from a registered tensor whose stored layout needs `converter`."""
        matrix = ConvertedMatrix(info, self.device, format, shape, converter)
        self._matrices[matrix] = matrix
        self.linears.append(FusedLinear([matrix], self.precision))
        return self.linears[-1]

    def register_disk_table(
        self, name: str, row_count: int, column_count: int
    ) -> DiskEmbeddingTable:
        info = self.register_tensor(f"{name}.weight", (row_count, column_count))
        table = DiskEmbeddingTable([info], self.device)
        self._matrices[table] = self.disk_tables[f"{name}.weight"] = table
        return table

    def resolve_merged_rows(self, name: str, row_counts: Mapping[str, int]) -> Mapping[str, int]:
        """Return `row_counts`, or its total under `name` if the file stores the tensors merged."""
        if not self.has_tensor(f"{name}.weight"):
            return row_counts
        self._merged_row_counts[f"{self._prefix}{name}.weight"] = row_counts
        return {name: sum(row_counts.values())}

    @property
    def vocabulary_size(self) -> int:
        """The tokenizer's token count, else `vocab_size`, else the embedding's row count.

        The embedding is the last fallback, since its shape is validated against this value.
        """
        tokens = self.file.metadata.get("tokenizer.ggml.tokens")
        embedding_info = self.file.tensors.get("token_embd.weight")
        token_count = len(tokens) if isinstance(tokens, list) else 0
        row_count = max([1, *(embedding_info.shape[:1] if embedding_info else ())])
        if self.config.allows_extra_tokens:
            token_count = min(token_count, row_count)
        return token_count or self.config.vocab_size or row_count

    @property
    def matrices(self) -> list[LazyMatrix]:
        return list(self._matrices.values())

    @property
    def tensors(self) -> list[TensorInfo]:
        """All tensors that the model uses."""
        return list(self._used_tensors.values())

    @property
    def nbytes(self) -> int:
        return sum(info.nbytes for info in self.tensors if info.name not in self.disk_tables)

    @property
    def step_bytes(self) -> int:
        """The weight bytes read per token, without inactive experts and embedding tables."""
        config = self.config.get_layer_config(0)
        total_bytes = 0
        is_tied = not self.with_prefix("").has_tensor("output.weight")
        for name, info in self._used_tensors.items():
            is_head = is_tied and name == "token_embd.weight"
            if self._is_mtp_tensor(name) or (name.endswith("token_embd.weight") and not is_head):
                continue
            if "_exps." in name:
                total_bytes += info.nbytes * config.num_experts_per_tok // config.num_experts
            else:
                total_bytes += info.nbytes
        return total_bytes

    def validate_all_used(self) -> None:
        for name, info in self.file.tensors.items():
            is_mtp = self._is_mtp_tensor(name)
            # `.input_scale` is only used by hardware that quantizes activations to 4 bits.
            is_ignorable = (
                is_mtp
                or name.endswith(".input_scale")
                or not _TEXT_MODEL_TENSOR_PATTERN.match(name)
            )
            is_known = name in self._used_tensors or name in self._skipped_names
            if info.nbytes and not (is_known or is_ignorable):
                raise FormatError(
                    f"tensor {name!r} is not supported: no layer of the model uses it"
                )

    def load(self, on_progress: Callable[[int, int], object] | None = None) -> None:
        self.placement.load_matrices(self.matrices, self.file, on_progress)
        for linear in self.linears:
            linear.finish_loading()

    def get_tensor_info(self, name: str, shape: tuple[int, ...]) -> TensorInfo:
        info = self.file.tensors.get(name)
        if info is None:
            raise FormatError(f"tensor {name!r} is missing")
        if [dim for dim in info.shape if dim != 1] != [dim for dim in shape if dim != 1]:
            raise FormatError(
                f"tensor {name!r} has shape {info.shape}, expected {shape} from the metadata"
            )
        if info.format not in list_formats():
            raise FormatError(f"tensor {name!r} has format {info.format}, which is not supported")
        return replace(info, shape=shape)

    def _is_mtp_tensor(self, name: str) -> bool:
        layer_index = parse_layer_index(name)
        config = self.config
        return (
            layer_index is not None
            and len(config.layer_indices) <= layer_index < config.num_hidden_layers
        )

    def _get_stored_name(self, name: str) -> str:
        stem, separator, suffix = name.partition(".")
        return self._prefix + self.config.aliases.get(stem, stem) + separator + suffix

    def register_tensor(self, name: str, shape: tuple[int, ...]) -> TensorInfo:
        canonical_name = self._prefix + name
        name = self._get_stored_name(name)
        self._used_tensors[name] = self.get_tensor_info(name, shape)
        self.locations[canonical_name] = TensorLocation(name, shape)
        row_start = 0
        for component_name, row_count in self._merged_row_counts.get(name, {}).items():
            row_slice = slice(row_start, row_start + row_count)
            component_shape = (*shape[:-2], row_count, shape[-1])
            self.locations[f"{self._prefix}{component_name}.weight"] = TensorLocation(
                name, component_shape, row_slice
            )
            row_start += row_count
        return self._used_tensors[name]

    def _load_row_parameter(
        self, suffix: str, row_counts: Mapping[str, int], leading_dims: tuple[int, ...]
    ) -> Array | None:
        """Load the per-row bias or scale of a fused matrix, or return None if no tensor has one."""
        if not any(self.has_tensor(f"{name}.{suffix}") for name in row_counts):
            return None
        segments = []
        for name, row_count in row_counts.items():
            segment = np.full((*leading_dims, row_count), suffix == "scale", np.float32)
            if self.has_tensor(parameter_name := f"{name}.{suffix}"):
                shape = (*leading_dims, row_count) if suffix == "bias" else leading_dims or (1,)
                segment[...] = self.read_tensor(parameter_name, *shape).reshape(*leading_dims, -1)
            segments.append(segment)
        return asarray(np.concatenate(segments, axis=-1), self.device)
