"""Descriptors that validate GGUF metadata on access: `hidden_size = count("embedding_length")`."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self, cast

import numpy as np

from quantlane.errors import FormatError

Metadata = dict[str, Any]  # the Python types of the values decide their GGUF types


@dataclass(frozen=True)
class MetadataField:
    name: str  # the GGUF key, without the architecture prefix
    default: Any  # a value, a function of the config, or None if the key is required
    validator: Callable[[Any], bool]
    error_message: str  # reported if `validator` rejects the value
    converter: Callable[[Any], Any] = lambda value: value
    zero_is_unset: bool = False
    per_layer: bool = False  # the key may hold a list with one value per layer
    portable: bool = True  # False if llama.cpp ignores the key; conversion then warns

    def __get__(self, config: "MetadataFields | None", owner: type) -> Any:
        if config is None:
            return self
        value = config.metadata.get(self.name)
        if self.per_layer and isinstance(value, list):
            value = config.get_layer_value(self.name)
        if value is not None and not self.validator(value):
            raise config.make_error(self.name, self.error_message)
        if value is None or (self.zero_is_unset and not value):
            return self.get_default(config)
        return self.converter(value)

    def get_default(self, config: "MetadataFields") -> Any:
        if self.default is None:
            raise config.make_error(self.name, "is missing")
        return self.default(config) if callable(self.default) else self.default


class _LayerPatternField(MetadataField):
    def __get__(self, config: "MetadataFields | None", owner: type) -> Any:
        value = super().__get__(config, owner)
        if config is None or isinstance(config.metadata.get(self.name), list):
            return value
        return not value or ((config.layer or 0) + 1) % value != 0


# Like `dataclasses.field`, the constructors below are typed as the attribute that they declare.
_declare_field: Callable[..., Any] = MetadataField


def count(name: str, default: Any = None, **options: bool) -> int:
    min_value = 0 if options.get("zero_is_unset") else 1
    error_message = f"must be an integer of at least {min_value}"
    field: int = _declare_field(
        name,
        default,
        lambda value: type(value) is int and min_value <= value < 2**31,
        error_message,
        **options,
    )
    return field


def optional_count(name: str, default: Any = 0, **options: bool) -> int:
    """Declare an integer field for which a stored zero means unset."""
    return count(name, default, zero_is_unset=True, **options)


def kernel_size_field(name: str) -> int:
    """Declare the kernel size of a short convolution."""
    error_message = "must be an integer from 2 to 64"
    field: int = _declare_field(
        name, None, lambda value: type(value) is int and 2 <= value <= 64, error_message
    )
    return field


def int_list_field(name: str, *, is_uint64: bool = False) -> list[Any]:
    """Declare a list of integers, empty by default. With `is_uint64`, GGUF stores it as uint64."""

    def is_valid(values: object) -> bool:
        return isinstance(values, list) and all(
            type(value) is int and 0 <= value < 2**63 for value in values
        )

    element_type = np.uint64 if is_uint64 else int
    error_message = "must be a list of non-negative integers"
    field: list[Any] = _declare_field(
        name, [], is_valid, error_message, lambda values: [*map(element_type, values)]
    )
    return field


def number(name: str, default: Any = None, **options: bool) -> float:
    error_message = "must be a finite, non-negative number"
    field: float = _declare_field(
        name, default, is_non_negative_number, error_message, float, **options
    )
    return field


def factor(name: str, default: Any = 1.0, **options: bool) -> float:
    """Declare a float field for which a stored zero means unset."""
    return number(name, default, zero_is_unset=True, **options)


def flag(name: str, default: Any, **options: bool) -> bool:
    field: bool = _declare_field(
        name, default, (0, 1).__contains__, "must be a boolean", bool, **options
    )
    return field


def pattern(name: str, period: int, **options: Any) -> bool:
    """Declare a per-layer flag, stored as a list or as a period n (False in every n-th layer)."""
    error_message = "must be a non-negative integer, or a list with one boolean per layer"
    field: Any = _LayerPatternField(
        name,
        period,
        lambda value: isinstance(value, int) and value >= 0,
        error_message,
        per_layer=True,
        **options,
    )
    return cast(bool, field)


def choice(name: str, *supported_values: Any) -> Any:
    """Declare a field that must be one of `supported_values`. The first is the default."""
    error_message = f"is not supported, expected {' or '.join(map(repr, supported_values))}"
    return MetadataField(name, supported_values[0], supported_values.__contains__, error_message)


def is_non_negative_number(value: object) -> bool:
    """Return whether `value` is a non-negative int or float within the range of f32."""
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < 1e38


class MetadataFields:
    """The metadata under an architecture's prefix, for the whole model or for one `layer`."""

    num_hidden_layers = count("block_count")
    # The number of trailing multi-token prediction (MTP) layers, for speculative decoding.
    mtp_layer_count = optional_count("nextn_predict_layers")

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self.key_prefix = f"{metadata['general.architecture']}."
        self.metadata: Metadata = {
            name.removeprefix(self.key_prefix): value
            for name, value in metadata.items()
            if name.startswith(self.key_prefix)
        }
        self.layer: int | None = None
        self.config_names_by_key: Mapping[str, str] = {}  # set if the source is config.json

    @classmethod
    def get_fields(cls) -> dict[str, MetadataField]:
        """Return the fields by attribute name, in order of first declaration."""
        attributes = {
            name: field for base in cls.__mro__[::-1] for name, field in vars(base).items()
        }
        return {
            name: field for name, field in attributes.items() if isinstance(field, MetadataField)
        }

    @property
    def layer_indices(self) -> range:
        if self.mtp_layer_count >= self.num_hidden_layers:
            reason = f"must be less than block_count = {self.num_hidden_layers}"
            raise self.make_error("nextn_predict_layers", reason)
        return range(self.num_hidden_layers - self.mtp_layer_count)

    def get_layer_config(self, layer_index: int) -> Self:
        layer_config = copy.copy(self)
        layer_config.layer = layer_index
        return layer_config

    def get_layer_value(self, name: str) -> Any:
        """Return this layer's entry of a per-layer list, in which zero means not applicable.

        If `self.layer` is None, return the nonzero value that all layers share.
        """
        values = self.metadata[name]
        if len(values) != self.num_hidden_layers:
            reason = f"must list one value for each of {self.num_hidden_layers} layers"
            raise self.make_error(name, reason)
        if self.layer is not None:
            return values[self.layer]
        nonzero_values = [value for value in values[: len(self.layer_indices)] if value] or [0]
        if any(value != nonzero_values[0] for value in nonzero_values):
            raise self.make_error(
                name, "differs between layers, which transformers does not support"
            )
        return nonzero_values[0]

    def is_zero_for_layer(self, name: str) -> bool:
        """Return whether the key `name` holds a per-layer list with zero for this layer."""
        return isinstance(self.metadata.get(name), list) and not self.get_layer_value(name)

    def make_error(self, name: str, reason: str) -> FormatError:
        """Return an error that names the key as the source file does: GGUF or config.json."""
        value_text = f" = {self.metadata[name]!r:.80}" if name in self.metadata else ""
        if self.config_names_by_key:
            name = f"config.json: {self.config_names_by_key.get(name, name)}"
            return FormatError(f"{name}{value_text} {reason}")
        return FormatError(f"{self.key_prefix}{name}{value_text} {reason}")
