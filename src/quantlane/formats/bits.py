"""Bit-manipulation helpers for format decoders."""

from collections.abc import Iterable, Iterator, Sequence

from quantlane.formats.sub_block import describe_value
from quantlane.lang import BitField, Value, target

BYTE_BROADCAST = 0x01010101


def half(bits: Value) -> Value:
    """Convert the f16 in the low 16 bits of `bits` to f32."""
    if not isinstance(bits, Value) or bits.type.is_float:
        raise TypeError(
            "half expects bits to be an integer Value, such as a 2-byte field, "
            f"got {describe_value(bits)}"
        )
    return target().from_half(bits)


def field(words: Sequence[Value], index: int, width: int) -> Value:
    """Extract element `index` from an array of `width`-bit integers packed in `words`."""
    word_index, bit_offset = divmod(index * width, 32)
    if bit_offset + width <= 32:
        return words[word_index].bits(bit_offset, width)
    bits = words[word_index] >> bit_offset | words[word_index + 1] << 32 - bit_offset
    return bits.bits(0, width)


def iter_bit_fields(
    words: Iterable[Value], width: int, bit_offsets: Sequence[int] = ()
) -> Iterator[BitField]:
    """Yield the `width`-bit fields at `bit_offsets` of each word (default: consecutive)."""
    for word in words:
        for bit_offset in bit_offsets or range(0, 32, width):
            yield BitField(word, bit_offset, width)


def byte(words: Sequence[Value], index: int) -> Value:
    return field(words, index, 8)


def byte_bits(word: Value, start: int, count: int, to: int = 0) -> Value:
    """Extract `count` bits at bit `start` of each byte, and shift them to bit `to`."""
    if not 0 <= min(start, to) <= max(start, to) <= 8 - count:
        raise ValueError(
            f"count={count} bits at start={start} and to={to} must fit in a byte: expected start "
            f"and to in [0, {8 - count}]"
        )
    shifted_word = word >> start - to if start >= to else word << to - start
    return shifted_word & ((1 << count) - 1 << to) * BYTE_BROADCAST


def nibbles(words: Sequence[Value]) -> list[Value]:
    """Return the low nibbles of all bytes, then the high nibbles, with one nibble per byte."""
    return [byte_bits(word, bit_offset, 4) for bit_offset in (0, 4) for word in words]


def look_up_nibbles(table: Sequence[int], words: Sequence[Value]) -> list[Value]:
    """Unpack like `nibbles`, and replace each nibble with its entry in a `table` of 16 codes."""
    if len(table) not in (8, 16) or not 0 <= min(table) <= max(table) <= 255:
        raise ValueError(f"table is {table}, expected 16 codes from 0 to 255 with `zero` added")
    table = [int(code) for code in table]
    words = [word & 0x77777777 for word in words] if len(table) == 8 else words
    low_words, high_words = zip(*(target().lookup_nibbles(table, word) for word in words))
    return [*low_words, *high_words]


def spread_bits(word: Value, start: int, fill: int) -> Value:
    """Return a word whose byte i is `fill` if bit `start + i` of `word` is set, and else 0."""
    if not (0 <= start <= 28 and 0 <= fill <= 255):
        raise ValueError(
            f"start={start} and fill={fill}, expected 0 <= start <= 28 and 0 <= fill <= 255"
        )
    return target().spread_bits(word >> start % 4, start - start % 4, fill)
