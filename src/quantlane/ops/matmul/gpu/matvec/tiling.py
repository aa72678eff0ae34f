"""Tile size selection for the mat-vec kernel. The constants were tuned on an H100."""

from dataclasses import dataclass
from functools import lru_cache

from quantlane.formats import Layout
from quantlane.lang import ceil_div
from quantlane.lang.gpu.targets import Gpu
from quantlane.ops.matmul.gpu.microkernels import Microkernel

ROWS_PER_TILE = 16  # rows per weight tile, and threads per group
# One workgroup per core with many registers per thread is faster than more threads with fewer
# registers each. Smaller workgroups, which would let the next kernel start early, are slower too.
_THREAD_COUNT = 512
_K_TILE_REGISTERS = 40  # weight registers per K tile, unless a single block needs more
_PADDING_WORDS = 4  # padding between K tiles, to avoid shared memory bank conflicts


@dataclass(frozen=True)
class MatvecTiling:
    """The tiling parameters that are common to all weights of a launch."""

    thread_count: int
    tiles_per_block: int  # row tiles per M block
    block_n: int
    is_prequantized: bool = False  # x already holds microkernel records

    @property
    def block_m(self) -> int:
        return ROWS_PER_TILE * self.tiles_per_block


@dataclass(frozen=True)
class KTiling:
    """The tiling of one weight along K."""

    microkernel: Microkernel
    blocks_per_tile: int  # quantization blocks per K tile
    tile_k: int  # columns per K tile
    tiles_per_chunk: int  # K tiles in shared memory at a time
    is_ragged: bool  # the last K tile of a row has fewer blocks

    @property
    def stride_words(self) -> int:
        """The shared memory size of one token's K tile, including padding."""
        record_count = self.tile_k // self.microkernel.record_columns
        return record_count * self.microkernel.record_words + _PADDING_WORDS


def get_register_offsets(layout: Layout) -> list[int]:
    """Return the byte offsets of a block's 32-bit words, each of which occupies one register."""
    return [
        row_chunk.offset + i for row_chunk in layout.chunks for i in range(0, row_chunk.nbytes, 4)
    ]


@lru_cache(1024)
def select_matvec_tiling(
    target: Gpu,
    core_count: int,
    grouped_tile_count: int,
    tile_count: int,
    is_gated: bool,
    block_n: int,
) -> MatvecTiling:
    """Divide `tile_count` row tiles into equal M blocks that fill whole waves of `core_count`."""
    thread_count = min(_THREAD_COUNT, target.max_threads)
    group_count = thread_count // ROWS_PER_TILE
    output_limit = 2 * thread_count // ROWS_PER_TILE // block_n  # two outputs per thread
    max_tiles_per_block = max(min(16, output_limit, group_count, target.shared_bytes >> 12), 2)
    total_tile_count = grouped_tile_count * tile_count
    wave_count = ceil_div(total_tile_count, core_count * max_tiles_per_block)
    tiles_per_block = ceil_div(total_tile_count, core_count * wave_count)
    if tile_count <= core_count // grouped_tile_count * max_tiles_per_block:
        # Divide each grouped tile separately, so that partial blocks do not start a second wave.
        tiles_per_block = ceil_div(tile_count, core_count // grouped_tile_count)
    return MatvecTiling(thread_count, tiles_per_block + tiles_per_block % 2 * is_gated, block_n)


@lru_cache(1024)
def select_k_tiling(
    layout: Layout,
    block_count: int,
    matrix_count: int,
    microkernel: Microkernel,
    tiling: MatvecTiling,
    shared_budget_bytes: int,
) -> KTiling | None:
    """Select the K tiling for `matrix_count` matrices concatenated along K.

    `block_count` is the number of blocks per row of one matrix. Return None if the smallest chunk
    exceeds `shared_budget_bytes`.
    """
    block_size = layout.format.block_size
    blocks_per_tile = 1
    max_blocks_per_tile = 32
    if block_size > 1:
        # Every thread group must still get a work item, and no item may span two matrices.
        total_block_count = tiling.tiles_per_block * block_count * matrix_count
        blocks_per_group = total_block_count * ROWS_PER_TILE // tiling.thread_count
        register_limit = _K_TILE_REGISTERS // len(get_register_offsets(layout))
        max_blocks_per_tile = min(256 // block_size, register_limit, blocks_per_group)
    while 2 * blocks_per_tile <= max_blocks_per_tile and (
        matrix_count == 1 or block_count % (2 * blocks_per_tile) == 0
    ):
        blocks_per_tile *= 2
    tile_k = blocks_per_tile * block_size
    is_ragged = block_count % blocks_per_tile > 0
    single_tile = KTiling(microkernel, blocks_per_tile, tile_k, 1, is_ragged)
    # A subgroup stages up to 256 columns at a time, so chunks are sized in steps of 256 columns.
    tiles_per_step = max(256 // tile_k, 1)
    step_bytes = 4 * tiles_per_step * tiling.block_n * (single_tile.stride_words + tiling.block_m)
    max_step_count = shared_budget_bytes // step_bytes
    if max_step_count < 1:
        return None
    step_count = ceil_div(block_count * matrix_count, blocks_per_tile * tiles_per_step)
    tiles_per_chunk = tiles_per_step * ceil_div(step_count, ceil_div(step_count, max_step_count))
    return KTiling(microkernel, blocks_per_tile, tile_k, tiles_per_chunk, is_ragged)
