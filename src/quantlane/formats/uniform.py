"""Formats with uniformly spaced levels and one scale per block."""

from collections.abc import Iterator
from itertools import batched
from typing import Any

from quantlane.formats.bits import BYTE_BROADCAST, byte, byte_bits, half, nibbles, spread_bits
from quantlane.formats.definition import block_format
from quantlane.formats.encoding import encoder, packed, woven
from quantlane.formats.sub_block import Run
from quantlane.lang import Value, target, total


@block_format(32, largest=15, zero=8, d=2, qs=16)
def Q4_0(block: Any) -> Iterator[Run]:
    yield Run(nibbles(block.qs), half(block.d))


@encoder(Q4_0)
def _(block: Any) -> Any:
    return {"d": block.d, "qs": packed(woven(block.codes, 2, 16), 4)}


@block_format(32, largest=15, d=2, m=2, qs=16)
def Q4_1(block: Any) -> Iterator[Run]:
    yield Run(nibbles(block.qs), half(block.d), minimum=-half(block.m))


@encoder(Q4_1)
def _(block: Any) -> Any:
    return {"d": block.d, "m": block.dmin ^ 0x8000, "qs": packed(woven(block.codes, 2, 16), 4)}


def _unpack_5bit_codes(block: Any) -> list[Value]:
    return [
        low_bits | spread_bits(block.qh[0], 4 * i, 16)
        for i, low_bits in enumerate(nibbles(block.qs))
    ]


@block_format(32, largest=31, zero=16, d=2, qh=4, qs=16)
def Q5_0(block: Any) -> Iterator[Run]:
    yield Run(_unpack_5bit_codes(block), half(block.d))


@encoder(Q5_0)
def _(block: Any) -> Any:
    return {
        "d": block.d,
        "qh": packed(block.codes, 1, 4),
        "qs": packed(woven(block.codes, 2, 16), 4),
    }


@block_format(32, largest=31, d=2, m=2, qh=4, qs=16)
def Q5_1(block: Any) -> Iterator[Run]:
    yield Run(_unpack_5bit_codes(block), half(block.d), minimum=-half(block.m))


@encoder(Q5_1)
def _(block: Any) -> Any:
    qs = packed(woven(block.codes, 2, 16), 4)
    return {"d": block.d, "m": block.dmin ^ 0x8000, "qh": packed(block.codes, 1, 4), "qs": qs}


@block_format(32, largest=255, zero=128, d=2, qs=32)
def Q8_0(block: Any) -> Iterator[Run]:
    yield Run([word ^ 0x80 * BYTE_BROADCAST for word in block.qs], half(block.d))


@encoder(Q8_0, range(-127, 128))
def _(block: Any) -> Any:
    """Pack codes from -127 to 127, excluding -128, which ggml's dot products cannot negate."""
    return {"d": block.d, "qs": packed([code - 127 for code in block.codes], 8)}


@block_format(128, largest=2, zero=1, d=2, signs=16)
def Q1_0(block: Any) -> Iterator[Run]:
    for word in block.signs:
        yield Run([spread_bits(word, 4 * i, 2) for i in range(8)], half(block.d))


@encoder(Q1_0, (-1, 1))
def _(block: Any) -> Any:
    return {"d": block.d, "signs": packed(block.codes, 1)}


@block_format(64, largest=3, zero=1, d=2, qs=16)
def Q2_0(block: Any) -> Iterator[Run]:
    def unpack_codes(packed_codes: Value) -> Value:
        code_pairs = (packed_codes | packed_codes << 12) & 0x000F000F
        return (code_pairs | code_pairs << 6) & 3 * BYTE_BROADCAST

    for j in range(2):
        yield Run([unpack_codes(byte(block.qs, 8 * j + i)) for i in range(8)], half(block.d))


@encoder(Q2_0)
def _(block: Any) -> Any:
    return {"d": block.d, "qs": packed(block.codes, 2)}


@block_format(256, largest=3, zero=1, qs=64, d=2)
def TQ2_0(block: Any) -> Iterator[Run]:
    for j in range(8):
        yield Run(
            [byte_bits(word, j % 4 * 2, 2) for word in block.qs[j // 4 * 8 :][:8]], half(block.d)
        )


@encoder(TQ2_0, range(-1, 2))
def _(block: Any) -> Any:
    return {"qs": packed(woven(block.codes, 4, 32), 2), "d": block.d}


@block_format(256, largest=2, zero=1, qs=48, qh=4, d=2)
def TQ1_0(block: Any) -> Iterator[Run]:
    """Decode ternary codes, which are the base-3 digits of the fraction byte / 256."""
    extract_digit = target().extract_ternary_digit
    groups = (block.qs[:8], 5), (block.qs[8:], 5), (block.qh, 4)
    codes = (
        extract_digit(word, i)
        for words, digit_count in groups
        for i in range(digit_count)
        for word in words
    )
    for _ in range(8):
        yield Run([next(codes) for _ in range(8)], half(block.d))


@encoder(TQ1_0)
def _(block: Any) -> Any:
    def pack_ternary_digits(codes: list[Value], digit_count: int) -> list[Value]:
        interleaved_codes = woven(codes, digit_count, len(codes) // digit_count)
        groups = batched(interleaved_codes, digit_count)
        base3_values = (
            total([code * 3 ** (4 - i) for i, code in enumerate(group)]) for group in groups
        )
        return packed([(base3_value * 256 + 242) // 243 for base3_value in base3_values], 8)

    qs = pack_ternary_digits(block.codes[:160], 5) + pack_ternary_digits(block.codes[160:240], 5)
    return {"qs": qs, "qh": pack_ternary_digits(block.codes[240:], 4), "d": block.d}
