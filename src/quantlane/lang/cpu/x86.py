"""x86 shuffles, and table lookups that avoid `vpgatherdd`, which is often microcoded."""

from collections.abc import Iterator, Sequence

import numpy as np

from quantlane.lang.functions import call, pack, select, shuffle
from quantlane.lang.memory import Pointer, shared
from quantlane.lang.primitives import GatherIndices
from quantlane.lang.trace import get_current_trace
from quantlane.lang.types import f32, i32, u8, u16, u32
from quantlane.lang.values import BitField, Value, as_value, vector


def make_opaque(x: Value) -> Value:
    """Hide `x` from LLVM's optimizer, which would rewrite its uses into slower instructions."""
    return Value(get_current_trace().emit_pure("opaque", x.type, x.node, payload="v"))


def select_field_bytes(bit_fields: Sequence[BitField]) -> Value:
    """Set byte i of each lane to the byte in which `bit_fields[i]` starts.

    The fields must span at most two words.
    """
    first_word = bit_fields[0].word
    last_word = bit_fields[-1].word
    word_byte_offsets = {last_word.node: 4 * first_word.lanes, first_word.node: 0}
    byte_offsets = [word_byte_offsets[field.word.node] + field.start // 8 for field in bit_fields]
    shuffle_mask = [
        4 * lane_index + byte_offset
        for lane_index in range(first_word.lanes)
        for byte_offset in byte_offsets
    ]
    return shuffle(first_word.bitcast(u8), shuffle_mask, last_word.bitcast(u8))


def multishift_bytes(word: Value, bit_offsets: Sequence[int]) -> Value:
    """Set byte i of each lane to the 8 bits of `word` at `bit_offsets[i]`. Requires VBMI.

    Bits that would come from outside the lane are unspecified.
    """
    bit_positions = [(32 * lane + offset) % 64 for lane in range(16) for offset in bit_offsets]
    shift_controls = vector(bit_positions, u8)
    return call(
        "llvm.x86.avx512.pmultishift.qb.512", shift_controls.type, shift_controls, word.bitcast(u8)
    )


def bisect_thresholds(
    x: Value, thresholds: Sequence[float], output_values: Sequence[float]
) -> Value:
    """Evaluate `Target.staircase` for up to 16 output values by a 4-step binary search.

    A lane's current search interval starts at `interval_starts[interval_index]`.
    """
    interval_index = as_value(0, i32.x(x.lanes))
    interval_starts = [0]
    permute_intrinsic = {8: "llvm.x86.avx2.permps", 16: "llvm.x86.avx512.permvar.sf.512"}[x.lanes]

    def lookup_entry(table: Sequence[float], index_offset: int) -> Value:
        table_indices = np.resize(interval_starts, x.lanes) + index_offset
        entries = vector(np.take(table, table_indices, mode="clip"), f32)
        return call(permute_intrinsic, x.type, entries, interval_index)

    for half_width in 8, 4, 2:
        interval_count = make_opaque(as_value(len(interval_starts), interval_index.type))
        upper_index = interval_index + interval_count
        is_in_upper_half = x > lookup_entry(thresholds, half_width - 1)
        interval_index = select(is_in_upper_half, upper_index, interval_index)
        interval_starts += [interval_start + half_width for interval_start in interval_starts]
    return select(
        x > lookup_entry(thresholds, 0),
        lookup_entry(output_values, 1),
        lookup_entry(output_values, 0),
    )


def gather_packed_indices(table: Pointer, indices: Value) -> list[Value]:
    """Gather with scalar loads. Each 32-bit lane of `indices` packs 1, 2 or 4 indices."""
    spill_buffer = shared(indices.type.scalar, indices.lanes)
    indices_per_lane = 32 // indices.type.bits
    spill_buffer.memory.is_spill_buffer = True
    spill_buffer.store(indices)
    entries = [table[spill_buffer.frozen()[i]] for i in range(indices.lanes)]
    return [pack(entries[i::indices_per_lane]) for i in range(indices_per_lane)]


def gather_by_loads(table: Pointer, indices: GatherIndices) -> Iterator[Value]:
    for index_group in zip(*[indices] * 4, strict=True):
        low_fields, *high_fields = zip(*index_group)
        if not high_fields and low_fields[0].width == 8:
            yield from gather_packed_indices(table, select_field_bytes(low_fields))
            continue
        for pair_slice in slice(2), slice(2, 4):
            packed_indices = _extract_field_pair(low_fields[pair_slice], 0) | (
                _extract_field_pair(high_fields[0][pair_slice], 8) if high_fields else 0
            )
            yield from gather_packed_indices(table, packed_indices)


def _extract_field_pair(field_pair: Sequence[BitField], destination_bit: int) -> Value:
    """Shift two fields to bit `destination_bit` of the two 16-bit halves of each lane."""
    field_bytes = select_field_bytes(
        [field._replace(start=(field.start + i) % 32) for field in field_pair for i in (0, 8)]
    )
    shift_multipliers = vector(
        [1 << destination_bit - field.start % 8 for field in field_pair] * field_pair[0].word.lanes,
        u16,
    )
    shifted_fields = field_bytes.bitcast(u16) * (
        make_opaque(shift_multipliers) if destination_bit else shift_multipliers
    )
    return shifted_fields & (1 << field_pair[0].width) - 1 << destination_bit


def can_permute(words: np.ndarray) -> bool:
    return len(np.unique(words.view(np.uint8))) <= 16


def gather_by_permutes(
    words: np.ndarray, indices: GatherIndices, permute_index_bits: int
) -> Iterator[Value]:
    """Gather 64 entries at a time from a table of at most 16 distinct bytes. Requires VBMI.

    With each byte encoded as a nibble, an entry takes two bytes. Each of the two bytes is looked up
    in a separate byte plane, by permutes on the low `permute_index_bits` bits of an index.
    """
    unique_bytes, byte_codes = np.unique(words.view(np.uint8), return_inverse=True)
    byte_planes = (byte_codes[::2] | byte_codes[1::2] << 4).reshape(-1, 2).T
    for index_group in zip(*[indices] * 4, strict=True):
        index_bits = [
            [BitField(field.word, field.start + i, 1) for field in field_group]
            for field_group in zip(*index_group)
            for i in range(field_group[0].width)
        ]
        byte_indices = select_field_bytes(index_bits[0])
        select_masks = [_test_bits(bit_fields) for bit_fields in index_bits[permute_index_bits:]]
        low_bytes, high_bytes = (
            _lookup_bytes(byte_plane, byte_indices, select_masks).bitcast(u32)
            for byte_plane in byte_planes
        )
        even_entries = low_bytes & 0x00FF00FF | high_bytes << 8 & 0xFF00FF00
        odd_entries = low_bytes >> 8 & 0x00FF00FF | high_bytes & 0xFF00FF00
        for entries, bit_offset in (
            (even_entries, 0),
            (odd_entries, 0),
            (even_entries, 16),
            (odd_entries, 16),
        ):
            nibbles = multishift_bytes(entries, range(bit_offset, bit_offset + 16, 4))
            yield _lookup_bytes(np.resize(unique_bytes, 16), nibbles).bitcast(u32)


def _test_bits(bit_fields: Sequence[BitField]) -> Value:
    bit_masks = vector([1 << field.start % 8 for field in bit_fields] * 16, u8)
    return select_field_bytes(bit_fields) & bit_masks != 0


def _lookup_bytes(
    table: np.ndarray, byte_indices: Value, select_masks: Sequence[Value] = ()
) -> Value:
    """Look up `byte_indices` in `table`.

    `select_masks` has one mask for each index bit that a permute does not consume. Each mask
    selects between two halves of the table.
    """
    if select_masks:
        lower_half, upper_half = (
            _lookup_bytes(subtable, byte_indices, select_masks[:-1])
            for subtable in np.split(table, 2)
        )
        return select(select_masks[-1], upper_half, lower_half)
    if len(table) == 128:
        lower_half, upper_half = (vector(subtable.tolist(), u8) for subtable in np.split(table, 2))
        return call(
            "llvm.x86.avx512.vpermi2var.qi.512",
            lower_half.type,
            lower_half,
            byte_indices,
            upper_half,
        )
    table_vector = vector(np.resize(table, 64).tolist(), u8)
    return call("llvm.x86.avx512.permvar.qi.512", table_vector.type, table_vector, byte_indices)
