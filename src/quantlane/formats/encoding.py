"""Format encoders: the quantizer's search space, and the packing of its results into fields."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from quantlane.formats.definition import BlockFormat, Format
from quantlane.formats.levels import Codebook, ScalarLevels
from quantlane.lang import Value, as_value, f32, i32, total, u32


class QuantizedBlock(NamedTuple):
    """The quantization parameters and codes of one block, as unsigned integers."""

    d: Value  # bits of the f16 scale
    dmin: Value  # bits of the f16 minimum, which is multiplied by `drops` if there are sub-scales
    steps: Sequence[Value]  # per sub-block: index into the encoder's `steps` or `scales`
    drops: Sequence[Value]  # per sub-block: index of its minimum, or of its codebook shift
    codes: Sequence[Value]  # one per weight, or one per codebook entry
    signs: Sequence[Value] = ()  # with a codebook: 1 for each negative weight


PackFunction = Callable[[QuantizedBlock], Mapping[str, Value | Sequence[Value]]]
# The number of scale codes, and an increasing function from a code to its f32 scale.
ScaleTable = tuple[int, Callable[[Value], Value]]


@dataclass(frozen=True, eq=False)
class BlockEncoder:
    format: BlockFormat
    levels: ScalarLevels | Codebook
    sub_scale_range: range | None
    scale_table: ScaleTable | None
    pack_block: PackFunction

    def __repr__(self) -> str:
        return self.format.name

    @property
    def is_builtin(self) -> bool:
        return (self.pack_block.__module__ or "").startswith("quantlane.formats.")

    @property
    def scale_candidates(self) -> ScaleTable | None:
        """The candidates for a sub-block's scale, or for its multiplier of the block's scale."""
        if (sub_scale_range := self.sub_scale_range) is None:
            return self.scale_table

        def decode_sub_scale(index: Value) -> Value:
            return (index.bitcast(i32) * sub_scale_range.step + sub_scale_range.start).to(f32)

        return len(sub_scale_range), decode_sub_scale

    @property
    def sub_block_size(self) -> int:
        """The number of weights that share a scale."""
        if self.scale_candidates:
            return self.format.traits.sub_block_size
        return self.format.block_size

    def encode_fields(self, block: QuantizedBlock) -> dict[int, Value]:
        """Pack `block` into values of at most 4 bytes, keyed by their byte offset in the block."""
        packed_fields = self.pack_block(block)
        words_by_offset = dict[int, Value]()
        if set(packed_fields) != {field.name for field in self.format.fields}:
            field_names = ", ".join(field.name for field in self.format.fields)
            raise ValueError(
                f"the encoder of {self} returned the fields {list(packed_fields)}, "
                f"expected {field_names}"
            )
        for name, field_offset, nbytes in self.format.fields:
            packed_field = packed_fields[name]
            words = [packed_field] if isinstance(packed_field, Value) else packed_field
            word_offsets = range(field_offset, field_offset + nbytes, 4)
            if len(words) != len(word_offsets):
                raise ValueError(
                    f"the encoder of {self} returned {len(words)} words for field {name}, "
                    f"expected {len(word_offsets)}"
                )
            words_by_offset |= {
                byte_offset: word.bitcast(u32).bits(0, 8 * min(nbytes, 4))
                for byte_offset, word in zip(word_offsets, words)
            }
        return words_by_offset


_ENCODERS: dict[Format, BlockEncoder] = {}


def encoder(
    format: BlockFormat,
    levels: Sequence[float] | Codebook | None = None,
    *,
    steps: range | None = None,
    scales: ScaleTable | None = None,
) -> Callable[[PackFunction], PackFunction]:
    """Register an encoder for `quantize`. The decorated function packs a `QuantizedBlock`.

    `levels` are the values that the codes represent: by default `code - zero`. Each sub-block
    multiplies them by the block's f16 scale and one of `steps`, or else only by one of `scales`.
    """
    if not isinstance(format, BlockFormat):
        raise TypeError(f"format is {format!r}, expected a BlockFormat from `block_format`")
    if not (steps is None or (isinstance(steps, range) and steps.step > 0 and len(steps) > 1)):
        raise TypeError(f"steps is {steps!r}, expected an increasing range such as range(16)")
    if levels is None:
        levels = range(-format.zero_point, format.max_code - format.zero_point + 1)
    quantization_levels = levels if isinstance(levels, Codebook) else ScalarLevels(levels)

    def register_encoder(pack_block: PackFunction) -> PackFunction:
        _ENCODERS[format] = BlockEncoder(format, quantization_levels, steps, scales, pack_block)
        return pack_block

    return register_encoder


def get_encoder(format: Format) -> BlockEncoder:
    if format not in _ENCODERS:
        raise ValueError(f"{format} has no encoder: register one with `quantlane.formats.encoder`")
    return _ENCODERS[format]


def packed(numbers: Sequence[Value], width: int, start: int = 0) -> list[Value]:
    """Pack the `width` bits at bit `start` of each number into words. The inverse of `field`."""
    return joined([(value >> start, width) for value in numbers])


def joined(bit_fields: Sequence[tuple[Value, int]]) -> list[Value]:
    """Pack (value, width) pairs into words, starting at the least significant bit."""
    bit_count = sum(width for _, width in bit_fields)
    word_terms: list[list[Value]] = [[] for _ in range(0, bit_count, 32)]
    bit_position = 0
    for value, width in bit_fields:
        bits = as_value(value).bitcast(u32).bits(0, width)
        word_index, bit_offset = divmod(bit_position, 32)
        word_terms[word_index].append(bits << bit_offset)
        if bit_offset + width > 32:
            word_terms[word_index + 1].append(bits >> 32 - bit_offset)
        bit_position += width
    return [total(terms) for terms in word_terms]


def woven(numbers: Sequence[Value], count: int, distance: int) -> list[Value]:
    """Interleave `numbers`, so that each `count` elements at stride `distance` become adjacent."""
    group_starts = range(0, len(numbers), count * distance)
    return [
        numbers[group_start + i + j * distance]
        for group_start in group_starts
        for i in range(distance)
        for j in range(count)
    ]
