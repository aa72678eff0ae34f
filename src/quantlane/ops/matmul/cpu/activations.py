"""Quantization of activations to int8, with one record per sub-block of the weight format."""

from dataclasses import dataclass

from quantlane.lang import (
    Pointer,
    Team,
    Value,
    f32,
    fold,
    fold_lanes,
    i8,
    i16,
    i32,
    loop,
    max_lanes,
    maximum,
    minimum,
    select,
    shuffle,
    sum_lanes,
)
from quantlane.lang.cpu.targets import get_cpu_target
from quantlane.ops.matmul.problem import Prologue

_MIN_AMAX_BITS = 8 << 23  # the bits of 2^-119, whose scale is still a normal float


@dataclass(frozen=True)
class Int8ActivationFormat:
    """The record layout of int8 activations.

    A record holds `sub_block_size` codes, their scale, a correction if `zero_point` is nonzero, and
    their sum if `has_sums`. The correction is `-zero_point * sum(codes)`. Using the correction as
    the initial value of the dot product accounts for the weights' zero point.
    """

    sub_block_size: int
    group_size: int  # columns that share a scale
    zero_point: int
    has_sums: bool
    has_exact_sums: bool  # sum the unquantized activations instead of the codes
    # AVX2 accumulates byte products in 16 bits. The scale is chosen so that the 16-bit sums cannot
    # overflow, which costs almost no precision and avoids widening early. With `use_int16_sums`, a
    # whole sub-block is accumulated in 16 bits, and `max_code_magnitude` bounds |code -
    # zero_point|. Otherwise a `max_code_magnitude` of 255 protects each pair of products.
    use_int16_sums: bool = False
    max_code_magnitude: int = 0

    @property
    def record_words(self) -> int:
        return self.sub_block_size // 4 + 1 + bool(self.zero_point) + self.has_sums

    def get_row_words(self, column_count: int) -> int:
        return column_count // self.sub_block_size * self.record_words

    def get_scale_pointer(self, record: Pointer) -> Pointer:
        return record + self.sub_block_size // 4

    def get_correction_pointer(self, record: Pointer) -> Pointer:
        return (self.get_scale_pointer(record) + 1).cast(i32)

    def get_sum_pointer(self, record: Pointer) -> Pointer:
        return record + (self.record_words - 1)

    def prepare_row(self, prologue: Prologue, row: Value, out: Pointer) -> None:
        norm_scale = prologue.compute_norm_scale(Team(), row)
        sub_block_count = self.group_size // self.sub_block_size
        sub_block_size = self.sub_block_size
        group_words = sub_block_count * self.record_words
        for group_index in loop(prologue.x.shape[1] // self.group_size):
            x_values = [
                prologue.load_activations(
                    row, group_index * self.group_size + j * sub_block_size, sub_block_size
                )
                for j in range(sub_block_count)
            ]
            max_abs = _compute_amax_bits(x_values)
            scale = self._compute_scale(x_values, maximum(max_abs, _MIN_AMAX_BITS).bitcast(f32))
            # Store 0 for an all-zero group. The minimum scale times a weight scale is subnormal,
            # which is slow on Intel cores.
            stored_scale = select(max_abs == 0, 0.0, scale) * norm_scale
            for j, x in enumerate(x_values):
                record = out + group_index * group_words + j * self.record_words
                self._write_record(record, x * (1.0 / scale), stored_scale)

    def _compute_scale(self, x_values: list[Value], max_abs: Value) -> Value:
        if not self.max_code_magnitude:
            return max_abs * (1 / 127)
        if self.use_int16_sums:
            # Leave a margin, since rounding adds up to 0.5 to each code.
            max_abs_sum = 32767 // self.max_code_magnitude - self.sub_block_size // 4
            pair_sums = [
                _add_lane_pairs(fold_lanes(Value.__add__, abs(x * (1 / max_abs_sum)), 4))
                for x in x_values
            ]
        else:
            pair_sums = [_add_lane_pairs(x * (1 / 127)) for x in x_values]
        # Map `max_abs` to an integer code, so that activations of equal magnitude stay exact.
        max_code = minimum(max_abs / _compute_amax_bits(pair_sums).bitcast(f32), 127.0).to(i32)
        return max_abs / max_code.to(f32)

    def _write_record(self, record: Pointer, scaled_values: Value, scale: Value) -> None:
        codes = get_cpu_target().round_to_int(scaled_values)
        record.cast(i8).store(codes)
        self.get_scale_pointer(record).store(scale)
        byte_position_sums = fold_lanes(Value.__add__, codes, 4)
        if self.zero_point and self.use_int16_sums:
            correction_pointer = self.get_correction_pointer(record).cast(i16)
            pair_sums = shuffle(_add_lane_pairs(byte_position_sums), [0, 2])
            correction_pointer.store(pair_sums * -self.zero_point)
        elif self.zero_point:
            correction_pointer = self.get_correction_pointer(record)
            correction_pointer.store(sum_lanes(byte_position_sums) * -self.zero_point)
        if self.has_sums:
            addends = scaled_values if self.has_exact_sums else byte_position_sums
            self.get_sum_pointer(record).store(sum_lanes(addends) * scale)


def _compute_amax_bits(x_values: list[Value]) -> Value:
    """Return the bits of the maximum magnitude. Comparing as integers propagates NaN."""
    return max_lanes(fold(maximum, [abs(x).bitcast(i32) for x in x_values]))


def _add_lane_pairs(x: Value) -> Value:
    """Return the sum of lanes 2i and 2i + 1 in both of those lanes."""
    return x + shuffle(x, [lane ^ 1 for lane in range(x.lanes)])
