"""The GEMM backend for CUDA tensor cores, with bf16 operands and f32 accumulators.

bf16 has the range of f32, so neither activations nor weights need scaling. Weights are decoded in
registers, directly into the MMA's A operand. Activations are pipelined through shared memory.
"""

import numpy as np

from quantlane.arrays import Array, empty
from quantlane.lang import ceil_div
from quantlane.lang.gpu.targets import Cuda
from quantlane.ops.matmul.gpu.tensor_cores.activations import permute_activations
from quantlane.ops.matmul.gpu.tensor_cores.kernel import tensor_core_gemm_kernel
from quantlane.ops.matmul.gpu.tensor_cores.tiling import TileConfig, select_tile_config
from quantlane.ops.matmul.problem import Epilogue, MatmulProblem, WeightAndEpilogue
from quantlane.ops.matmul.routing import Routing
from quantlane.ops.matmul.split_k import reduce_splits


def is_supported(problem: MatmulProblem) -> bool:
    target = problem.routing.device.target
    return isinstance(target, Cuda) and target.has_mma and problem.should_use_matrix_engine


def matmul(problem: MatmulProblem) -> None:
    permuted_inputs: dict[int, Array] = {}
    for subproblem in problem.subproblems:
        tile_config, split_count = select_tile_config(subproblem.weight, problem.routing)
        k_per_thread = tile_config.k_per_thread
        if k_per_thread not in permuted_inputs:
            permuted_inputs[k_per_thread] = permute_activations(problem.prologue, k_per_thread)
        x = permuted_inputs[k_per_thread]
        _launch_gemm(x, problem.routing, subproblem, tile_config, split_count)


def _launch_gemm(
    x: Array,
    routing: Routing,
    subproblem: WeightAndEpilogue,
    tile_config: TileConfig,
    split_count: int,
) -> None:
    weight, epilogue = subproblem
    device = routing.device
    grouped_tiles = routing.get_grouped_tiles(tile_config.block_n)
    row_count = weight.packed.row_count
    output_row_count = routing.output_row_count
    iteration_count = len(x)
    iterations_per_split = ceil_div(iteration_count, split_count * tile_config.k_slice_count)
    split_count = ceil_div(iteration_count, iterations_per_split * tile_config.k_slice_count)
    partial_sums = None
    if split_count > 1:
        partial_sums = empty((split_count * output_row_count, row_count), np.float32, device)
    kernel_epilogue = epilogue if partial_sums is None else Epilogue(partial_sums)
    grid = ceil_div(row_count, tile_config.block_m), grouped_tiles.tile_count
    # Order the grid so that consecutive workgroups share cached data: weights or an expert's
    # tokens.
    grid = grid if grouped_tiles.table is None else grid[::-1]
    args = (x, weight.packed, grouped_tiles, kernel_epilogue, iterations_per_split)
    device.launch(tensor_core_gemm_kernel, (*grid, split_count), *args, tile_config=tile_config)
    if partial_sums is not None:
        reduce_splits(partial_sums.reshape(split_count, output_row_count, row_count), epilogue)
