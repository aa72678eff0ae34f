"""The I-quants of 1 to 3 bits: each index selects 4 or 8 weights from a codebook (grid)."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from quantlane.formats.bits import field, half, iter_bit_fields, spread_bits
from quantlane.formats.codebooks import (
    build_byte_grid_table,
    build_nibble_grid_table,
    get_grid_levels,
    load_grid,
)
from quantlane.formats.definition import block_format
from quantlane.formats.encoding import encoder, joined, packed
from quantlane.formats.levels import Codebook
from quantlane.formats.sub_block import Run
from quantlane.lang import BitField, Value, target
from quantlane.lang.primitives import NIBBLE_SIGN_MASK

_IQ1_GRID = build_nibble_grid_table("IQ1_S")
_IQ2_XXS_GRID = build_nibble_grid_table("IQ2_XXS")
_IQ2_XS_GRID = build_nibble_grid_table("IQ2_XS")
_IQ2_S_GRID = build_nibble_grid_table("IQ2_S")
_IQ3_XXS_GRID = build_byte_grid_table("IQ3_XXS", zero_point=32, level_step=2)
_IQ3_S_GRID = build_byte_grid_table("IQ3_S", zero_point=16)


def _decode_sub_scale(scale_code: Value) -> Value:
    return scale_code << 1 | 1


def _decode_iq1_entry(entry: Value, delta_sign_bit: Value) -> tuple[Value, Value]:
    """Decode eight weights of -1, 0 or 1, all shifted by ±1/8, to codes in units of 1/8."""
    codes = [8 * level + delta + 9 for delta in (1, -1) for level in [*get_grid_levels("IQ1_S"), 0]]
    return target().lookup_nibbles(codes, entry | -delta_sign_bit & NIBBLE_SIGN_MASK)


@block_format(256, largest=18, zero=9, d=2, qs=32, qh=16)
def IQ1_S(block: Any) -> Iterator[Run]:
    entries = _IQ1_GRID.gather(
        iter_bit_fields(block.qs, 8), iter_bit_fields(block.qh, 3, (0, 3, 6, 9, 16, 19, 22, 25))
    )
    for j in range(8):
        high_bits = field(block.qh, j, 16)
        words = list[Value]()
        for _ in range(4):
            words += _decode_iq1_entry(next(entries), high_bits >> 15)
        yield Run(words, half(block.d) * 0.125, _decode_sub_scale(high_bits.bits(12, 3)))


@encoder(IQ1_S, Codebook(lambda: load_grid("IQ1_S"), shifts=(0.125, -0.125)), steps=range(1, 16, 2))
def _(block: Any) -> Any:
    sub_blocks = [
        [*(i >> 8 for i in block.codes[4 * j :][:4]), block.steps[j] | block.drops[j] << 3]
        for j in range(8)
    ]
    qh = joined(
        [bit_field for sub_block in sub_blocks for bit_field in zip(sub_block, (3, 3, 3, 3, 4))]
    )
    return {"d": block.d, "qs": packed(block.codes, 8), "qh": qh}


@block_format(256, largest=18, zero=9, qs=32, qh=16, scales=8)
def IQ1_M(block: Any) -> Iterator[Run]:
    scales = [field(block.scales, i, 16) for i in range(4)]
    d = scales[0] >> 12 | scales[1] >> 12 << 4 | scales[2] >> 12 << 8 | scales[3] >> 12 << 12
    entries = _IQ1_GRID.gather(
        iter_bit_fields(block.qs, 8), iter_bit_fields(block.qh, 3, range(0, 32, 4))
    )
    for j in range(16):
        words: list[Value] = []
        for i in (2 * j, 2 * j + 1):
            words += _decode_iq1_entry(next(entries), field(block.qh, i, 4) >> 3)
        yield Run(words, half(d) * 0.125, _decode_sub_scale(scales[j // 4].bits(j % 4 * 3, 3)))


@encoder(
    IQ1_M,
    Codebook(lambda: np.concatenate([load_grid("IQ1_S") + delta for delta in (0.125, -0.125)])),
    steps=range(1, 16, 2),
)
def _(block: Any) -> Any:
    scale_groups = [[*block.steps[4 * i :][:4], block.d >> 4 * i] for i in range(4)]
    scales = joined([pair for group in scale_groups for pair in zip(group, (3, 3, 3, 3, 4))])
    return {"qs": packed(block.codes, 8), "qh": packed(block.codes, 4, 8), "scales": scales}


def _decode_iq2_entries(entries: Iterator[Value], signs: Iterator[BitField]) -> Iterator[Value]:
    """Yield two words of signed codes per grid entry. Each of `signs` has 7 or 8 bits."""
    codes = [43 + sign * level for sign in (1, -1) for level in [*get_grid_levels("IQ2_XXS"), 0]]
    for sign_mask, entry in zip(map(target().spread_signs, signs), entries):
        yield from target().lookup_nibbles(codes, entry | sign_mask)


def _build_signed_codebook(format_name: str, grid_scale: float, sign_mode: Any) -> Codebook:
    return Codebook(lambda: load_grid(format_name) * grid_scale, sign_mode)


def _pack_signs_and_sub_scale(block: Any, sub_block_index: int) -> list[Value]:
    """Pack one sub-block's word: 7 of every 8 sign bits, and then the 4-bit sub-scale."""
    signs = [
        (sign, 1) for i, sign in enumerate(block.signs[32 * sub_block_index :][:32]) if i % 8 < 7
    ]
    return joined([*signs, (block.steps[sub_block_index], 4)])


def _pack_indices_and_signs(block: Any, high_bit_count: int) -> dict[str, Any]:
    index_fields = {"qs": packed(block.codes, 8), "qh": packed(block.codes, high_bit_count, 8)}
    return {
        "d": block.d,
        **index_fields,
        "signs": packed(block.signs, 1),
        "scales": packed(block.steps, 4),
    }


@block_format(256, largest=86, zero=43, d=2, qs=64)
def IQ2_XXS(block: Any) -> Iterator[Run]:
    sign_scale_words = block.qs[1::2]
    words = _decode_iq2_entries(
        _IQ2_XXS_GRID.gather(iter_bit_fields(block.qs[::2], 8)),
        signs=iter_bit_fields(sign_scale_words, 7, (0, 7, 14, 21)),
    )
    for sign_scale_word in sign_scale_words:
        yield Run(
            [next(words) for _ in range(8)],
            half(block.d) * 0.125,
            _decode_sub_scale(sign_scale_word >> 28),
        )


@encoder(IQ2_XXS, _build_signed_codebook("IQ2_XXS", 0.125, "even"), steps=range(1, 32, 2))
def _(block: Any) -> Any:
    sub_blocks = (
        packed(block.codes[4 * j :][:4], 8) + _pack_signs_and_sub_scale(block, j) for j in range(8)
    )
    return {"d": block.d, "qs": [word for sub_block in sub_blocks for word in sub_block]}


@block_format(256, largest=86, zero=43, d=2, qs=64, scales=8)
def IQ2_XS(block: Any) -> Iterator[Run]:
    words = _decode_iq2_entries(
        _IQ2_XS_GRID.gather(iter_bit_fields(block.qs, 9, (0, 16))),
        signs=iter_bit_fields(block.qs, 7, (9, 25)),
    )
    for j in range(16):
        yield Run(
            [next(words) for _ in range(4)],
            half(block.d) * 0.125,
            _decode_sub_scale(field(block.scales, j, 4)),
        )


@encoder(IQ2_XS, _build_signed_codebook("IQ2_XS", 0.125, "even"), steps=range(1, 32, 2))
def _(block: Any) -> Any:
    indices_with_signs = [
        index | packed(block.signs[8 * i :][:7], 1)[0] << 9 for i, index in enumerate(block.codes)
    ]
    return {"d": block.d, "qs": packed(indices_with_signs, 16), "scales": packed(block.steps, 4)}


@block_format(256, largest=86, zero=43, d=2, qs=32, signs=32, qh=8, scales=8)
def IQ2_S(block: Any) -> Iterator[Run]:
    words = _decode_iq2_entries(
        _IQ2_S_GRID.gather(iter_bit_fields(block.qs, 8), iter_bit_fields(block.qh, 2)),
        signs=iter_bit_fields(block.signs, 8),
    )
    for j in range(16):
        yield Run(
            [next(words) for _ in range(4)],
            half(block.d) * 0.125,
            _decode_sub_scale(field(block.scales, j, 4)),
        )


@encoder(IQ2_S, _build_signed_codebook("IQ2_S", 0.125, "any"), steps=range(1, 32, 2))
def _(block: Any) -> Any:
    return _pack_indices_and_signs(block, high_bit_count=2)


@block_format(256, largest=63, zero=32, d=2, qs=64, rest=32)
def IQ3_XXS(block: Any) -> Iterator[Run]:
    entries = _IQ3_XXS_GRID.gather(iter_bit_fields(block.qs, 8))
    for sign_scale_word in block.rest:
        signs = _add_parity_bits(sign_scale_word)
        words = [target().negate_codes(next(entries), 32, signs, 4 * i) for i in range(8)]
        yield Run(words, half(block.d) * 0.5, _decode_sub_scale(sign_scale_word >> 28))


@encoder(IQ3_XXS, _build_signed_codebook("IQ3_XXS", 0.25, "even"), steps=range(1, 32, 2))
def _(block: Any) -> Any:
    sign_scale_words = [word for j in range(8) for word in _pack_signs_and_sub_scale(block, j)]
    return {"d": block.d, "qs": packed(block.codes, 8), "rest": sign_scale_words}


def _add_parity_bits(packed_signs: Value) -> Value:
    """Expand four groups of 7 sign bits to four bytes with even parity."""
    signs = packed_signs & 0x7F
    for i in (1, 2, 3):
        signs |= packed_signs << i & 0x7F << 8 * i
    parity = signs
    for shift in (4, 2, 1):  # bit 7 of each byte depends only on the bits of that byte
        parity ^= parity << shift
    return signs | parity & 0x80808080


@block_format(256, largest=31, zero=16, d=2, qs=64, qh=8, signs=32, scales=4)
def IQ3_S(block: Any) -> Iterator[Run]:
    entries = _IQ3_S_GRID.gather(iter_bit_fields(block.qs, 8), iter_bit_fields(block.qh, 1))
    for j, signs in enumerate(block.signs):
        # Grid values are odd, so 16 - v equals 16 + v with bits 1-4 flipped.
        words = [next(entries) ^ spread_bits(signs, 4 * i, 0x1E) for i in range(8)]
        yield Run(words, half(block.d), _decode_sub_scale(field(block.scales, j, 4)))


@encoder(IQ3_S, _build_signed_codebook("IQ3_S", 1, "any"), steps=range(1, 32, 2))
def _(block: Any) -> Any:
    return _pack_indices_and_signs(block, high_bit_count=1)
