"""Planning and launching of the portable mat-vec, for a few tokens."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from math import prod
from typing import Any

from quantlane.formats import BlockFormat
from quantlane.lang import ceil_div
from quantlane.ops.matmul.gpu.matvec.kernel import MatvecPlan, matvec_kernel
from quantlane.ops.matmul.gpu.matvec.tiling import (
    MatvecTiling,
    select_k_tiling,
    select_matvec_tiling,
)
from quantlane.ops.matmul.gpu.microkernels import FloatDot, select_microkernel
from quantlane.ops.matmul.gpu.output_tile import RESERVED_SHARED_BYTES, MatmulArgs
from quantlane.ops.matmul.gpu.staging import prepare_activations
from quantlane.ops.matmul.problem import MatmulProblem, Prologue, WeightAndEpilogue
from quantlane.ops.matmul.routing import Routing, TopKRouting

# Activations are quantized in a separate kernel if each workgroup reads at least this many
# activations.
_MIN_PREQUANTIZE_ELEMENTS = 32768


def try_launch_pair(problem: MatmulProblem, paired_problem: MatmulProblem) -> bool:
    """Launch two mat-vecs as one kernel. Return False, without launching, if that is impossible.

    Each problem must have one weight and one row per matrix, and `paired_problem` one output row.
    """
    device = problem.routing.device
    problems = (problem, paired_problem)
    target: Any = device.target
    is_single_matvec = all(
        len(candidate.subproblems) == 1 and candidate.routing.mean_rows_per_expert == 1
        for candidate in problems
    )
    if not target.has_addresses or not is_single_matvec:
        return False
    if paired_problem.routing.output_row_count != 1:
        return False
    weight_bytes = [
        candidate.routing.output_row_count * candidate.subproblems[0].weight.words[0].nbytes
        for candidate in problems
    ]
    core_count = max(target.cores * weight_bytes[0] // sum(weight_bytes), 1)
    shared_bytes = target.shared_bytes // 2
    main_plan = _plan_matvec(problem, [(problem.subproblems[0], None)], core_count, shared_bytes)
    if main_plan is None:
        return False
    core_count = max(target.cores - prod(main_plan.grid), 1)
    paired_slices = [(paired_problem.subproblems[0], None)]
    paired_plan = _plan_matvec(paired_problem, paired_slices, core_count, shared_bytes)
    if paired_plan is None:
        return False
    grouped_tile_count, m_block_count = main_plan.grid
    m_block_count += ceil_div(paired_plan.m_block_ends[-1], grouped_tile_count)
    device.launch(matvec_kernel, (grouped_tile_count, m_block_count), main_plan, paired_plan)
    return True


def _select_matvec_block_n(routing: Routing, decodes_to_float: bool, is_router: bool) -> int:
    """Return the number of tokens per mat-vec workgroup, or 0 if the GEMM is faster."""
    mean_rows_per_expert = routing.mean_rows_per_expert
    # Decoding to floats generates long code, which grows with each token. A software GPU takes
    # seconds to compile long code, and gains nothing from a larger `block_n`.
    max_block_n = 2 if decodes_to_float or routing.device.is_software else 8
    max_matvec_rows = 8 if decodes_to_float or not routing.is_uniform else 16
    if mean_rows_per_expert > max_matvec_rows and not is_router:
        return 0
    if is_router:  # a router has too few rows to occupy all cores, so also split the tokens
        mean_rows_per_expert = ceil_div(mean_rows_per_expert, 16)
    if isinstance(routing, TopKRouting) and mean_rows_per_expert <= 2:
        return 1  # sorting would group few rows, and the cache serves repeated weights
    return min(1 << (mean_rows_per_expert - 1).bit_length(), max_block_n)


def try_launch_matvec(
    problem: MatmulProblem, weight_slices: Sequence[tuple[WeightAndEpilogue, int | None]]
) -> bool:
    device = problem.routing.device
    target: Any = device.target
    if main_plan := _plan_matvec(problem, weight_slices, target.cores, target.shared_bytes):
        device.launch(matvec_kernel, main_plan.grid, main_plan, None)
    return main_plan is not None


def _plan_matvec(
    problem: MatmulProblem,
    weight_slices: Sequence[tuple[WeightAndEpilogue, int | None]],
    core_count: int,
    shared_bytes: int,
) -> MatvecPlan | None:
    """Return a plan, or None if there are too many tokens or too little shared memory."""
    routing = problem.routing
    weights = [subproblem.weight for subproblem, _ in weight_slices]
    target: Any = routing.device.target
    microkernels = [select_microkernel(w.layout, target, problem.is_exact) for w in weights]
    decodes_to_float = any(
        isinstance(microkernel, FloatDot) and isinstance(w.layout.format, BlockFormat)
        for w, microkernel in zip(weights, microkernels)
    )
    tile_count = sum(w.words.shape[1] for w in weights)
    # For a small F32 weight such as a router, the GEMM would run only a few long workgroups.
    is_router = tile_count <= 32 and routing.is_uniform and all(w.format == "F32" for w in weights)
    block_n = _select_matvec_block_n(routing, decodes_to_float, is_router)
    matrix_count = problem.prologue.x.shape[1] // weights[0].shape[-1]
    while block_n:
        grouped_tile_count = ceil_div(routing.output_row_count, block_n)
        is_gated = weight_slices[0][0].epilogue.is_gated
        tiling = select_matvec_tiling(
            target, core_count, grouped_tile_count, tile_count, is_gated, block_n
        )
        reserved_bytes = RESERVED_SHARED_BYTES + 4 * tiling.thread_count * block_n
        budget_bytes = shared_bytes // len(weight_slices) - reserved_bytes
        k_tilings = tuple(
            select_k_tiling(
                w.layout, w.packed.blocks_per_row, matrix_count, microkernel, tiling, budget_bytes
            )
            for w, microkernel in zip(weights, microkernels)
        )
        if all(k_tilings):
            return _build_matvec_plan(problem, weight_slices, k_tilings, tiling)
        block_n //= 2
    return None


def _should_prequantize(problem: MatmulProblem, tiling: MatvecTiling) -> bool:
    """Return whether to quantize the activations in a separate kernel.

    Every workgroup reads all activations, and quantizing reduces their size by more than half.
    """
    target: Any = problem.routing.device.target
    element_count = tiling.block_n * problem.prologue.x.shape[1]
    is_large_input = tiling.block_n > 1 and element_count >= _MIN_PREQUANTIZE_ELEMENTS
    return is_large_input and problem.routing.is_uniform and target.supports_pdl


def _build_matvec_plan(
    problem: MatmulProblem,
    weight_slices: Sequence[tuple[WeightAndEpilogue, int | None]],
    k_tilings: Any,
    tiling: MatvecTiling,
) -> MatvecPlan:
    grouped_tiles = problem.routing.get_grouped_tiles(tiling.block_n)
    prologue = problem.prologue
    microkernel, *other_microkernels = {k_tiling.microkernel for k_tiling in k_tilings}
    has_one_int8_format = not other_microkernels and not isinstance(microkernel, FloatDot)
    if has_one_int8_format and _should_prequantize(problem, tiling):
        prologue = Prologue(prepare_activations(prologue, microkernel))
        tiling = replace(tiling, is_prequantized=True)
    weight_args = tuple(
        MatmulArgs(w.packed, grouped_tiles, epilogue, matrix_offset)
        for (w, epilogue), matrix_offset in weight_slices
    )
    tile_counts = [matmul_args.weight.words.shape[1] for matmul_args in weight_args]
    m_block_counts = [ceil_div(tile_count, tiling.tiles_per_block) for tile_count in tile_counts]
    m_block_ends = tuple(accumulate(m_block_counts))
    return MatvecPlan(prologue, weight_args, m_block_ends, k_tilings, tiling)
