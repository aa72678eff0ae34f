"""Validation of scalar arguments."""

import math
from numbers import Integral, Real


def validate_number(name: str, value: object) -> float:
    """Return `value` as a float. Infinities pass; NaN and bool do not."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if math.isnan(value):
        raise ValueError(f"{name} must be a number, not NaN")
    return float(value)


def validate_integer(name: str, value: object, minimum: int = 1) -> int:
    """Return `value` as an int that is at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value}")
    return int(value)


def validate_optional_integer(name: str, value: object, minimum: int = 1) -> int | None:
    return None if value is None else validate_integer(name, value, minimum)
