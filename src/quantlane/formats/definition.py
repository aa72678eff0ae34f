"""Format definitions: named fields, and a function that decodes them to sub-blocks of codes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from numbers import Integral
from types import SimpleNamespace
from typing import Any, NamedTuple, overload

from quantlane.formats.sub_block import Run, describe_value, validate_sub_block
from quantlane.lang import Target, Value, as_value, f32, i32, u32
from quantlane.lang.kernel import Signature, trace_kernel
from quantlane.lang.trace import Node, get_current_trace

# Loads the 1, 2 or 4 bytes at a byte offset of a block in file layout, as a u32 in each lane.
FieldReader = Callable[[int], Value]


class FieldWords(Sequence[Value]):
    """The 32-bit words of a field, loaded lazily on indexing."""

    def __init__(self, read_field: FieldReader, byte_offsets: range) -> None:
        self._read_field = read_field
        self._byte_offsets = byte_offsets

    def __len__(self) -> int:
        return len(self._byte_offsets)

    @overload
    def __getitem__(self, index: int) -> Value: ...
    @overload
    def __getitem__(self, index: slice) -> "FieldWords": ...
    def __getitem__(self, index: int | slice) -> "Value | FieldWords":
        if isinstance(index, slice):
            return FieldWords(self._read_field, self._byte_offsets[index])
        return self._read_field(self._byte_offsets[index])


class Field(NamedTuple):
    name: str
    offset: int
    nbytes: int


class FormatTraits(NamedTuple):
    sub_block_size: int  # weights per sub-block
    has_minimum: bool
    has_shared_scale: bool  # all sub-blocks of a block share `scale`
    decode_ops_per_word: float  # IR operations per decoded word, on the portable target


@dataclass(frozen=True, eq=False, repr=False)
class Format:
    """The storage format of a block of `block_size` consecutive weights of a row."""

    name: str
    block_size: int
    fields: tuple[Field, ...]

    def __repr__(self) -> str:
        return self.name

    @property
    def registry_key(self) -> str:
        """The `get_format` key of this definition. It stays valid if the name is redefined."""
        return self.name

    @cached_property
    def block_bytes(self) -> int:
        return sum(field.nbytes for field in self.fields)

    def decode_weights(self, read_field: FieldReader) -> Iterator[Value]:
        """Yield the weights of one block as f32, in column order."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False, repr=False)
class BlockFormat(Format):
    max_code: int
    zero_point: int
    decode_block: Callable[[Any], Iterator[Run]]
    custom_format_id: int  # 0 for a built-in format, whose decoder is not validated at run time

    @property
    def registry_key(self) -> str:
        return f"{self.name}#{self.custom_format_id}" if self.custom_format_id else self.name

    @property
    def max_sub_scale(self) -> int:
        """The maximum `Run.step`. With a shared scale, the step must fit in int16, and the
        block's dot product in int32.
        """
        if not self.traits.has_shared_scale or self.block_size == 32:
            return 2**31
        return min(2**15, 2**31 // (self.block_size * 127 * max(self.max_code, 1))) - 1

    def decode_sub_blocks(self, read_field: FieldReader) -> Iterator[Run]:
        field_values = {
            name: read_field(offset)
            if nbytes < 4
            else FieldWords(read_field, range(offset, offset + nbytes, 4))
            for name, offset, nbytes in self.fields
        }
        sub_blocks = self.decode_block(SimpleNamespace(**field_values))
        if not self.custom_format_id:
            return sub_blocks
        if not isinstance(sub_blocks, Iterable):
            raise TypeError(
                f"the decoder of {self} must `yield` Run objects, "
                f"but returned {describe_value(sub_blocks)}"
            )
        return (
            validate_sub_block(self.name, sub_block, read_field(0).lanes)
            for sub_block in sub_blocks
        )

    def decode_weights(self, read_field: FieldReader) -> Iterator[Value]:
        for sub_block in self.decode_sub_blocks(read_field):
            yield from self.dequantize_sub_block(sub_block)

    def dequantize_sub_block(self, sub_block: Run) -> Iterator[Value]:
        for word in sub_block.words:
            for i in range(4):
                scale = sub_block.effective_scale
                weight = scale * (word.bits(8 * i, 8).bitcast(i32) - self.zero_point).to(f32)
                yield weight if sub_block.minimum is None else weight - sub_block.minimum

    @cached_property
    def traits(self) -> FormatTraits:
        """The properties that kernels specialize on, determined by tracing the decoder once."""
        sub_blocks, traced_nodes = self._trace_decoder(lane_count=1)
        signatures = {
            (4 * len(sub_block.words), sub_block.minimum is not None) for sub_block in sub_blocks
        }
        sub_block_sizes = sorted({sub_block_size for sub_block_size, _ in signatures})
        weight_count = sum(4 * len(sub_block.words) for sub_block in sub_blocks)
        if weight_count != self.block_size or sub_block_sizes not in ([16], [32]):
            sub_block_count = "more than 16" if len(sub_blocks) > 16 else len(sub_blocks)
            sizes_text = f" of {' or '.join(map(str, sub_block_sizes))}" if sub_blocks else ""
            noun = "sub-block" if sub_block_count == 1 else "sub-blocks"
            raise ValueError(
                f"the decoder of {self} yields {sub_block_count} {noun}{sizes_text}, expected "
                f"{self.block_size} weights in sub-blocks of uniform size 16 or 32 (4 or 8 words)"
            )
        if len(signatures) > 1:
            raise ValueError(
                f"in {self}, either every Run or no Run must have a minimum, but the decoder sets "
                f"Run.minimum in {sum(sub_block.minimum is not None for sub_block in sub_blocks)} "
                f"of {len(sub_blocks)} sub-blocks"
            )
        if self.custom_format_id and any(
            node.op == "extract" for node in self._trace_decoder(lane_count=4)[1]
        ):
            # On the CPU, indexing selects a SIMD lane, which belongs to a different row.
            raise TypeError(
                f"the decoder of {self} indexes or iterates over a single Value, such as a field "
                "of 1 or 2 bytes: use `value.bits(start, count)`"
            )
        has_shared_scale = len({sub_block.scale.node for sub_block in sub_blocks}) == 1
        decode_ops_per_word = 4 * len(traced_nodes) / self.block_size
        return FormatTraits(*signatures.pop(), has_shared_scale, decode_ops_per_word)

    def _trace_decoder(self, lane_count: int) -> tuple[list[Run], list[Node]]:
        sub_blocks: list[Run] = []
        traced_nodes: list[Node] = []

        def read_field(byte_offset: int) -> Value:
            return as_value(byte_offset, u32.x(lane_count))

        def probe_kernel() -> None:
            # A valid block has at most 16 sub-blocks, and an invalid decoder may never terminate.
            sub_blocks.extend(islice(self.decode_sub_blocks(read_field), 17))
            traced_nodes.extend(get_current_trace().body)

        trace_kernel(Signature(probe_kernel, 0, ()), Target())
        return sub_blocks, traced_nodes


FORMATS: dict[str, Format] = {}
# Custom formats by `registry_key`, so that existing tensors survive the redefinition of a name.
_CUSTOM_FORMATS: dict[str, Format] = {}


def block_format(
    weights: int, *, largest: int, zero: int = 0, **sizes: int
) -> Callable[[Callable[[Any], Iterator[Run]]], BlockFormat]:
    """Register a format, named after the decorated decoder, for use in every operation.

    `weights` is the block size. `sizes` are the block's fields in file order, with sizes in bytes.
    The decoder receives them as attributes: a field of 1 or 2 bytes as one value, a longer field as
    a sequence of 32-bit words. It yields one `Run` per sub-block, with codes from 0 to `largest`.
    Redefining a name replaces the format, but existing tensors keep their definition.
    """
    for name, value in {"weights": weights, "largest": largest, "zero": zero, **sizes}.items():
        if not isinstance(value, Integral):
            raise TypeError(f"{name} must be an integer, got {value!r}")
    if not sizes:
        raise ValueError("block_format got no fields, expected byte sizes such as d=2, qs=16")
    if weights not in (32, 64, 128, 256):
        raise ValueError(f"weights={weights}, expected 32, 64, 128 or 256 weights per block")
    if not 0 <= zero <= largest <= 255:
        raise ValueError(f"zero={zero} and largest={largest}, expected 0 <= zero <= largest <= 255")
    fields: list[Field] = []
    for name, nbytes in sizes.items():
        if nbytes < 1 or (nbytes > 2 and nbytes % 4):
            raise ValueError(f"field {name} must have 1, 2 or a multiple of 4 bytes, got {nbytes}")
        fields.append(Field(name, sum(field.nbytes for field in fields), int(nbytes)))

    def register_format(decode_block: Callable[[Any], Iterator[Run]]) -> BlockFormat:
        name = decode_block.__name__
        if name in FORMATS and FORMATS[name].registry_key == name:
            raise ValueError(
                f"a built-in format named {name} already exists: rename the decoder function"
            )
        is_builtin = (decode_block.__module__ or "").startswith("quantlane.formats.")
        custom_format_id = 0 if is_builtin else len(_CUSTOM_FORMATS) + 1
        FORMATS[name] = format = BlockFormat(
            name,
            int(weights),
            tuple(fields),
            int(largest),
            int(zero),
            decode_block,
            custom_format_id,
        )
        if custom_format_id:
            _CUSTOM_FORMATS[format.registry_key] = format
        return format

    return register_format


def get_format(name: str) -> Format:
    """Return the format named `name`, ignoring case."""
    if not isinstance(name, str):
        raise TypeError(f"format is {name!r}, expected a format name such as 'Q4_K'")
    if exact_match := FORMATS.get(name) or _CUSTOM_FORMATS.get(name):
        return exact_match
    for format in FORMATS.values():
        if format.name.upper() == name.upper():
            return format
    raise ValueError(f"format {name!r} is not supported, expected one of: {', '.join(FORMATS)}")


def list_formats() -> list[str]:
    """Return the names of all supported formats."""
    return list(FORMATS)
