"""Traced values and their operators.

A Python number is converted to the type of the other operand, and a scalar is broadcast to a
vector. `//` and `%` round toward zero, as in C; `>>` is an arithmetic shift for signed types.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

from quantlane.lang.trace import Node, get_current_trace
from quantlane.lang.types import Type, boolean, f32

type Number = Value | float
type Index = Value | int

_IDENTITY_ELEMENTS = {"add": 0, "sub": 0, "or": 0, "xor": 0, "shl": 0, "shr": 0, "mul": 1, "div": 1}
_COMMUTATIVE_OPS = {"add", "or", "xor", "mul"}
_COMPARISON_OPS = {"lt", "le", "gt", "ge", "eq", "ne"}
_INTEGER_ONLY_OPS = {"floordiv", "rem", "and", "or", "xor", "shl", "shr"}


def emit_binary_op(op: str, a: Number, b: Number) -> "Value":
    left_node, right_node = unify_operands(a, b)
    type = left_node.type
    assert type is not None
    if type.is_float and op in _INTEGER_ONLY_OPS:
        raise TypeError(f"`//`, `%`, shifts and bitwise operators expect integers, got {type}")
    op = "div" if op == "floordiv" else op
    if op in _IDENTITY_ELEMENTS and not (type.is_float and op == "add"):
        if right_node.op == "const" and right_node.payload == _IDENTITY_ELEMENTS[op]:
            return Value(left_node)
        if (
            left_node.op == "const"
            and left_node.payload == _IDENTITY_ELEMENTS[op]
            and op in _COMMUTATIVE_OPS
        ):
            return Value(right_node)
    result_type = boolean.x(type.lanes) if op in _COMPARISON_OPS else type
    return Value(get_current_trace().emit_pure(op, result_type, left_node, right_node))


def _make_operator(op: str) -> Callable[["Value", Number], "Value"]:
    return lambda self, other: emit_binary_op(op, self, other)


def _make_reflected_operator(op: str) -> Callable[["Value", Number], "Value"]:
    return lambda self, other: emit_binary_op(op, other, self)


class Value:
    """A traced scalar or vector, whose value is computed when the kernel runs."""

    __slots__ = ("_node",)
    __array_ufunc__ = None  # makes NumPy scalars defer to this class's reflected operators

    def __init__(self, node: Node) -> None:
        self._node = node

    @property
    def node(self) -> Node:
        return self._node

    @property
    def type(self) -> Type:
        assert self._node.type is not None
        return self._node.type

    @property
    def lanes(self) -> int:
        return self.type.lanes

    __add__ = _make_operator("add")
    __radd__ = _make_reflected_operator("add")
    __sub__ = _make_operator("sub")
    __rsub__ = _make_reflected_operator("sub")
    __mul__ = _make_operator("mul")
    __rmul__ = _make_reflected_operator("mul")
    __floordiv__ = _make_operator("floordiv")
    __rfloordiv__ = _make_reflected_operator("floordiv")
    __mod__ = _make_operator("rem")
    __rmod__ = _make_reflected_operator("rem")
    __and__ = _make_operator("and")
    __rand__ = _make_reflected_operator("and")
    __or__ = _make_operator("or")
    __ror__ = _make_reflected_operator("or")
    __xor__ = _make_operator("xor")
    __rxor__ = _make_reflected_operator("xor")
    __lshift__ = _make_operator("shl")
    __rlshift__ = _make_reflected_operator("shl")
    __rshift__ = _make_operator("shr")
    __rrshift__ = _make_reflected_operator("shr")
    __lt__ = _make_operator("lt")
    __le__ = _make_operator("le")
    __gt__ = _make_operator("gt")
    __ge__ = _make_operator("ge")

    def __eq__(self, other: Number) -> "Value":  # type: ignore[override]
        return emit_binary_op("eq", self, other)

    def __ne__(self, other: Number) -> "Value":  # type: ignore[override]
        return emit_binary_op("ne", self, other)

    def __truediv__(self, other: Number) -> "Value":
        return emit_binary_op("div", self.to(f32), other)

    def __rtruediv__(self, other: Number) -> "Value":
        return emit_binary_op("div", other, self.to(f32))

    def __neg__(self) -> "Value":
        return self.emit_unary_op("neg")

    def __invert__(self) -> "Value":
        return self.emit_unary_op("not")

    def __abs__(self) -> "Value":
        return self if self.type.type_code == "u" else self.emit_unary_op("abs")

    def __bool__(self) -> bool:
        raise TypeError("cannot convert a traced Value to bool: use `when`, `select`, `&` or `|`")

    def __getitem__(self, lane_index: int) -> "Value":
        if not 0 <= lane_index < self.lanes:
            raise IndexError(f"lane index {lane_index} is out of range [0, {self.lanes})")
        if self.lanes == 1:
            return self
        trace = get_current_trace()
        return Value(trace.emit_pure("extract", self.type.scalar, self.node, payload=lane_index))

    def emit_unary_op(self, op: str) -> "Value":
        return Value(get_current_trace().emit_pure(op, self.type, self.node))

    def to(self, scalar_type: Type) -> "Value":
        """Convert each lane to `scalar_type`. Float-to-integer conversion rounds toward zero."""
        result_type = scalar_type.x(self.lanes)
        if result_type is self.type:
            return self
        return Value(get_current_trace().emit_pure("convert", result_type, self.node))

    def bitcast(self, scalar_type: Type) -> "Value":
        """Reinterpret the bits as `scalar_type`. The lane count changes to preserve the size."""
        result_type = scalar_type.x(self.type.nbytes // scalar_type.scalar.nbytes)
        if result_type is self.type:
            return self
        return Value(get_current_trace().emit_pure("bitcast", result_type, self.node))

    def bits(self, start: Index, count: int) -> "Value":
        """Extract `count` bits at bit offset `start` from each unsigned lane."""
        if isinstance(start, int) and start + count == self.type.bits:
            return self >> start
        return (self >> start) & ((1 << count) - 1)


class Variable(Value):
    """A mutable value, which loops and branches may update with `set`, `+=`, `-=` or `*=`."""

    def __init__(self, first: Number, type: Type | None = None) -> None:
        value = as_value(first, type)
        super().__init__(
            get_current_trace().emit("variable", value.type, value.node, has_side_effect=False)
        )

    @property
    def node(self) -> Node:
        return get_current_trace().emit("read", self.type, self._node, has_side_effect=False)

    def get(self) -> Value:
        """Return the current value. Later assignments do not affect the result."""
        return Value(self.node)

    def set(self, value: Number) -> Self:
        get_current_trace().emit("write", None, self._node, as_value(value, self.type).node)
        return self

    def __iadd__(self, other: Number) -> Self:
        return self._update_in_place(self + other)

    def __isub__(self, other: Number) -> Self:
        return self._update_in_place(self - other)

    def __imul__(self, other: Number) -> Self:
        return self._update_in_place(self * other)

    def _update_in_place(self, value: Value) -> Self:
        if value.type.is_float and not self.type.is_float:
            raise TypeError(
                f"cannot accumulate {value.type} into a Variable of type {self.type}: "
                "initialize the Variable with 0.0, not 0"
            )
        return self.set(value)


class BitField(NamedTuple):
    """A reference to a bit field in a word. It lets a target extract several fields at once."""

    word: Value
    start: int
    width: int

    @property
    def value(self) -> Value:
        return self.word.bits(self.start, self.width)


def as_value(x: Number, type: Type | None = None) -> Value:
    """Return `x` as a traced value, converted and broadcast to `type` if that is not None."""
    if not isinstance(x, Value):
        if type is None:
            type = f32 if isinstance(x, float) else get_current_trace().target.index_type
        return Value(get_current_trace().get_constant(_coerce_constant(x, type), type))
    if type is None or x.type is type:
        return x
    if x._node.op == "const" and x.lanes == 1:
        return as_value(x._node.payload, type)
    x = x.to(type.scalar)
    if x.lanes == type.lanes:
        return x
    if x.lanes != 1:
        raise TypeError(f"cannot broadcast {x.type} to {type}: the lane counts differ")
    return Value(get_current_trace().emit_pure("splat", type, x.node))


def vector(numbers: Sequence[float], scalar_type: Type) -> Value:
    """Return a constant vector whose lanes are `numbers`."""
    if len(numbers) == 1:
        return as_value(numbers[0], scalar_type)
    constants = tuple(_coerce_constant(value, scalar_type) for value in numbers)
    return Value(get_current_trace().get_constant(constants, scalar_type.x(len(numbers))))


def unify_operands(a: Number, b: Number) -> tuple[Node, Node]:
    """Promote `a` and `b` to one type. Prefer a float type, then the wider type, then `a.type`."""
    operand_types = [operand.type for operand in (a, b) if isinstance(operand, Value)]
    if not operand_types:
        operand_types = [as_value(a).type]
    common_type = max(
        operand_types, key=lambda operand_type: (operand_type.is_float, operand_type.bits)
    )
    if isinstance(a, float) or isinstance(b, float):
        common_type = f32
    common_type = common_type.x(max(operand_type.lanes for operand_type in operand_types))
    return as_value(a, common_type).node, as_value(b, common_type).node


def _coerce_constant(value: float, type: Type) -> float:
    """Convert `value` to `type`. Integers wrap, so a hexadecimal mask is valid for signed types."""
    if type.is_float:
        return float(value)
    sign_bias = 1 << (type.bits - 1) if type.type_code == "i" else 0
    return (int(value) + sign_bias) % (1 << type.bits) - sign_bias
