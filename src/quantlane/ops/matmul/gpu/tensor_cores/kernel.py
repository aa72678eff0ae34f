"""The tensor-core GEMM kernel. Each warp multiplies tiles of 16 weight rows by all tokens."""

from collections.abc import Iterator, Sequence
from itertools import chain

from quantlane.arrays.packed import PackedWeight
from quantlane.lang import (
    Index,
    Pointer,
    Tensor,
    Value,
    Variable,
    barrier,
    bf16,
    f32,
    grid_position,
    leave,
    loop,
    minimum,
    select,
    shared,
    when,
    workgroup,
)
from quantlane.lang.gpu import hopper
from quantlane.lang.gpu.targets import get_cuda_target
from quantlane.lang.gpu.tensor_cores import load_matrices, mma, wait_for_async_copies
from quantlane.ops.matmul.gpu.tensor_cores.pipeline import SWIZZLE_COLUMNS, ActivationPipeline
from quantlane.ops.matmul.gpu.tensor_cores.tiling import TileConfig
from quantlane.ops.matmul.gpu.tensor_cores.weights import WeightLoader
from quantlane.ops.matmul.grouped_tiles import GroupedTile, GroupedTiles
from quantlane.ops.matmul.problem import Epilogue


def tensor_core_gemm_kernel(
    x: Tensor,
    weight: PackedWeight,
    grouped_tiles: GroupedTiles,
    epilogue: Epilogue,
    iterations_per_split: Value,
    *,
    tile_config: TileConfig,
) -> None:
    """Compute one `block_m` x `block_n` output tile per workgroup.

    Each K slice of the workgroup runs `iterations_per_split` K iterations.
    """
    thread_index = workgroup(tile_config.threads_per_slice * tile_config.k_slice_count)
    m_block, n_block, split_index = grid_position()
    k_slice: Index = 0
    if tile_config.k_slice_count > 1:
        k_slice = thread_index // tile_config.threads_per_slice
        thread_index = thread_index % tile_config.threads_per_slice
    get_cuda_target().min_blocks(tile_config.occupancy)
    is_routed = grouped_tiles.table is not None
    if is_routed:
        m_block, n_block = n_block, m_block
        get_cuda_target().wait_for_inputs()
    grouped_tile = grouped_tiles.get_tile(n_block)
    with when(grouped_tile.row_count == 0):
        leave()
    start_iteration = (split_index * tile_config.k_slice_count + k_slice) * iterations_per_split
    stop_iteration = minimum(start_iteration + iterations_per_split, x.shape[0])

    # A thread decodes two rows of a warp tile: eight rows apart, or a gate row and its up row.
    quad_index = thread_index % 32 // 4
    quad_lane = thread_index % 4
    output_columns = []
    weight_loaders = []
    for local_tile_index in range(tile_config.tiles_per_warp):
        warp_index = m_block * tile_config.warp_count + thread_index // 32
        warp_tile = warp_index * tile_config.tiles_per_warp + local_tile_index
        if epilogue.is_gated:
            up_tile_offset = epilogue.out.shape[1] // 16
            row_coordinates = [
                (warp_tile // 2 + half_index * up_tile_offset, warp_tile % 2 * 8 + quad_index)
                for half_index in (0, 1)
            ]
        else:
            row_coordinates = [(warp_tile, quad_index + 8 * half_index) for half_index in (0, 1)]
        output_coordinates = row_coordinates[: 2 - epilogue.is_gated]
        output_columns.append([16 * tile_index + lane for tile_index, lane in output_coordinates])
        matrix_index = grouped_tile.matrix_index
        weight_loaders += [
            WeightLoader(weight, matrix_index, tile, lane, quad_lane, start_iteration, tile_config)
            for tile, lane in row_coordinates
        ]
    if not is_routed:
        get_cuda_target().wait_for_inputs()

    pipeline = ActivationPipeline(
        x, grouped_tiles, grouped_tile, thread_index, k_slice, tile_config
    )
    for prefetch_step in range(tile_config.stages_in_flight):
        pipeline.start_stage_copy(start_iteration, prefetch_step)
    accumulators = [
        [Variable(0.0) for _ in range(tile_config.block_n // 2)] for _ in output_columns
    ]
    for iteration in loop(start_iteration, stop_iteration, unroll=0):
        word_iterators = [loader.iter_words() for loader in weight_loaders]
        for step in range(tile_config.steps_per_iteration):
            warp_tile_fragments = [
                _iter_fragments(*pair, tile_config.mma_steps_per_stage)
                for pair in zip(word_iterators[::2], word_iterators[1::2])
            ]
            if tile_config.use_wgmma:  # decode eagerly, while the previous wgmma is running
                warp_tile_fragments = [iter(list(fragments)) for fragments in warp_tile_fragments]
            for loader in weight_loaders:
                loader.fetch_step(iteration, step)
            stage = pipeline.advance_stage(iteration, step)
            _emit_mma(accumulators, warp_tile_fragments, stage, thread_index, tile_config)
    if tile_config.use_wgmma:
        hopper.wait_for_wgmma(accumulators[0])
    wait_for_async_copies()
    if tile_config.k_slice_count > 1:
        _reduce_k_slices(list(chain(*accumulators)), thread_index, k_slice, tile_config)
    for tile_sums, columns in zip(accumulators, output_columns):
        split_row_offset = split_index * grouped_tiles.output_row_count
        _store_results(
            tile_sums, grouped_tiles, grouped_tile, epilogue, columns, quad_lane, split_row_offset
        )


def _iter_fragments(
    upper_row_words: Iterator[Value], lower_row_words: Iterator[Value], fragment_count: int
) -> Iterator[list[Value]]:
    """Yield the next A fragments of a warp tile, from the decoded words of a thread's two rows."""
    return (
        [next(row_words) for row_words in (upper_row_words, lower_row_words) * 2]
        for _ in range(fragment_count)
    )


def _emit_mma(
    accumulators: list[list[Variable]],
    warp_tile_fragments: list[Iterator[list[Value]]],
    stage: Pointer,
    thread_index: Value,
    tile_config: TileConfig,
) -> None:
    def get_panel_offset(k: int) -> int:
        return k // 4 * tile_config.padded_block_n * SWIZZLE_COLUMNS

    if tile_config.use_wgmma:
        mma_operands = [
            (a, get_panel_offset(k) + k % 4 * 16) for k, a in enumerate(warp_tile_fragments[0])
        ]
        hopper.start_wgmma(accumulators[0], stage, mma_operands)
        # Leave one group pending, so that it overlaps the decoding of the next step.
        hopper.wait_for_wgmma(accumulators[0], max_pending_groups=1)
        return
    token_index = thread_index % 8 + thread_index % 32 // 16 * 8
    for k in range(tile_config.mma_steps_per_stage):
        swizzled_chunk = (k % 4 * 2 + thread_index % 16 // 8) ^ thread_index % 8
        operands = [next(fragments) for fragments in warp_tile_fragments]
        for j in range(0, tile_config.block_n // 8, 2):
            thread_pointer = stage + (token_index * SWIZZLE_COLUMNS + swizzled_chunk * 8)
            b = load_matrices(thread_pointer + (get_panel_offset(k) + 8 * j * SWIZZLE_COLUMNS))
            for tile_accumulators, a in zip(accumulators, operands):
                mma(tile_accumulators[4 * j : 4 * j + 4], a, b[:2], bf16)
                mma(tile_accumulators[4 * j + 4 : 4 * j + 8], a, b[2:], bf16)


def _reduce_k_slices(
    accumulators: list[Variable], thread_index: Value, k_slice: Index, tile_config: TileConfig
) -> None:
    """Add the accumulators of all K slices into slice 0. Threads of the other slices return."""
    thread_count = tile_config.threads_per_slice
    slice_size = len(accumulators) * thread_count
    partial_sums = shared(f32, (tile_config.k_slice_count - 1) * slice_size) + thread_index
    with when(k_slice > 0):
        for i, accumulator in enumerate(accumulators):
            partial_sums[(k_slice - 1) * slice_size + i * thread_count] = accumulator
    barrier()
    with when(k_slice > 0):
        leave()
    for slice_index in range(tile_config.k_slice_count - 1):
        for i, accumulator in enumerate(accumulators):
            accumulator += partial_sums[slice_index * slice_size + i * thread_count]


def _store_results(
    accumulators: Sequence[Value],
    grouped_tiles: GroupedTiles,
    grouped_tile: GroupedTile,
    epilogue: Epilogue,
    output_columns: list[Value],
    quad_lane: Value,
    split_row_offset: Value,
) -> None:
    """Apply the epilogue to a warp tile's accumulators, and store the results.

    `accumulators[4 * j + 2 * half_index + i]` belongs to token `8 * j + 2 * quad_lane + i`.
    """
    matrix_index, start_position, token_count, is_skipped = grouped_tile
    column_count = epilogue.out.shape[1]
    batch_size = 32
    for batch_start in range(0, len(accumulators), batch_size):
        # Emit all loads of a batch before its stores, since a load waits for a store it may alias.
        pending_stores = []
        batch_stop = min(batch_start + batch_size, len(accumulators))
        for accumulator_index in range(batch_start, batch_stop):
            j = accumulator_index // 4
            half_index = accumulator_index // 2 % 2
            i = accumulator_index % 2
            if half_index >= len(output_columns):
                continue
            token_index = 8 * j + i + 2 * quad_lane
            column = output_columns[half_index]
            position = start_position + minimum(token_index, token_count - 1)
            output_row = grouped_tiles.get_output_row(position) + split_row_offset
            sums = [
                accumulators[accumulator_index + 2 * gate_up_index]
                for gate_up_index in range(1 + epilogue.is_gated)
            ]
            clamped_column = minimum(column, column_count - 1)
            value = epilogue.compute_output(matrix_index, output_row, clamped_column, sums)
            is_valid = (token_index < token_count) & (column < column_count)
            pending_stores.append((output_row, column, value, is_valid))
        for output_row, column, value, is_valid in pending_stores:
            epilogue.out.at(output_row, column).store(select(is_skipped, 0.0, value), is_valid)
