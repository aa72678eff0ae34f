"""The matrix-tile GEMM kernel. Each thread decodes one weight row into shared memory.

Double buffering would save a barrier, but reduces occupancy: under Vulkan, all workgroups on an
H100 core share about 48 KiB.
"""

from itertools import islice

from quantlane.lang import (
    Pointer,
    Value,
    Variable,
    barrier,
    break_if,
    ceil_div,
    f32,
    grid_position,
    i32,
    loop,
    maximum,
    minimum,
    select,
    shared,
    u32,
    when,
    workgroup,
)
from quantlane.lang.gpu.targets import gpu
from quantlane.ops.matmul.gpu.matrix_tiles.activations import Float16Activations
from quantlane.ops.matmul.gpu.matrix_tiles.tiling import Tiling
from quantlane.ops.matmul.gpu.matrix_tiles.weights import RowScaler, WeightLoader
from quantlane.ops.matmul.gpu.output_tile import MatmulArgs, OutputTile


def tile_gemm_kernel(
    x: Float16Activations, matmul_args: MatmulArgs, iterations_per_split: Value, *, tiling: Tiling
) -> None:
    """Compute a `block_m` x `block_n` output tile over `iterations_per_split` K iterations."""
    thread_index = workgroup(tiling.block_m)
    m_block, n_block, split_index = grid_position()
    program_ids = (m_block, n_block) if matmul_args.is_routed else (n_block, m_block)
    output_tile = OutputTile(matmul_args, tiling.block_m, program_ids)
    column_count = matmul_args.weight.blocks_per_row * matmul_args.weight.layout.format.block_size
    start_iteration = split_index * iterations_per_split
    split_end = (split_index + 1) * iterations_per_split
    stop_iteration = minimum(split_end, ceil_div(column_count, tiling.k_per_iteration))
    shared_memory = shared(u32, tiling.shared_words)
    accumulators = _Accumulators(tiling, thread_index)
    row_scaler = RowScaler()
    split_row_offset = split_index * matmul_args.grouped_tiles.output_row_count
    epilogue_writer = _EpilogueWriter(output_tile, x, tiling, thread_index, split_row_offset)

    for attempt in loop(2, unroll=0):
        weight_loader = WeightLoader(output_tile, thread_index, start_iteration, tiling)
        activation_loader = _ActivationLoader(output_tile, x, thread_index, start_iteration, tiling)
        for iteration in loop(start_iteration, stop_iteration, unroll=0):
            words = weight_loader.iter_words(row_scaler)
            for step in range(tiling.steps_per_iteration):
                decoded_words = list(islice(words, tiling.block_k // 2))
                barrier()
                (shared_memory + thread_index * tiling.pitch).write(decoded_words)
                activation_loader.store_step(shared_memory + tiling.block_m * tiling.pitch, step)
                for loader in weight_loader, activation_loader:
                    loader.fetch_step(iteration, step + tiling.prefetch_distance)
                barrier()
                accumulators.multiply_stage(shared_memory)
        # If any row was outside the range of f16, repeat the whole tile with recomputed scales.
        is_last_attempt = attempt == 1
        needs_retry = gpu().reduce_workgroup(maximum, row_scaler.is_out_of_range.to(i32))
        break_if(is_last_attempt | (needs_retry == 0))
        row_scaler.recompute_scale()
        accumulators.clear()

    epilogue_writer.row_scales[thread_index] = row_scaler.inverse_scale
    tokens_per_pass = tiling.warps_n * tiling.shape.m
    for pass_index in loop(ceil_div(output_tile.grouped_tile.row_count, tokens_per_pass), unroll=0):
        barrier()
        accumulators.store_tiles(pass_index, shared_memory.cast(f32))
        barrier()
        epilogue_writer.store_results(
            shared_memory.cast(f32), pass_index * tokens_per_pass, tokens_per_pass
        )


class _ActivationLoader:
    """Copies one thread's 4-word vectors of each step's activations to shared memory."""

    def __init__(
        self,
        output_tile: OutputTile,
        x: Float16Activations,
        thread_index: Value,
        start_iteration: Value,
        tiling: Tiling,
    ) -> None:
        self._tiling = tiling
        threads_per_token = tiling.block_k // 8
        self._last_step = x.values.shape[1] // tiling.block_k - 1
        token_offsets = range(0, tiling.block_n, tiling.block_m // threads_per_token)
        word_offset = 4 * (thread_index % threads_per_token)
        token_indices = [
            minimum(token_offset + thread_index // threads_per_token, tiling.block_n - 1)
            for token_offset in token_offsets
        ]
        self._source_pointers = [
            x.values.at(output_tile.get_input_row(token_index)).cast(u32) + word_offset
            for token_index in token_indices
        ]
        self._shared_offsets = [
            token_index * tiling.pitch + word_offset for token_index in token_indices
        ]
        self._registers = [
            [[Variable(0, u32) for _ in range(4)] for _ in token_indices]
            for _ in range(tiling.prefetch_distance)
        ]
        for prefetch_step in range(tiling.prefetch_distance):
            self.fetch_step(start_iteration, prefetch_step)

    def fetch_step(self, iteration: Value, step: int) -> None:
        tiling = self._tiling
        global_step = minimum(iteration * tiling.steps_per_iteration + step, self._last_step)
        word_offset = global_step * (tiling.block_k // 2)
        vectors = self._registers[step % tiling.prefetch_distance]
        for source, vector in zip(self._source_pointers, vectors):
            for register, loaded_word in zip(vector, (source + word_offset).read(4)):
                register.set(loaded_word)

    def store_step(self, stage: Pointer, step: int) -> None:
        vectors = self._registers[step % self._tiling.prefetch_distance]
        for shared_offset, vector in zip(self._shared_offsets, vectors):
            (stage + shared_offset).write(vector)


class _Accumulators:
    """The accumulator tiles of one subgroup."""

    def __init__(self, tiling: Tiling, thread_index: Value) -> None:
        self._tiling = tiling
        m, n, _ = tiling.shape
        warps_n = tiling.warps_n
        subgroup_index = thread_index // gpu().subgroup
        warp_tile_m = warps_n * gpu().subgroup
        self._start_token = subgroup_index % warps_n * m
        self._start_row = subgroup_index // warps_n * warp_tile_m
        self._token_offsets = range(0, tiling.block_n, warps_n * m)
        self._row_offsets = range(0, warp_tile_m, n)
        self._tiles = [
            [tiling.shape.sums() for _ in self._row_offsets] for _ in self._token_offsets
        ]

    def clear(self) -> None:
        for tiles in self._tiles:
            for tile in tiles:
                tile.clear()

    def multiply_stage(self, stage: Pointer) -> None:
        tiling = self._tiling
        shape = self._tiling.shape
        pitch = self._tiling.pitch
        weight_pointer = stage + self._start_row * pitch
        x_pointer = stage + (tiling.block_m + self._start_token) * pitch
        for k in shape.iter_offsets(tiling.block_k // 2, shape.k // 2):
            weight_fragments = [
                shape.right(weight_pointer + row_offset * pitch + k, pitch, transposed=True)
                for row_offset in self._row_offsets
            ]
            for token_offset, tiles in zip(self._token_offsets, self._tiles):
                x_fragment = shape.left(x_pointer + token_offset * pitch + k, pitch)
                for weight_fragment, tile in zip(weight_fragments, tiles):
                    tile.add_product(x_fragment, weight_fragment)

    def store_tiles(self, pass_index: Value, output_buffer: Pointer) -> None:
        """Store token tile `pass_index` of each subgroup to `output_buffer`."""
        pitch = self._tiling.result_pitch
        for i, tiles in enumerate(self._tiles):
            with when(pass_index == i):
                for row, tile in zip(self._row_offsets, tiles):
                    subgroup_pointer = output_buffer + (self._start_token * pitch + self._start_row)
                    tile.store(subgroup_pointer + row, pitch)


class _EpilogueWriter:
    """Applies the epilogue to accumulators in shared memory, and stores the results.

    `split_row_offset` is added to each output row, to select a slice of the split-K partial sums.
    """

    def __init__(
        self,
        output_tile: OutputTile,
        x: Float16Activations,
        tiling: Tiling,
        thread_index: Value,
        split_row_offset: Value,
    ) -> None:
        self._output_tile = output_tile
        self._pitch = tiling.result_pitch
        self._thread_index = thread_index
        self.row_scales = shared(f32, tiling.block_m)
        self._output_rows = shared(i32, tiling.block_n)
        self._token_scales = shared(f32, tiling.block_n)
        grouped_tiles = output_tile.args.grouped_tiles
        grouped_tile = output_tile.grouped_tile
        for token_index in loop(thread_index, tiling.block_n, tiling.block_m):
            clamped_index = minimum(token_index, grouped_tile.row_count - 1)
            output_row = grouped_tiles.get_output_row(grouped_tile.start_position + clamped_index)
            split_output_row = output_row + split_row_offset
            token_scale = x.scales[grouped_tiles.get_input_row(output_row)]
            self._output_rows[token_index] = split_output_row
            self._token_scales[token_index] = token_scale

    def store_results(self, accumulators: Pointer, start_token: Value, token_count: int) -> None:
        output_tile = self._output_tile
        grouped_tile = self._output_tile.grouped_tile
        epilogue = self._output_tile.args.epilogue
        rows = [
            self._thread_index % output_tile.column_count + half_index * output_tile.column_count
            for half_index in range(output_tile.half_count)
        ]
        column = output_tile.start_column + rows[0]
        row_scales = [self.row_scales[row] for row in rows]
        batch_size = min(token_count, 16 * output_tile.half_count)
        with when(column < epilogue.out.shape[1]):
            start_offset = self._thread_index // output_tile.column_count
            for batch_offset in loop(start_offset, token_count, batch_size, unroll=0):
                # Emit all loads before the stores, since a load waits for a store it may alias.
                pending_stores = []
                for token_offset in range(0, batch_size, output_tile.half_count):
                    i = batch_offset + token_offset
                    output_row = self._output_rows[start_token + i]
                    token_scale = self._token_scales[start_token + i]
                    scaled_sums = [
                        accumulators[i * self._pitch + row] * row_scale * token_scale
                        for row, row_scale in zip(rows, row_scales)
                    ]
                    value = epilogue.compute_output(
                        grouped_tile.matrix_index, output_row, column, scaled_sums
                    )
                    pending_stores.append((i, output_row, value))
                for i, output_row, value in pending_stores:
                    is_valid = start_token + i < grouped_tile.row_count
                    epilogue.out.at(output_row, column).store(
                        select(grouped_tile.is_skipped, 0.0, value), is_valid
                    )
