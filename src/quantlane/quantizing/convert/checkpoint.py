"""Reads a safetensors checkpoint in row slices, indexed by transformers parameter names."""

import json
import math
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import count, takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from quantlane.devices import to_dtype
from quantlane.errors import FormatError
from quantlane.files.hub import SafetensorsHeaders
from quantlane.files.unmapped_reader import read_file_range
from quantlane.models.config.hf_config import get_section
from quantlane.models.weights.tensor_mapping import MappedTensor
from quantlane.quantizing.convert.json_files import read_json

SLICE_WEIGHT_COUNT = 1 << 18  # small enough for a slice to stay in the CPU cache while quantizing
_FLOAT_DTYPES = ("F32", "F16", "BF16")
_NUMPY_DTYPES = {
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "I64": "int64",
    "U8": "uint8",
}

_DEFAULT_RENAME_RULES: dict[str, str | None] = {
    r"\.rotary_emb\.inv_freq$": None,  # a derived buffer that old checkpoints include
    r"^(model\.)?(visual|vision_tower|multi_modal_projector)\.": None,
    r"^(model\.)?language_model\.(model\.)?": "",  # the text model of a vision-language model
    r"^(?=embed_tokens\.|layers\.|norm\.)": "model.",  # saved without the output head
    r"(?<=\.experts\.)((gate_)?up_proj|down_proj)\.weight$": r"\1",
}


def get_parameter_name(stored_name: str, rename_rules: Mapping[str, str | None]) -> str | None:
    """Map a checkpoint tensor name to its transformers parameter name, or None to skip it."""
    for pattern, replacement in {**rename_rules, **_DEFAULT_RENAME_RULES}.items():
        if replacement is not None:
            stored_name = re.sub(pattern, replacement, stored_name)
        elif re.search(pattern, stored_name):
            return None
    return stored_name


class _StoredTensor(NamedTuple):
    file: Path
    name: str
    dtype: str
    shape: tuple[int, ...]


class _StoredMatrix(NamedTuple):
    """A matrix at the rows `first_row::row_stride` of `stored_tensor[expert_index]`."""

    stored_tensor: _StoredTensor
    expert_index: tuple[int, ...] = ()
    first_row: int = 0
    row_stride: int = 1
    is_transposed: bool = False
    scales: _StoredTensor | None = None  # set if `stored_tensor` contains MXFP4 codes


class Checkpoint:
    def __init__(
        self,
        model_directory: Path,
        rename_rules: Mapping[str, str | None],
        headers: SafetensorsHeaders | None = None,
    ) -> None:
        """Index the tensors. Pass `headers` to plan a conversion without the weight files."""
        self._stored_tensors: dict[str, _StoredTensor] = {}
        self._data_offsets: dict[tuple[Path, str], int] = {}
        # Consecutive slices of a transposed matrix read the same range.
        self._read_file_range = lru_cache(maxsize=1)(read_file_range)
        headers = headers or {
            file: self._read_header(file) for file in _list_weight_files(model_directory)
        }
        for file, header in headers.items():
            for stored_name, (dtype, shape) in header.items():
                if name := get_parameter_name(stored_name, rename_rules):
                    self._add_tensor(name, _StoredTensor(file, stored_name, dtype, shape))
        self._unused_names = set(self._stored_tensors)

    def __contains__(self, name: str) -> bool:
        return name in self._stored_tensors

    def get_lossless_format(self) -> str:
        """Return the smallest float format that represents all stored matrices exactly."""
        tensors = self._stored_tensors.values()
        dtypes = {tensor.dtype for tensor in tensors if len(tensor.shape) > 1} & {*_FLOAT_DTYPES}
        return dtypes.pop() if len(dtypes) == 1 else "F32"

    def require_tensor(self, tensor: MappedTensor) -> None:
        """Validate the presence and shape of `tensor`, and mark it as used."""
        self._find_matrices(tensor)

    def ignore_tensor(self, name: str) -> None:
        self._unused_names.discard(name)

    def ignore_module(self, prefix: str) -> None:
        self._unused_names = {name for name in self._unused_names if not name.startswith(prefix)}

    def validate_constant(self, name: str, expected_values: Any) -> None:
        """Check that a stored integer buffer equals `expected_values`. None skips the check."""
        if name in self and expected_values is not None:
            stored_tensor = self._find_tensor(name, np.shape(expected_values), ("I64",))
            actual_values = self._read_slice(stored_tensor, (slice(None),)).tolist()
            if actual_values != [*map(int, expected_values)]:
                raise FormatError(
                    f"{stored_tensor.name} does not match the values from config.json: "
                    f"got {actual_values!r:.80}, expected {[*map(int, expected_values)]!r:.80}"
                )
        self._unused_names.discard(name)

    def require_modules(self, prefixes: Iterable[str]) -> None:
        for prefix in prefixes:
            if not any(name.startswith(prefix) for name in self._stored_tensors):
                raise FormatError(f"the checkpoint lacks the tensors {prefix}*")

    def is_mxfp4(self, tensor: MappedTensor) -> bool:
        return len(tensor.shape) == 3 and f"{tensor.parameter_name}_blocks" in self

    def rename_if_missing(self, name: str, fallback_name: str) -> None:
        """Rename the tensor `fallback_name` to `name` if `name` is missing."""
        if name not in self and fallback_name in self:
            self._stored_tensors[name] = self._stored_tensors.pop(fallback_name)
            self._unused_names ^= {name, fallback_name}

    def validate_all_used(self) -> None:
        """Reject unused model tensors. Warn about extra heads, which transformers also drops."""
        for name in sorted(self._unused_names):
            stored_name = self._stored_tensors[name].name
            if name.startswith(("model.", "lm_head.")):
                raise FormatError(
                    f"cannot convert the tensor {stored_name!r}: this model family does not use it"
                )
            warnings.warn(f"skipping the unused tensor {stored_name!r}", stacklevel=2)

    def iter_slices(self, tensor: MappedTensor) -> Iterator[NDArray[Any]]:
        """Yield row slices of `tensor` in GGUF order, as float32 or as MXFP4 block bytes."""
        if len(tensor.shape) == 1 or self._is_stored_flat(tensor):
            stored_tensor = self._find_matrices(tensor)[0].stored_tensor
            vector = self._read_slice(stored_tensor, (slice(None),)).ravel()
            vector = vector if tensor.row_permutation is None else vector[tensor.row_permutation]
            yield tensor.transform.to_gguf(vector.astype(np.float32))
            return
        if shards := self._find_shards(tensor):
            rows_per_slice = max(1, SLICE_WEIGHT_COUNT // tensor.shape[1])
            for shard in shards:
                for start_row in range(0, shard.shape[0], rows_per_slice):
                    end_row = min(start_row + rows_per_slice, shard.shape[0])
                    row_indices = np.arange(start_row, end_row)
                    values = self._read_matrix_rows(_StoredMatrix(shard), row_indices)
                    yield values.astype(np.float32)
            return
        if row_partition := tensor.row_segments:
            [matrix] = self._find_matrices(tensor)
            row_indices = row_partition.row_indices
            is_transposed = row_partition.is_transposed
            slice_count = row_partition.group_count if is_transposed else -(-len(row_indices) // 64)
            for slice_indices in np.array_split(row_indices, slice_count):
                values = self._read_matrix_rows(matrix, slice_indices)
                yield (values.T if is_transposed else values).astype(np.float32, order="C")
            return
        row_count, column_count = tensor.shape[-2:]
        if len(tensor.shape) == 2 and tensor.half_index is not None:  # interleaved expert biases
            stored_tensor = self._find_matrices(tensor)[0].stored_tensor
            interleaved_biases = self._read_slice(stored_tensor, (slice(None),))
            yield interleaved_biases[:, tensor.half_index :: 2].astype(np.float32)
            return
        row_order = tensor.row_permutation
        if row_order is None:
            row_order = np.arange(row_count)
        rows_per_slice = max(1, SLICE_WEIGHT_COUNT // column_count)
        for matrix in self._find_matrices(tensor):
            for start_row in range(0, row_count, rows_per_slice):
                slice_order = row_order[start_row : start_row + rows_per_slice]
                row_indices = matrix.first_row + matrix.row_stride * slice_order
                values = self._read_matrix_rows(matrix, row_indices)
                if matrix.scales:
                    scale_matrix = matrix._replace(stored_tensor=matrix.scales)
                    scales = self._read_matrix_rows(scale_matrix, row_indices)
                    yield _repack_mxfp4_blocks(values, scales, matrix.scales.name)
                    continue
                values = values.reshape(-1, column_count)
                if tensor.column_permutation is not None:
                    values = values[:, tensor.column_permutation]
                yield tensor.transform.to_gguf(values.astype(np.float32, order="C"))

    def read_tensor(self, tensor: MappedTensor) -> NDArray[Any]:
        return np.concatenate(list(self.iter_slices(tensor)))

    def read_rows(self, tensor: MappedTensor, row_indices: NDArray[np.intp]) -> NDArray[Any]:
        """Read the rows `row_indices` as float32. Return ones if only headers are available."""
        [matrix] = self._find_matrices(tensor)
        if not matrix.stored_tensor.file.exists():
            return np.ones((len(row_indices), tensor.shape[1]), np.float32)
        return self._read_matrix_rows(matrix, row_indices).astype(np.float32)

    def _read_matrix_rows(
        self, matrix: _StoredMatrix, row_indices: NDArray[np.intp]
    ) -> NDArray[Any]:
        row_slice = slice(int(row_indices.min()), int(row_indices.max()) + 1)
        if matrix.is_transposed:
            values = self._read_slice(
                matrix.stored_tensor, (*matrix.expert_index, slice(None), row_slice)
            ).T
        else:
            values = self._read_slice(matrix.stored_tensor, (*matrix.expert_index, row_slice))
        is_contiguous = (np.diff(row_indices) == 1).all()
        return values if is_contiguous else values[row_indices - row_slice.start]

    def _find_stacked_experts(
        self, tensor: MappedTensor, expert_count: int, row_count: int, column_count: int
    ) -> _StoredMatrix:
        """Locate a stacked expert tensor. If gate and up are fused, `row_count` covers both."""
        name = tensor.parameter_name
        if self.is_mxfp4(tensor):
            block_shape = expert_count, row_count, -(-column_count // 32)
            codes = self._find_tensor(f"{name}_blocks", (*block_shape, 16), ("U8",))
            scales = self._find_tensor(f"{name}_scales", block_shape, ("U8",))
            return _StoredMatrix(codes, scales=scales)
        # Qwen3-VL's experts were published transposed. transformers also detects this by shape.
        transposed_shape = (expert_count, column_count, row_count)
        has_transposed_shape = name in self and self._stored_tensors[name].shape == transposed_shape
        if tensor.is_interleaved or (has_transposed_shape and column_count != row_count):
            return _StoredMatrix(self._find_tensor(name, transposed_shape), is_transposed=True)
        return _StoredMatrix(self._find_tensor(name, (expert_count, row_count, column_count)))

    def _is_stored_flat(self, tensor: MappedTensor) -> bool:
        """Return whether `tensor` is unquantized and 1-D in the checkpoint, even if 2-D in GGUF."""
        stored_tensor = self._stored_tensors.get(tensor.parameter_name)
        return (
            not tensor.should_quantize
            and stored_tensor is not None
            and len(stored_tensor.shape) == 1
        )

    def _find_shards(self, tensor: MappedTensor) -> list[_StoredTensor]:
        """Return the row shards of a large embedding table, or an empty list if it is unsharded."""
        stem = tensor.parameter_name.removesuffix(".weight")
        names = takewhile(self.__contains__, (f"{stem}.shard_{i}.weight" for i in count()))
        shards = [
            self._find_tensor(name, (*self._stored_tensors[name].shape[:1], tensor.shape[-1]))
            for name in names
        ]
        if shards and (row_count := sum(shard.shape[0] for shard in shards)) != tensor.shape[0]:
            raise FormatError(
                f"{stem}'s shards have {row_count} rows; config.json gives {tensor.shape}"
            )
        return shards

    def _find_matrices(self, tensor: MappedTensor) -> list[_StoredMatrix]:
        if shards := self._find_shards(tensor):
            return [*map(_StoredMatrix, shards)]
        if row_partition := tensor.row_segments:
            column_count = tensor.shape[-2 if row_partition.is_transposed else -1]
            full_shape = (row_partition.total_row_count, column_count)
            return [_StoredMatrix(self._find_tensor(tensor.parameter_name, full_shape))]
        fused_count = 1 if tensor.half_index is None else 2
        if self._is_stored_flat(tensor):
            flat_shape = (math.prod(tensor.shape),)
            return [_StoredMatrix(self._find_tensor(tensor.parameter_name, flat_shape))]
        if len(tensor.shape) < 3:
            shape = *tensor.shape[:-1], fused_count * tensor.shape[-1]
            return [_StoredMatrix(self._find_tensor(tensor.parameter_name, shape))]
        expert_count, row_count, column_count = tensor.shape
        if tensor.parameter_name in self or tensor.is_interleaved:
            stacked_matrix = self._find_stacked_experts(
                tensor, expert_count, fused_count * row_count, column_count
            )
            half_index = tensor.half_index or 0
            first_row = half_index if tensor.is_interleaved else half_index * row_count
            row_stride = fused_count if tensor.is_interleaved else 1
            return [
                stacked_matrix._replace(
                    expert_index=(expert_index,), first_row=first_row, row_stride=row_stride
                )
                for expert_index in range(expert_count)
            ]
        module, _, parameter_suffix = tensor.parameter_name.rpartition(".")
        projection_name = {0: "gate_proj", 1: "up_proj", None: parameter_suffix}[tensor.half_index]
        names = (
            f"{module}.{expert_index}.{projection_name}.weight"
            for expert_index in range(expert_count)
        )
        return [_StoredMatrix(self._find_tensor(name, (row_count, column_count))) for name in names]

    def _find_tensor(
        self, name: str, shape: tuple[int, ...], dtypes: tuple[str, ...] = _FLOAT_DTYPES
    ) -> _StoredTensor:
        if name not in self:
            raise FormatError(f"the checkpoint lacks the tensor {name}")
        stored_tensor = self._stored_tensors[name]
        if stored_tensor.dtype not in dtypes:
            raise FormatError(
                f"{stored_tensor.name} has dtype {stored_tensor.dtype}, "
                f"expected {' or '.join(dtypes)}"
            )
        # Convolution kernels and single-output gates have an extra axis of length 1.
        if stored_tensor.shape not in (shape, (*shape[:-1], 1, shape[-1])):
            raise FormatError(
                f"{stored_tensor.name} has shape {stored_tensor.shape}; config.json gives {shape}"
            )
        self._unused_names.discard(name)
        return stored_tensor

    def _add_tensor(self, name: str, stored_tensor: _StoredTensor) -> None:
        if name in self:
            raise FormatError(
                f"{name!r} is in both {self._stored_tensors[name].file} and {stored_tensor.file}"
            )
        self._stored_tensors[name] = stored_tensor

    def _read_header(self, file: Path) -> dict[str, tuple[str, tuple[int, ...]]]:
        try:
            safe_open(file, framework="numpy")  # validates the header
        except SafetensorError as error:
            raise FormatError(f"{file} is incomplete or not safetensors: {error}") from error
        with file.open("rb") as stream:
            entries = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
            entries.pop("__metadata__", None)
            for name, entry in entries.items():
                self._data_offsets[file, name] = stream.tell() + entry["data_offsets"][0]
        return {name: (entry["dtype"], tuple(entry["shape"])) for name, entry in entries.items()}

    def _read_slice(
        self, stored_tensor: _StoredTensor, index: tuple[int | slice, ...]
    ) -> NDArray[Any]:
        """Read `stored_tensor[index]`, where `index` has integers and then unit-stride slices.

        The safetensors library is avoided here: its memory map crashes on a truncated file, and
        its other reader loads whole tensors.
        """
        dtype = to_dtype(_NUMPY_DTYPES[stored_tensor.dtype])
        offset = self._data_offsets[stored_tensor.file, stored_tensor.name]
        for axis, axis_index in enumerate(index):
            inner_shape = stored_tensor.shape[axis + 1 :]
            stride_bytes = math.prod(inner_shape) * dtype.itemsize
            if isinstance(axis_index, slice):
                rows = range(stored_tensor.shape[axis])[axis_index]
                break
            offset += axis_index * stride_bytes
        data = self._read_file_range(
            stored_tensor.file, offset + rows.start * stride_bytes, len(rows) * stride_bytes
        )
        return data.view(dtype).reshape(len(rows), *inner_shape)[:, *index[axis + 1 :]]


def _repack_mxfp4_blocks(codes: NDArray[Any], scales: NDArray[Any], name: str) -> NDArray[np.uint8]:
    """Repack to GGUF blocks: a byte has codes j and j + 16, not 2j and 2j + 1 as in checkpoints."""
    if (scales == 255).any():
        raise FormatError(f"{name} contains NaN (scale byte 255)")
    nibbles = np.stack([codes & 15, codes >> 4], axis=-1).reshape(*scales.shape, 32)
    return np.concatenate([scales[..., None], nibbles[..., :16] | nibbles[..., 16:] << 4], axis=-1)


def _list_weight_files(model_directory: Path) -> list[Path]:
    """List the model's weight files, excluding adapters and consolidated duplicates."""
    if (model_directory / "model.safetensors").is_file():
        return [model_directory / "model.safetensors"]
    index = read_json(model_directory / "model.safetensors.index.json")
    weight_map = get_section(index, "weight_map")
    indexed_files = {model_directory / Path(str(name)).name for name in weight_map.values()}
    files = sorted(indexed_files or model_directory.glob("[!.]*.safetensors"))
    if not files:
        raise FormatError(f"{model_directory} has no .safetensors files")
    for file in files:
        if not file.is_file():
            raise FormatError(f"{file} is missing: download the model again")
    return files
