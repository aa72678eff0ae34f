"""The paged KV cache: page lookup, page layout, and loads and stores of keys and values.

A page holds the keys and then the values of one head, for `PAGE_SIZE` positions. Block formats use
the interleaved weight layout, with one lane per position. f16 keys are interleaved too: [head_size,
PAGE_SIZE] on the CPU and [head_size / 8, PAGE_SIZE, 8] on a GPU. f16 values are row-major,
[PAGE_SIZE, head_size]. In latent attention the value is a suffix of the key, so a page stores only
keys.

Pages need no zero-initialization: positions past the end of a sequence never affect the output.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from quantlane.arrays import Array, empty
from quantlane.devices import Device
from quantlane.formats import BlockFormat, Layout, Run, get_format
from quantlane.formats.definition import FieldReader, Format
from quantlane.lang import (
    Index,
    Pointer,
    Value,
    f16,
    f32,
    i32,
    loop,
    select,
    shared,
    target,
    u8,
    u16,
    u32,
)
from quantlane.lang.tiles import load_transposed, transpose_8x8
from quantlane.ops.attention.kv_quantization import quantize_block
from quantlane.ops.attention.thread_group import HeadThreadGroup
from quantlane.ops.batch import SequenceInfo

PAGE_SIZE = 64  # positions per page
KEYS = 0
VALUES = 1
CACHE_FORMATS = ("F16", "Q8_0", "Q4_0")
_MAX_HEAD_SIZES = 576, 512  # key, value
_BLOCK_SIZE = 32  # values per quantization block


@dataclass(frozen=True)
class PageLayout:
    format: Format
    head_sizes: tuple[int, int]  # (key size, value size)
    is_latent: bool = False

    @staticmethod
    def from_format(
        format: str, key_size: int, value_size: int, is_latent: bool = False
    ) -> "PageLayout":
        layout = PageLayout(get_format(format), (key_size, value_size), is_latent)
        if layout.name not in CACHE_FORMATS:
            raise ValueError(
                f"KV cache format is {format}, expected one of {', '.join(CACHE_FORMATS)}"
            )
        alignment = max(8, layout.format.block_size)
        for head_size, max_head_size in zip(layout.head_sizes, _MAX_HEAD_SIZES):
            if head_size % alignment or not 0 < head_size <= max_head_size:
                raise ValueError(
                    f"head_size is {head_size}, expected a multiple of {alignment} "
                    f"up to {max_head_size} for a KV cache in {layout.name}"
                )
        return layout

    @property
    def name(self) -> str:
        return self.format.name

    @property
    def is_quantized(self) -> bool:
        return self.format.block_size > 1

    def get_nbytes(self, value_count: int) -> int:
        return value_count // self.format.block_size * self.format.block_bytes

    @property
    def stored_head_sizes(self) -> tuple[int, ...]:
        return self.head_sizes[:1] if self.is_latent else self.head_sizes

    @property
    def word_count(self) -> int:
        return self.get_nbytes(PAGE_SIZE * sum(self.stored_head_sizes)) // 4

    def get_hadamard_size(self, kv_index: int) -> int:
        """Return the size of the Hadamard transform applied to a head before quantization."""
        head_size = math.gcd(*self.head_sizes) if self.is_latent else self.head_sizes[kv_index]
        return head_size & -head_size

    def resolve_storage_index(self, kv_index: int, dim: Index) -> tuple[int, Index]:
        """Return the (kv_index, dim) that stores an element. Latent values alias the keys."""
        if self.is_latent and kv_index == VALUES:
            return KEYS, dim + (self.head_sizes[KEYS] - self.head_sizes[VALUES])
        return kv_index, dim

    def allocate_pages(self, page_count: int, kv_head_count: int, device: Device) -> Array:
        return empty(
            (page_count, kv_head_count, self.word_count), np.uint32, device, persistent=True
        )

    def get_base_pointer(self, page: Pointer, kv_index: int) -> Pointer:
        return page + kv_index * self.get_nbytes(PAGE_SIZE * self.head_sizes[KEYS]) // 4

    def store_head(
        self,
        page: Pointer,
        kv_index: int,
        page_offset: Value,
        row: Pointer,
        thread_group: HeadThreadGroup,
    ) -> None:
        """Convert the f32 head at `row` to the cache format and store it at `page_offset`."""
        head_size = self.head_sizes[kv_index]
        if self.is_quantized:
            for dim in thread_group.iter_columns(head_size, _BLOCK_SIZE):
                words = quantize_block(
                    self.block_format, [(row + dim)[i] for i in range(_BLOCK_SIZE)]
                )
                for chunk in self._block_layout.chunks:
                    byte_offsets = range(chunk.offset, chunk.offset + chunk.nbytes, 4)
                    pointer = self._block_layout.get_chunk_pointer(
                        self._get_block_pointer(page, kv_index, dim), chunk, page_offset
                    )
                    pointer.write([words[byte_offset] for byte_offset in byte_offsets])
        elif target().is_gpu:
            for dim in thread_group.iter_columns(head_size, 2):
                self.get_f16_pointer(page, kv_index, page_offset, dim).write((row + dim).read(2))
        else:
            for dim in thread_group.iter_columns(head_size, 8):
                vector = (row + dim).load(8)
                pointer = self.get_f16_pointer(page, kv_index, page_offset, dim)
                if kv_index == VALUES:
                    pointer.store(vector)
                    continue
                for i in range(8):
                    pointer.cast(u16)[i * PAGE_SIZE] = target().to_half(vector)[i]

    def get_f16_pointer(
        self, page: Pointer, kv_index: int, page_offset: Index, dim: Index
    ) -> Pointer:
        """Return the address of element `dim` at `page_offset` in an f16 page."""
        kv_index, dim = self.resolve_storage_index(kv_index, dim)
        base_pointer = self.get_base_pointer(page, kv_index).cast(f16)
        if kv_index == VALUES:
            return base_pointer + page_offset * self.head_sizes[VALUES] + dim
        vector_width = 8 if target().is_gpu else 1
        vector_index = dim // vector_width * PAGE_SIZE + page_offset
        return base_pointer + vector_index * vector_width + dim % vector_width

    def load_words(
        self, page: Pointer, kv_index: int, page_offset: Index, dim: Index, value_count: int
    ) -> list[Value]:
        """Load the words that encode `value_count` elements starting at `dim` (GPU only).

        `dim` must be a multiple of `value_count`.
        """
        if not self.is_quantized:
            pointer = self.get_f16_pointer(page, kv_index, page_offset, dim)
            return pointer.cast(u32).read(value_count // 2)
        block = self._get_block_pointer(page, kv_index, dim)
        scale_chunk, code_chunk, *_ = self._block_layout.chunks
        codes = self._block_layout.get_chunk_pointer(block, code_chunk, page_offset)
        code_word_count = self._code_word_count
        scale_pointer = self._block_layout.get_chunk_pointer(block, scale_chunk, page_offset)
        loaded_words = [scale_pointer.load()]
        for offset in range(0, min(value_count // 4, code_word_count), 4):
            word_index = offset if value_count == _BLOCK_SIZE else dim // 4 % code_word_count
            pointer = codes + word_index // 4 * 4 * PAGE_SIZE + word_index % 4
            loaded_words += pointer.read(min(value_count // 4, 4))
        return loaded_words

    def decode_sub_block(self, loaded_words: list[Value], dim: Index, value_count: int) -> Run:
        """Decode the codes and the scale from the result of `load_words`.

        In every cache format, word i of the decoded codes depends only on word i of the code field,
        modulo the field's length. So the loaded words can be passed to the decoder at every offset.
        """
        scale, *codes = loaded_words
        field = self.format.fields[1]

        def read_field(byte_offset: int) -> Value:
            return codes[(byte_offset - field.offset) // 4 % len(codes)] if byte_offset else scale

        [sub_block] = self.block_format.decode_sub_blocks(read_field)
        words = sub_block.words[: value_count // 4]
        step = max(self._code_word_count, value_count // 4)
        for start in range(step, len(sub_block.words), step):
            is_past_start = dim % _BLOCK_SIZE >= 4 * start
            words = [
                select(is_past_start, sub_block.words[start + i], word)
                for i, word in enumerate(words)
            ]
        return replace(sub_block, words=words)

    def decode_floats(self, loaded_words: list[Value], dim: Index, value_count: int) -> list[Value]:
        if self.is_quantized:
            sub_block = self.decode_sub_block(loaded_words, dim, value_count)
            return list(self.block_format.dequantize_sub_block(sub_block))
        return [target().from_half(word >> shift) for word in loaded_words for shift in (0, 16)]

    def load_matrix(self, page: Pointer, kv_index: int) -> Pointer:
        """Return keys as [head_size, PAGE_SIZE] or values as [PAGE_SIZE, head_size] (CPU only)."""
        if not self.is_quantized:
            if self.is_latent and kv_index == VALUES:
                return self._transpose_latent_values(page)
            return self.get_f16_pointer(page, kv_index, 0, 0)
        head_size = self.head_sizes[kv_index]
        format = self.block_format
        decoded_matrix = shared(f32, PAGE_SIZE * head_size)
        lane_count = 8 if kv_index == VALUES else target().lanes
        for dim in loop(0, head_size, _BLOCK_SIZE):
            for page_offset in loop(0, PAGE_SIZE, lane_count):
                block = self._get_block_pointer(page, kv_index, dim)
                read_field = self._make_lane_loader(block, page_offset, lane_count)
                [sub_block] = format.decode_sub_blocks(read_field)
                if kv_index == KEYS:
                    for i, values in enumerate(format.dequantize_sub_block(sub_block)):
                        (decoded_matrix + dim * PAGE_SIZE + page_offset)[i * PAGE_SIZE] = values
                    continue
                for i, row in enumerate(transpose_8x8(sub_block.words)):  # four codes per word
                    codes = row.bitcast(u8).to(i32) - format.zero_point
                    (decoded_matrix + page_offset * head_size + dim)[i * head_size] = (
                        codes.to(f32) * sub_block.effective_scale[i]
                    )
        return decoded_matrix

    def _transpose_latent_values(self, page: Pointer) -> Pointer:
        head_size = self.head_sizes[VALUES]
        values = shared(f32, PAGE_SIZE * head_size)
        for dim in loop(0, head_size, 8):
            for page_offset in loop(0, PAGE_SIZE, 8):
                source = self.get_f16_pointer(page, VALUES, page_offset, dim)
                for i, row in enumerate(load_transposed(source, PAGE_SIZE)):
                    (values + page_offset * head_size + dim)[i * head_size] = row
        return values

    @property
    def block_format(self) -> BlockFormat:
        assert isinstance(self.format, BlockFormat)
        return self.format

    @property
    def _block_layout(self) -> Layout:
        return Layout(self.format, PAGE_SIZE, 16 if target().is_gpu else 4)

    @property
    def _code_word_count(self) -> int:
        return self.format.fields[1].nbytes // 4

    def _get_block_pointer(self, page: Pointer, kv_index: int, dim: Index) -> Pointer:
        kv_index, dim = self.resolve_storage_index(kv_index, dim)
        return (
            self.get_base_pointer(page, kv_index)
            + dim // _BLOCK_SIZE * self._block_layout.words_per_block
        )

    def _make_lane_loader(self, block: Pointer, page_offset: Value, lane_count: int) -> FieldReader:
        return lambda byte_offset: self._block_layout.get_chunk_pointer(
            block, self._block_layout.chunks_by_offset[byte_offset], page_offset
        ).load(lane_count)


class KVCache(NamedTuple):
    """The KV cache pages of one layer, with the page table of one batch."""

    pages: Any  # uint32 [pages, kv_heads, layout.word_count]
    page_table: Any  # int32 [position // PAGE_SIZE, sequence]
    layout: PageLayout
    # True if the batch holds entire sequences and no later step reads the cache.
    is_scratch: bool = False

    def get_page_id(self, sequence: SequenceInfo, position: Value) -> Value:
        page_id: Value = self.page_table[position // PAGE_SIZE, sequence.sequence_index]
        return page_id.to(target().index_type)

    def get_page(self, sequence: SequenceInfo, position: Value, head: Value) -> Pointer:
        page: Pointer = self.pages.at(self.get_page_id(sequence, position), head)
        return page
