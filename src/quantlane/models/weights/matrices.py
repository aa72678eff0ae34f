"""Lazily loaded weight matrices, and the fused linear layer that multiplies by them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from quantlane.arrays import Array, QuantizedTensor, asarray
from quantlane.devices import Device
from quantlane.files import GGUFFile, TensorInfo
from quantlane.ops.batch import Batch
from quantlane.ops.embedding_lookup import lookup_embeddings
from quantlane.ops.fused import Projection, apply_projection
from quantlane.ops.lora import LoraWeights
from quantlane.ops.offload.disk import DiskTensor
from quantlane.ops.offload.disk_table import DiskTable
from quantlane.ops.pooling import pool_sequences, scatter_first_tokens

WeightConverter = Callable[[GGUFFile, TensorInfo], np.ndarray]  # returns uint8 [matrix, row, byte]


class LazyMatrix:
    """Tensors of one format that are concatenated by rows at load time, for a layer on `device`."""

    tensor: QuantizedTensor
    disk_table: DiskTable | None = None  # replaces `tensor` in a disk-offloaded embedding table
    is_matmul_weight = False  # False for a table that is only used for embedding lookups

    def __init__(self, tensor_infos: Sequence[TensorInfo], device: Device) -> None:
        self.tensor_infos = tensor_infos
        self.device = device
        first_info = tensor_infos[0]
        self.name = first_info.name
        self.format = first_info.format
        self.nbytes = sum(info.nbytes for info in tensor_infos)
        self.shape = (
            *first_info.shape[:-2],
            sum(info.shape[-2] for info in tensor_infos),
            first_info.shape[-1],
        )

    @property
    def is_expert_weight(self) -> bool:
        return "_exps." in self.name

    def load_data(self, file: GGUFFile) -> None:
        matrix_count = len(self.tensor.words)
        self.tensor.load_bytes(
            [
                file.raw(info.name).reshape(matrix_count, info.shape[-2], -1)
                for info in self.tensor_infos
            ]
        )

    def get_file_rows(self, file: GGUFFile, host_device: Device) -> list[DiskTensor]:
        return [
            DiskTensor(*file.watch_tensor_file(info.name, host_device), info.shape[-2])
            for info in self.tensor_infos
        ]

    def map_from_disk(self, file: GGUFFile, host_device: Device) -> None:
        [file_rows] = self.get_file_rows(file, host_device)
        self.disk_table = DiskTable(file_rows, self.format, self.shape[-1], host_device)

    def lookup_rows(self, ids: Array, scale: float = 1.0) -> Array:
        return lookup_embeddings(ids, self.disk_table or self.tensor, scale)


class ConvertedMatrix(LazyMatrix):
    """A matrix that `converter` computes from one tensor, with a different format and shape."""

    def __init__(
        self,
        info: TensorInfo,
        device: Device,
        format: str,
        shape: tuple[int, ...],
        converter: WeightConverter,
    ) -> None:
        super().__init__([info], device)
        self.format = format
        self.shape = shape
        self._converter = converter

    def load_data(self, file: GGUFFile) -> None:
        self.tensor.load_bytes([self._converter(file, self.tensor_infos[0])])


class DiskEmbeddingTable(LazyMatrix):
    """An embedding table that stays on disk. The host looks up its rows before each step."""

    def read_rows(self, ids: np.ndarray) -> np.ndarray:
        assert self.disk_table
        rows = self.lookup_rows(asarray(ids.astype(np.int64).ravel(), self.disk_table.device))
        return np.asarray(rows).reshape(*ids.shape, self.shape[-1])


class FusedLinear:
    """Matrices that multiply the same input, with their biases and `.scale` factors."""

    # Builds the LoRA weights from the tokens' indices. None if no adapter targets this layer.
    lora_factory: Callable[[Array], LoraWeights] | None = None
    # Supplies the weights on demand when a model is run one layer at a time.
    projection_provider: Callable[[], Projection] | None = None

    def __init__(
        self, matrices: Sequence[LazyMatrix], precision: str, **epilogue_options: Any
    ) -> None:
        self.matrices = matrices
        self.precision = precision
        self._epilogue_options = epilogue_options
        self.tensor_infos = [info for matrix in matrices for info in matrix.tensor_infos]
        for matrix in matrices:
            matrix.is_matmul_weight = True

    def finish_loading(self) -> None:
        self._base_projection = self.make_projection([matrix.tensor for matrix in self.matrices])
        first_matrix = self.matrices[0]
        host_device = first_matrix.tensor.device
        if first_matrix.is_expert_weight and host_device is not first_matrix.device:
            host_arrays: dict[str, Any] = {
                name: asarray(value, host_device)
                for name, value in self._epilogue_options.items()
                if isinstance(value, Array)
            }
            host_projection = self._base_projection._replace(**host_arrays)
            self._base_projection = self._base_projection._replace(host_projection=host_projection)

    def make_projection(self, weights: Sequence[QuantizedTensor]) -> Projection:
        return Projection(weights, **self._epilogue_options)

    def get_projection(self, lora_indices: Array | None) -> Projection:
        """Return the weights and epilogue, with the LoRA adapters that `lora_indices` selects."""
        if self.projection_provider:
            return self.projection_provider()
        if self.lora_factory is None or lora_indices is None:
            return self._base_projection
        return self._base_projection._replace(lora=self.lora_factory(lora_indices))

    def __call__(
        self,
        x: Array,
        lora_indices: Array | None,
        *,
        full_precision_cls_rows: Batch | None = None,
        **options: Any,
    ) -> Array:
        """Multiply `x` by the matrices. `options` go to `apply_projection`.

        `lora_indices` selects an adapter for each token. It has no default, so that a layer cannot
        skip the adapters by omitting it. The first token of each sequence in
        `full_precision_cls_rows` is computed with exact precision.
        """
        projection = self.get_projection(lora_indices)
        cls_batch = full_precision_cls_rows
        if cls_batch is None or self.precision == "exact":
            return apply_projection(x, projection, precision=self.precision, **options)
        cls_options: dict[str, Any] = options | {"precision": "exact", "out": None}
        if (residual := options.get("residual")) is not None:
            cls_options["residual"] = pool_sequences(residual, cls_batch, "cls")
        cls_inputs = pool_sequences(x, cls_batch, "cls")
        cls_outputs = apply_projection(cls_inputs, projection, **cls_options)
        out = apply_projection(x, projection, precision=self.precision, **options)
        scatter_first_tokens(out, cls_batch, cls_outputs)
        return out

    def add_to_residual(
        self,
        residual: Array | None,
        x: Array,
        scale: float,
        lora_indices: Array | None,
        **options: Any,
    ) -> Array:
        """Compute `residual += scale * self(x)`, or only the product if `residual` is None."""
        return self(x, lora_indices, scale=scale, residual=residual, out=residual, **options)
