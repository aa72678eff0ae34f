"""A CPU mat-vec on disk-offloaded experts, for a few output rows.

An expert that is not in the expert cache is read from the file and multiplied tile by tile, so its
weights stay in the core's private cache. Inserting the expert into the expert cache first takes
twice as long.
"""

from collections.abc import Sequence

from quantlane.arrays import Array
from quantlane.arrays.packed import PackedWeight, interleave_tile
from quantlane.lang import (
    Pointer,
    Target,
    Tensor,
    Value,
    as_value,
    ceil_div,
    grid_position,
    loop,
    minimum,
    otherwise,
    shared,
    target,
    u8,
    u32,
    when,
)
from quantlane.ops.matmul.cpu.floats import FloatMicrokernel
from quantlane.ops.matmul.cpu.int8 import Int8Microkernel
from quantlane.ops.matmul.grouped_tiles import GroupedTiles
from quantlane.ops.matmul.problem import Epilogue
from quantlane.ops.matmul.routing import TopKRouting
from quantlane.ops.offload.disk_experts import READ_CHUNK_BYTES, DiskExperts, ExpertSource

_MAX_OUTPUT_ROWS = 16  # with more rows, the same expert would be read too often


def _get_scratch_bytes(cpu_target: Target, half_count: int) -> int:
    """Return the size of one scratch buffer.

    Each gate/up half has two buffers: one for the rows read from the file, and one for an
    interleaved tile.
    """
    return (cpu_target.shared_bytes // 2 - 256) // half_count


def is_supported(weight: DiskExperts, routing: TopKRouting, epilogue: Epilogue) -> bool:
    scratch_bytes = _get_scratch_bytes(weight.device.target, 1 + epilogue.is_gated)
    tile_bytes = 4 * weight.words.shape[2]
    return routing.output_row_count <= _MAX_OUTPUT_ROWS and tile_bytes <= scratch_bytes


def launch_matvec(
    x: Array,
    weight: DiskExperts,
    routing: TopKRouting,
    epilogue: Epilogue,
    microkernel: Int8Microkernel | FloatMicrokernel,
) -> None:
    weight.fetch_experts(routing.ids, should_admit_all=False)
    half_count = 1 + epilogue.is_gated
    _, tile_count, tile_words = weight.words.shape
    tiles_per_task = max(READ_CHUNK_BYTES // (4 * tile_words * half_count), 1)
    grouped_tiles = routing.get_grouped_tiles(1)
    grid = (routing.output_row_count, ceil_div(tile_count // half_count, tiles_per_task))
    args = (x, weight.packed, weight.source, grouped_tiles, epilogue, tiles_per_task, microkernel)
    weight.device.launch(disk_matvec_kernel, grid, *args)


def disk_matvec_kernel(
    x: Tensor,
    weight: PackedWeight,
    expert_source: ExpertSource,
    grouped_tiles: GroupedTiles,
    epilogue: Epilogue,
    tiles_per_task: Value,
    microkernel: Int8Microkernel | FloatMicrokernel,
) -> None:
    """Compute one output row over `tiles_per_task` weight tiles, of both halves if gated."""
    output_row, m_block = grid_position()
    layout = weight.layout
    half_indices = range(1 + epilogue.is_gated)
    expert_id = as_value(grouped_tiles.get_tile(output_row).matrix_index)
    tile_count = weight.words.shape[1] // len(half_indices)
    start_tile = m_block * tiles_per_task
    stop_tile = minimum((m_block + 1) * tiles_per_task, tile_count)

    def multiply_tile(tile_index: Value, tile_pointers: Sequence[Pointer]) -> None:
        x_pointer = x.at(grouped_tiles.get_input_row(output_row))
        sums = microkernel.multiply_tiles(list(tile_pointers), weight.blocks_per_row, [x_pointer])
        accumulators = [accumulator for [accumulator] in sums]
        column = tile_index * layout.rows_per_tile
        epilogue.store_output(expert_id, output_row, column, accumulators)

    with when(expert_source.is_cached(expert_id)):
        for tile_index in loop(start_tile, stop_tile):
            tile_pointers = [
                weight.get_block_pointer(expert_id, tile_index + half_index * tile_count)
                for half_index in half_indices
            ]
            multiply_tile(tile_index, tile_pointers)
    with otherwise():
        scratch_bytes = _get_scratch_bytes(target(), len(half_indices))
        task_tile_count = stop_tile - start_tile
        row_pointer_getters = [
            expert_source.read_tiles(
                shared(u8, scratch_bytes),
                weight,
                expert_id,
                start_tile + i * tile_count,
                task_tile_count,
            )
            for i in half_indices
        ]
        packed_tiles = [shared(u32, scratch_bytes // 4) for _ in half_indices]
        for tile_index in loop(start_tile, stop_tile):
            for get_row_pointers, destination in zip(row_pointer_getters, packed_tiles):
                row_pointers = get_row_pointers(tile_index - start_tile)
                interleave_tile(row_pointers, layout, weight.blocks_per_row, destination)
            multiply_tile(tile_index, packed_tiles)
