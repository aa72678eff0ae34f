"""The portable GPU microkernels: int8 dot products, and f32 multiply-adds.

Both microkernels convert `record_columns` columns of a token or weight row to a record of
`record_words` words.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import ClassVar

from quantlane.formats import BlockFormat, Format, Layout
from quantlane.formats.bits import BYTE_BROADCAST
from quantlane.formats.definition import FieldReader
from quantlane.lang import (
    Pointer,
    Value,
    as_value,
    f32,
    fma,
    fold,
    i32,
    maximum,
    select,
    total,
    u32,
    when,
)
from quantlane.lang.gpu.targets import Gpu, gpu

Record = Sequence[Value]

_MIN_AMAX_BITS = 8 << 23  # the bits of 2^-119, whose scale is still a normal float
# Adding `_ROUNDING_BIAS` to a float x leaves round(x) + 128 in the low byte of the sum's bits.
_ROUNDING_BIAS = 1.5 * 2**23 + 128
_ROUNDING_BIAS_BITS = 0x4B400000


@dataclass(frozen=True)
class FloatDot:
    record_columns: ClassVar[int] = 4
    record_words: ClassVar[int] = 4
    columns_per_thread: ClassVar[int] = 4  # activation columns that one thread stages

    def stage_activations(
        self,
        x_values: list[Value],
        in_bounds_mask: Sequence[Value],
        record: Pointer,
        slice_index: Value,
    ) -> None:
        record.write(
            [
                select(is_in_bounds, x, 0.0).bitcast(u32)
                for x, is_in_bounds in zip(x_values, in_bounds_mask)
            ]
        )

    def decode_weights(
        self, format: Format, block_readers: Iterable[FieldReader]
    ) -> Iterator[Record]:
        values = (
            value.bitcast(u32)
            for block_reader in block_readers
            for value in format.decode_weights(block_reader)
        )
        return zip(*[values] * self.record_columns)

    def accumulate_dot(self, w: Record, x: Record, accumulator: Value) -> Value:
        for a, b in zip(w, x):
            accumulator = fma(a.bitcast(f32), b.bitcast(f32), accumulator)
        return accumulator


@dataclass(frozen=True)
class Int8Dot:
    """A microkernel whose record is one sub-block's signed codes, followed by four floats.

    For weights, the floats are the scale and the minimum. For activations, they are the scale, the
    correction for the weights' zero point, and the sum. Unused floats are zero.
    """

    record_columns: int
    # `record_columns // columns_per_thread` adjacent threads stage a record
    columns_per_thread: int
    sign_flip_mask: int  # 128 if codes must be shifted to fit a signed byte, else 0
    zero_point: int  # relative to the shifted codes
    # For formats with a minimum, the code to center on. A sub-block's mean is then multiplied by
    # the exact activation sum, and only the deviations by quantized activations.
    mid_code: int | None

    @property
    def record_words(self) -> int:
        return self.record_columns // 4 + 4

    def stage_activations(
        self,
        x_values: list[Value],
        in_bounds_mask: Sequence[Value],
        record: Pointer,
        slice_index: Value,
    ) -> None:
        """Quantize one thread's slice of a record. All threads of the subgroup must call this."""
        threads_per_record = self.record_columns // self.columns_per_thread

        def reduce_sub_block(x: Value) -> Value:
            return gpu().reduce_neighbours(Value.__add__, x, threads_per_record)

        # Comparing magnitudes as integers makes NaN the maximum, so that it propagates.
        max_abs = fold(maximum, [abs(x).bitcast(i32) for x in x_values])
        max_abs = gpu().reduce_neighbours(maximum, max_abs, threads_per_record)
        x_scale = maximum(max_abs, _MIN_AMAX_BITS).bitcast(f32) * (1 / 127)
        rounded_bits = [
            fma(x, gpu().reciprocal(x_scale), _ROUNDING_BIAS).bitcast(u32) for x in x_values
        ]
        codes = []
        for start in range(0, self.columns_per_thread, 4):
            word = total([code << 8 * i for i, code in enumerate(rounded_bits[start : start + 4])])
            codes.append((word - _ROUNDING_BIAS_BITS * BYTE_BROADCAST) ^ 0x80 * BYTE_BROADCAST)
        (record + slice_index * len(codes)).write(codes)
        offset = as_value(0.0)
        x_sum = offset
        center_code = self.zero_point if self.mid_code is None else self.mid_code
        if center_code:
            code_sum = as_value(0, i32)
            for word in codes:
                code_sum = gpu().dot4(word, as_value(BYTE_BROADCAST, u32), code_sum)
            offset = reduce_sub_block(code_sum).to(f32) * x_scale * -center_code
        if self.mid_code is not None:
            x_sum = reduce_sub_block(total(x_values))
            offset = fma(x_sum, self.mid_code - self.zero_point, offset)
        with when(slice_index == 0):
            metadata = [select(in_bounds_mask[0], x, 0.0) for x in (x_scale, offset, x_sum)]
            metadata.append(as_value(0.0))
            (record + self.record_columns // 4).write([x.bitcast(u32) for x in metadata])

    def decode_weights(
        self, format: Format, block_readers: Iterable[FieldReader]
    ) -> Iterator[Record]:
        assert isinstance(format, BlockFormat)
        for block_reader in block_readers:
            for sub_block in format.decode_sub_blocks(block_reader):
                zero = as_value(0.0)
                min_offset = zero if sub_block.minimum is None else sub_block.minimum
                floats = (sub_block.effective_scale, min_offset, zero, zero)
                metadata = [x.bitcast(u32) for x in floats]
                codes = [word ^ self.sign_flip_mask * BYTE_BROADCAST for word in sub_block.words]
                yield [*codes, *metadata]

    def accumulate_dot(self, w: Record, x: Record, accumulator: Value) -> Value:
        dot = as_value(0, i32)
        for a, b in zip(w[:-4], x[:-4]):
            dot = gpu().dot4(a, b, dot)
        scale = w[-4].bitcast(f32)
        min_offset = w[-3].bitcast(f32)
        x_scale = x[-4].bitcast(f32)
        offset = x[-3].bitcast(f32)
        x_sum = x[-2].bitcast(f32)
        if self.mid_code is not None:
            accumulator = fma(-min_offset, x_sum, accumulator)
        elif not self.zero_point:
            return fma(scale, dot.to(f32) * x_scale, accumulator)
        return fma(scale, fma(dot.to(f32), x_scale, offset), accumulator)


Microkernel = FloatDot | Int8Dot


@cache
def select_microkernel(layout: Layout, target: Gpu, is_exact: bool) -> Microkernel:
    format = layout.format
    if is_exact or not target.has_dot4 or not isinstance(format, BlockFormat):
        return FloatDot()
    sub_block_size, has_minimum, *_ = format.traits
    sign_flip_mask = 128 if format.max_code > 127 else 0
    mid_code = (format.max_code + 1) // 2 - sign_flip_mask if has_minimum else None
    columns_per_thread = 8 if target.subgroup >= 4 else sub_block_size
    zero_point = format.zero_point - sign_flip_mask
    return Int8Dot(sub_block_size, columns_per_thread, sign_flip_mask, zero_point, mid_code)
