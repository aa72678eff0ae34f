"""The K-quants: blocks of 256 weights, with an integer sub-scale for each sub-block."""

from collections.abc import Iterator
from typing import Any

from quantlane.formats.bits import byte, byte_bits, field, half
from quantlane.formats.definition import block_format
from quantlane.formats.encoding import encoder, packed, woven
from quantlane.formats.sub_block import Run
from quantlane.lang import Value, f32, i32, signed_byte


def _unpack_2bit_codes(qs: Any, sub_block_index: int, destination_bit: int = 0) -> list[Value]:
    """Unpack the 2-bit codes of one of 16 sub-blocks. A byte holds codes 32 weights apart."""
    return [
        byte_bits(word, sub_block_index // 2 % 4 * 2, 2, destination_bit)
        for word in qs[sub_block_index // 8 * 8 + sub_block_index % 2 * 4 :][:4]
    ]


def _scale_integer(scale: Value, multiplier: Value) -> Value:
    return scale * multiplier.bitcast(i32).to(f32)


@block_format(256, largest=3, scales=16, qs=64, d=2, dmin=2)
def Q2_K(block: Any) -> Iterator[Run]:
    for j in range(16):
        sub_scale = field(block.scales, 2 * j, 4)
        sub_min = field(block.scales, 2 * j + 1, 4)
        yield Run(
            _unpack_2bit_codes(block.qs, j),
            half(block.d),
            sub_scale,
            _scale_integer(half(block.dmin), sub_min),
        )


@encoder(Q2_K, steps=range(16))
def _(block: Any) -> Any:
    scales = packed(woven([*block.steps, *block.drops], 2, 16), 4)
    return {
        "scales": scales,
        "qs": packed(woven(block.codes, 4, 32), 2),
        "d": block.d,
        "dmin": block.dmin,
    }


@block_format(256, largest=7, zero=4, hmask=32, qs=64, scales=12, d=2)
def Q3_K(block: Any) -> Iterator[Run]:
    for j in range(16):
        high_words = [byte_bits(word, j // 2, 1, to=2) for word in block.hmask[j % 2 * 4 :][:4]]
        scale_low_bits = byte_bits(block.scales[j // 4 % 2], j // 8 * 4, 4)
        sub_scales = scale_low_bits | byte_bits(block.scales[2], j // 4 * 2, 2, to=4)
        words = [
            low_bits | high_bits
            for low_bits, high_bits in zip(_unpack_2bit_codes(block.qs, j), high_words)
        ]
        yield Run(words, half(block.d), byte([sub_scales], j % 4) - 32)


@encoder(Q3_K, steps=range(-32, 32))
def _(block: Any) -> Any:
    scales = packed(woven(block.steps, 2, 8), 4) + packed(woven(block.steps, 4, 4), 2, 4)
    hmask = packed(woven(block.codes, 8, 32), 1, 2)
    qs = packed(woven(block.codes, 4, 32), 2)
    return {"hmask": hmask, "qs": qs, "scales": scales, "d": block.d}


def _decode_6bit_scale_sub_block(block: Any, sub_block_index: int, words: list[Value]) -> Run:
    """Decode a Q4_K or Q5_K sub-block. `block.scales` packs 8 scales and 8 minimums of 6 bits."""

    def unpack_6bit_value(word_index: int) -> Value:
        lower_group = byte_bits(block.scales[word_index], 0, 6)
        upper_low_bits = byte_bits(block.scales[2], 4 * word_index, 4)
        upper_group = upper_low_bits | byte_bits(block.scales[word_index], 6, 2, to=4)
        return byte([lower_group, upper_group], sub_block_index)

    return Run(
        words,
        half(block.d),
        unpack_6bit_value(0),
        _scale_integer(half(block.dmin), unpack_6bit_value(1)),
    )


def _unpack_4bit_codes(qs: Any, sub_block_index: int) -> list[Value]:
    return [
        byte_bits(word, sub_block_index % 2 * 4, 4) for word in qs[sub_block_index // 2 * 8 :][:8]
    ]


def _pack_4bit_fields(block: Any) -> dict[str, Any]:
    leading_bytes = [
        low_bits | high_bits >> 4 << 6
        for scale_codes in (block.steps, block.drops)
        for low_bits, high_bits in zip(scale_codes, scale_codes[4:])
    ]
    scales = packed(leading_bytes, 8) + packed(woven([*block.steps[4:], *block.drops[4:]], 2, 4), 4)
    return {
        "d": block.d,
        "dmin": block.dmin,
        "scales": scales,
        "qs": packed(woven(block.codes, 2, 32), 4),
    }


@block_format(256, largest=15, d=2, dmin=2, scales=12, qs=128)
def Q4_K(block: Any) -> Iterator[Run]:
    for j in range(8):
        yield _decode_6bit_scale_sub_block(block, j, _unpack_4bit_codes(block.qs, j))


@encoder(Q4_K, steps=range(64))
def _(block: Any) -> Any:
    return _pack_4bit_fields(block)


@block_format(256, largest=31, d=2, dmin=2, scales=12, qh=32, qs=128)
def Q5_K(block: Any) -> Iterator[Run]:
    for j in range(8):
        words = [
            low_bits | byte_bits(high_bits, j, 1, to=4)
            for low_bits, high_bits in zip(_unpack_4bit_codes(block.qs, j), block.qh)
        ]
        yield _decode_6bit_scale_sub_block(block, j, words)


@encoder(Q5_K, steps=range(64))
def _(block: Any) -> Any:
    return _pack_4bit_fields(block) | {"qh": packed(woven(block.codes, 8, 32), 1, 4)}


@block_format(256, largest=63, zero=32, ql=128, qh=64, scales=16, d=2)
def Q6_K(block: Any) -> Iterator[Run]:
    for j in range(16):
        low_words = [
            byte_bits(word, j // 4 % 2 * 4, 4) for word in block.ql[j // 8 * 16 + j % 4 * 4 :][:4]
        ]
        high_words = _unpack_2bit_codes(block.qh, j, destination_bit=4)
        words = [low_bits | high_bits for low_bits, high_bits in zip(low_words, high_words)]
        yield Run(words, half(block.d), signed_byte(block.scales[j // 4], j % 4))


@encoder(Q6_K, steps=range(-128, 128))
def _(block: Any) -> Any:
    ql = packed(woven(block.codes, 2, 64), 4)
    qh = packed(woven(block.codes, 4, 32), 2, 4)
    return {
        "ql": ql,
        "qh": qh,
        "scales": packed([sub_scale - 128 for sub_scale in block.steps], 8),
        "d": block.d,
    }
