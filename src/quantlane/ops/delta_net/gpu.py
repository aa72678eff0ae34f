"""GPU kernels of Gated DeltaNet. A head's state is row-major [key_size, value_size]."""

# `RegisterTile` calls its callbacks immediately, so closures over loop variables are safe.
# ruff: noqa: B023

from collections.abc import Iterator, Sequence

from quantlane.arrays import Array
from quantlane.lang import (
    Index,
    Pointer,
    Tensor,
    Value,
    Variable,
    as_value,
    barrier,
    f32,
    fma,
    grid_position,
    leave,
    loop,
    minimum,
    select,
    shared,
    total,
    when,
)
from quantlane.lang.gpu.targets import gpu
from quantlane.lang.tiles import RegisterTile
from quantlane.ops.delta_net import chunks as chunked
from quantlane.ops.delta_net.chunks import (
    BETA_MATRIX,
    DECAY_MATRIX,
    QK_MATRIX,
    SYSTEM_MATRIX,
    Chunk,
    ChunkBuffers,
)
from quantlane.ops.delta_net.head_ops import HeadOps, Operands
from quantlane.ops.delta_net.layer import DeltaNetSizes

_CHUNK_SIZE = 32  # tokens


def launch_delta_net(operands: Operands[Array], sizes: DeltaNetSizes) -> None:
    device = operands.out.device
    value_head_count = sizes.value_head_count
    sequence_count = len(operands.batch.sequences)
    if operands.batch.is_decode:
        return device.launch(
            recurrent_step_kernel, (sequence_count, value_head_count), operands, sizes
        )
    chunks = chunked.launch_conv(operands, sizes, _CHUNK_SIZE)
    chunk_count = len(chunks.normalized_qk)
    panel_count = sizes.value_size // _get_panel_width(sizes)
    device.launch(
        normalize_qk_kernel,
        (chunk_count, sizes.key_head_count, _CHUNK_SIZE),
        operands,
        chunks,
        sizes,
    )
    device.launch(chunk_matrices_kernel, (chunk_count, value_head_count), operands, chunks, sizes)
    device.launch(
        chunk_scan_kernel,
        (sequence_count, value_head_count, panel_count),
        operands,
        chunks,
        chunked.solve_chunks(chunks),
        sizes,
    )
    device.launch(gated_norm_kernel, (len(operands.out), value_head_count), operands, sizes)


def _get_panel_width(sizes: DeltaNetSizes) -> int:
    """Return the state columns per workgroup in prefill, so that a panel is at most 8 KiB."""
    return 16 if sizes.value_size % 16 == 0 and sizes.key_size <= 128 else 8


def recurrent_step_kernel(operands: Operands[Tensor], sizes: DeltaNetSizes) -> None:
    """Decode one token.

    A thread updates 4 state columns of a row block, held in registers if `rows_per_thread <= 16`.
    """
    key_size = sizes.key_size
    value_size = sizes.value_size
    head_ops = HeadOps(operands, sizes, 512 if gpu().shared_bytes > 24576 else 256)
    sequence_index, head = grid_position()
    sequence = operands.batch.get_sequence(sequence_index)
    gpu().wait_for_inputs()
    with when(sequence.query_length == 0):
        leave()
    thread = as_value(head_ops.thread_group.thread_id)
    threads_per_row = value_size // 4
    row_block_count = max(
        candidate
        for candidate in range(1, 17)
        if key_size % candidate == 0
        and candidate * threads_per_row <= head_ops.thread_group.thread_count
    )
    row_block = minimum(thread // threads_per_row, row_block_count - 1)
    column = thread % threads_per_row * 4
    rows_per_thread = key_size // row_block_count
    tile_pointer = (
        operands.states.at(sequence.state_index, head)
        + row_block * rows_per_thread * value_size
        + column
    )
    is_active = thread < row_block_count * threads_per_row
    state_registers = None
    if rows_per_thread <= 16:
        state_registers = [
            (tile_pointer + dim * value_size).read(4) for dim in range(rows_per_thread)
        ]

    def iter_state_rows() -> Iterator[tuple[Index, list[Value]]]:
        if state_registers is not None:
            return enumerate(state_registers)
        return (
            (dim, (tile_pointer + dim * value_size).read(4))
            for dim in loop(rows_per_thread, unroll=8)
        )

    q = shared(f32, sizes.channels_per_head)
    raw_output = shared(f32, value_size)
    k = q + key_size
    v = q + 2 * key_size
    partial_sums = shared(f32, 2 * row_block_count * value_size)
    decay, beta = head_ops.compute_gates(sequence.query_start, head)
    head_ops.update_conv(sequence, head, q)
    barrier()
    tile = RegisterTile.zeros(2, 4)
    for dim, values in iter_state_rows():
        tile.add_outer_product(
            lambda i: (q + row_block * rows_per_thread)[i * key_size + dim], values.__getitem__
        )
    with when(is_active):
        for i in (0, 1):
            (partial_sums + (i * row_block_count + row_block) * value_size + column).write(
                tile.get_row(i)
            )
    q_scale = head_ops.compute_norm_scale(q, is_query=True)
    k_scale = head_ops.compute_norm_scale(k, is_query=False)
    qk_dot = head_ops.dot(q, k, key_size)
    barrier()

    def reduce_partial_sums(qk_index: int, j: Value) -> Value:
        offsets = [(qk_index * row_block_count + i) * value_size for i in range(row_block_count)]
        return total([(partial_sums + j)[offset] for offset in offsets])

    for j in head_ops.thread_group.columns(value_size):
        state_output = reduce_partial_sums(0, j) * decay
        predicted_value = reduce_partial_sums(1, j) * decay
        update = (v[j] - predicted_value * k_scale) * (beta * k_scale)
        v[j] = update
        raw_output[j] = fma(update, qk_dot, state_output) * q_scale
    barrier()
    with when(is_active):
        updates = (v + column).read(4)
        for dim, values in iter_state_rows():
            key = k[row_block * rows_per_thread + dim]
            (tile_pointer + dim * value_size).write(
                [fma(key, column_update, x * decay) for column_update, x in zip(updates, values)]
            )
    barrier()  # Without this barrier, PoCL merges the branch above with a later branch.
    head_ops.store_gated_norm(raw_output, sequence.query_start, head)


def normalize_qk_kernel(
    operands: Operands[Tensor], chunks: ChunkBuffers[Tensor], sizes: DeltaNetSizes
) -> None:
    chunk_index, head, row = grid_position()
    chunk = Chunk.from_index(operands.batch, chunk_index, _CHUNK_SIZE)
    chunked.normalize_qk(HeadOps(operands, sizes), chunks, chunk, head, row)


def chunk_matrices_kernel(
    operands: Operands[Tensor], chunks: ChunkBuffers[Tensor], sizes: DeltaNetSizes
) -> None:
    """Compute the `ChunkBuffers.matrices` of one chunk and one value head."""
    chunk_index, head = grid_position()
    head_ops = HeadOps(operands, sizes, 128)
    key_size = sizes.key_size
    chunk = Chunk.from_index(operands.batch, chunk_index, _CHUNK_SIZE)
    decay = shared(f32, _CHUNK_SIZE)
    betas = shared(f32, _CHUNK_SIZE)
    decays = shared(f32, _CHUNK_SIZE**2)
    for row in head_ops.thread_group.columns(_CHUNK_SIZE):
        decay[row], betas[row] = chunked.compute_padded_gates(head_ops, chunk, row, head)
    barrier()
    for column in head_ops.thread_group.columns(_CHUNK_SIZE):
        cumulative_decay = Variable(0.0)
        state_decay = Variable(1.0)
        for row in loop(_CHUNK_SIZE):
            cumulative_decay.set(
                select(row == column, 1.0, chunked.apply_decay(cumulative_decay, decay[row]))
            )
            state_decay.set(
                chunked.apply_decay(state_decay, select(row <= column, decay[row], 1.0))
            )
            decays[row * _CHUNK_SIZE + column] = cumulative_decay.get()
            chunks.matrices[chunk.index, head, BETA_MATRIX, row, column] = select(
                row == column, betas[row], 0.0
            )
        chunks.matrices[chunk.index, head, DECAY_MATRIX, 0, column] = state_decay.get()
        chunks.matrices[chunk.index, head, DECAY_MATRIX, 1, column] = cumulative_decay.get()
    barrier()

    q = chunks.normalized_qk.at(chunk.index, sizes.get_key_head(head), 0)
    k = chunks.normalized_qk.at(chunk.index, sizes.get_key_head(head), 1)
    for tile_index in head_ops.thread_group.columns(_CHUNK_SIZE**2 // 8):
        row_start = tile_index % (_CHUNK_SIZE // 2) * 2
        column_start = tile_index // (_CHUNK_SIZE // 2) * 4
        tile = RegisterTile.zeros(4, 4)  # two rows of Q, then the same two rows of K
        for dim in loop(0, select(column_start <= row_start + 1, key_size, 0), 4):
            lhs_rows = [
                (x + (row_start + i) * key_size + dim).read(4) for x in (q, k) for i in (0, 1)
            ]
            tile.add_dot_products(
                lhs_rows, [(k + (column_start + j) * key_size + dim).read(4) for j in range(4)]
            )
        for i in (0, 1):
            row_decays = (decays + (row_start + i) * _CHUNK_SIZE + column_start).read(4)
            qk_row = [x * pair_decay for x, pair_decay in zip(tile.get_row(i), row_decays)]
            system_row = [
                x * pair_decay * betas[row_start + i]
                for x, pair_decay in zip(tile.get_row(2 + i), row_decays)
            ]
            chunks.matrices.at(chunk.index, head, QK_MATRIX, row_start + i, column_start).write(
                qk_row
            )
            chunks.matrices.at(chunk.index, head, SYSTEM_MATRIX, row_start + i, column_start).write(
                system_row
            )


def chunk_scan_kernel(
    operands: Operands[Tensor], chunks: ChunkBuffers[Tensor], solution: Tensor, sizes: DeltaNetSizes
) -> None:
    """Scan the chunks for one state panel in shared memory, with 4 columns per thread."""
    sequence_index, head, panel_index = grid_position()
    head_ops = HeadOps(operands, sizes, 128)
    sequence = operands.batch.get_sequence(sequence_index)
    with when(sequence.query_length == 0):
        leave()
    key_size = sizes.key_size
    panel_width = _get_panel_width(sizes)
    thread_group = head_ops.thread_group
    gpu().min_blocks(2)  # there are few workgroups, so prefer registers to occupancy
    state_panel = shared(f32, key_size * panel_width)
    column_start = panel_index * panel_width
    errors = shared(f32, _CHUNK_SIZE * panel_width)
    updates = shared(f32, _CHUNK_SIZE * panel_width)
    state_outputs = shared(f32, _CHUNK_SIZE * panel_width)

    def iter_thread_coordinates(row_count: int) -> Iterator[tuple[Value, Value]]:
        return (
            (i // (panel_width // 4), i % (panel_width // 4) * 4)
            for i in thread_group.columns(row_count * panel_width // 4)
        )

    def accumulate_product(
        tile: RegisterTile, lhs_rows: Sequence[Pointer], rhs: Pointer, inner_size: int
    ) -> None:
        for dim in loop(0, inner_size, 4, unroll=8):
            rhs_rows = [(rhs + (dim + i) * panel_width).read(4) for i in range(4)]
            tile.add_dot_products([(x + dim).read(4) for x in lhs_rows], list(zip(*rhs_rows)))

    def get_state_pointer(row: Value, column: Value) -> Pointer:
        return (
            operands.states.at(sequence.state_index, head)
            + row * sizes.value_size
            + column_start
            + column
        )

    for row, column in iter_thread_coordinates(key_size):
        (state_panel + row * panel_width + column).write(get_state_pointer(row, column).read(4))
    for chunk in Chunk.iter_chunks(operands.batch, sequence, _CHUNK_SIZE):
        q = chunks.normalized_qk.at(chunk.index, sizes.get_key_head(head), 0)
        k = chunks.normalized_qk.at(chunk.index, sizes.get_key_head(head), 1)
        qk_matrix = chunks.matrices.at(chunk.index, head, QK_MATRIX)
        decays = chunks.matrices.at(chunk.index, head, DECAY_MATRIX)
        barrier()
        for row, column in iter_thread_coordinates(_CHUNK_SIZE):
            token = chunk.get_token_index(row)[0]
            offset = row * panel_width + column
            v = [
                chunked.load_value(head_ops, chunks, token, head, column_start + column + j)
                for j in range(4)
            ]
            tile = RegisterTile.zeros(2, 4)
            cumulative_decay = decays[row]
            accumulate_product(
                tile, [q + row * key_size, k + row * key_size], state_panel + column, key_size
            )
            (state_outputs + offset).write([x * cumulative_decay for x in tile.get_row(0)])
            (errors + offset).write(
                [value - x * cumulative_decay for value, x in zip(v, tile.get_row(1))]
            )
        barrier()
        for row, column in iter_thread_coordinates(_CHUNK_SIZE):
            tile = RegisterTile.zeros(1, 4)
            accumulate_product(
                tile, [solution.at(chunk.index, head, row)], errors + column, _CHUNK_SIZE
            )
            (updates + row * panel_width + column).write(tile.get_row(0))
        barrier()
        for row, column in iter_thread_coordinates(_CHUNK_SIZE):
            tile = RegisterTile(1, 4, lambda i, j: state_outputs[row * panel_width + column + j])
            accumulate_product(tile, [qk_matrix + row * _CHUNK_SIZE], updates + column, _CHUNK_SIZE)
            with when(chunk.start + row < chunk.end):
                offset = head * sizes.value_size + column_start + column
                operands.out.at(chunk.start + row, offset).write(tile.get_row(0))
        for row_block, column in iter_thread_coordinates(key_size // 4):
            tile_pointer = state_panel + row_block * 4 * panel_width + column
            decay = decays[_CHUNK_SIZE - 1]
            tile = RegisterTile(4, 4, lambda i, j: tile_pointer[i * panel_width + j] * decay)
            for row in loop(_CHUNK_SIZE, unroll=8):
                keys = (k + row * key_size + row_block * 4).read(4)
                cumulative_decay = decays[_CHUNK_SIZE + row]
                decayed_updates = [
                    x * cumulative_decay for x in (updates + row * panel_width + column).read(4)
                ]
                tile.add_outer_product(keys.__getitem__, decayed_updates.__getitem__)
            for i in range(4):
                (tile_pointer + i * panel_width).write(tile.get_row(i))
    barrier()
    for row, column in iter_thread_coordinates(key_size):
        get_state_pointer(row, column).write((state_panel + row * panel_width + column).read(4))


def gated_norm_kernel(operands: Operands[Tensor], sizes: DeltaNetSizes) -> None:
    token, head = grid_position()
    HeadOps(operands, sizes).store_gated_norm(
        operands.out.at(token, head * sizes.value_size), token, head
    )
