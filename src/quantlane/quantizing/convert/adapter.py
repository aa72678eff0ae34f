"""Reads a PEFT or llama.cpp LoRA adapter and maps it to the tensors of a GGUF model."""

import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from quantlane.devices import to_dtype
from quantlane.errors import FormatError
from quantlane.files import open_gguf
from quantlane.files.hub import locate_adapter
from quantlane.models.family import Family
from quantlane.models.weights.lora import LoraAdapter, LoraFactors
from quantlane.models.weights.tensor_mapping import IDENTITY, MappedTensor
from quantlane.ops.quantize.search import FLOAT16_MAX
from quantlane.quantizing.convert.base_weights import BaseWeight, BaseWeightReader, find_changed_row
from quantlane.quantizing.convert.checkpoint import get_parameter_name
from quantlane.quantizing.convert.json_files import read_json

TensorShapes = Mapping[str, tuple[int, ...]]

# Keys that enable more than a plain B @ A update. The wildcards also match future PEFT variants.
_UNSUPPORTED_KEY_PATTERN = re.compile(
    r"use_(?!rslora)\w+|(?!runtime_|eva_|loftq_|corda_)\w+_config|modules_to_save|lora_bias"
    r"|target_parameters|trainable_token_indices|layer_replication|alora_invocation_tokens"
)
# PEFT saves the embedding and the LM head if either is targeted or resized, or on request.
_BASE_WEIGHT_PATTERN = re.compile(r"(?!.*\.lora_).*\.weight")
_SUPPORTED_VALUES = {  # Other initializations, such as PiSSA's, also change the base model.
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
}


def read_adapter(
    name: str | os.PathLike[str],
    family: Family,
    shapes: TensorShapes,
    read_weight: BaseWeightReader,
) -> LoraAdapter:
    """Read the adapter `name` and validate it against the base model's weights and `shapes`."""
    path = locate_adapter(name)
    try:
        if path.is_dir():
            adapter = dict(_read_peft_adapter(path, family, shapes, read_weight))
        else:
            adapter = dict(_read_gguf_adapter(path, family))
        for tensor_name, factors in adapter.items():
            _validate_factors(tensor_name, factors, shapes.get(tensor_name))
        if not adapter:
            raise FormatError("the adapter targets no tensor of the model")
    except (FormatError, OSError) as error:
        raise FormatError(f"cannot use the adapter {name}: {error}") from None
    return adapter


def read_adapter_for_merge(
    name: str | os.PathLike[str],
    family: Family,
    tensors: dict[str, Any],
    read_weight: BaseWeightReader,
) -> LoraAdapter:
    """Read an adapter. Add `output.weight` to `tensors` if a tied LM head is a target."""
    head_tensor = tensors.get("output.weight", tensors.get("token_embd.weight"))
    target_tensors = tensors | ({"output.weight": head_tensor} if head_tensor else {})
    shapes = {tensor_name: tensor.shape for tensor_name, tensor in target_tensors.items()}

    def read_tied_weight(tensor_name: str) -> BaseWeight:
        return read_weight(tensor_name if tensor_name in tensors else "token_embd.weight")

    adapter = read_adapter(name, family, shapes, read_tied_weight)
    if "output.weight" in adapter:
        tensors["output.weight"] = head_tensor
    return adapter


def merge_lora(slices: Iterable[np.ndarray], factors: LoraFactors) -> Iterator[np.ndarray]:
    """Yield each row slice of a weight with the LoRA update `b @ a` added."""
    a, b = factors
    row_offset = 0
    per_head_delta = (b @ a).reshape(-1, a.shape[-1]) if max(a.ndim, b.ndim) == 3 else None
    for rows in slices:
        row_slice = slice(row_offset, row_offset + len(rows))
        row_offset = row_slice.stop
        yield rows + (b[row_slice] @ a if per_head_delta is None else per_head_delta[row_slice])


def _validate_factors(name: str, factors: LoraFactors, shape: tuple[int, ...] | None) -> None:
    if shape is None:
        raise FormatError(f"the model has no {name}: the adapter may be for another model")
    if name.endswith(("token_embd.weight", "_exps.weight")) or len(shape) < 2:
        raise FormatError(f"{name}: a LoRA on embeddings or on experts is not supported")
    a, b = factors
    is_compatible = (b.shape[-2], a.shape[-1]) == shape[-2:] and b.shape[-1] == a.shape[-2] > 0
    if not (is_compatible and {a.shape[:-2], b.shape[:-2]} <= {(), shape[:-2]}):
        raise FormatError(
            f"the LoRA factors for {name} are {b.shape} and {a.shape}, but the weight is {shape}: "
            "the adapter may be for another model"
        )
    if not all(np.abs(factor).max() <= FLOAT16_MAX for factor in factors):
        raise FormatError(
            f"the LoRA factors for {name} contain NaN or values above {FLOAT16_MAX:.0f}"
        )


def _read_gguf_adapter(path: Path, family: Family) -> Iterator[tuple[str, LoraFactors]]:
    with open_gguf(path) as file:
        expected_metadata = {
            "general.type": "adapter",
            "adapter.type": "lora",
            "general.architecture": family.architecture,
        }
        for key, value in expected_metadata.items():
            if file.metadata.get(key) != value:
                raise FormatError(f"{key} is {file.metadata.get(key)!r:.80}, not {value!r}")
        if file.metadata.get("adapter.alora.invocation_tokens"):
            raise FormatError("adapter.alora.invocation_tokens is not supported")
        alpha = _validate_number(file.metadata.get("adapter.lora.alpha", 0), "adapter.lora.alpha")
        tensors = {name: file.read(name) for name in file.tensors}
        for name, (a, b) in _iter_factor_pairs(tensors, ".lora_a", ".lora_b"):
            yield name, LoraFactors(a, b * (alpha / max(b.shape[-1], 1) or 1))


def _read_peft_adapter(
    adapter_directory: Path, family: Family, shapes: TensorShapes, read_weight: BaseWeightReader
) -> Iterator[tuple[str, LoraFactors]]:
    config = read_json(adapter_directory / "adapter_config.json")
    for key, value in config.items():
        is_unsupported_variant = value and _UNSUPPORTED_KEY_PATTERN.fullmatch(key)
        if value not in _SUPPORTED_VALUES.get(key, [value]) or is_unsupported_variant:
            raise FormatError(f"adapter_config.json: {key} = {value!r:.80} is not supported")
    try:
        to_dtype("bfloat16")  # registers the NumPy dtype, which safetensors requires
        tensors = load_file(adapter_directory / "adapter_model.safetensors")
    except SafetensorError as error:
        raise FormatError(f"adapter_model.safetensors is incomplete: {error}") from None
    targets: dict[str, list[MappedTensor]] = {}
    for name in filter(family.get_origin, shapes):
        tensor = family.map_tensor(name, shapes[name])
        # Tensors that map to one parameter are aliases, unless they are row segments of it.
        sibling_tensors = targets.get(tensor.parameter_name, []) if tensor.row_segments else []
        targets[tensor.parameter_name] = [*sibling_tensors, tensor]
    for key in list(filter(_BASE_WEIGHT_PATTERN.fullmatch, tensors)):
        module = key.removeprefix("base_model.model.").removesuffix(".weight")
        module = module.removesuffix(".base_layer")
        copy = tensors.pop(key)
        format_name = tensors.pop(f"{key}_format", None)
        if parameter := get_parameter_name(f"{module}.weight", family.checkpoint_names):
            if parameter not in targets:
                raise FormatError(f"{module}: the model has no such matrix")
            _validate_unchanged(module, copy, format_name, targets[parameter][0], read_weight)
    for key, (a, b) in _iter_factor_pairs(tensors, ".lora_A.weight", ".lora_B.weight"):
        module = key.removeprefix("base_model.model.")
        parameter = get_parameter_name(f"{module}.weight", family.checkpoint_names)
        if parameter is None:  # not in the text model, such as a vision tower's weight
            continue
        if parameter not in targets:
            reason = "the model has no such matrix: the adapter may be for another model"
            reason = "a LoRA on experts is not supported" if ".experts." in parameter else reason
            raise FormatError(f"{module}: {reason}")
        rank = max(len(a), 1)
        divisor = math.sqrt(rank) if config.get("use_rslora") else rank
        scale = _get_lora_alpha(config, module) / divisor
        for tensor in targets[parameter]:
            yield tensor.name, _reorder_factors(LoraFactors(a, b * scale), tensor)


def _validate_unchanged(
    module: str,
    copy: np.ndarray,
    format_name: np.ndarray | None,
    tensor: MappedTensor,
    read_weight: BaseWeightReader,
) -> None:
    """Raise FormatError unless `copy` equals the base weight `tensor`. A uint8 `copy` is packed."""
    if tensor.name not in ("token_embd.weight", "output.weight"):
        raise FormatError(f"the adapter replaces the weight of {module}, which is not supported")
    is_packed = copy.dtype == np.uint8
    if copy.shape[:-1] != tensor.shape[:-1] or not (is_packed or copy.shape == tensor.shape):
        difference = f"has shape {copy.shape}, but the model's has {tensor.shape}"
    elif is_packed and format_name is None:
        return  # an earlier version's packed weight, which training cannot have changed
    else:
        copy_format = (
            None if format_name is None else format_name.tobytes().decode(errors="replace")
        )
        try:
            row_index = find_changed_row(read_weight(tensor.name), copy, copy_format)
        except ValueError as error:
            raise FormatError(
                f"cannot compare the adapter's {module}.weight with the model's: {error}"
            ) from None
        if row_index is None:
            return
        difference = f"differs from the model's in row {row_index}"
    raise FormatError(
        f"the adapter's copy of {module}.weight {difference}. Use the base model that it was "
        "trained on, or merge it with PEFT's merge_and_unload() and load the merged model"
    )


def _iter_factor_pairs(
    tensors: Mapping[str, np.ndarray], a_suffix: str, b_suffix: str
) -> Iterator[tuple[str, LoraFactors]]:
    for name in tensors:
        stem = name.removesuffix(a_suffix).removesuffix(b_suffix)
        if stem == name:
            raise FormatError(
                f"the tensor {name!r} is not supported: only LoRAs on matrices are, "
                f"with names that end in {a_suffix} or {b_suffix}"
            )
        if not (stem + a_suffix in tensors and stem + b_suffix in tensors):
            raise FormatError(
                f"the tensor {name!r} is unpaired: expected {a_suffix} and {b_suffix}"
            )
        if name.endswith(a_suffix):
            a = np.atleast_2d(tensors[stem + a_suffix])
            b = np.atleast_2d(tensors[stem + b_suffix])
            yield stem, LoraFactors(a.astype(np.float32), b.astype(np.float32))


def _get_lora_alpha(config: Mapping[str, Any], module: str) -> float:
    try:
        for pattern, alpha in (config.get("alpha_pattern") or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return _validate_number(alpha, "alpha_pattern")
    except (re.error, AttributeError) as error:
        raise FormatError(f"alpha_pattern is malformed: {error}") from None
    return _validate_number(config.get("lora_alpha"), "lora_alpha")


def _validate_number(value: Any, name: str) -> float:
    if type(value) not in (int, float):
        raise FormatError(f"{name} is {value!r:.80}, not a number")
    return float(value)


def _reorder_factors(factors: LoraFactors, tensor: MappedTensor) -> LoraFactors:
    """Apply the GGUF row and column layout of `tensor` to the LoRA factors."""
    a, b = factors
    row_partition = tensor.row_segments
    if tensor.transform != IDENTITY or tensor.half_index is not None:
        raise FormatError(f"a LoRA on {tensor.parameter_name} is not supported")
    if row_partition is None:
        _validate_factors(tensor.name, factors, tensor.shape)
        return LoraFactors(
            a if tensor.column_permutation is None else a[:, tensor.column_permutation],
            b if tensor.row_permutation is None else b[tensor.row_permutation],
        )
    column_count = tensor.shape[-2 if row_partition.is_transposed else -1]
    _validate_factors(tensor.name, factors, (row_partition.total_row_count, column_count))
    b = b[row_partition.row_indices].reshape(*tensor.shape[:-2], -1, len(a))
    return LoraFactors(b.swapaxes(1, 2), a.T) if row_partition.is_transposed else LoraFactors(a, b)
