"""LoRA with a separate adapter for each token.

One extra kernel computes the shrink step, `A @ x`. The expand step, `B @ (A @ x)`, is
fused into the matmul's epilogue where possible, and is otherwise a second kernel.
"""

from itertools import accumulate
from typing import NamedTuple

import numpy as np

from quantlane.arrays import Array, empty
from quantlane.lang import (
    Team,
    Tensor,
    Value,
    as_value,
    ceil_div,
    fma,
    grid_position,
    loop,
    minimum,
    select,
    target,
)
from quantlane.lang.gpu.targets import gpu
from quantlane.ops.matmul.lora_update import (
    LORA_B_TILE_ROWS,
    RANK_ALIGNMENT,
    LoraMapping,
    LoraUpdate,
)
from quantlane.ops.matmul.problem import Epilogue, Prologue

_VECTOR_WIDTH = 4  # consecutive columns per GPU load, if the tensors are aligned
_MAX_MATVEC_TOKENS = 4  # up to this many output rows, a GPU always uses its mat-vec
_EXPAND_TILE_SHAPE = (8, 256)  # (output rows, weight rows) per workgroup


class LoraWeights(NamedTuple):
    """The adapters of one matmul. `LoraUpdate` documents the last three fields."""

    lora_a: Array  # [matrix, group * rank, column]
    lora_b: Array
    group_offsets: tuple[int, ...]
    lora_mapping: LoraMapping


class ShrinkTiling(NamedTuple):
    tokens_per_block: int  # processed sequentially by a workgroup
    ranks_per_block: int  # accumulated together by a workgroup
    thread_count: int
    loads_per_thread: int  # columns that a thread loads per loop iteration
    is_ragged: bool
    vector_width: int = 1


def apply_lora(
    epilogue: Epilogue, prologue: Prologue, lora: LoraWeights, row_counts: list[int]
) -> Epilogue:
    """Launch the LoRA kernels, and return `epilogue` extended to add their result.

    `row_counts` holds the row count of each of the matmul's weights.
    """
    output_row_count, column_count = prologue.x.shape
    total_rank = lora.lora_a.shape[1]
    device = prologue.x.device
    lora_mapping = lora.lora_mapping
    assert len(lora_mapping.lora_indices) * (lora_mapping.head_count or 1) == output_row_count
    is_gpu = device.target.is_gpu
    is_ragged = column_count % device.target.lanes > 0
    tiling = ShrinkTiling(1 if is_gpu else 16, RANK_ALIGNMENT, 128, 1, is_ragged)
    if is_gpu and output_row_count <= _MAX_MATVEC_TOKENS:
        # This case is latency-bound: use many threads, and issue all of a thread's loads at once.
        thread_count = min(512, device.target.max_threads)
        load_count = min(1 << (ceil_div(column_count, thread_count) - 1).bit_length(), 32)
        vector_width = 1 if column_count % _VECTOR_WIDTH else _VECTOR_WIDTH
        tiling = ShrinkTiling(1, 1, thread_count, load_count, is_ragged, vector_width)
    shrink_output = empty((output_row_count, total_rank), np.float32, device)
    grid = ceil_div(output_row_count, tiling.tokens_per_block), total_rank // tiling.ranks_per_block
    device.launch(
        lora_shrink_kernel, grid, prologue, lora.lora_a, lora_mapping, shrink_output, tiling=tiling
    )

    lora_update = LoraUpdate(shrink_output, lora.lora_b, lora_mapping, lora.group_offsets)
    if is_gpu:
        # A GEMM thread holds dozens of accumulators, and has no registers left for the rank loop.
        can_fuse_expand = output_row_count <= _MAX_MATVEC_TOKENS
    else:
        row_offsets = (*lora.group_offsets, *accumulate(row_counts[:-1]))
        can_fuse_expand = not any(row_offset % LORA_B_TILE_ROWS for row_offset in row_offsets)
    if can_fuse_expand:
        return epilogue._replace(lora_update=lora_update)
    expand_output = empty((output_row_count, sum(row_counts)), np.float32, device)
    expand_grid = tuple(map(ceil_div, expand_output.shape, _EXPAND_TILE_SHAPE))
    device.launch(lora_expand_kernel, expand_grid, lora_update, expand_output)
    return epilogue._replace(lora_output=expand_output)


def lora_shrink_kernel(
    prologue: Prologue,
    lora_a: Tensor,
    lora_mapping: LoraMapping,
    out: Tensor,
    *,
    tiling: ShrinkTiling,
) -> None:
    thread_group = Team(tiling.thread_count)
    token_block, rank_block = grid_position()
    start_row = token_block * tiling.tokens_per_block
    start_rank = rank_block * tiling.ranks_per_block
    lora_a_pointer = lora_a.at(lora_mapping.get_matrix_index(start_row), start_rank)
    for line_offset in loop(
        32 * thread_group.thread_id,
        tiling.ranks_per_block * lora_a.shape[2],
        32 * thread_group.thread_count,
    ):
        (lora_a_pointer + line_offset).prefetch()
    if target().is_gpu:
        gpu().min_blocks(1)
        gpu().wait_for_inputs()
    stop_row = minimum(start_row + tiling.tokens_per_block, out.shape[0])
    for output_row in loop(start_row, stop_row) if tiling.tokens_per_block > 1 else [start_row]:
        dot_products = _emit_shrink_dots(
            thread_group, prologue, lora_a, lora_mapping, output_row, start_rank, tiling
        )
        for i, value in enumerate(dot_products):
            out[output_row, start_rank + i] = value


def _emit_shrink_dots(
    thread_group: Team,
    prologue: Prologue,
    lora_a: Tensor,
    lora_mapping: LoraMapping,
    output_row: Value,
    start_rank: Value,
    tiling: ShrinkTiling,
) -> list[Value]:
    column_count = lora_a.shape[2]
    norm = prologue.norm
    tensors = [lora_a, prologue.x] + ([] if norm is None else [norm.weight])
    vector_width = tiling.vector_width if all(tensor.aligned for tensor in tensors) else 1
    column_stride = thread_group.lanes * thread_group.thread_count * vector_width

    def load_values(tensor: Tensor, *index: Value) -> list[Value]:
        if vector_width > 1:
            return tensor.at(*index).read(vector_width)
        return [tensor.load(*index, lanes=thread_group.lanes, ragged=tiling.is_ragged)]

    has_adapter = lora_mapping.has_adapter(output_row)
    matrix_index = lora_mapping.get_matrix_index(output_row)
    sum_of_squares = thread_group.variable()
    accumulators = [thread_group.variable() for _ in range(tiling.ranks_per_block)]
    load_count = max(tiling.loads_per_thread // vector_width, 1)
    for start_column in loop(
        thread_group.thread_id * vector_width,
        select(has_adapter, column_count, 0),
        load_count * column_stride,
    ):
        for unclamped_column in (start_column + i * column_stride for i in range(load_count)):
            column = unclamped_column
            if load_count > 1:
                column = minimum(unclamped_column, column_count - vector_width)
            x_values = load_values(prologue.x, output_row, column)
            if load_count > 1:
                x_values = [select(unclamped_column < column_count, x, 0.0) for x in x_values]
            if norm is not None:
                for x in x_values:
                    sum_of_squares.set(fma(x, x, sum_of_squares))
                norm_weights = load_values(norm.weight, column)
                x_values = [x * weight for x, weight in zip(x_values, norm_weights)]
            for i, accumulator in enumerate(accumulators):
                lora_a_values = load_values(lora_a, matrix_index, start_rank + i, column)
                for x, lora_a_value in zip(x_values, lora_a_values):
                    accumulator.set(fma(x, lora_a_value, accumulator))
    thread_sums = [variable.get() for variable in (*accumulators, sum_of_squares)]
    if target().is_gpu:  # reduce all values with a single barrier
        get_reduced_sum = gpu().reduce_sums(thread_sums)
        reduced_sums = [get_reduced_sum(as_value(i)) for i in range(len(thread_sums))]
    else:
        reduced_sums = [thread_group.sum(thread_sum) for thread_sum in thread_sums]
    scale = 1.0 if norm is None else prologue.compute_inverse_rms(reduced_sums[-1])
    return [select(has_adapter, dot_product * scale, 0.0) for dot_product in reduced_sums[:-1]]


def lora_expand_kernel(lora_update: LoraUpdate, out: Tensor) -> None:
    block_n, block_m = _EXPAND_TILE_SHAPE
    output_row_count, row_count = out.shape
    thread_group = Team(block_m)
    n_block, m_block = grid_position()
    start_row = m_block * block_m + thread_group.thread_id
    stop_row = minimum((m_block + 1) * block_m, row_count)
    for row in loop(start_row, stop_row, thread_group.thread_count):
        start_output_row = n_block * block_n
        stop_output_row = minimum((n_block + 1) * block_n, output_row_count)
        for output_row in loop(start_output_row, stop_output_row):
            out[output_row, row] = lora_update.compute_delta(output_row, row, 1)
