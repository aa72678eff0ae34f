"""Loads GGUF tensors one at a time, with transformers' names and row order."""

import math

import numpy as np
import torch

from quantlane.devices import get_device
from quantlane.errors import FormatError
from quantlane.formats import get_format
from quantlane.models.family import Family
from quantlane.models.rope import LONG_ROPE_TENSORS, ROPE_FREQS_TENSOR
from quantlane.models.weights.loader import WeightLoader
from quantlane.models.weights.tensor_mapping import MappedTensor
from quantlane.torch.modules import Embedding, Experts, Linear, PackedModule
from quantlane.torch.pretrained.layers import (
    AdjustedLinear,
    DiskEmbedding,
    JoinedLinear,
    ScaledEmbedding,
    ScaledExperts,
    TransposedHeads,
)
from quantlane.torch.storage import Storage, pack_weight


def strip_weight_suffix(name: str) -> str:
    return name.removesuffix(".weight")


class LayerBuilder:
    """Builds torch parameters and layers from the GGUF `tensors` that have a transformers name."""

    def __init__(
        self,
        loader: WeightLoader,
        family: Family,
        device: torch.device,
        dtype: torch.dtype,
        precision: str,
    ) -> None:
        self.file = loader.file
        self.device = device
        self.dtype = dtype
        self.precision = precision
        tied_location = loader.locations["token_embd.weight"]._replace(stored_name="output.weight")
        self._locations = {"output.weight": tied_location} | loader.locations
        mapped_locations = {
            name: location for name, location in self._locations.items() if family.get_origin(name)
        }
        merged_stems = {
            strip_weight_suffix(location.stored_name)
            for name, location in mapped_locations.items()
            if location.stored_name != name
        }
        self.tensors = {  # a merged tensor is listed under the names of its components
            name: family.map_tensor(name, location.shape)
            for name, location in mapped_locations.items()
            if name.rpartition(".")[0] not in merged_stems or location.stored_name != name
        }
        self._disk_tables = loader.disk_tables
        self._storages: dict[str, Storage] = {}
        stored_names = {location.stored_name for location in loader.locations.values()}
        self._unused_names = stored_names - {ROPE_FREQS_TENSOR, *LONG_ROPE_TENSORS}

    def load_parameter(self, tensor: MappedTensor) -> torch.Tensor:
        values = self._read_tensor(self._locations[tensor.name].stored_name).reshape(tensor.shape)
        if tensor.row_permutation is not None:
            values = values[np.argsort(tensor.row_permutation)]
        if (scale := self._read_scale(strip_weight_suffix(tensor.name))) is not None:
            values = values * scale
        return self._to_torch(tensor.transform.from_gguf(values))

    def build_embedding(
        self, tensor: MappedTensor, embedding_scale: float
    ) -> Embedding | DiskEmbedding:
        if table := self._disk_tables.get(tensor.name):
            table.map_from_disk(self.file, get_device("cpu"))
            self._unused_names.discard(tensor.name)
            scale = self._read_scale(strip_weight_suffix(tensor.name))
            embedding_scale *= 1.0 if scale is None else float(scale[0])
            return DiskEmbedding(table, embedding_scale, self._to_torch(np.empty(0)))
        storage = self._load_storage(tensor)
        scale = self._read_scale(strip_weight_suffix(tensor.name))
        if embedding_scale != 1:
            scale = np.array([embedding_scale]) if scale is None else embedding_scale * scale
        if scale is None:
            return Embedding(storage)
        return self._register_buffers(ScaledEmbedding(storage), scale=self._to_torch(scale))

    def build_linear(self, tensor: MappedTensor) -> Linear:
        """Build a linear layer. The LM head shares the embedding if `output.weight` is absent."""
        scale = self._read_scale(self._locate_tensor(tensor)[0])
        column_permutation = None
        if tensor.name == "output.weight" and tensor.name not in self.file.tensors:
            tensor = self.tensors["token_embd.weight"]
            if (embedding_scale := self._read_scale("token_embd")) is not None:
                scale = embedding_scale if scale is None else embedding_scale * scale
        if tensor.column_permutation is not None and self._get_block_permutation(tensor) is None:
            column_permutation = torch.tensor(tensor.column_permutation, device=self.device)
        args = self._load_storage(tensor), self._load_bias(tensor)
        if scale is None and column_permutation is None:
            return Linear(*args, precision=self.precision)
        layer = AdjustedLinear(*args, precision=self.precision)
        scale_buffer = None if scale is None else self._to_torch(scale)
        return self._register_buffers(layer, columns=column_permutation, scale=scale_buffer)

    def build_experts(self, tensor: MappedTensor) -> Experts:
        args = self._load_storage(tensor), self._load_bias(tensor)
        if (scale := self._read_scale(self._locate_tensor(tensor)[0])) is None:
            return Experts(*args, precision=self.precision)
        layer = ScaledExperts(*args, precision=self.precision)
        return self._register_buffers(layer, scale=self._to_torch(scale))

    def build_concatenated_linear(self, parameter_name: str) -> JoinedLinear:
        """Build one layer from all tensors that store row segments of `parameter_name`."""
        layers: list[torch.nn.Module] = []
        row_indices = []
        for tensor in self.tensors.values():
            if tensor.row_segments and tensor.parameter_name == parameter_name:
                flat_shape = (math.prod(tensor.shape[:-1]), tensor.shape[-1])
                flat_tensor = tensor._replace(shape=flat_shape)
                if tensor.row_segments.is_transposed:
                    layers.append(TransposedHeads(self._load_storage(tensor)))
                else:
                    layers.append(self.build_linear(flat_tensor))
                row_indices.append(tensor.row_segments.row_indices)
        permutation = np.argsort(np.concatenate(row_indices))
        return JoinedLinear(layers, torch.tensor(permutation, device=self.device))

    def get_shape(self, name: str) -> tuple[int, ...] | None:
        return self._locations[name].shape if name in self._locations else None

    def skip_tensor(self, name: str) -> None:
        self.tensors.pop(name, None)
        self._unused_names.discard(name)

    def validate_all_used(self) -> None:
        """Raise FormatError if the file has a tensor that only quantlane's own model supports."""
        if self._unused_names:
            name = min(self._unused_names)
            raise FormatError(f"the transformers model has no parameter for the tensor {name!r}")

    def _locate_tensor(self, tensor: MappedTensor) -> tuple[str, slice]:
        """Return the stem of the stored tensor that contains `tensor`, and its row slice."""
        location = self._locations[tensor.name]
        return strip_weight_suffix(location.stored_name), location.row_slice

    def _load_storage(self, tensor: MappedTensor) -> Storage:
        """Load and cache the packed weight, permuting rows and blocks without dequantizing."""
        if tensor.name not in self._storages:
            stored_stem, row_slice = self._locate_tensor(tensor)
            name = f"{stored_stem}.weight"
            *leading_dims, _, column_count = tensor.shape
            block_format = get_format(self.file.tensors[name].format)
            blocks = self.file.raw(name).reshape(
                *leading_dims, -1, column_count // block_format.block_size, block_format.block_bytes
            )
            blocks = blocks[..., row_slice, :, :]
            if tensor.row_permutation is not None:
                blocks = blocks[np.argsort(tensor.row_permutation)]
            if (permutation := self._get_block_permutation(tensor)) is not None:
                blocks = blocks[:, np.argsort(permutation)]
            weight = pack_weight(blocks, block_format.name, tensor.shape, self.device)
            self._storages[tensor.name] = Storage(weight, self.dtype)
            self.file.release(name)
            self._unused_names.discard(name)
        return self._storages[tensor.name]

    def _get_block_permutation(self, tensor: MappedTensor) -> np.ndarray | None:
        """Return the column permutation in units of blocks, or None if absent or not aligned."""
        if tensor.column_permutation is None:
            return None
        block_size = get_format(self.file.tensors[tensor.name].format).block_size
        permutation = tensor.column_permutation[::block_size] // block_size
        expanded_permutation = (permutation[:, None] * block_size + np.arange(block_size)).ravel()
        is_block_aligned = np.array_equal(tensor.column_permutation, expanded_permutation)
        return permutation if is_block_aligned else None

    def _load_bias(self, tensor: MappedTensor) -> torch.Tensor | None:
        stored_stem, row_slice = self._locate_tensor(tensor)
        if f"{stored_stem}.bias" not in self.file.tensors:
            return None
        stored_bias = self._read_tensor(f"{stored_stem}.bias").reshape(*tensor.shape[:-2], -1)
        values = stored_bias[..., row_slice]
        if tensor.row_permutation is not None:
            values = values[np.argsort(tensor.row_permutation)]
        return self._to_torch(values)

    def _read_scale(self, stem: str) -> np.ndarray | None:
        name = f"{stem}.scale"
        has_scale = name in self.file.tensors and name not in self.tensors
        return self._read_tensor(name).ravel() if has_scale else None

    def _read_tensor(self, name: str) -> np.ndarray:
        self._unused_names.discard(name)
        return self.file.read(name).astype(np.float32, copy=False)

    def _to_torch(self, values: np.ndarray) -> torch.Tensor:
        return torch.tensor(values, dtype=self.dtype, device=self.device)

    @staticmethod
    def _register_buffers[ModuleT: PackedModule](
        layer: ModuleT, **buffers: torch.Tensor | None
    ) -> ModuleT:
        for name, values in buffers.items():
            layer.register_buffer(name, values)
        return layer
