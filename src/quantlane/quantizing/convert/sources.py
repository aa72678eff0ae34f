"""Conversion sources: a common GGUF-style view of safetensors checkpoints and GGUF files."""

import math
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantlane.devices import to_dtype
from quantlane.errors import FormatError
from quantlane.files import GGUFFile, TensorInfo
from quantlane.files.hub import SafetensorsHeaders
from quantlane.files.unmapped_reader import UnmappedGGUFFile
from quantlane.models.families import resolve_family
from quantlane.models.weights.lora import LoraAdapter
from quantlane.ops.quantize import FLOAT_DTYPES
from quantlane.quantizing.convert.adapter import read_adapter_for_merge
from quantlane.quantizing.convert.base_weights import BaseWeight, read_gguf_weight
from quantlane.quantizing.convert.plan import ConversionPlan
from quantlane.quantizing.convert.vocabulary import build_tokenizer_metadata
from quantlane.quantizing.mixes import apply_plan, plan_mix, with_format

SLICE_BYTES = 1 << 24  # bytes read from a GGUF file at a time

LoraPath = str | os.PathLike[str] | None

# 2-D weights that stay unquantized: non-matmul weights, routers and classifiers.
_UNQUANTIZED_PATTERN = re.compile(
    r"_norm\.|ffn_gate_inp\.|conv1d|shortconv\.conv\.|position_embd|token_types|attn_rel_b\."
    r"|^cls\.|time_mix_(first|lerp_fused|(decay_)?[agvw]\d)\."
)
# Keys that describe the source file, not the model, and are not copied.
_FILE_SPECIFIC_KEYS = ("split.", "quantize.", "general.alignment")


class ModelSource(ABC):
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]
    adapter: LoraAdapter  # merged into the weights during conversion

    @abstractmethod
    def is_quantizable(self, name: str) -> bool: ...

    @abstractmethod
    def get_output_metadata(self) -> dict[str, Any]:
        """Return the metadata to write to the output file."""

    @abstractmethod
    def iter_slices(self, name: str) -> Iterator[NDArray[Any]]:
        """Yield row slices of the tensor `name`: floats for float formats, otherwise raw bytes."""


@contextmanager
def open_source(path: Path, lora: LoraPath = None) -> Iterator[ModelSource]:
    if path.is_dir():
        yield CheckpointSource(path, lora)
    else:
        with UnmappedGGUFFile(path) as file:
            yield GGUFSource(file, lora)


class GGUFSource(ModelSource):
    def __init__(self, file: UnmappedGGUFFile, lora: LoraPath = None) -> None:
        self.file = file
        self.metadata = file.metadata
        self.tensors = dict(file.tensors)
        architecture = file.metadata.get("general.architecture")
        if f"{architecture}.block_count" not in file.metadata or not file.tensors:
            raise FormatError(
                f"{file.path} is not a language model: "
                f"it has no layers ({architecture}.block_count or the tensors are missing)"
            )
        for name in file.tensors:
            file.read_range(name, 0, 0)  # raises for a tensor type of unknown size
        self.adapter = {}
        if lora is not None:
            self.adapter = read_adapter_for_merge(
                lora, resolve_family(file), self.tensors, partial(read_gguf_weight, file)
            )
        for name in self.adapter:
            self.tensors[name] = replace(self.tensors[name], name=name)
            self._validate_no_scale(name)

    def _get_stored_name(self, name: str) -> str:
        """Return the tensor's name in the file: `token_embd.weight` for a tied LM head."""
        return name if name in self.file.tensors else "token_embd.weight"

    def _validate_no_scale(self, name: str) -> None:
        """Reject a per-matrix `.scale` tensor, which would also scale the merged LoRA update.

        A `.scale` of another length is allowed: it is the norm weight of Gemma 4's router.
        """
        matrix_count = math.prod(self.tensors[name].shape[:-2])
        for tensor_name in name, self._get_stored_name(name):
            scale = self.tensors.get(tensor_name.removesuffix(".weight") + ".scale")
            if scale and math.prod(scale.shape) == matrix_count:
                raise FormatError(f"cannot merge an adapter into {name}, which has {scale.name}")

    def is_quantizable(self, name: str) -> bool:
        tensor = self.tensors[name]
        is_matrix = name.endswith(".weight") and math.prod(tensor.shape[:-1]) > 1
        return (
            is_matrix
            and not _UNQUANTIZED_PATTERN.search(name)
            and not re.fullmatch(r"I\d+|F64", tensor.format)
        )

    def get_output_metadata(self) -> dict[str, Any]:
        stored_metadata = self.file.get_raw_metadata()
        return {
            key: value
            for key, value in stored_metadata.items()
            if not key.startswith(_FILE_SPECIFIC_KEYS)
        }

    def iter_slices(self, name: str) -> Iterator[NDArray[Any]]:
        tensor = self.tensors[name]
        stored_name = self._get_stored_name(name)
        if not tensor.nbytes:
            return
        dtype = to_dtype(FLOAT_DTYPES.get(tensor.format, "uint8"))
        row_bytes = tensor.nbytes // math.prod(tensor.shape[:-1])
        slice_bytes = max(1, SLICE_BYTES // row_bytes) * row_bytes
        for offset in range(0, tensor.nbytes, slice_bytes):
            data = self.file.read_range(stored_name, offset, slice_bytes)
            yield data.reshape(-1, row_bytes).view(dtype)


class CheckpointSource(ModelSource):
    def __init__(
        self,
        model_directory: Path,
        lora: LoraPath = None,
        headers: SafetensorsHeaders | None = None,
    ) -> None:
        self.plan = plan = ConversionPlan(model_directory, headers)
        self.adapter = {}
        if lora is not None:
            self.adapter = read_adapter_for_merge(
                lora,
                plan.family,
                plan.tensors,
                lambda name: BaseWeight("F32", self.iter_slices(name)),
            )
        self.metadata = {
            "general.architecture": plan.family.architecture,
            **plan.build_metadata(),
            **build_tokenizer_metadata(model_directory, plan.config),
            **plan.tokenizer_metadata,
            "general.name": _get_model_name(model_directory),
        }
        all_tensors = plan.tensors | plan.computed_tensors
        self.tensors = {
            name: with_format(TensorInfo(name, "", tensor.shape, 0), self._get_default_format(name))
            for name, tensor in all_tensors.items()
        }

    def is_quantizable(self, name: str) -> bool:
        tensor = self.plan.tensors.get(name)
        return tensor is not None and tensor.should_quantize and len(tensor.shape) > 1

    def get_output_metadata(self) -> dict[str, Any]:
        charsmap_key = "tokenizer.ggml.precompiled_charsmap"
        return {
            key: np.array(value, np.uint8) if key == charsmap_key else value
            for key, value in self.metadata.items()
        }

    def iter_slices(self, name: str) -> Iterator[NDArray[Any]]:
        if name in self.plan.computed_tensors:
            return iter([self.plan.computed_tensors[name]])
        return self.plan.checkpoint.iter_slices(self.plan.tensors[name])

    def _get_default_format(self, name: str) -> str:
        """Return the output format of the tensor `name` if the mix assigns none."""
        if not self.is_quantizable(name):
            return "F32"
        return "MXFP4" if self.plan.checkpoint.is_mxfp4(self.plan.tensors[name]) else "F16"


class ConversionPreview(GGUFFile):
    """The metadata and tensor infos of a conversion, without weights, for memory planning."""

    def __init__(self, model_directory: Path, mix: str, headers: SafetensorsHeaders) -> None:
        source = CheckpointSource(model_directory, headers=headers)
        self.path = model_directory
        self._headers_by_tensor = {}
        self._mappings = ExitStack()
        self.metadata = source.metadata
        self.tensors = apply_plan(source, plan_mix(source, mix))
        self._computed_tensors = source.plan.computed_tensors

    def read(self, name: str) -> NDArray[Any]:
        """Return a computed tensor, or ones: planning reads norms and biases but ignores values."""
        return self._computed_tensors.get(name, np.ones(self.tensors[name].shape, np.float32))


def _get_model_name(model_directory: Path) -> str:
    model_directory = model_directory.resolve()
    # Hub cache layout: models--owner--name/snapshots/commit
    if model_directory.parent.name == "snapshots":
        return model_directory.parent.parent.name.rpartition("--")[2]
    return model_directory.name.encode(errors="replace").decode()
