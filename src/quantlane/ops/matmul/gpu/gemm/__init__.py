"""The portable GEMM, for many tokens."""

from quantlane.arrays import Array
from quantlane.lang import ceil_div
from quantlane.ops.matmul.gpu.gemm.kernel import gemm_kernel
from quantlane.ops.matmul.gpu.gemm.tiling import select_gemm_tiling
from quantlane.ops.matmul.gpu.microkernels import Microkernel
from quantlane.ops.matmul.gpu.output_tile import MatmulArgs
from quantlane.ops.matmul.problem import WeightAndEpilogue
from quantlane.ops.matmul.routing import Routing


def launch_gemm(
    x: Array,
    routing: Routing,
    subproblem: WeightAndEpilogue,
    matrix_offset: int | None,
    microkernel: Microkernel,
) -> None:
    weight, epilogue = subproblem
    mean_rows_per_expert = routing.mean_rows_per_expert
    row_count = subproblem.weight.packed.row_count
    # An expert often gets more rows than the mean, and a second tile decodes its weights again.
    token_count = mean_rows_per_expert if routing.is_uniform else mean_rows_per_expert * 3 // 2
    total_row_count = row_count * ceil_div(routing.output_row_count, mean_rows_per_expert)
    tiling = select_gemm_tiling(routing.device.target, microkernel, total_row_count, token_count)
    grouped_tiles = routing.get_grouped_tiles(tiling.block_n)
    grid = grouped_tiles.tile_count, ceil_div(row_count, tiling.block_m)
    matmul_args = MatmulArgs(weight.packed, grouped_tiles, epilogue, matrix_offset)
    routing.device.launch(gemm_kernel, grid, x, matmul_args, microkernel=microkernel, tiling=tiling)
