"""The portable GEMM kernel, which decodes weights into shared memory.

Each thread accumulates a small output tile in registers, so that it reuses every record that it
reads from shared memory.
"""

from collections.abc import Iterator
from itertools import islice

from quantlane.lang import (
    Pointer,
    Tensor,
    Value,
    Variable,
    barrier,
    ceil_div,
    loop,
    minimum,
    otherwise,
    shared,
    u32,
    when,
    workgroup,
)
from quantlane.ops.matmul.gpu.gemm.tiling import GROUP_COLUMNS, GemmTiling
from quantlane.ops.matmul.gpu.microkernels import Int8Dot, Microkernel
from quantlane.ops.matmul.gpu.output_tile import MatmulArgs, OutputTile


def _decode_group(
    output_tile: OutputTile,
    row: Value,
    group_index: Value,
    microkernel: Microkernel,
    destination: Pointer,
) -> None:
    """Decode 32 columns of `row` to records, stored as 4-word vectors `block_m` vectors apart."""
    weight = output_tile.args.weight
    tile_pointer = output_tile.get_tile_pointer(row)
    layout = weight.layout
    records_per_group = GROUP_COLUMNS // microkernel.record_columns
    groups_per_block = max(layout.format.block_size // GROUP_COLUMNS, 1)
    blocks_per_group = max(GROUP_COLUMNS // layout.format.block_size, 1)
    block_indices = [
        minimum(group_index // groups_per_block * blocks_per_group + i, weight.blocks_per_row - 1)
        for i in range(blocks_per_group)
    ]
    block_readers = [
        layout.create_field_reader(
            tile_pointer + block_index * layout.words_per_block, row % layout.rows_per_tile
        )
        for block_index in block_indices
    ]
    # Decoders are unrolled at trace time, so each group of a block needs its own branch.
    for group_in_block in _emit_switch(group_index, groups_per_block):
        records = microkernel.decode_weights(layout.format, block_readers)
        start_record = group_in_block * records_per_group
        group_records = islice(records, start_record, start_record + records_per_group)
        words = [word for record in group_records for word in record]
        block_m = output_tile.column_count * output_tile.half_count
        for i in range(0, len(words), 4):
            (destination + i * block_m).write(words[i : i + 4])


def _read_weight_record(
    pointer: Pointer, row_offset: int, record_words: int, block_m: int
) -> list[Value]:
    """Read one record in the layout that `_decode_group` writes."""
    return [
        word
        for word_offset in range(0, record_words, 4)
        for word in (pointer + (word_offset * block_m + 4 * row_offset)).read(4)
    ]


def _emit_switch(selector: Value, case_count: int) -> Iterator[int]:
    """Emit a switch on `selector % case_count`, yielding each case's index inside its branch.

    `case_count` must be a power of two. The switch is a binary tree of conditionals, because PoCL
    miscompiles a switch statement that covers every value.
    """
    if case_count == 1:
        yield 0
        return
    half_case_count = case_count // 2
    with when(selector & half_case_count == 0):
        yield from _emit_switch(selector, half_case_count)
    with otherwise():
        for case_index in _emit_switch(selector, half_case_count):
            yield half_case_count + case_index


def gemm_kernel(
    x: Tensor, matmul_args: MatmulArgs, *, microkernel: Microkernel, tiling: GemmTiling
) -> None:
    thread_index = workgroup(tiling.thread_count)
    block_m = tiling.block_m
    record_words = microkernel.record_words
    lane = thread_index % tiling.threads_m
    start_token = thread_index // tiling.threads_m * tiling.tokens_per_thread
    output_tile = OutputTile(matmul_args, block_m)
    records_per_group = GROUP_COLUMNS // microkernel.record_columns
    # Words per weight row, or per token, in shared memory.
    stage_row_words = tiling.groups_per_stage * records_per_group * record_words
    shared_weights = shared(u32, stage_row_words * block_m)  # [vector, row, 4 words]
    shared_activations = shared(u32, stage_row_words * tiling.block_n)  # [token, word]
    accumulators = [
        [Variable(0.0) for _ in range(tiling.rows_per_thread)]
        for _ in range(tiling.tokens_per_thread)
    ]

    copy_offsets = [
        4 * (i + thread_index)
        for i in range(0, stage_row_words * tiling.block_n // 4, tiling.thread_count)
    ]
    source_pointers = [
        x.at(output_tile.get_input_row(offset // stage_row_words), offset % stage_row_words)
        for offset in copy_offsets
    ]
    weight = matmul_args.weight
    group_count = ceil_div(weight.blocks_per_row * weight.layout.format.block_size, GROUP_COLUMNS)
    group_words = records_per_group * record_words
    unroll_factor = 1 if isinstance(microkernel, Int8Dot) else 2
    for start_group in loop(0, group_count, tiling.groups_per_stage):
        valid_group_count = minimum(tiling.groups_per_stage, group_count - start_group)
        vectors = [(source + start_group * group_words).read(4) for source in source_pointers]
        for i in loop(thread_index, valid_group_count * block_m, tiling.thread_count):
            row = i % block_m
            group_index = i // block_m
            destination = shared_weights + group_index * (group_words * block_m) + 4 * row
            _decode_group(output_tile, row, start_group + group_index, microkernel, destination)
        for word_offset, vector in zip(copy_offsets, vectors):
            with when(word_offset < stage_row_words * tiling.block_n):
                (shared_activations + word_offset).write(vector)
        barrier()
        with when(start_token < output_tile.grouped_tile.row_count):
            for record_index in loop(valid_group_count * records_per_group, unroll=unroll_factor):
                weight_pointer = shared_weights + record_index * (record_words * block_m) + 4 * lane
                weight_records = [
                    _read_weight_record(weight_pointer, row_offset, record_words, block_m)
                    for row_offset in range(0, block_m, tiling.threads_m)
                ]
                token_pointer = shared_activations + start_token * stage_row_words
                x_pointer = token_pointer + record_index * record_words
                for token_index, token_accumulators in enumerate(accumulators):
                    x_record = (x_pointer + token_index * stage_row_words).read(record_words)
                    for w, accumulator in zip(weight_records, token_accumulators):
                        accumulator.set(microkernel.accumulate_dot(w, x_record, accumulator.get()))
        barrier()

    outputs_per_thread = tiling.rows_per_thread // output_tile.half_count
    for token_index, token_accumulators in enumerate(accumulators):
        for row_offset in range(outputs_per_thread):
            results = [
                accumulator.get()
                for accumulator in token_accumulators[row_offset::outputs_per_thread]
            ]
            output_tile.store_result(
                start_token + token_index, lane + row_offset * tiling.threads_m, results
            )
