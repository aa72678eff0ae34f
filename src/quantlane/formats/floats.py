"""The unquantized formats: F32, F16 and BF16."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from quantlane.formats.bits import half
from quantlane.formats.definition import FORMATS, Field, FieldReader, Format
from quantlane.lang import Type, Value, bf16, f16, f32


@dataclass(frozen=True, eq=False, repr=False)
class FloatFormat(Format):
    element_type: Type

    @cached_property
    def blocked_format(self) -> "FloatFormat":
        """An equivalent format with blocks of 32 weights, for a GPU thread's 16-byte loads."""
        fields = (Field("values", 0, 32 * self.element_type.nbytes),)
        return FloatFormat(self.name, 32, fields, self.element_type)

    def decode_weights(self, read_field: FieldReader) -> Iterator[Value]:
        for byte_offset in range(0, self.block_bytes, self.element_type.nbytes):
            bits = read_field(byte_offset // 4 * 4) >> 8 * (byte_offset % 4)
            if self.element_type is f16:
                yield half(bits)
            else:
                yield (bits << 32 - self.element_type.bits).bitcast(f32)


for _format_name, _element_type in (("F32", f32), ("F16", f16), ("BF16", bf16)):
    FORMATS[_format_name] = FloatFormat(
        _format_name, 1, (Field("values", 0, _element_type.nbytes),), _element_type
    )
