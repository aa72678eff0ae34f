"""The types of the kernel language."""

from dataclasses import dataclass
from functools import cache
from typing import Literal

TypeCode = Literal["bool", "i", "u", "f", "bf"]


@dataclass(frozen=True, eq=False)
class Type:
    """A scalar or vector type. Types are interned, so they are compared with `is`."""

    type_code: TypeCode
    bits: int
    lanes: int

    def __repr__(self) -> str:
        scalar_name = "bool" if self.type_code == "bool" else f"{self.type_code}{self.bits}"
        return scalar_name if self.lanes == 1 else f"{scalar_name}x{self.lanes}"

    def x(self, lane_count: int) -> "Type":
        """Return the type with this scalar type and `lane_count` lanes, as in `f32.x(8)`."""
        return make_type(self.type_code, self.bits, lane_count)

    @property
    def scalar(self) -> "Type":
        return self.x(1)

    @property
    def nbytes(self) -> int:
        return self.bits * self.lanes // 8

    @property
    def is_float(self) -> bool:
        return self.type_code in ("f", "bf")


@cache
def make_type(type_code: TypeCode, bit_width: int, lane_count: int) -> Type:
    return Type(type_code, bit_width, lane_count)


boolean = make_type("bool", 1, 1)
i8 = make_type("i", 8, 1)
i16 = make_type("i", 16, 1)
i32 = make_type("i", 32, 1)
i64 = make_type("i", 64, 1)
u8 = make_type("u", 8, 1)
u16 = make_type("u", 16, 1)
u32 = make_type("u", 32, 1)
u64 = make_type("u", 64, 1)
f32 = make_type("f", 32, 1)
# f16 and bf16 are storage types: a load converts to f32, and a store rounds from f32.
f16 = make_type("f", 16, 1)
bf16 = make_type("bf", 16, 1)
