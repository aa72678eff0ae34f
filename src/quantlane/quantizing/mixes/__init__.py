"""Resolves a quantization mix to a plan, which assigns a format to each tensor."""

import math
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Protocol

from quantlane.errors import FormatError
from quantlane.files import TensorInfo
from quantlane.files.tensor_types import get_tensor_type
from quantlane.models.weights.placement import parse_layer_index
from quantlane.ops.quantize import FLOAT_DTYPES
from quantlane.quantizing.mixes.rules import (
    CATEGORY_PATTERNS,
    COMMON_RULES,
    FALLBACK_FORMATS,
    MIX_ALIASES,
    MIXES,
    RULES_BY_CATEGORY,
    TensorContext,
)

TensorFormats = dict[str, str]  # tensor name to format

FLOAT_FORMATS = tuple(FLOAT_DTYPES)
# Small, error-sensitive matrices, which no mix quantizes to a block format.
_SENSITIVE_TENSOR_PATTERN = re.compile(r"altup|laurel|per_layer_model_proj|indexer\.[qk]_proj")


class ModelContents(Protocol):
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]

    def is_quantizable(self, name: str) -> bool: ...


def parse_mix_name(name: str) -> str:
    mix = MIX_ALIASES.get(name.upper(), name.upper())
    if mix not in MIXES:
        raise ValueError(f"cannot convert to {name}: choose from {', '.join(MIXES)}")
    return mix


def plan_mix(
    model: ModelContents,
    mix: str,
    pure: bool = False,
    overrides: Mapping[str, str] | None = None,
    has_importance: bool = False,
) -> TensorFormats:
    """Select formats as llama-quantize does. The first matching `overrides` pattern applies.

    Warn about tensors that use a fallback format because their rows are not block-aligned.
    """
    mix = parse_mix_name(mix)
    requested_formats = {}
    base_format = MIXES[mix].format
    for category, tensor_context in _iter_tensor_contexts(model, has_importance):
        name = tensor_context.name
        is_mxfp4_experts = model.tensors[name].format == "MXFP4" and "exps." in name
        is_float_mix = base_format in FLOAT_FORMATS
        if is_mxfp4_experts or (not is_float_mix and _SENSITIVE_TENSOR_PATTERN.search(name)):
            continue
        rules = [] if pure or is_float_mix else COMMON_RULES + RULES_BY_CATEGORY[category]
        matching_formats = (
            rule.format
            for rule in rules
            if mix in rule.mixes.split() and rule.predicate(tensor_context)
        )
        requested_formats[name] = next(matching_formats, base_format)
    for pattern, format in reversed(list((overrides or {}).items())):
        requested_formats |= dict.fromkeys(
            find_matching_tensors(model, pattern), _parse_format_name(format)
        )
    plan = {name: tensor.format for name, tensor in model.tensors.items()}
    plan |= {
        name: select_compatible_format(requested_format, model.tensors[name].shape[-1])
        for name, requested_format in requested_formats.items()
    }
    _warn_about_fallbacks(model, requested_formats, plan)
    return plan


def select_compatible_format(format: str, column_count: int) -> str:
    """Return `format`, or a fallback if its block size does not divide `column_count`."""
    candidates = format, FALLBACK_FORMATS.get(format, "F16"), "F16"
    return next(
        candidate
        for candidate in candidates
        if column_count % get_tensor_type(candidate).block_size == 0
    )


def apply_plan(model: ModelContents, plan: Mapping[str, str]) -> dict[str, TensorInfo]:
    """Return the tensor infos of the output file under `plan`."""
    return {name: with_format(tensor, plan[name]) for name, tensor in model.tensors.items()}


def compute_plan_bytes(model: ModelContents, plan: Mapping[str, str]) -> int:
    return sum(tensor.nbytes for tensor in apply_plan(model, plan).values())


def get_dominant_mix(tensors: Mapping[str, TensorInfo]) -> str:
    """Return the mix whose base format has the most bytes, to label a custom allocation."""

    def count_mix_bytes(mix: str) -> int:
        return sum(
            tensor.nbytes for tensor in tensors.values() if tensor.format == MIXES[mix].format
        )

    return max(MIXES, key=count_mix_bytes)


def with_format(tensor: TensorInfo, format: str) -> TensorInfo:
    _, block_size, block_bytes = get_tensor_type(format)
    nbytes = math.prod(tensor.shape) // block_size * block_bytes
    return replace(tensor, format=format, nbytes=nbytes)


def _iter_tensor_contexts(
    model: ModelContents, has_importance: bool
) -> Iterator[tuple[str, TensorContext]]:
    architecture = model.metadata["general.architecture"]

    def get_int_setting(key: str, default: int) -> int:
        value = model.metadata.get(f"{architecture}.{key}", default)
        value = value[0] if isinstance(value, list) and value else value  # use layer 0's value
        if not isinstance(value, int):
            raise FormatError(f"{architecture}.{key} is {value!r:.80}, expected an integer")
        return value

    head_count = get_int_setting("attention.head_count", 0)
    expert_count = get_int_setting("expert_count", 0)
    kv_head_count = get_int_setting("attention.head_count_kv", head_count)
    gqa_group_size = head_count // (kv_head_count or head_count + 1)
    layer_count = get_int_setting("block_count", 0)
    model_properties = (layer_count, gqa_group_size, expert_count, architecture, has_importance)
    names_by_category = defaultdict(list)
    for name in sorted(
        filter(model.is_quantizable, model.tensors),
        key=lambda tensor_name: (_get_layer_index(tensor_name), tensor_name),
    ):
        category = next(
            category for category, pattern in CATEGORY_PATTERNS.items() if re.search(pattern, name)
        )
        is_tied = category == "embedding" and "output.weight" not in model.tensors
        names_by_category["head" if is_tied else category].append(name)
    for category, names in names_by_category.items():
        for category_index, name in enumerate(names):
            # In a dense model, the index counts only the layers with a matrix of this category.
            layer_index = _get_layer_index(name) if expert_count > 1 else category_index
            column_count = model.tensors[name].shape[-1]
            tensor_properties = (name, column_count, category_index, len(names), layer_index)
            yield category, TensorContext(*tensor_properties, *model_properties)


def _get_layer_index(name: str) -> int:
    return -1 if (layer_index := parse_layer_index(name)) is None else layer_index


def find_matching_tensors(model: ModelContents, pattern: str) -> list[str]:
    try:
        names = [name for name in model.tensors if re.search(pattern, name)]
    except re.error as error:
        raise ValueError(f"{pattern!r} is not a regular expression: {error}") from None
    if not (quantizable_names := list(filter(model.is_quantizable, names))):
        reason = "only tensors that are never quantized" if names else "no tensor's name"
        raise ValueError(f"the pattern {pattern!r} matches {reason}")
    return quantizable_names


def _parse_format_name(name: str) -> str:
    formats = dict.fromkeys(mix.format for mix in MIXES.values())
    if name.upper() not in formats:
        raise ValueError(f"a tensor cannot be stored as {name}: choose from {', '.join(formats)}")
    return name.upper()


def _warn_about_fallbacks(
    model: ModelContents, requested_formats: TensorFormats, plan: TensorFormats
) -> None:
    shapes_by_fallback = defaultdict(list)
    for name, format in requested_formats.items():
        if plan[name] != format:
            shapes_by_fallback[format, plan[name]].append(model.tensors[name].shape)
    total_weight_count = sum(math.prod(tensor.shape) for tensor in model.tensors.values())
    for (format, fallback), fallback_shapes in shapes_by_fallback.items():
        weight_fraction = sum(map(math.prod, fallback_shapes)) / total_weight_count
        row_lengths = ", ".join(map(str, sorted({shape[-1] for shape in fallback_shapes})))
        warnings.warn(
            f"{weight_fraction:.0%} of the weights, in {len(fallback_shapes)} of the tensors, "
            f"fall back to {fallback}: row length {row_lengths} is not a multiple of the "
            f"{format} block size {get_tensor_type(format).block_size}",
            stacklevel=3,
        )
