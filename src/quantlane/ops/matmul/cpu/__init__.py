"""The CPU matmul backend. Each SIMD lane holds one weight row, so no horizontal sum is needed.

Activations are converted once per call. For a few tokens, the fused path decodes weights in
registers and multiplies them immediately. For more tokens, the panel path decodes a panel of
weights into the cache once and reuses the panel for all tokens. The cost therefore jumps above a
microkernel's `max_fused_tokens`: verifying four draft tokens is much slower than verifying three.

`Int8Microkernel`, `FloatMicrokernel`, `AmxMicrokernel` and `I8mmMicrokernel` supply the arithmetic
for the one kernel in `kernel.py`.
"""

from typing import cast

import numpy as np

from quantlane.arrays import Array, QuantizedTensor, empty
from quantlane.devices import Device
from quantlane.devices.registry import get_cpu_device
from quantlane.formats import BlockFormat
from quantlane.lang import Team, Tensor, Value, ceil_div, grid_position, loop, minimum
from quantlane.lang.cpu.amx import TILE_ROW_COUNT
from quantlane.lang.cpu.targets import Cpu
from quantlane.ops.matmul.cpu import amx
from quantlane.ops.matmul.cpu.activations import Int8ActivationFormat
from quantlane.ops.matmul.cpu.floats import FloatActivationFormat, FloatMicrokernel
from quantlane.ops.matmul.cpu.i8mm import I8mmMicrokernel
from quantlane.ops.matmul.cpu.int8 import Int8Microkernel
from quantlane.ops.matmul.cpu.kernel import (
    MAX_BLOCK_N,
    CodePaths,
    Microkernel,
    get_tiles_per_block,
    matmul_kernel,
)
from quantlane.ops.matmul.grouped_tiles import GroupedTiles, PerHeadTiles
from quantlane.ops.matmul.problem import MatmulProblem, Prologue, WeightAndEpilogue
from quantlane.ops.matmul.routing import Routing, TopKRouting
from quantlane.ops.offload import disk_matvec
from quantlane.ops.offload.disk_experts import DiskExperts

# Mean multiply-adds per task. Tasks are large because each task starts with no weights prefetched.
_FMAS_PER_TASK = 1 << 22


def matmul(problem: MatmulProblem) -> None:
    device = problem.routing.device
    assert isinstance(device.target, Cpu)
    prepared_by_format: dict[object, Array] = {}  # shared by weights with one activation format
    for subproblem in problem.subproblems:
        microkernel = _select_microkernel(subproblem.weight, problem, device.target)
        format = microkernel.activation_format
        if format not in prepared_by_format:
            prepared_by_format[format] = _prepare_activations(problem.prologue, microkernel)
        x = prepared_by_format[format]
        weight, epilogue = subproblem
        routing = problem.routing
        if isinstance(weight, DiskExperts) and isinstance(routing, TopKRouting):
            can_read_directly = disk_matvec.is_supported(weight, routing, epilogue)
            if can_read_directly and not isinstance(microkernel, amx.AmxMicrokernel):
                disk_matvec.launch_matvec(x, weight, routing, epilogue, microkernel)
                continue
            weight.fetch_experts(routing.ids, should_admit_all=True)
        _launch_matmul(device, x, routing, subproblem, microkernel)


def _select_microkernel(
    weight: QuantizedTensor, problem: MatmulProblem, target: Cpu
) -> Microkernel:
    layout = weight.layout
    routing = problem.routing
    if problem.is_exact:
        return FloatMicrokernel(layout)
    if target.has_amx and amx.is_supported(weight, routing):
        return amx.AmxMicrokernel(layout)
    if not isinstance(layout.format, BlockFormat):
        return FloatMicrokernel(layout)
    microkernel_type = I8mmMicrokernel if target.has_dot2x2 else Int8Microkernel
    return microkernel_type.from_layout(layout, target, routing.output_row_count <= 8)


def _allocate_padded_rows(device: Device, row_count: int, word_count: int) -> Array:
    """Allocate rows with trailing padding, since an AMX tile load may start at the last row."""
    return empty((row_count + TILE_ROW_COUNT - 1, word_count), np.float32, device)[:row_count]


def _prepare_activations(prologue: Prologue, microkernel: Microkernel) -> Array:
    row_count, column_count = prologue.x.shape
    device = prologue.x.device
    activation_format = microkernel.activation_format
    row_words = activation_format.get_row_words(column_count)
    prepared_x = _allocate_padded_rows(device, row_count, row_words)
    rows_per_task = ceil_div(1 << 14, column_count)
    grid = (ceil_div(row_count, rows_per_task),)
    device.launch(
        prepare_activations_kernel, grid, prologue, prepared_x, rows_per_task, activation_format
    )
    return prepared_x


def prepare_activations_kernel(
    prologue: Prologue,
    prepared_x: Tensor,
    rows_per_task: Value,
    activation_format: Int8ActivationFormat | FloatActivationFormat,
) -> None:
    (task_index,) = grid_position()
    start_row = task_index * rows_per_task
    stop_row = minimum((task_index + 1) * rows_per_task, prepared_x.shape[0])
    for row in loop(start_row, stop_row):
        activation_format.prepare_row(prologue, row, prepared_x.at(row))


def gather_rows(x: Tensor, grouped_tiles: GroupedTiles, out: Tensor) -> None:
    """Copy the rows of `x` into position order, since AMX tile loads need a constant stride."""
    thread_group = Team()
    (task_index,) = grid_position()
    start_position = task_index * TILE_ROW_COUNT
    stop_position = minimum((task_index + 1) * TILE_ROW_COUNT, out.shape[0])
    for position in loop(start_position, stop_position):
        input_row = grouped_tiles.get_input_row(grouped_tiles.get_output_row(position))
        for column in thread_group.columns(x.shape[1]):
            out.store(position, column, value=thread_group.load(x, input_row, column), ragged=True)


def _launch_matmul(
    device: Device,
    x: Array,
    routing: Routing,
    subproblem: WeightAndEpilogue,
    microkernel: Microkernel,
) -> None:
    weight, epilogue = subproblem
    mean_rows_per_expert = routing.mean_rows_per_expert
    if routing.is_uniform and mean_rows_per_expert <= microkernel.max_fused_tokens:
        block_n = mean_rows_per_expert
        code_paths = CodePaths(mean_rows_per_expert, use_panel=False)
    elif routing.is_uniform:
        # Use equal tiles, since a small last tile would decode all weights for few tokens.
        group_size = microkernel.tokens_per_group
        n_block_count = ceil_div(mean_rows_per_expert, MAX_BLOCK_N)
        groups_per_tile = ceil_div(mean_rows_per_expert, n_block_count * group_size)
        block_n = min(groups_per_tile * group_size, MAX_BLOCK_N)
        code_paths = CodePaths(0, use_panel=True)
    elif routing.output_row_count <= 8:
        # The experts of one token are distinct, so sorting would not group any rows.
        block_n = 1
        code_paths = CodePaths(1, use_panel=False)
    else:
        block_n = MAX_BLOCK_N
        code_paths = CodePaths(min(microkernel.max_fused_tokens, 1), use_panel=True)
    grouped_tiles = routing.get_grouped_tiles(block_n)
    is_permuted = grouped_tiles.sorted_rows is not None or isinstance(grouped_tiles, PerHeadTiles)
    if microkernel.uses_amx and is_permuted:
        unsorted_x = x
        x = _allocate_padded_rows(device, routing.output_row_count, x.shape[1])
        gather_grid = (ceil_div(routing.output_row_count, TILE_ROW_COUNT),)
        device.launch(gather_rows, gather_grid, unsorted_x, grouped_tiles, x)
    tiles_per_block = get_tiles_per_block(cast(Cpu, device.target), microkernel, code_paths)
    block_m = tiles_per_block * weight.layout.rows_per_tile
    m_block_count = ceil_div(weight.packed.row_count, block_m)
    # A token on the panel path costs about a quarter of a single token on the fused path.
    token_cost = ceil_div(min(mean_rows_per_expert, block_n), 4)
    fma_count = m_block_count * block_m * weight.shape[-1] * token_cost
    matrix_count = routing.output_row_count // mean_rows_per_expert
    active_tile_count = min(grouped_tiles.tile_count, matrix_count)
    tasks_per_thread = 4 if active_tile_count == 1 else 12
    thread_count = get_cpu_device().thread_pool.thread_count
    min_task_count = ceil_div(tasks_per_thread * thread_count, active_tile_count)
    task_count = min(max(fma_count // _FMAS_PER_TASK, min_task_count), m_block_count)
    grid = (grouped_tiles.tile_count, task_count)
    args = (x, weight.packed, grouped_tiles, epilogue, microkernel)
    device.launch(matmul_kernel, grid, *args, code_paths=code_paths)
