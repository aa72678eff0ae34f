"""Validating accessors for config.json. A null value is treated as absent."""

from typing import Any

from quantlane.errors import FormatError
from quantlane.models.config.fields import is_non_negative_number

HFConfig = dict[str, Any]


def make_config_error(name: str, value: object, reason: str = "is not supported") -> FormatError:
    if value is None:
        return FormatError(f"config.json: {name} is missing")
    return FormatError(f"config.json: {name} = {value!r:.80} {reason}")


def get_section(config: HFConfig, name: str) -> HFConfig:
    """Return the nested object `name` without its null entries, or {} if it is absent."""
    section = config.get(name) or {}
    if not isinstance(section, dict):
        raise make_config_error(name, section, "must be an object")
    return {name: value for name, value in section.items() if value is not None}


def get_int(config: HFConfig, name: str, default: int | None = None, *, min_value: int = 1) -> int:
    value = default if config.get(name) is None else config[name]
    if type(value) is not int or not min_value <= value < 2**31:
        raise make_config_error(name, value, f"must be an integer of at least {min_value}")
    return value


def get_positive_float(config: HFConfig, name: str, default: float | None = None) -> float:
    value: Any = default if config.get(name) is None else config[name]
    if not is_non_negative_number(value) or not value:
        raise make_config_error(name, value, "must be a positive number")
    return float(value)
