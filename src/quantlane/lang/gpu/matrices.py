"""Cooperative matrices: `accumulator += left @ right`, with f16 inputs and f32 accumulation.

A tile's layout across a subgroup is opaque, so all threads of the subgroup must make each call with
the same arguments. Tiles are loaded from and stored to shared memory. `row_stride` is in elements
of the pointer's type, and every row must be 16-byte aligned.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Literal, NamedTuple

from quantlane.lang.control import loop
from quantlane.lang.memory import Pointer
from quantlane.lang.trace import get_current_trace
from quantlane.lang.types import Type
from quantlane.lang.values import Index, Value, Variable, as_value

MatrixRole = Literal["left", "right", "sums"]


@dataclass(frozen=True, eq=False, repr=False)
class MatrixType(Type):
    role: MatrixRole
    row_count: int
    column_count: int

    def __repr__(self) -> str:
        return f"{self.role}{self.row_count}x{self.column_count}"


_get_matrix_type = cache(MatrixType)


class MatrixShape(NamedTuple):
    """The shape of `accumulator[m, n] += left[m, k] @ right[k, n]`; see `Gpu.matrix_shapes`."""

    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"

    def iter_offsets(self, stop: int, step: int) -> Iterable[Index]:
        """Return a `range`, or a `loop` to cut compile time for an emulator's small tiles."""
        return range(0, stop, step) if self.k >= 16 else loop(0, stop, step, unroll=0)

    def left(self, pointer: Pointer, row_stride: int) -> Value:
        tile_type = _get_matrix_type("f", 16, 1, "left", self.m, self.k)
        return _load_matrix(tile_type, pointer, row_stride)

    def right(self, pointer: Pointer, row_stride: int, *, transposed: bool = False) -> Value:
        """Load the right operand, which is stored as [k, n], or as [n, k] if `transposed`."""
        tile_type = _get_matrix_type("f", 16, 1, "right", self.k, self.n)
        return _load_matrix(tile_type, pointer, row_stride, transposed)

    def sums(self) -> "Accumulator":
        return Accumulator(_get_matrix_type("f", 32, 1, "sums", self.m, self.n))


class Accumulator:
    """A zero-initialized f32 accumulator tile."""

    def __init__(self, type: MatrixType) -> None:
        self._type = type
        self._tile = Variable(0.0, type)

    def clear(self) -> None:
        self._tile.set(0.0)

    def add_product(self, left: Value, right: Value) -> None:
        args = left.node, right.node, self._tile.node
        node = get_current_trace().emit("matrix_product", self._type, *args, has_side_effect=False)
        self._tile.set(Value(node))

    def load_scale_tile(self, pointer: Pointer, row_stride: int) -> Value:
        """Load an f32 tile of the accumulator's shape, as the argument for `scale`."""
        return _load_matrix(self._type, pointer, row_stride)

    def scale(self, factors: Value) -> None:
        """Multiply the accumulator by the tile `factors`, element-wise."""
        node = get_current_trace().emit_pure("mul", self._type, self._tile.node, factors.node)
        self._tile.set(Value(node))

    def store(self, pointer: Pointer, row_stride: int) -> None:
        offset, access = pointer.get_offset_and_access()
        row_stride_bytes = as_value(row_stride * pointer.type.nbytes).node
        get_current_trace().emit(
            "matrix_store", None, offset, self._tile.node, row_stride_bytes, payload=access
        )


def _load_matrix(
    type: MatrixType, pointer: Pointer, row_stride: int, is_transposed: bool = False
) -> Value:
    offset, access = pointer.get_offset_and_access()
    layout_operands = (
        as_value(row_stride * pointer.type.nbytes).node,
        as_value(int(is_transposed)).node,
    )
    return Value(
        get_current_trace().emit(
            "matrix_load", type, offset, *layout_operands, payload=access, has_side_effect=False
        )
    )
