"""The base compilation target, with a portable implementation of each hardware primitive.

A subclass overrides the primitives for which its hardware has an instruction. A "word" is a u32
that packs four bytes in little-endian order.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from quantlane.lang.control import barrier, thread_index, when
from quantlane.lang.functions import fma, minimum, rint, select, total
from quantlane.lang.memory import Pointer, shared
from quantlane.lang.trace import Program, get_current_trace
from quantlane.lang.transcendentals import LN2_HIGH, LN2_LOW, compute_exp_series, compute_normal_log
from quantlane.lang.types import Type, f32, i32, u32
from quantlane.lang.values import BitField, Value, as_value

GatherIndices = Iterator[Sequence[BitField]]  # a low and an optional high field: see `Table.gather`
NIBBLE_SIGN_MASK = 0x44444444  # the bits that `spread_signs` can set


@dataclass(frozen=True)
class Target:
    index_type: ClassVar[Type] = i32  # type of sizes, strides and loop counters
    is_gpu: ClassVar[bool] = True
    has_addresses: ClassVar[bool] = False  # if False, a view is passed as a buffer and an offset

    lanes: int = 1  # 32-bit lanes in a vector
    shared_bytes: int = 16384  # maximum shared memory per workgroup or CPU task
    max_threads: int = 1  # maximum threads per workgroup

    def source(self, program: Program) -> str:
        """Generate the source code of `program` in this target's language."""
        raise NotImplementedError

    def reduce_workgroup(self, combine: Callable[[Value, Value], Value], x: Value) -> Value:
        """Reduce `x` over the workgroup, and return the result in every thread.

        All threads must call this, and the workgroup size must be a power of two.
        """
        thread_id = thread_index()
        thread_count = get_current_trace().thread_count
        partial_results = shared(x.type, thread_count)
        barrier()  # in a loop, other threads may still be reading the previous result
        partial_results[thread_id] = x
        for log2_stride in range(thread_count.bit_length() - 2, -1, -1):
            barrier()
            with when(thread_id < 1 << log2_stride):
                partial_results[thread_id] = combine(
                    partial_results[thread_id], partial_results[thread_id + (1 << log2_stride)]
                )
        barrier()
        return partial_results[0]

    def gather(self, table: Pointer, index: Value) -> Value:
        return table[index.bitcast(i32)]

    def gather_batch(self, table: Pointer, indices: GatherIndices) -> Iterator[Value]:
        for low_field, *high_fields in indices:
            index = low_field.value | high_fields[0].value << 8 if high_fields else low_field.value
            yield self.gather(table, index)

    def staircase(self, x: Value, edges: Sequence[float], heights: Sequence[float]) -> Value:
        """Return `heights[i]` as an f32, where `x` exceeds exactly i of the ascending `edges`."""
        result = as_value(float(heights[0]), x.type)
        for threshold, next_value in zip(edges, heights[1:]):
            result = select(x > threshold, float(next_value), result)
        return result

    def lookup_nibbles(self, table: Sequence[int], word: Value) -> tuple[Value, Value]:
        """Look up each nibble of `word` in `table`, which has 8 or 16 one-byte entries.

        Return two words: the entries for the low nibbles, and those for the high nibbles. Every
        nibble must be less than `len(table)`.
        """
        table_words = [
            int.from_bytes(bytes(table[i : i + 4]), "little") for i in range(0, len(table), 4)
        ]
        constants = [as_value(table_word, word.type) for table_word in table_words]

        def lookup_entry(bit_offset: int) -> Value:
            candidates = constants
            for bit_index in range(2, len(table).bit_length() - 1):
                is_bit_set = word & 1 << bit_offset + bit_index != 0
                candidates = [
                    select(is_bit_set, upper_word, lower_word)
                    for lower_word, upper_word in zip(candidates[::2], candidates[1::2])
                ]
            return candidates[0].bits(word.bits(bit_offset, 2) << 3, 8)

        low, high = (
            total([lookup_entry(8 * i + nibble_offset) << 8 * i for i in range(4)])
            for nibble_offset in (0, 4)
        )
        return low, high

    def spread_bits(self, word: Value, bit_offset: int, fill_byte: int) -> Value:
        """Return a word whose byte i is `fill_byte` if bit `bit_offset + i` is set, and else 0.

        `bit_offset` must be a multiple of 4.
        """
        return (word.bits(bit_offset, 4) * 0x00204081 & 0x01010101) * fill_byte

    def spread_signs(self, signs: BitField) -> Value:
        """Move eight sign bits to bit 2 of eight nibbles: signs 0-3 to the low nibbles, 4-7 high.

        An 8-bit field must be byte-aligned. For a 7-bit field, the eighth sign is its even-parity
        bit.
        """
        word, bit_offset, width = signs
        low_sign_bits = word.bits(bit_offset, 7)
        high_sign_bit = word.bits(bit_offset + 7, 1) if width == 8 else None
        # The product has sign i at bit 8i + 2 and sign i + 4 at bit 8i + 6, without carries.
        sign_mask = low_sign_bits * (0x00204081 << 2) & NIBBLE_SIGN_MASK
        if high_sign_bit is None:
            return sign_mask | sign_mask * 0x11111111 & 1 << 30
        return sign_mask | high_sign_bit << 30

    def negate_codes(self, codes: Value, zero_point: int, signs: Value, bit_offset: int) -> Value:
        """Replace byte i with `2 * zero_point - byte` if bit `bit_offset + i` of `signs` is set.

        `zero_point` must be a power of two up to 64, and each code must be between `zero_point` and
        `2 * zero_point`.
        """
        negation_mask = self.spread_bits(signs, bit_offset, 2 * zero_point - 1)
        return (codes ^ negation_mask) + (negation_mask & 0x01010101)

    def extract_ternary_digit(self, word: Value, digit_index: int) -> Value:
        """Return base-3 digit `digit_index` of each byte, read as the fraction byte / 256."""
        # Multiply even and odd bytes separately, so that no carry reaches an adjacent byte.
        even_bytes = word & 0x00FF00FF
        odd_bytes = word >> 8 & 0x00FF00FF
        for _ in range(digit_index + 1):
            even_bytes = (even_bytes & 0x00FF00FF) * 3
            odd_bytes = (odd_bytes & 0x00FF00FF) * 3
        return (even_bytes >> 8 & 0x00030003) | (odd_bytes & 0x03000300)

    def dot4(self, a: Value, b: Value, sum: Value) -> Value:
        """Return `sum` plus the dot product of the four signed bytes of `a` and of `b`."""
        products = [signed_byte(a, i) * signed_byte(b, i) for i in range(4)]
        return sum + total(products)

    def from_half(self, bits: Value) -> Value:
        """Convert the f16 in the low 16 bits of a u32 to f32. The high bits are ignored."""
        magnitude = bits & 0x7FFF
        normal_bits = (magnitude << 13) + select(magnitude >= 0x7C00, 224 << 23, 112 << 23).to(u32)
        subnormal_bits = (magnitude.to(f32) * 2.0**-24).bitcast(u32)
        magnitude_bits = select(magnitude < 0x400, subnormal_bits, normal_bits)
        return (magnitude_bits | (bits & 0x8000) << 16).bitcast(f32)

    def to_half(self, x: Value) -> Value:
        """Round `x` to the nearest f16, and return it in the low 16 bits of a u32."""
        magnitude = x.bitcast(u32) & 0x7FFFFFFF
        normal_bits = (magnitude - (112 << 23) + 0xFFF + magnitude.bits(13, 1)) >> 13
        subnormal_bits = rint(minimum(abs(x), 1.0) * 2.0**24).to(i32).to(u32)
        finite_bits = select(magnitude < 113 << 23, subnormal_bits, minimum(normal_bits, 0x7C00))
        return select(magnitude > 0x7F800000, 0x7E00, finite_bits) | x.bitcast(u32) >> 16 & 0x8000

    def to_bfloat(self, x: Value) -> Value:
        bits = x.bitcast(u32)
        is_nan = bits & 0x7FFFFFFF > 0x7F800000
        return select(is_nan, 0x7FC0, (bits + 0x7FFF + bits.bits(16, 1)) >> 16)

    def to_halves(self, low: Value, high: Value) -> Value:
        return self.to_half(low) | self.to_half(high) << 16

    def to_bfloats(self, low: Value, high: Value) -> Value:
        return self.to_bfloat(low) | self.to_bfloat(high) << 16

    def fast_exp(self, x: Value) -> Value:
        """Return e^x, with a relative error under 2e-7 for x in [-87, 88].

        The result underflows to 0 below that range and overflows to infinity above it. NaN
        propagates.
        """
        clamped_x = select(x < -88.0, -88.0, select(x > 89.0, 89.0, x))
        # Adding 1.5 * 2^23 puts the rounded base-2 exponent in the low mantissa bits.
        biased_exponent = fma(clamped_x, 1 / math.log(2), 1.5 * 2**23)
        exponent = biased_exponent - 1.5 * 2**23
        remainder = fma(exponent, -LN2_LOW, fma(exponent, -LN2_HIGH, clamped_x))
        polynomial = compute_exp_series(remainder, degree=6)
        return polynomial * ((biased_exponent.bitcast(u32) << 23) + (127 << 23)).bitcast(f32)

    def fast_log(self, x: Value) -> Value:
        """Return the natural logarithm of `x`, which must be positive, normal and finite."""
        return compute_normal_log(x)


def signed_byte(word: Value, i: int) -> Value:
    return (word << 24 - 8 * i).bitcast(i32) >> 24
