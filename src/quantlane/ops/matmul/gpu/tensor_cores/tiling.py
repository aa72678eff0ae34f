"""Tile size and split-K selection for the tensor-core GEMM. The constants were tuned on an H100.

With `mma.sync` instead of `wgmma`, an H100 does not overlap weight decoding with the MMAs. The
kernel then reaches half of the peak throughput of `mma.sync`, with any warp tile from 16x128 to
32x128.
"""

from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from math import ceil
from statistics import mean

from quantlane.arrays import QuantizedTensor
from quantlane.formats import Layout
from quantlane.lang import ceil_div
from quantlane.lang.gpu.targets import Cuda
from quantlane.ops.matmul.routing import Routing

BLOCK_N_CANDIDATES = (16, 32, 48, 64, 96, 128, 176, 256)
_SPLIT_K_CANDIDATES = (1, 2, 3, 4, 6, 8, 12, 16)


@dataclass(frozen=True)
class TileConfig:
    block_n: int
    warp_count: int
    k_per_thread: int  # columns of a row that one thread decodes per K iteration
    mma_steps_per_stage: int  # MMA steps, of 16 columns each, between two barriers
    stage_count: int
    prefetch_distance: int  # steps between a weight's load and its use
    occupancy: int  # workgroups per multiprocessor
    use_wgmma: bool  # wgmma instead of mma.sync
    tiles_per_warp: int = 1  # 16-row weight tiles per warp
    k_slice_count: int = 1  # intra-workgroup split-K: each slice has its own warps and stages

    @property
    def name(self) -> str:
        return f"{self.block_m}x{self.block_n}"

    @property
    def threads_per_slice(self) -> int:
        return 32 * self.warp_count

    @property
    def block_m(self) -> int:
        return 16 * self.warp_count * self.tiles_per_warp

    @property
    def steps_per_iteration(self) -> int:
        return self.k_per_thread // (4 * self.mma_steps_per_stage)

    @property
    def stages_in_flight(self) -> int:
        """The number of stages being copied. `wgmma` may still be reading the previous stage."""
        return self.stage_count - (2 if self.use_wgmma else 1)

    @property
    def padded_block_n(self) -> int:
        tokens_per_copy = self.threads_per_slice // 8
        return int(ceil_div(self.block_n, tokens_per_copy) * tokens_per_copy)

    @property
    def stage_bytes(self) -> int:
        return self.padded_block_n * self.mma_steps_per_stage * 32

    def get_min_shared_bytes(self, core_shared_bytes: int) -> int:
        """Return the shared memory size that limits a core to `occupancy` workgroups.

        A core runs as many workgroups as fit. Without this padding, a kernel with few registers
        could get three workgroups on some cores and none on others.
        """
        is_register_limited = self.block_n > 64 or self.occupancy > 2
        if is_register_limited:
            return 0
        return (core_shared_bytes // (self.occupancy + 1) // 1024 + 1) * 1024


def select_tile_config(weight: QuantizedTensor, routing: Routing) -> tuple[TileConfig, int]:
    """Return the tile configuration and the split-K count."""
    target = routing.device.target
    layout = weight.layout
    row_count, column_count = weight.shape[-2:]
    assert isinstance(target, Cuda)
    token_count = routing.mean_rows_per_expert
    matrix_count = ceil_div(routing.output_row_count, routing.mean_rows_per_expert)
    can_split = type(routing) is Routing
    # A large matrix above 4.5 bits per weight is memory-bound, so use registers for prefetching.
    total_row_count = row_count * matrix_count
    has_wide_format = 16 * layout.format.block_bytes > 9 * layout.format.block_size
    is_memory_bound = total_row_count >= 64 * target.cores and has_wide_format
    is_uniform = routing.is_uniform
    if token_count <= 16 and is_uniform and not is_memory_bound:
        return build_sliced_k_config(target, layout, total_row_count, column_count, can_split)
    return _search_tile_configs(
        target, layout, row_count, column_count, token_count, matrix_count, is_uniform, can_split
    )


@lru_cache(4096)
def build_sliced_k_config(
    target: Cuda, layout: Layout, row_count: int, column_count: int, can_split: bool
) -> tuple[TileConfig, int]:
    """Return the tile configuration and the split-K count for up to 16 tokens.

    Decoding dominates at this size, and needs up to 16 warps per core. K slices within a workgroup
    provide those warps without the extra launch of a split-K reduction.
    """
    tile_config = build_tile_config(target, layout, column_count, 16)
    # With fewer warps per slice, the activations are loaded more often.
    warp_count = 4 if row_count >= 64 * target.cores else 2
    m_block_count = ceil_div(row_count, 16 * warp_count)
    iteration_count = ceil_div(column_count, 4 * tile_config.k_per_thread)
    occupancy = 1 if m_block_count <= target.cores else 2
    budget_bytes = _get_stage_budget_bytes(target, occupancy)
    slice_capacity = max(budget_bytes // (4 * tile_config.stage_bytes), 1)
    max_slice_count = min(16 // (warp_count * occupancy), slice_capacity)
    split_count = 1
    if can_split and iteration_count > max_slice_count:
        split_count = min(max(target.cores // m_block_count, 1), iteration_count)
    iterations_per_split = ceil_div(iteration_count, split_count * max_slice_count)
    k_slice_count = ceil_div(iteration_count, split_count * iterations_per_split)
    free_register_count = 16 if warp_count * k_slice_count * occupancy > 8 else 48
    tile_config = replace(
        tile_config,
        warp_count=warp_count,
        k_slice_count=k_slice_count,
        occupancy=occupancy,
        use_wgmma=False,
    )
    stage_count = 8 if 2 * k_slice_count <= slice_capacity else 4
    prefetch_distance = _get_prefetch_distance(layout, tile_config, free_register_count, 4)
    tile_config = replace(tile_config, stage_count=stage_count, prefetch_distance=prefetch_distance)
    return tile_config, split_count


@lru_cache(4096)
def _search_tile_configs(
    target: Cuda,
    layout: Layout,
    row_count: int,
    column_count: int,
    token_count: int,
    matrix_count: int,
    is_uniform: bool,
    can_split: bool,
) -> tuple[TileConfig, int]:
    def estimate_microseconds(candidate: tuple[TileConfig, int]) -> float:
        tile_config, split_count = candidate
        # With random routing, an expert's token count has a standard deviation of sqrt(mean).
        token_counts: list[float] = [token_count]
        if not is_uniform:
            token_counts = [token_count + z_score * token_count**0.5 for z_score in (-1, 0, 0.7, 2)]
        grouped_tile_count = matrix_count * mean(
            max(ceil(sample / tile_config.block_n), 1) for sample in token_counts
        )
        m_block_count = ceil_div(row_count, tile_config.block_m)
        workgroup_count = m_block_count * grouped_tile_count * split_count
        # One wave is eight warps on every core.
        wave_count = ceil(workgroup_count / (target.cores * 8 // tile_config.warp_count))
        k_per_iteration = 4 * tile_config.k_per_thread
        iteration_count = ceil_div(column_count, k_per_iteration)
        k_per_split = ceil_div(iteration_count, split_count) * k_per_iteration
        mma_cost = tile_config.block_n * (0.12 if tile_config.use_wgmma else 0.45)
        mainloop_microseconds = k_per_split * (11 * tile_config.tiles_per_warp + mma_cost) / 4096
        overhead_microseconds = 2.5 + 0.015 * tile_config.block_n
        total_microseconds = wave_count * (mainloop_microseconds + overhead_microseconds)
        if split_count > 1:  # add the split-K reduction
            total_microseconds += 2 + split_count * token_count * row_count * 4e-6
        return float(total_microseconds)

    max_block_n = 256 if target.has_warpgroups else 64
    block_n_candidates = [size for size in BLOCK_N_CANDIDATES if size <= max_block_n]
    candidates = [
        build_tile_config(target, layout, column_count, block_n, is_uniform)
        for block_n in block_n_candidates
    ]
    split_counts = _SPLIT_K_CANDIDATES if can_split else (1,)
    return min(product(candidates, split_counts), key=estimate_microseconds)


def build_tile_config(
    target: Cuda, layout: Layout, column_count: int, block_n: int, is_uniform: bool = True
) -> TileConfig:
    """Return the tile configuration for `block_n` tokens per workgroup.

    Small tiles use registers for prefetched weights, and large tiles for accumulators.

    Expert matmuls have many short workgroups, and each workgroup starts with three dependent loads:
    the tile table, the sorted rows, then the activations. A third workgroup per core hides some of
    that latency, but the latency still limits the speed of a 512-token batch.
    """
    block_size = layout.format.block_size
    block_bytes = layout.format.block_bytes
    k_per_thread = max(block_size, 64)
    is_small_tile = block_n <= 64
    while (
        is_small_tile
        and k_per_thread < 256
        and column_count % (8 * k_per_thread) == 0
        and k_per_thread * block_bytes < 256 * block_size
    ):
        k_per_thread *= 2
    occupancy = 1 if not is_small_tile else 3 if block_n <= 48 and not is_uniform else 2
    mma_steps_per_stage = 8 if occupancy == 2 and (target.has_warpgroups or block_n <= 32) else 4
    tile_config = TileConfig(
        block_n=block_n,
        warp_count=4 if is_small_tile else 8,
        k_per_thread=k_per_thread,
        mma_steps_per_stage=mma_steps_per_stage,
        stage_count=8,
        prefetch_distance=1,
        occupancy=occupancy,
        use_wgmma=target.has_warpgroups,
    )
    if block_n == 64 and not target.has_warpgroups:
        # With mma.sync every warp loads all activations. Two tiles per warp halve those loads.
        return replace(tile_config, tiles_per_warp=2, mma_steps_per_stage=8, stage_count=2)
    free_register_count = 64 if block_n <= 32 and occupancy == 2 else 40
    max_distance = 4 if occupancy == 3 else 6
    if block_n > 128:
        free_register_count = 16 if block_size > 128 else 48
        max_distance = 3
    budget_bytes = _get_stage_budget_bytes(target, occupancy)
    stage_count = 8 if 8 * tile_config.stage_bytes <= budget_bytes else 4
    distance = _get_prefetch_distance(layout, tile_config, free_register_count, max_distance)
    return replace(tile_config, stage_count=stage_count, prefetch_distance=distance)


def _get_prefetch_distance(
    layout: Layout, tile_config: TileConfig, register_count: int, max_distance: int
) -> int:
    """Return the number of steps whose packed weights fit in `register_count` registers."""
    format = layout.format
    step_divisor = 2 * tile_config.mma_steps_per_stage * format.block_bytes
    step_capacity = register_count * format.block_size // step_divisor
    return max(min(step_capacity, max_distance, tile_config.steps_per_iteration), 1)


def _get_stage_budget_bytes(target: Cuda, occupancy: int) -> int:
    """Return the shared memory for a workgroup's stages, after reserving 9 KiB for a codebook."""
    return min(target.shared_bytes // occupancy - (9 << 10), 128 << 10)
