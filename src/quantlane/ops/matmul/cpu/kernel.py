"""The CPU matmul kernel, which is generic over the microkernel."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import NamedTuple, cast

from quantlane.arrays.packed import PackedWeight
from quantlane.lang import (
    Index,
    Pointer,
    Tensor,
    Value,
    Variable,
    as_value,
    break_if,
    ceil_div,
    f32,
    grid_position,
    grid_shape,
    loop,
    minimum,
    otherwise,
    select,
    shared,
    u8,
    when,
)
from quantlane.lang.cpu.amx import TileRegister, acquire_tile_registers
from quantlane.lang.cpu.targets import Cpu, get_cpu_target
from quantlane.ops.matmul.cpu.amx import AmxMicrokernel
from quantlane.ops.matmul.cpu.floats import FloatMicrokernel
from quantlane.ops.matmul.cpu.int8 import Int8Microkernel
from quantlane.ops.matmul.cpu.panels import PanelArgs
from quantlane.ops.matmul.cpu.prefetch import CACHE_LINE_BYTES
from quantlane.ops.matmul.grouped_tiles import GroupedTile, GroupedTiles
from quantlane.ops.matmul.problem import Epilogue

Microkernel = Int8Microkernel | FloatMicrokernel | AmxMicrokernel

MAX_BLOCK_N = 256  # maximum number of tokens that share a decoded panel


class CodePaths(NamedTuple):
    """The code paths that a kernel contains.

    Grouped tiles of exactly `fused_token_count` tokens take the fused path. All others take the
    panel path, which is compiled only if `use_panel`.
    """

    fused_token_count: int
    use_panel: bool


def get_tiles_per_block(target: Cpu, microkernel: Microkernel, code_paths: CodePaths) -> int:
    """Return the number of weight tiles in an M block.

    On the panel path, the register count limits the tile count. On the fused path, small blocks
    balance the threads' load better.
    """
    if code_paths.use_panel:
        return target.register_count // 8
    assert not isinstance(microkernel, AmxMicrokernel)
    return max(microkernel.get_stream_count(target, code_paths.fused_token_count), 2)


def matmul_kernel(
    x: Tensor,
    weight: PackedWeight,
    grouped_tiles: GroupedTiles,
    epilogue: Epilogue,
    microkernel: Microkernel,
    *,
    code_paths: CodePaths,
) -> None:
    """Multiply one grouped tile of tokens by a range of M blocks per task.

    With AMX, the rows of `x` must be in position order.
    """
    n_block, task_index = grid_position()
    grouped_tile = grouped_tiles.get_tile(n_block)
    with (
        when(grouped_tile.row_count > 0),
        acquire_tile_registers() if microkernel.uses_amx else nullcontext(()) as tile_registers,
    ):
        operands = (x, weight, grouped_tiles, grouped_tile, epilogue)
        block_matmul = _BlockMatmul(*operands, microkernel, code_paths, tile_registers)
        start_m_block = _get_start_m_block(task_index, block_matmul.m_block_count)
        stop_m_block = _get_start_m_block(task_index + 1, block_matmul.m_block_count)
        for m_block in loop(start_m_block, stop_m_block):
            block_matmul.prefetch_lora(m_block)
            if code_paths.fused_token_count and code_paths.use_panel:
                with when(grouped_tile.row_count == code_paths.fused_token_count):
                    block_matmul.multiply_fused(m_block, code_paths.fused_token_count)
                with otherwise():
                    block_matmul.multiply_panels(m_block)
            elif code_paths.fused_token_count:
                block_matmul.multiply_fused(m_block, code_paths.fused_token_count)
            else:
                block_matmul.multiply_panels(m_block)
            block_matmul.store_results(m_block)


def _get_start_m_block(task_index: Value, m_block_count: Value) -> Value:
    """Return the first M block of a task.

    Task sizes decrease linearly to about one M block, so that threads finish at the same time.
    """
    task_count = grid_shape()[1]
    remaining_count = task_count - task_index
    max_start_block = m_block_count - remaining_count  # leaves one block per remaining task
    extra_blocks = (m_block_count - task_count) * remaining_count * remaining_count
    return max_start_block - extra_blocks // (task_count * task_count)


class _BlockMatmul:
    """Emits the matmul of one M block, which is `tile_count` weight tiles.

    If gated, half of the tiles come from each half of the matrix. Without a panel the tiles are
    strided, one from each equal range of rows, so that each tile is followed in memory by the
    corresponding tile of the next M block.
    """

    def __init__(
        self,
        x: Tensor,
        weight: PackedWeight,
        grouped_tiles: GroupedTiles,
        grouped_tile: GroupedTile,
        epilogue: Epilogue,
        microkernel: Microkernel,
        code_paths: CodePaths,
        tile_registers: Sequence[TileRegister],
    ) -> None:
        self.weight = weight
        self.grouped_tiles = grouped_tiles
        self.grouped_tile = grouped_tile
        self.epilogue = epilogue
        self.microkernel = microkernel
        self.x = x
        self.tile_registers = tile_registers
        self.lane_count = get_cpu_target().lanes
        self.tile_count = get_tiles_per_block(get_cpu_target(), microkernel, code_paths)
        self.is_strided = not code_paths.use_panel
        self.half_count = 2 if epilogue.is_gated or self.is_strided else 1
        self.tiles_per_half_block = self.tile_count // self.half_count
        self.tiles_per_half: Value = ceil_div(weight.words.shape[1], self.half_count)
        self.m_block_count = ceil_div(self.tiles_per_half, self.tiles_per_half_block)
        self.accumulators = shared(f32, (MAX_BLOCK_N + 1) * self.tile_count * self.lane_count)
        # Precompute each token's offset in x, since computing an offset may need an integer
        # division.
        self.input_offsets = shared(get_cpu_target().index_type, MAX_BLOCK_N + 1)
        for i in loop(grouped_tile.row_count + 1):
            position = grouped_tile.start_position + minimum(i, grouped_tile.row_count - 1)
            row = position
            if not microkernel.uses_amx:
                row = grouped_tiles.get_input_row(grouped_tiles.get_output_row(position))
            self.input_offsets[i] = row * x.strides[0]

    def get_tile_offset(self, m_block: Value, tile_index: Index) -> Value:
        """Return the index of the block's tile `tile_index` within its half of the matrix."""
        if self.is_strided:
            return cast(Value, m_block + tile_index * self.m_block_count)
        return m_block * self.tiles_per_half_block + tile_index

    def get_tile_index(self, m_block: Value, tile_index: Index) -> Value:
        tile_offset = self.get_tile_offset(m_block, tile_index % self.tiles_per_half_block)
        return tile_offset + tile_index // self.tiles_per_half_block * self.tiles_per_half

    def get_tile_pointer(self, m_block: Value, tile_index: Index) -> Pointer:
        """Return a pointer to the block's tile `tile_index`, clamped to the matrix's last tile."""
        weight_tile_index = self.get_tile_index(m_block, tile_index)
        weight_tile_index = minimum(weight_tile_index, self.weight.words.shape[1] - 1)
        return self.weight.get_block_pointer(self.grouped_tile.matrix_index, weight_tile_index)

    def get_token_pointer(self, token_index: Index) -> Pointer:
        return self.x.base_pointer + self.input_offsets[token_index]

    def get_accumulator_pointer(self, token_index: Index, tile_index: Index) -> Pointer:
        token_pointer = self.accumulators + token_index * (self.tile_count * self.lane_count)
        return token_pointer + tile_index * self.lane_count

    def multiply_fused(self, m_block: Value, token_count: int) -> None:
        microkernel = self.microkernel
        assert not isinstance(microkernel, AmxMicrokernel)
        x_pointers = [self.get_token_pointer(token_index) for token_index in range(token_count)]
        max_stream_count = microkernel.get_stream_count(get_cpu_target(), token_count)
        stream_count = min(max_stream_count, self.tile_count)
        tiles_per_stream = self.tile_count // stream_count
        for start_tile in loop(tiles_per_stream):
            tile_indices = [start_tile + i * tiles_per_stream for i in range(stream_count)]
            tile_pointers = [self.get_tile_pointer(m_block, i) for i in tile_indices]
            sums = microkernel.multiply_tiles(tile_pointers, self.weight.blocks_per_row, x_pointers)
            for tile_index, accumulators in zip(tile_indices, sums):
                for token_index, accumulator in enumerate(accumulators):
                    self.get_accumulator_pointer(token_index, tile_index).store(accumulator)

    def multiply_panels(self, m_block: Value) -> None:
        microkernel = self.microkernel
        layout = self.weight.layout
        token_count = self.grouped_tile.row_count
        blocks_per_panel = max(microkernel.panel_k // layout.format.block_size, 1)
        panel = shared(f32, microkernel.get_panel_words(blocks_per_panel, self.tile_count))
        for i in loop((token_count + 1) * self.tile_count):
            self.get_accumulator_pointer(0, i).store(as_value(0.0, f32.x(self.lane_count)))
        for start_block in loop(0, self.weight.blocks_per_row, blocks_per_panel):
            block_count = minimum(blocks_per_panel, self.weight.blocks_per_row - start_block)
            for tile_index in loop(self.tile_count):
                tile_pointer = self.get_tile_pointer(m_block, tile_index)
                block_pointer = tile_pointer + start_block * layout.words_per_block
                microkernel.pack_panel(
                    panel, self.tile_count, tile_index, block_pointer, block_count
                )
            prefetch_next_panel = self.build_prefetcher(
                m_block, start_block + blocks_per_panel, blocks_per_panel, block_count
            )
            panel_args = PanelArgs(
                panel=panel,
                tile_count=self.tile_count,
                start_block=start_block,
                block_count=block_count,
                token_count=token_count,
                get_token_pointer=self.get_token_pointer,
                get_accumulator_pointer=self.get_accumulator_pointer,
                prefetch_next_panel=prefetch_next_panel,
                tile_registers=self.tile_registers,
                token_stride=self.x.strides[0],
            )
            microkernel.multiply_panel(panel_args)

    def build_prefetcher(
        self, m_block: Value, start_block: Value, blocks_per_panel: int, block_count: Value
    ) -> Callable[[], None]:
        """Return a function that prefetches the next slice of the next panel's weights.

        The microkernel calls the function every 256 columns of each token group, so that the calls
        together prefetch the whole panel.
        """
        layout = self.weight.layout
        is_row_end = start_block >= self.weight.blocks_per_row
        word_offset = select(is_row_end, 0, start_block) * layout.words_per_block
        block_pointers = []
        for tile_index in range(self.tile_count):
            next_m_block = select(is_row_end, m_block + 1, m_block)
            tile_pointer = self.get_tile_pointer(next_m_block, tile_index)
            block_pointers.append((tile_pointer + word_offset).cast(u8))
        next_block_count = minimum(blocks_per_panel, self.weight.blocks_per_row)
        panel_bytes = 4 * layout.words_per_block * next_block_count
        group_count = ceil_div(self.grouped_tile.row_count, self.microkernel.tokens_per_group)
        call_count = group_count * ceil_div(block_count * layout.format.block_size, 256)
        bytes_per_call = ceil_div(panel_bytes, call_count * CACHE_LINE_BYTES) * CACHE_LINE_BYTES
        prefetched_bytes = Variable(0)

        def prefetch_next_panel() -> None:
            stop_offset = minimum(prefetched_bytes + bytes_per_call, panel_bytes)
            for offset in loop(prefetched_bytes, stop_offset, CACHE_LINE_BYTES):
                for block_pointer in block_pointers:
                    (block_pointer + offset).prefetch()
            prefetched_bytes.set(prefetched_bytes + bytes_per_call)

        return prefetch_next_panel

    def prefetch_lora(self, m_block: Value) -> None:
        """Prefetch the block's rows of LoRA B, for the adapter of the tile's first token."""
        if (lora_update := self.epilogue.lora_update) is not None:
            for tile_index in loop(self.tile_count):
                row = self.get_tile_index(m_block, tile_index) * self.lane_count
                lora_update.prefetch_lora_b(self.grouped_tile.start_position, row)

    def store_results(self, m_block: Value) -> None:
        matrix_index, start_position, token_count, is_skipped = self.grouped_tile
        tiles_per_output = 2 if self.epilogue.is_gated else 1
        weight_tile_count = self.weight.words.shape[1]
        for token_index in loop(token_count):
            output_row = self.grouped_tiles.get_output_row(start_position + token_index)
            for half_index in loop(self.half_count // tiles_per_output):
                stop_tile = minimum((half_index + 1) * self.tiles_per_half, weight_tile_count)
                for tile_index in loop(self.tiles_per_half_block):
                    start_tile = half_index * self.tiles_per_half
                    weight_tile_index = start_tile + self.get_tile_offset(m_block, tile_index)
                    break_if(weight_tile_index >= stop_tile)
                    accumulator_indices = [
                        tile_index + (half_index + i) * self.tiles_per_half_block
                        for i in range(tiles_per_output)
                    ]
                    accumulators = [
                        self.get_accumulator_pointer(token_index, i).load(self.lane_count)
                        for i in accumulator_indices
                    ]
                    column = weight_tile_index * self.lane_count
                    self.epilogue.store_output(
                        matrix_index, output_row, column, accumulators, is_skipped
                    )
