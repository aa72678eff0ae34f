"""The int8 microkernel: integer dot products of weight codes and int8 activations."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product
from typing import ClassVar, Self

from quantlane.formats import BlockFormat, Layout, Run
from quantlane.lang import (
    Index,
    Pointer,
    Type,
    Value,
    Variable,
    as_value,
    f32,
    fma,
    i16,
    i32,
    loop,
    minimum,
    shared,
    shuffle,
    u32,
)
from quantlane.lang.cpu.targets import Cpu, get_cpu_target
from quantlane.ops.matmul.cpu.activations import Int8ActivationFormat
from quantlane.ops.matmul.cpu.panels import PanelArgs
from quantlane.ops.matmul.cpu.prefetch import prefetch_chunk


def _list_index_pairs(tile_count: int, token_count: int) -> list[tuple[int, int]]:
    return list(product(range(tile_count), range(token_count)))


@dataclass(frozen=True)
class Int8Microkernel:
    layout: Layout
    format: BlockFormat
    activation_format: Int8ActivationFormat
    use_block_sums: bool  # accumulate a block and its sub-scales in integers, then convert once
    sign_flip_mask: int  # XOR mask that makes codes signed, if the dot product requires it

    max_fused_tokens: ClassVar[int] = 4  # maximum token count of the fused path
    tokens_per_group: ClassVar[int] = 4  # tokens per register tile on the panel path
    uses_amx: ClassVar[bool] = False

    @classmethod
    @cache
    def from_layout(cls, layout: Layout, target: Cpu, is_small_batch: bool) -> Self:
        format = layout.format
        assert isinstance(format, BlockFormat)
        sub_block_size, has_minimum, has_single_scale, _ = format.traits
        sign_flip_mask = 0x80 if format.max_code > target.max_code else 0
        use_int16_sums = target.has_int16_accumulation and format.max_code <= 128
        # Centering the codes multiplies a sub-block's mean by the exact activation sum, and only
        # the deviations by quantized activations. This is more accurate, but slows the AVX2 panel
        # path by 5%.
        is_centered = has_minimum and (is_small_batch or not target.has_int16_accumulation)
        zero_point = (format.max_code + 1) // 2 if is_centered else format.zero_point
        max_code_magnitude = 255
        if use_int16_sums:
            max_code_magnitude = max(zero_point, format.max_code - zero_point)
        fits_int16 = use_int16_sums and max_code_magnitude * 127 * sub_block_size // 2 < 1 << 15
        if not target.has_int16_accumulation or fits_int16:
            max_code_magnitude = 0
        use_block_sums = use_int16_sums and has_single_scale and format.block_size > 32
        group_size = format.block_size if use_block_sums else 32
        activation_format = Int8ActivationFormat(
            sub_block_size,
            group_size,
            zero_point - sign_flip_mask,
            has_minimum,
            is_centered,
            use_int16_sums,
            max_code_magnitude,
        )
        return cls(layout, format, activation_format, use_block_sums, sign_flip_mask * 0x01010101)

    @property
    def name(self) -> str:
        return self.format.name

    @property
    def sub_block_count(self) -> int:
        return self.format.block_size // self.activation_format.sub_block_size

    @property
    def panel_k(self) -> int:
        """The column count of a panel, small enough for the panel to fit in the L1 cache."""
        return 1024 if self.layout.rows_per_tile <= 8 else 512

    def get_stream_count(self, target: Cpu, token_count: int) -> int:
        """Return the number of tiles to read concurrently.

        Several streams raise memory bandwidth, which matters from 4 bits per weight upward.
        """
        if 2 * self.format.block_bytes < self.format.block_size:
            # Two tiles share the activation loads, which helps only if decoding is cheap.
            return 2 if token_count == 1 and self.format.traits.decode_ops_per_word < 12 else 1
        # Formats with several sub-blocks gain little from four streams, which double the code size.
        if self.sub_block_count == 1:
            return target.memory_stream_count if token_count == 1 else 2
        return 2 if token_count <= 2 else 1

    def multiply_tiles(
        self, tile_pointers: list[Pointer], block_count: Value, x_pointers: list[Pointer]
    ) -> list[list[Value]]:
        """Decode tiles in registers, and return their products with the tokens as [tile][token]."""
        layout = self.layout
        activation_format = self.activation_format
        record_words = activation_format.record_words
        x_block_words = self.sub_block_count * record_words
        insert_barrier = get_cpu_target().insert_optimization_barrier
        index_pairs = _list_index_pairs(len(tile_pointers), len(x_pointers))
        accumulators = {pair: Variable(0.0, f32.x(layout.rows_per_tile)) for pair in index_pairs}
        for block_index in loop(block_count):
            block_pointers = [
                tile_pointer + block_index * layout.words_per_block
                for tile_pointer in tile_pointers
            ]
            block_sums = dict.fromkeys(index_pairs, as_value(0, i32))
            for j, sub_blocks in enumerate(zip(*map(self._decode_block, block_pointers))):
                prefetch_chunk(block_pointers, 4 * layout.words_per_block, j, self.sub_block_count)
                records = [x + block_index * x_block_words + j * record_words for x in x_pointers]
                code_loaders = [sub_block.words.__getitem__ for sub_block in sub_blocks]
                sub_scales = [self._get_sub_scales(sub_block) for sub_block in sub_blocks]
                dots = self._compute_dots(code_loaders, sub_scales, records)
                for tile_index, token_index in index_pairs:
                    sub_block = sub_blocks[tile_index]
                    record = records[token_index]
                    accumulator = accumulators[tile_index, token_index].get()
                    dot = dots[tile_index][token_index]
                    if self.use_block_sums:
                        dot = insert_barrier(block_sums[tile_index, token_index] + dot)
                        block_sums[tile_index, token_index] = dot
                    if not self.use_block_sums or j == self.sub_block_count - 1:
                        weight_scale = self._get_scale(sub_block)
                        scale = weight_scale * activation_format.get_scale_pointer(record).load()
                        accumulator = fma(dot.to(f32), scale, accumulator)
                    if sub_block.minimum is not None:
                        min_offset = -sub_block.minimum
                        x_sum = activation_format.get_sum_pointer(record).load()
                        accumulator = fma(min_offset, x_sum, accumulator)
                    accumulators[tile_index, token_index].set(insert_barrier(accumulator))
        return [
            [accumulators[tile_index, token_index] for token_index in range(len(x_pointers))]
            for tile_index in range(len(tile_pointers))
        ]

    @property
    def _entry_words(self) -> int:
        """The size of a panel entry. A panel is [sub-block][tile] of entries.

        An entry holds these vectors: the codes, the scale, the sub-scales if `use_block_sums`,
        and the negated minimum if the format has one.
        """
        code_word_count = self.activation_format.sub_block_size // 4
        vector_count = code_word_count + 1 + self.use_block_sums + self.activation_format.has_sums
        return vector_count * self.layout.rows_per_tile

    def get_panel_words(self, block_count: int, tile_count: int) -> int:
        return block_count * self.sub_block_count * tile_count * self._entry_words

    def pack_panel(
        self,
        panel: Pointer,
        tile_count: int,
        tile_index: Value,
        tile_pointer: Pointer,
        block_count: Value,
    ) -> None:
        """Decode `block_count` blocks of one weight tile into `panel`."""
        block_words = self.get_panel_words(1, tile_count)
        for block_index in loop(block_count):
            destination = panel + tile_index * self._entry_words + block_index * block_words
            block_pointer = tile_pointer + block_index * self.layout.words_per_block
            for j, sub_block in enumerate(self._decode_block(block_pointer)):
                sub_scales = [self._get_sub_scales(sub_block)] if self.use_block_sums else []
                min_offsets = [] if sub_block.minimum is None else [-sub_block.minimum]
                codes = self._get_panel_codes(sub_block)
                entry = [*codes, self._get_scale(sub_block), *sub_scales, *min_offsets]
                entry_offset = j * tile_count * self._entry_words
                for i, vector in enumerate(entry):
                    destination[entry_offset + i * self.layout.rows_per_tile] = vector.bitcast(f32)

    def _get_panel_codes(self, sub_block: Run) -> Sequence[Value]:
        return sub_block.words

    def multiply_panel(self, panel_args: PanelArgs) -> None:
        for x_pointers, accumulator_pointers in panel_args.iter_token_groups(self.tokens_per_group):
            self._multiply_token_group(panel_args, x_pointers, accumulator_pointers)

    def _multiply_token_group(
        self,
        panel_args: PanelArgs,
        x_pointers: list[Pointer],
        accumulator_pointers: list[list[Pointer]],
    ) -> None:
        """Multiply the panel by one token group.

        The dot products of one sub-block use all registers, so the running sums stay in memory.
        """
        activation_format = self.activation_format
        lane_count = self.layout.rows_per_tile
        code_word_count = self.activation_format.sub_block_size // 4
        tile_indices = range(len(accumulator_pointers))
        index_pairs = _list_index_pairs(len(accumulator_pointers), len(x_pointers))
        x_pointers = [
            x + panel_args.start_block * (self.sub_block_count * activation_format.record_words)
            for x in x_pointers
        ]
        sub_block_count = panel_args.block_count * self.sub_block_count
        stride = self.sub_block_count if self.use_block_sums else 1

        def load_entry(j: Index, tile_index: int, i: int, dtype: Type = f32) -> Value:
            sub_block_pointer = panel_args.panel + j * (len(tile_indices) * self._entry_words)
            pointer = sub_block_pointer + tile_index * self._entry_words + i * lane_count
            return pointer.cast(dtype).load(lane_count)

        def get_records(j: Index) -> list[Pointer]:
            return [x + j * activation_format.record_words for x in x_pointers]

        def compute_dots(j: Index) -> list[list[Value]]:
            code_loaders = [
                partial(load_entry, j, tile_index, dtype=u32) for tile_index in tile_indices
            ]
            sub_scales = [
                load_entry(j, tile_index, code_word_count + 1, u32)
                if self.use_block_sums
                else self._int16_ones
                for tile_index in tile_indices
            ]
            return self._compute_panel_dots(code_loaders, sub_scales, get_records(j))

        block_sums = shared(i32, len(index_pairs) * lane_count)
        prefetch_interval = 256 // activation_format.sub_block_size
        for start_sub_block in loop(0, sub_block_count, prefetch_interval):
            panel_args.prefetch_next_panel()
            stop_sub_block = minimum(start_sub_block + prefetch_interval, sub_block_count)
            for j in loop(start_sub_block, stop_sub_block, stride):
                dot_products = compute_dots(j)
                if self.use_block_sums:
                    for i, (tile_index, token_index) in enumerate(index_pairs):
                        block_sums[i * lane_count] = dot_products[tile_index][token_index]
                    for next_sub_block in loop(j + 1, j + stride):
                        dot_products = compute_dots(next_sub_block)
                        for i, (tile_index, token_index) in enumerate(index_pairs):
                            block_sum = (block_sums + i * lane_count).load(lane_count)
                            dot = dot_products[tile_index][token_index]
                            block_sums[i * lane_count] = block_sum + dot
                # Load the scales before any store. Possible aliasing would force a reload per pair.
                scales = [load_entry(j, tile_index, code_word_count) for tile_index in tile_indices]
                x_scales = [
                    activation_format.get_scale_pointer(record).load() for record in get_records(j)
                ]
                for i, (tile_index, token_index) in enumerate(index_pairs):
                    if self.use_block_sums:
                        dot = (block_sums + i * lane_count).load(lane_count)
                    else:
                        dot = dot_products[tile_index][token_index]
                    pointer = accumulator_pointers[tile_index][token_index]
                    partial_sum = pointer.load(lane_count)
                    pointer.store(
                        fma(dot.to(f32), scales[tile_index] * x_scales[token_index], partial_sum)
                    )
        if activation_format.has_sums:
            accumulators = {
                (tile_index, token_index): Variable(
                    accumulator_pointers[tile_index][token_index].load(lane_count)
                )
                for tile_index, token_index in index_pairs
            }
            for j in loop(sub_block_count):
                min_offsets = [
                    load_entry(j, tile_index, self._entry_words // lane_count - 1)
                    for tile_index in tile_indices
                ]
                for token_index, record in enumerate(get_records(j)):
                    x_sum = activation_format.get_sum_pointer(record).load()
                    for tile_index in tile_indices:
                        accumulator = accumulators[tile_index, token_index]
                        accumulator.set(fma(min_offsets[tile_index], x_sum, accumulator))
            for (tile_index, token_index), partial_sum in accumulators.items():
                accumulator_pointers[tile_index][token_index].store(partial_sum)

    def _decode_block(self, block_pointer: Pointer) -> Iterator[Run]:
        read_word = self.layout.create_field_reader(block_pointer)
        for sub_block in self.format.decode_sub_blocks(read_word):
            if self.activation_format.has_exact_sums and sub_block.minimum is not None:
                center_code = self.activation_format.zero_point + (self.sign_flip_mask & 0xFF)
                zero_point_shift = center_code - self.format.zero_point
                min_offset = fma(sub_block.effective_scale, -zero_point_shift, sub_block.minimum)
                sub_block = replace(sub_block, minimum=min_offset)
            yield replace(sub_block, words=[word ^ self.sign_flip_mask for word in sub_block.words])

    def _get_scale(self, sub_block: Run) -> Value:
        return sub_block.scale if self.use_block_sums else sub_block.effective_scale

    @property
    def _int16_ones(self) -> Value:
        return as_value(0x00010001, u32.x(self.layout.rows_per_tile))

    def _get_sub_scales(self, sub_block: Run) -> Value:
        """Return the sub-scale in both int16 halves of each lane, to multiply the widening sums."""
        if sub_block.step is None or not self.use_block_sums:
            return self._int16_ones
        low_half_indices = [i // 2 * 2 for i in range(2 * sub_block.step.lanes)]
        return shuffle(sub_block.step.bitcast(i16), low_half_indices)

    def _compute_dots(
        self,
        code_loaders: Sequence[Callable[[int], Value]],
        sub_scales: list[Value],
        records: list[Pointer],
    ) -> list[list[Value]]:
        """Return the integer dot products of one sub-block, indexed [tile][token]."""
        target = get_cpu_target()
        activation_format = self.activation_format
        int32_vector_type = i32.x(self.layout.rows_per_tile)
        corrections = [
            activation_format.get_correction_pointer(record).load()
            if activation_format.zero_point
            else 0
            for record in records
        ]
        dtype = i16 if activation_format.use_int16_sums else i32
        accumulators = [
            [
                as_value(correction, int32_vector_type).bitcast(dtype)
                if activation_format.zero_point
                else as_value(0, dtype)
                for correction in corrections
            ]
            for _ in code_loaders
        ]
        x_word_iterators = [
            target.broadcast_words(record.cast(i32), activation_format.sub_block_size // 4)
            for record in records
        ]
        for i in range(activation_format.sub_block_size // 4):
            words = [load_codes(i) for load_codes in code_loaders]
            for token_index, x in enumerate(map(next, x_word_iterators)):
                for tile_accumulators, word in zip(accumulators, words):
                    accumulator = tile_accumulators[token_index]
                    if activation_format.use_int16_sums:
                        accumulator = accumulator + target.dot2(word, x)
                    elif target.has_int16_accumulation:
                        dot = target.multiply_add_pairs(target.dot2(word, x), self._int16_ones)
                        accumulator = accumulator + dot
                    else:
                        accumulator = as_value(accumulator, int32_vector_type)
                        accumulator = target.dot_codes(word, x, accumulator)
                    tile_accumulators[token_index] = target.insert_optimization_barrier(accumulator)
        if activation_format.use_int16_sums:
            return [
                [
                    target.multiply_add_pairs(accumulator, sub_scale)
                    for accumulator in tile_accumulators
                ]
                for tile_accumulators, sub_scale in zip(accumulators, sub_scales)
            ]
        return accumulators

    _compute_panel_dots = _compute_dots
