"""The multi-stage pipeline that copies activations asynchronously into shared memory."""

from typing import NamedTuple

from quantlane.lang import (
    Index,
    Pointer,
    Tensor,
    Value,
    barrier,
    bf16,
    minimum,
    shared,
    target,
    u32,
)
from quantlane.lang.gpu.tensor_cores import (
    commit_async_copies,
    start_async_copy,
    sync_named_barrier,
    wait_for_async_copies,
)
from quantlane.ops.matmul.gpu.tensor_cores.tiling import TileConfig
from quantlane.ops.matmul.grouped_tiles import GroupedTile, GroupedTiles

SWIZZLE_COLUMNS = 64  # columns in a swizzled row of shared memory


class _CopySource(NamedTuple):
    """The source of one of a thread's copies, in elements from the start of a K iteration."""

    offset: Value
    constant_offset: int  # added to `offset`
    is_valid: Value | None  # None if the copy needs no predicate


class ActivationPipeline:
    """The pipeline of one K slice. Eight threads copy one token's row of a 64-column panel."""

    def __init__(
        self,
        x: Tensor,
        grouped_tiles: GroupedTiles,
        grouped_tile: GroupedTile,
        thread_index: Value,
        k_slice: Index,
        tile_config: TileConfig,
    ) -> None:
        self.x = x
        self.k_slice = k_slice
        self.tile_config = tile_config
        self.tokens_per_copy = tile_config.threads_per_slice // 8
        slice_elements = tile_config.stage_count * tile_config.stage_bytes // 2
        min_elements = tile_config.get_min_shared_bytes(target().shared_bytes) // 2
        allocated_elements = max(tile_config.k_slice_count * slice_elements, min_elements)
        self.shared_memory = shared(bf16, allocated_elements) + k_slice * slice_elements
        token_index = thread_index // 8
        chunk_index = thread_index % 8
        self.shared_offset = token_index * SWIZZLE_COLUMNS + (chunk_index ^ token_index % 8) * 8
        self.sources: list[_CopySource] = []
        k_per_iteration = 4 * tile_config.k_per_thread
        for i in range(0, tile_config.block_n, self.tokens_per_copy):
            if grouped_tiles.is_identity_order:
                # All copies share one offset register. Results of padding tokens are discarded.
                row = grouped_tile.start_position + token_index
                constant_offset = i * k_per_iteration
                is_valid = None
            else:
                clamped_index = minimum(token_index + i, grouped_tile.row_count - 1)
                position = grouped_tile.start_position + clamped_index
                row = grouped_tiles.get_input_row(grouped_tiles.get_output_row(position))
                constant_offset = 0
                is_valid = token_index + i < grouped_tile.row_count
            offset = row * k_per_iteration + 8 * chunk_index
            self.sources.append(_CopySource(offset, constant_offset, is_valid))

    def get_stage_pointer(self, iteration: Value, step: int) -> Pointer:
        step_count = self.tile_config.steps_per_iteration
        stage_count = self.tile_config.stage_count
        stage_index: Index = step % stage_count
        if step_count % stage_count:
            stage_index = (iteration * step_count + step).to(u32) % stage_count
        return self.shared_memory + stage_index * (self.tile_config.stage_bytes // 2)

    def start_stage_copy(self, iteration: Value, step: int) -> None:
        """Start copying the stage of `step`. Iterations past the end are clamped to the last."""
        tile_config = self.tile_config
        destination = self.get_stage_pointer(iteration, step) + self.shared_offset
        iteration_offset, step = divmod(step, tile_config.steps_per_iteration)
        source = self.x.at(minimum(iteration + iteration_offset, self.x.shape[0] - 1))
        for panel_index in range(tile_config.mma_steps_per_stage // 4):
            column = step * 16 * tile_config.mma_steps_per_stage + panel_index * SWIZZLE_COLUMNS
            for i, (source_offset, constant_offset, is_valid) in enumerate(self.sources):
                row = panel_index * tile_config.padded_block_n + i * self.tokens_per_copy
                start_async_copy(
                    destination + row * SWIZZLE_COLUMNS,
                    source + source_offset + (constant_offset + column),
                    is_valid,
                )
        commit_async_copies()

    def advance_stage(self, iteration: Value, step: int) -> Pointer:
        """Return the stage of `step` once it is loaded, and start a copy into a free stage."""
        wait_for_async_copies(self.tile_config.stages_in_flight - 1)
        if self.tile_config.k_slice_count > 1:
            sync_named_barrier(self.k_slice + 1, self.tile_config.threads_per_slice)
        else:
            barrier()
        self.start_stage_copy(iteration, step + self.tile_config.stages_in_flight)
        return self.get_stage_pointer(iteration, step)
