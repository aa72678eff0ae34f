"""The GEMM backend for any matrix engine, with f16 operands and f32 accumulators.

Each token and each weight row is scaled by a power of two to fit the narrow range of f16.
"""

import numpy as np

from quantlane.arrays import empty
from quantlane.lang import ceil_div
from quantlane.lang.gpu.targets import Gpu
from quantlane.ops.matmul.gpu.matrix_tiles.activations import Float16Activations, convert_to_float16
from quantlane.ops.matmul.gpu.matrix_tiles.kernel import tile_gemm_kernel
from quantlane.ops.matmul.gpu.matrix_tiles.tiling import select_split_count, select_tiling
from quantlane.ops.matmul.gpu.output_tile import MatmulArgs
from quantlane.ops.matmul.problem import Epilogue, MatmulProblem, WeightAndEpilogue
from quantlane.ops.matmul.routing import Routing
from quantlane.ops.matmul.split_k import reduce_splits

_MIN_SHARED_BYTES = 24 << 10


def is_supported(problem: MatmulProblem) -> bool:
    target = problem.routing.device.target
    has_matrix_engine = isinstance(target, Gpu) and bool(target.matrix_shapes)
    has_shared_capacity = target.shared_bytes >= _MIN_SHARED_BYTES
    return has_matrix_engine and has_shared_capacity and problem.should_use_matrix_engine


def matmul(problem: MatmulProblem) -> None:
    x = convert_to_float16(problem.prologue)
    for subproblem in problem.subproblems:
        _launch_gemm(x, problem.routing, subproblem)


def _launch_gemm(x: Float16Activations, routing: Routing, subproblem: WeightAndEpilogue) -> None:
    weight, epilogue = subproblem
    device = routing.device
    tiling = select_tiling(weight, routing)
    row_count = weight.packed.row_count
    output_row_count = routing.output_row_count
    grouped_tiles = routing.get_grouped_tiles(tiling.block_n)
    iteration_count = ceil_div(weight.shape[-1], tiling.k_per_iteration)
    iterations_per_split = ceil_div(iteration_count, select_split_count(weight, routing, tiling))
    split_count = ceil_div(iteration_count, iterations_per_split)
    grid = (ceil_div(row_count, tiling.block_m), grouped_tiles.tile_count)
    partial_sums = None
    if split_count > 1:
        partial_sums = empty((split_count * output_row_count, row_count), np.float32, device)
    kernel_epilogue = epilogue if partial_sums is None else Epilogue(partial_sums)
    matmul_args = MatmulArgs(weight.packed, grouped_tiles, kernel_epilogue)
    # Order the grid so that consecutive workgroups share cached data: weights or an expert's
    # tokens.
    grid = grid[::-1] if matmul_args.is_routed else grid
    device.launch(
        tile_gemm_kernel, (*grid, split_count), x, matmul_args, iterations_per_split, tiling=tiling
    )
    if partial_sums is not None:
        reduce_splits(partial_sums.reshape(split_count, output_row_count, row_count), epilogue)
