"""Tile size selection for the portable GEMM."""

from dataclasses import dataclass, replace
from functools import lru_cache

from quantlane.lang import ceil_div
from quantlane.lang.gpu.targets import Gpu
from quantlane.ops.matmul.gpu.microkernels import Microkernel
from quantlane.ops.matmul.gpu.output_tile import get_shared_budget_bytes

GROUP_COLUMNS = 32  # columns of a weight row that a thread decodes at a time
_THREADS_N = 8
_MIN_THREADS_PER_CORE = 192  # fewer threads cannot hide the load latency


@dataclass(frozen=True)
class GemmTiling:
    threads_m: int  # threads along M, the weight's rows
    rows_per_thread: int
    tokens_per_thread: int
    groups_per_stage: int  # column groups in shared memory at a time

    @property
    def thread_count(self) -> int:
        return self.threads_m * _THREADS_N

    @property
    def block_m(self) -> int:
        return self.threads_m * self.rows_per_thread

    @property
    def block_n(self) -> int:
        return _THREADS_N * self.tokens_per_thread


@lru_cache(1024)
def select_gemm_tiling(
    target: Gpu, microkernel: Microkernel, row_count: int, token_count: int
) -> GemmTiling:
    """Select a tiling for about `token_count` tokens per matrix.

    `row_count` is the total row count of all matrices that are used.
    """
    threads_m = min(32, 1 << (target.max_threads // _THREADS_N).bit_length() - 1)
    tokens_per_thread = 2 if token_count <= 16 else 4 if token_count <= 32 else 8
    tiling = GemmTiling(threads_m, 4, tokens_per_thread, groups_per_stage=4)

    def count_workgroups() -> int:
        return int(ceil_div(row_count, tiling.block_m) * ceil_div(token_count, tiling.block_n))

    # Shrink the tiles of a small matmul until the launch has `min_threads` threads, and then until
    # it has one workgroup per core.
    min_threads = _MIN_THREADS_PER_CORE * target.cores
    while tiling.tokens_per_thread > 2 and count_workgroups() * tiling.thread_count < min_threads:
        tiling = replace(tiling, tokens_per_thread=tiling.tokens_per_thread // 2)
    while tiling.threads_m > 8 and count_workgroups() < target.cores:
        tiling = replace(tiling, threads_m=tiling.threads_m // 2)
    group_bytes = 4 * GROUP_COLUMNS // microkernel.record_columns * microkernel.record_words
    budget_bytes = get_shared_budget_bytes(target)
    while (tiling.block_m + tiling.block_n) * tiling.groups_per_stage * group_bytes > budget_bytes:
        if tiling.groups_per_stage > 1:
            tiling = replace(tiling, groups_per_stage=tiling.groups_per_stage // 2)
        elif tiling.threads_m > 8:
            tiling = replace(tiling, threads_m=tiling.threads_m // 2)
        else:
            tiling = replace(tiling, tokens_per_thread=tiling.tokens_per_thread // 2)
    return tiling
