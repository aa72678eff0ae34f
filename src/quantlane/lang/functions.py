"""Functions of traced values. They are element-wise unless documented otherwise."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from quantlane.lang.trace import get_current_trace
from quantlane.lang.types import Type, boolean, i32
from quantlane.lang.values import (
    Index,
    Number,
    Value,
    as_value,
    emit_binary_op,
    unify_operands,
    vector,
)

if TYPE_CHECKING:
    from quantlane.lang.primitives import Target


def target() -> "Target":
    """Return the compilation target of the current trace, with its limits and primitives."""
    return get_current_trace().target


def select(condition: Value | bool, a: Number, b: Number) -> Value:
    true_value, false_value = map(Value, unify_operands(a, b))
    if isinstance(condition, bool):
        return true_value if condition else false_value
    type = true_value.type.x(max(true_value.lanes, condition.lanes))
    args = (
        as_value(condition, boolean.x(type.lanes)),
        as_value(true_value, type),
        as_value(false_value, type),
    )
    return Value(get_current_trace().emit_pure("select", type, *(arg.node for arg in args)))


def minimum(a: Number, b: Number) -> Value:
    """Return the smaller operand. As with `maximum`, a NaN operand may yield either operand."""
    return emit_binary_op("min", a, b)


def maximum(a: Number, b: Number) -> Value:
    return emit_binary_op("max", a, b)


def fma(a: Number, b: Number, c: Number) -> Value:
    """Return a * b + c, as a fused multiply-add if the hardware supports FMA."""
    unified_node, _ = unify_operands(Value(unify_operands(a, b)[0]), c)
    type = Value(unified_node).type
    if not type.is_float:
        return as_value(a, type) * b + c
    operands = [as_value(operand, type).node for operand in (a, b, c)]
    return Value(get_current_trace().emit_pure("fma", type, *operands))


def sqrt(x: Value) -> Value:
    return x.emit_unary_op("sqrt")


def rint(x: Value) -> Value:
    """Round `x` to the nearest integer, with ties to even."""
    return x.emit_unary_op("rint")


def ceil_div(a: Any, b: Index) -> Any:
    """Return a / b rounded up. The operands may be Python integers or traced integers."""
    return (a + (b - 1)) // b


def call(name: str, type: Type, *args: Value) -> Value:
    """Call the pure function or intrinsic `name`, which the target's compiler provides."""
    operands = [arg.node for arg in args]
    return Value(get_current_trace().emit_pure("call", type, *operands, payload=name))


def lane_numbers(lanes: int, scalar_type: Type = i32) -> Value:
    return vector(range(lanes), scalar_type)


def pack(scalars: Sequence[Value]) -> Value:
    """Build a vector with one lane for each of `scalars`."""
    if len(scalars) == 1:
        return scalars[0]
    vector_type = scalars[0].type.x(len(scalars))
    operands = [scalar.node for scalar in scalars]
    return Value(get_current_trace().emit_pure("pack", vector_type, *operands))


def shuffle(a: Value, lanes: Sequence[int], b: Value | None = None) -> Value:
    """Select the lanes with indices `lanes` from the concatenation of `a` and `b`."""
    if len(lanes) == 1:
        return a[lanes[0]] if b is None or lanes[0] < a.lanes else b[lanes[0] - a.lanes]
    nodes = a.node, (a if b is None else b).node
    result_type = a.type.x(len(lanes))
    return Value(
        get_current_trace().emit_pure("shuffle", result_type, *nodes, payload=tuple(lanes))
    )


def fold(combine: Callable[[Value, Value], Value], values: Sequence[Value]) -> Value:
    """Reduce `values` with `combine` as a balanced tree, for instruction-level parallelism."""
    if len(values) == 1:
        return values[0]
    midpoint = len(values) // 2
    return combine(fold(combine, values[:midpoint]), fold(combine, values[midpoint:]))


def total(values: Sequence[Value]) -> Value:
    return fold(Value.__add__, values)


def fold_lanes(
    combine: Callable[[Value, Value], Value], x: Value, result_lane_count: int = 1
) -> Value:
    """Reduce `x` by repeatedly combining its halves, until `result_lane_count` lanes remain."""
    while x.lanes > result_lane_count:
        half_lane_count = x.lanes // 2
        x = combine(
            shuffle(x, range(half_lane_count)),
            shuffle(x, range(half_lane_count, 2 * half_lane_count)),
        )
    return x


def sum_lanes(x: Value) -> Value:
    return fold_lanes(Value.__add__, x)


def max_lanes(x: Value) -> Value:
    return fold_lanes(maximum, x)
