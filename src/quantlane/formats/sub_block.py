"""The decoded sub-block (`Run`), and the validation of a custom decoder's output."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from quantlane.lang import Type, Value, as_value, f32, i32, u32

_F32_DESCRIPTION = "an f32, such as `half(b.d)` or `bits.bitcast(f32)`"


@dataclass(frozen=True, eq=False)
class Run:
    """A sub-block of 16 or 32 weights, each equal to `scale * step * (code - zero) - minimum`.

    Codes are unsigned bytes, packed four per word. `step` is a small integer sub-scale. If it is
    separate from a `scale` that the whole block shares, kernels can accumulate the block in
    integers.
    """

    words: Sequence[Value]
    scale: Value
    step: Value | None = None
    minimum: Value | None = None

    @property
    def effective_scale(self) -> Value:
        return self.scale if self.step is None else self.scale * self.step.bitcast(i32).to(f32)


def validate_sub_block(format_name: str, sub_block: object, lane_count: int) -> Run:
    """Validate a decoder's `sub_block`, and cast its fields to vectors of `lane_count` lanes."""

    def coerce_field(field_name: str, value: Any, type: Type, expected: str) -> Value:
        if (
            isinstance(value, Value)
            and value.type.bits == 32
            and value.type.is_float == type.is_float
        ):
            return as_value(value.bitcast(type), type.x(lane_count))
        if isinstance(value, Real if type.is_float else Integral):
            return as_value(float(value), type.x(lane_count))
        raise TypeError(
            f"in {format_name}, Run.{field_name} must be {expected}, got {describe_value(value)}"
        )

    if not isinstance(sub_block, Run):
        raise TypeError(f"{format_name} must yield Run objects, got {describe_value(sub_block)}")
    if not isinstance(sub_block.words, Iterable):
        raise TypeError(
            f"in {format_name}, Run.words must be a list, got {describe_value(sub_block.words)}"
        )
    words = [
        coerce_field("words", word, u32, "integers that pack four codes each")
        for word in sub_block.words
    ]
    scale = coerce_field("scale", sub_block.scale, f32, _F32_DESCRIPTION)
    step = sub_block.step
    if step is not None:
        step = coerce_field("step", step, u32, "an integer")
    minimum = sub_block.minimum
    if minimum is not None:
        minimum = coerce_field("minimum", minimum, f32, _F32_DESCRIPTION)
    return Run(words, scale, step, minimum)


def describe_value(value: object) -> str:
    if isinstance(value, Value):
        return f"a Value of type {value.type.scalar}"
    return "a sequence" if isinstance(value, Sequence) else repr(value)
