"""CPU targets: one class per instruction set, with its primitives and tuning parameters."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from quantlane.lang.cpu import x86
from quantlane.lang.cpu.llvm import POINTER_TYPE, LlvmRenderer
from quantlane.lang.functions import call, select, shuffle, target
from quantlane.lang.memory import Pointer
from quantlane.lang.primitives import NIBBLE_SIGN_MASK, GatherIndices, Target, signed_byte
from quantlane.lang.trace import Node, Program, get_current_trace
from quantlane.lang.types import Type, bf16, f16, f32, i8, i16, i32, i64, u8, u16, u32
from quantlane.lang.values import BitField, Value, as_value, vector


@dataclass(frozen=True)
class Cpu(Target):
    """The generic CPU target: portable vector code for any processor that LLVM supports."""

    index_type: ClassVar[Type] = i64
    is_gpu: ClassVar[bool] = False
    has_addresses: ClassVar[bool] = True
    # Whether int8 products accumulate in 16 bits (`dot2`, then `multiply_add_pairs`) instead of 32.
    has_int16_accumulation: ClassVar[bool] = False
    # largest code for `dot_codes`; above 127 requires an unsigned dot product
    max_code: ClassVar[int] = 255
    # Tuning for one core's memory bandwidth: the number of concurrent read streams, the prefetch
    # distance summed over all streams, and whether to issue an additional L2 prefetch.
    memory_stream_count: ClassVar[int] = 2
    prefetch_distance_bytes: ClassVar[int] = 1536
    use_l2_prefetch: ClassVar[bool] = False
    has_amx: ClassVar[bool] = False
    has_dot2x2: ClassVar[bool] = False

    lanes: int = 8
    register_count: int = 16  # number of vector registers of `lanes` lanes
    shared_bytes: int = 1 << 20

    def source(self, program: Program) -> str:
        return LlvmRenderer(program).render_program()

    def dot_codes(self, codes: Value, x: Value, accumulator: Value) -> Value:
        """Return `accumulator` plus the dot product of four u8 `codes` and four i8 of `x`."""
        for i in range(4):
            accumulator = accumulator + codes.bits(8 * i, 8).bitcast(i32) * signed_byte(x, i)
        return accumulator

    def dot2x2(self, codes: Value, x: Value, accumulators: Value) -> Value:
        """Return `accumulators[token, row]` plus the dot products of 2 tokens and 2 weight rows.

        Each token in `x` and each row in `codes` has 8 signed bytes.
        """
        raise NotImplementedError

    def dot2(self, codes: Value, x: Value) -> Value:
        """Multiply like `dot_codes`, but sum pairs into 16-bit lanes, which must not overflow."""
        raise NotImplementedError

    def multiply_add_pairs(self, int16_pairs: Value, factors: Value) -> Value:
        """Multiply the 16-bit elements of `int16_pairs` and `factors`, and sum adjacent pairs."""
        raise NotImplementedError

    def insert_optimization_barrier(self, x: Value) -> Value:
        """Force `x` to be computed here, so that LLVM does not reassociate and spill long sums."""
        return x

    def broadcast_words(self, pointer: Pointer, word_count: int) -> Iterator[Value]:
        """Lazily load `word_count` words, a multiple of 4, and broadcast each to all lanes."""
        for i in range(word_count):
            yield as_value(pointer[i], pointer.type.x(self.lanes))

    def round_to_int(self, x: Value) -> Value:
        """Round `x` to the nearest integer by adding 1.5 * 2^23. Requires |x| < 2^22."""
        return (x + 1.5 * 2**23).bitcast(i32) - 0x4B400000

    def emit_pause(self) -> None:
        """Emit the processor's spin-wait hint instruction, if any."""


@dataclass(frozen=True)
class _ByteVectorCpu(Cpu):
    """The base of x86 and Arm: native f16 conversion, and byte operations as generic LLVM IR."""

    def lookup_bytes(self, table: Value, nibbles: Value) -> Value:
        raise NotImplementedError

    def lookup_nibbles(self, table: Sequence[int], word: Value) -> tuple[Value, Value]:
        entries = vector(list(table) * (4 * word.lanes // len(table)), u8)
        low, high = (
            self.lookup_bytes(entries, ((word >> shift) & 0x0F0F0F0F).bitcast(u8))
            for shift in (0, 4)
        )
        return low.bitcast(u32), high.bitcast(u32)

    def spread_bits(self, word: Value, bit_offset: int, fill_byte: int) -> Value:
        byte_indices = range(4 * word.lanes)
        broadcast_bytes = shuffle(
            word.bitcast(u8), [i // 4 * 4 + bit_offset // 8 for i in byte_indices]
        )
        bit_masks = vector([1 << bit_offset % 8 + i % 4 for i in byte_indices], u8)
        is_bit_set = broadcast_bytes & bit_masks == bit_masks
        return select(is_bit_set, as_value(fill_byte, u8), 0).bitcast(u32)

    def negate_codes(self, codes: Value, zero_point: int, signs: Value, bit_offset: int) -> Value:
        negation_offsets = self.spread_bits(signs, bit_offset, 2 * zero_point)
        return abs(codes.bitcast(i8) - negation_offsets.bitcast(i8)).bitcast(u32)

    def from_half(self, bits: Value) -> Value:
        return bits.to(u16).bitcast(f16).to(f32)

    def to_half(self, x: Value) -> Value:
        return x.to(f16).bitcast(u16).to(u32)


@dataclass(frozen=True)
class Avx2(_ByteVectorCpu):
    """x86 with AVX2. Tuned on Zen 3."""

    has_int16_accumulation: ClassVar[bool] = True
    memory_stream_count: ClassVar[int] = 4

    def gather(self, table: Pointer, index: Value) -> Value:
        """Use scalar loads: `vpgatherdd` is microcoded on AMD, and on Intel since Downfall."""
        return x86.gather_packed_indices(table, index.bitcast(u32))[0]

    def gather_batch(self, table: Pointer, indices: GatherIndices) -> Iterator[Value]:
        return x86.gather_by_loads(table, indices)

    def staircase(self, x: Value, edges: Sequence[float], heights: Sequence[float]) -> Value:
        if 8 < len(heights) <= 16 and x.lanes == self.lanes:
            return x86.bisect_thresholds(x, edges, heights)
        return super().staircase(x, edges, heights)

    def lookup_bytes(self, table: Value, nibbles: Value) -> Value:
        return call("llvm.x86.avx2.pshuf.b", table.type, table, nibbles)

    def lookup_nibbles(self, table: Sequence[int], word: Value) -> tuple[Value, Value]:
        if len(table) == 16:
            return super().lookup_nibbles(table, word)
        # No mask is needed: `vpshufb` ignores bits 4-6 of an index, and bit 7 is clear.
        entries = vector(list(table) * (word.lanes // 2), u8)
        low, high = (self.lookup_bytes(entries, (word >> shift).bitcast(u8)) for shift in (0, 4))
        return low.bitcast(u32), high.bitcast(u32)

    def spread_bits(self, word: Value, bit_offset: int, fill_byte: int) -> Value:
        if word.lanes != 8:  # AVX-512 has mask registers instead of `vpsignb`
            return super().spread_bits(word, bit_offset, fill_byte)
        bit_masks = [1 << bit_offset % 8 + i for i in range(4)] * 8
        field_bytes = x86.select_field_bytes([BitField(word, bit_offset, 4)] * 4)
        isolated_bits = field_bytes & vector(bit_masks, u8)
        fill_bytes = vector([-fill_byte if mask == 0x80 else fill_byte for mask in bit_masks], u8)
        result = call("llvm.x86.avx2.psign.b", isolated_bits.type, fill_bytes, isolated_bits)
        return result.bitcast(u32)

    def spread_signs(self, signs: BitField) -> Value:
        if signs.width == 7:
            return super().spread_signs(signs)
        # Mask each 16-bit half to its four sign bits, so that the multiplication has no carries.
        sign_words = x86.select_field_bytes([signs] * 4).bitcast(u32)
        masked_halfwords = (sign_words & 0x00CC0033).bitcast(u16)
        multipliers = vector([0x81 << 2, 0x81] * signs.word.lanes, u16)
        return (masked_halfwords * multipliers).bitcast(u32) & NIBBLE_SIGN_MASK

    def extract_ternary_digit(self, word: Value, digit_index: int) -> Value:
        # Each byte is biased by -128. Multiplying by 3 modulo 256 preserves the bias.
        fractions = (word ^ 0x80808080).bitcast(i8)
        for _ in range(digit_index):
            fractions = x86.make_opaque(fractions + fractions) + fractions
        first_threshold_bit, second_threshold_bit = (
            select(fractions > threshold - 128, as_value(1, i8), 0) for threshold in (85, 170)
        )
        return (first_threshold_bit + second_threshold_bit).bitcast(u32)

    def dot2(self, codes: Value, x: Value) -> Value:
        return call("llvm.x86.avx2.pmadd.ub.sw", i16.x(16), codes.bitcast(u8), x.bitcast(i8))

    def multiply_add_pairs(self, int16_pairs: Value, factors: Value) -> Value:
        return call("llvm.x86.avx2.pmadd.wd", i32.x(8), int16_pairs, factors.bitcast(i16))

    def insert_optimization_barrier(self, x: Value) -> Value:
        return Value(get_current_trace().emit("opaque", x.type, x.node, payload="v"))

    def emit_pause(self) -> None:
        get_current_trace().emit("call", None, payload="llvm.x86.sse2.pause")


@dataclass(frozen=True)
class Avx512Bw(Avx2):
    """AVX-512 without VNNI (Skylake servers): the AVX2 dot products on 512-bit vectors."""

    lanes: int = 16
    register_count: int = 32

    def lookup_bytes(self, table: Value, nibbles: Value) -> Value:
        return call("llvm.x86.avx512.pshuf.b.512", table.type, table, nibbles)

    def dot2(self, codes: Value, x: Value) -> Value:
        intrinsic_name = "llvm.x86.avx512.pmaddubs.w.512"
        return call(intrinsic_name, i16.x(32), codes.bitcast(u8), x.bitcast(i8))

    def multiply_add_pairs(self, int16_pairs: Value, factors: Value) -> Value:
        return call("llvm.x86.avx512.pmaddw.d.512", i32.x(16), int16_pairs, factors.bitcast(i16))


@dataclass(frozen=True)
class AvxVnni(Avx2):
    """x86 with AVX-VNNI. Like `Avx512`, it is tuned on Sapphire Rapids and Emerald Rapids."""

    has_int16_accumulation: ClassVar[bool] = False
    memory_stream_count: ClassVar[int] = 2
    use_l2_prefetch: ClassVar[bool] = True

    gather = Target.gather
    gather_batch = Target.gather_batch

    def dot_codes(self, codes: Value, x: Value, accumulator: Value) -> Value:
        intrinsic_name = f"llvm.x86.avx512.vpdpbusd.{32 * self.lanes}"
        return call(intrinsic_name, accumulator.type, accumulator, codes.bitcast(u8), x.bitcast(i8))


@dataclass(frozen=True)
class Avx512(AvxVnni, Avx512Bw):
    lanes: int = 16
    register_count: int = 32


@dataclass(frozen=True)
class Avx512Vbmi(Avx512):
    """AVX-512 with byte permutes (VBMI) and GFNI: Ice Lake, Zen 4 and later."""

    # Maximum entry count of a table that is read with permutes. Larger tables use a gather.
    max_permute_table_size: ClassVar[int] = 512
    permute_index_bits: ClassVar[int] = 6  # index bits that one permute instruction consumes

    def gather_batch(self, table: Pointer, indices: GatherIndices) -> Iterator[Value]:
        words = table.memory.values
        if (
            words is not None
            and len(words) <= self.max_permute_table_size
            and x86.can_permute(words)
        ):
            return x86.gather_by_permutes(words, indices, self.permute_index_bits)
        return super().gather_batch(table, indices)

    def spread_signs(self, signs: BitField) -> Value:
        word, bit_offset, width = signs
        bit_offsets = [bit_offset + i - 2 for i in range(4)]
        if width == 8:
            return x86.multishift_bytes(word, bit_offsets).bitcast(u32) & NIBBLE_SIGN_MASK
        # The last byte holds all 7 signs. Each matrix row XORs a subset into one bit, bit 7 first.
        sign_bytes = x86.multishift_bytes(word, [*bit_offsets[:3], bit_offset])
        affine_matrix = vector([0, 0x7F, 0, 0, 0, 1 << 3, 0, 0] * 8, u8)
        parity_bytes = call(
            "llvm.x86.vgf2p8affineqb.512",
            sign_bytes.type,
            sign_bytes,
            affine_matrix,
            as_value(0, u8),
        )
        is_parity_byte = x86.make_opaque(vector([0, 0, 0, 1] * 16, u8)) != 0
        return select(is_parity_byte, parity_bytes, sign_bytes).bitcast(u32) & NIBBLE_SIGN_MASK


@dataclass(frozen=True)
class Zen(Avx512Vbmi):
    """AMD Zen. Tuned on Zen 5, where gathers are microcoded and two-source permutes are fast."""

    max_permute_table_size: ClassVar[int] = 2048
    permute_index_bits: ClassVar[int] = 7
    prefetch_distance_bytes: ClassVar[int] = 6144
    use_l2_prefetch: ClassVar[bool] = False


@dataclass(frozen=True)
class Amx(Avx512Vbmi):
    """AVX-512 with the AMX tile registers of `lang.cpu.amx`."""

    has_amx: ClassVar[bool] = True

    def to_bfloats(self, low: Value, high: Value) -> Value:
        """Pack `low` and `high` as two bf16, flushing subnormals to zero as AMX does."""
        if low.lanes != self.lanes:
            return super().to_bfloats(low, high)
        bfloat_vector = call(
            "llvm.x86.avx512bf16.cvtne2ps2bf16.512", bf16.x(32), high, low
        ).bitcast(u16)
        return shuffle(bfloat_vector, [i // 2 + i % 2 * 16 for i in range(32)]).bitcast(u32)


@dataclass(frozen=True)
class Neon(_ByteVectorCpu):
    """Armv8.2 with the dot-product extension."""

    max_code: ClassVar[int] = 127

    lanes: int = 4
    register_count: int = 32

    def lookup_bytes(self, table: Value, nibbles: Value) -> Value:
        return call("llvm.aarch64.neon.tbl1", table.type, table, nibbles)

    def dot_codes(self, codes: Value, x: Value, accumulator: Value) -> Value:
        return call(
            "llvm.aarch64.neon.sdot",
            accumulator.type,
            accumulator,
            codes.bitcast(i8),
            x.bitcast(i8),
        )

    def insert_optimization_barrier(self, x: Value) -> Value:
        return Value(get_current_trace().emit("opaque", x.type, x.node, payload="w"))

    def broadcast_words(self, pointer: Pointer, word_count: int) -> Iterator[Value]:
        # `sdot` can take one lane of a vector as its operand
        for word_offset in range(0, word_count, 4):
            word_vector = self.insert_optimization_barrier((pointer + word_offset).load(4))
            yield from (shuffle(word_vector, [i] * 4) for i in range(4))

    def emit_pause(self) -> None:
        get_current_trace().emit("call", None, as_value(1, i32).node, payload="llvm.aarch64.hint")


@dataclass(frozen=True)
class I8mm(Neon):
    has_dot2x2: ClassVar[bool] = True

    def dot2x2(self, codes: Value, x: Value, accumulators: Value) -> Value:
        return call(
            "llvm.aarch64.neon.smmla",
            accumulators.type,
            accumulators,
            x.bitcast(i8),
            codes.bitcast(i8),
        )


def get_cpu_target() -> Cpu:
    """Return the target of the CPU kernel that is being traced."""
    current_target = target()
    assert isinstance(current_target, Cpu)
    return current_target


def emit_address(pointer: Pointer) -> Node:
    offset, access = pointer.get_offset_and_access()
    return get_current_trace().emit("address", POINTER_TYPE, offset, payload=access)


def call_function_pointer(
    function_pointer: Value, *args: Value | Pointer, return_type: Type | None = None
) -> Value:
    """Call a native function whose arguments are 64-bit integers or pointers."""
    nodes = [emit_address(arg) if isinstance(arg, Pointer) else arg.node for arg in args]
    return Value(
        get_current_trace().emit("call_address", return_type, function_pointer.node, *nodes)
    )
