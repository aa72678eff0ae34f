"""CPU kernels of Gated DeltaNet. A head's state is stored as column panels that fit in L1."""

# `RegisterTile` calls its callbacks immediately, so closures over loop variables are safe.
# ruff: noqa: B023

import math
from collections.abc import Callable, Iterator

from quantlane.arrays import Array
from quantlane.lang import (
    Index,
    Pointer,
    Tensor,
    Value,
    Variable,
    f32,
    fma,
    grid_position,
    i32,
    lane_numbers,
    leave,
    loop,
    minimum,
    select,
    shared,
    total,
    when,
)
from quantlane.lang.cpu.targets import get_cpu_target
from quantlane.lang.tiles import RegisterTile, load_transposed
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

# Tokens per chunk. The work per token grows with the chunk size, and a chunk of 16 tokens already
# fills the registers.
_CHUNK_SIZE = 16
_FLOATS_PER_CACHE_LINE = 16


def launch_delta_net(operands: Operands[Array], sizes: DeltaNetSizes) -> None:
    device = operands.out.device
    grid = (len(operands.batch.sequences), sizes.value_head_count)
    if operands.batch.is_decode:
        return device.launch(recurrent_step_kernel, grid, operands, sizes)
    chunks = chunked.launch_conv(operands, sizes, _CHUNK_SIZE)
    device.launch(
        chunk_matrices_kernel,
        (len(chunks.normalized_qk), sizes.key_head_count),
        operands,
        chunks,
        sizes,
    )
    device.launch(chunk_scan_kernel, grid, operands, chunks, chunked.solve_chunks(chunks), sizes)


def _get_panel_width(head_ops: HeadOps) -> int:
    return math.gcd(head_ops.sizes.value_size, 2 * head_ops.lane_count)


def _prefetch_range(pointer: Pointer, float_count: int) -> None:
    for line_offset in range(0, float_count, _FLOATS_PER_CACHE_LINE):
        (pointer + line_offset).prefetch()


def recurrent_step_kernel(operands: Operands[Tensor], sizes: DeltaNetSizes) -> None:
    """Decode one token.

    One pass multiplies a state panel by both q and k, and leaves the panel in L1 for the update.
    """
    sequence_index, head = grid_position()
    head_ops = HeadOps(operands, sizes)
    sequence = operands.batch.get_sequence(sequence_index)
    with when(sequence.query_length == 0):
        leave()
    key_size = sizes.key_size
    lane_count = head_ops.lane_count
    panel_width = _get_panel_width(head_ops)
    q = shared(f32, sizes.channels_per_head)
    raw_output = shared(f32, sizes.value_size)
    k = q + key_size
    v = q + 2 * key_size
    head_ops.update_conv(sequence, head, q)
    q_scale = head_ops.compute_norm_scale(q, is_query=True)
    k_scale = head_ops.compute_norm_scale(k, is_query=False)
    qk_dot = head_ops.dot(q, k, key_size)
    decay, beta = head_ops.compute_gates(sequence.query_start, head)

    for column in loop(0, sizes.value_size, panel_width):
        state_panel = operands.states.at(sequence.state_index, head) + column * key_size
        even_tile = RegisterTile.zeros(2, panel_width // lane_count, lane_count)
        odd_tile = RegisterTile.zeros(2, panel_width // lane_count, lane_count)
        for dim in loop(0, key_size, 2):
            for parity, tile in enumerate((even_tile, odd_tile)):
                row = state_panel + dim * panel_width + parity * panel_width
                tile.add_outer_product(
                    lambda i: (q + dim)[i * key_size + parity],
                    lambda j: (row + j * lane_count).load(lane_count),
                )
                _prefetch_range(row + key_size * panel_width, panel_width)
        updates = []
        for j in range(panel_width // lane_count):
            state_output = total([even_tile[0, j], odd_tile[0, j]]) * decay
            predicted_value = total([even_tile[1, j], odd_tile[1, j]]) * decay
            error = (v + column + j * lane_count).load(lane_count) - predicted_value * k_scale
            updates.append(error * (beta * k_scale))
            raw_output[column + j * lane_count] = fma(updates[j], qk_dot, state_output) * q_scale
        for dim in loop(key_size):
            key = k[dim]
            for j, update in enumerate(updates):
                pointer = state_panel + dim * panel_width + j * lane_count
                pointer.store(fma(update, key, pointer.load(lane_count) * decay))
    head_ops.store_gated_norm(raw_output, sequence.query_start, head)


class _PanelMatmul:
    """A register-tiled matmul whose right operand is a panel of one or two vectors per row."""

    def __init__(self, lane_count: int, panel_width: int) -> None:
        self.lane_count = lane_count
        self.width = panel_width

    def iter_tiles(
        self, row_count: int, load_initial_value: Callable[[Value, int], Value] | None = None
    ) -> Iterator[tuple[Value, RegisterTile]]:
        """Yield (row_start, tile) to cover `row_count` rows, which must be a multiple of 8.

        Accumulators are initialized to `load_initial_value(row, column)`, or to 0.
        """
        has_few_registers = get_cpu_target().register_count < 32
        tile_height = 6 if has_few_registers else 8
        split_row = row_count // 12 * 12 if has_few_registers else row_count
        lane_count = self.lane_count
        vector_count = self.width // self.lane_count
        for start, stop, height in (0, split_row, tile_height), (split_row, row_count, 4):
            for row_start in loop(start, stop, height) if start < stop else ():
                if load_initial_value is None:
                    tile = RegisterTile.zeros(height, vector_count, lane_count)
                else:
                    tile = RegisterTile(
                        height,
                        vector_count,
                        lambda i, j: load_initial_value(row_start + i, j * lane_count),
                    )
                yield row_start, tile

    def accumulate_product(
        self,
        tile: RegisterTile,
        lhs: Pointer,
        strides: tuple[int, int],
        rhs: Pointer,
        inner_size: Index,
    ) -> None:
        for k in loop(0, inner_size, 2):
            for parity in (0, 1):
                lhs_column = lhs + k * strides[1]
                row = rhs + k * self.width + parity * self.width
                tile.add_outer_product(
                    lambda i: lhs_column[i * strides[0] + parity * strides[1]],
                    lambda j: (row + j * self.lane_count).load(self.lane_count),
                )

    def iter_results(
        self, row_start: Value, tile: RegisterTile
    ) -> Iterator[tuple[Value, int, Value]]:
        return ((row_start + i, j * self.lane_count, value) for i, j, value in tile)


def chunk_matrices_kernel(
    operands: Operands[Tensor], chunks: ChunkBuffers[Tensor], sizes: DeltaNetSizes
) -> None:
    """Compute one chunk's Q and K for a key head, and the matrices of each of its value heads."""
    chunk_index, key_head = grid_position()
    head_ops = HeadOps(operands, sizes)
    key_size = sizes.key_size
    chunk = Chunk.from_index(operands.batch, chunk_index, _CHUNK_SIZE)
    for row in loop(_CHUNK_SIZE):
        # The stride between tokens is too large for the hardware prefetcher.
        for head in (key_head, key_head + sizes.key_head_count):
            _prefetch_range(chunks.conv_output.at(chunk.start + row + 2, head * key_size), key_size)
        chunked.normalize_qk(head_ops, chunks, chunk, key_head, row)

    normalized_qk = chunks.normalized_qk.at(chunk_index, key_head)
    transposed_keys = shared(f32, key_size * _CHUNK_SIZE)
    dot_products = shared(f32, 2 * _CHUNK_SIZE * _CHUNK_SIZE)
    for row in loop(0, _CHUNK_SIZE, 8):
        for dim in loop(0, key_size, 8):
            source = normalized_qk + (row + _CHUNK_SIZE) * key_size + dim
            for i, value in enumerate(load_transposed(source, key_size)):
                (transposed_keys + dim * _CHUNK_SIZE + row)[i * _CHUNK_SIZE] = value
    panel_matmul = _PanelMatmul(max(get_cpu_target().lanes, 8), _CHUNK_SIZE)
    for row_start, tile in panel_matmul.iter_tiles(2 * _CHUNK_SIZE):
        panel_matmul.accumulate_product(
            tile, normalized_qk + row_start * key_size, (key_size, 1), transposed_keys, key_size
        )
        for row, column, value in panel_matmul.iter_results(row_start, tile):
            dot_products[row * _CHUNK_SIZE + column] = value

    for group_offset in loop(sizes.group_size):
        head = sizes.get_value_head(key_head, group_offset)
        decays = Variable(0.0, f32.x(_CHUNK_SIZE))
        state_decay = Variable(1.0)
        for row in loop(_CHUNK_SIZE):
            decay, beta = chunked.compute_padded_gates(head_ops, chunk, row, head)
            is_diagonal = lane_numbers(_CHUNK_SIZE) == row.to(i32)
            decays.set(select(is_diagonal, 1.0, chunked.apply_decay(decays, decay)))
            state_decay.set(chunked.apply_decay(state_decay, decay))
            qk, kk = (
                (dot_products + (row + qk_index * _CHUNK_SIZE) * _CHUNK_SIZE).load(_CHUNK_SIZE)
                for qk_index in (0, 1)
            )
            chunks.matrices[chunk_index, head, SYSTEM_MATRIX, row] = kk * decays * beta
            chunks.matrices[chunk_index, head, BETA_MATRIX, row] = select(is_diagonal, beta, 0.0)
            chunks.matrices[chunk_index, head, QK_MATRIX, row] = qk * decays
            chunks.matrices[chunk_index, head, DECAY_MATRIX, 0, row] = state_decay.get()
        chunks.matrices[chunk_index, head, DECAY_MATRIX, 1] = decays.get()


def chunk_scan_kernel(
    operands: Operands[Tensor], chunks: ChunkBuffers[Tensor], solution: Tensor, sizes: DeltaNetSizes
) -> None:
    sequence_index, head = grid_position()
    head_ops = HeadOps(operands, sizes)
    sequence = operands.batch.get_sequence(sequence_index)
    key_size = sizes.key_size
    lane_count = head_ops.lane_count
    panel_width = _get_panel_width(head_ops)
    errors = shared(f32, _CHUNK_SIZE * panel_width)
    updates = shared(f32, _CHUNK_SIZE * panel_width)
    decayed_updates = shared(f32, _CHUNK_SIZE * panel_width)
    raw_output = shared(f32, _CHUNK_SIZE * sizes.value_size)
    panel_matmul = _PanelMatmul(lane_count, panel_width)

    for chunk in Chunk.iter_chunks(operands.batch, sequence, _CHUNK_SIZE):
        q = chunks.normalized_qk.at(chunk.index, sizes.get_key_head(head), 0)
        k = chunks.normalized_qk.at(chunk.index, sizes.get_key_head(head), 1)
        qk_matrix = chunks.matrices.at(chunk.index, head, QK_MATRIX)
        decays = chunks.matrices.at(chunk.index, head, DECAY_MATRIX)
        token_start = chunk.start
        next_qk = chunks.normalized_qk.at(chunk.index + 1, sizes.get_key_head(head))
        for column in loop(0, sizes.value_size, panel_width):
            state_panel = operands.states.at(sequence.state_index, head) + column * key_size
            value_offset = head * sizes.value_size + column
            for token in loop(token_start, token_start + _CHUNK_SIZE):
                value_channel = 2 * sizes.key_head_count * key_size + value_offset
                _prefetch_range(chunks.conv_output.at(token, value_channel), panel_width)
                _prefetch_range(operands.z.at(token, value_offset), panel_width)
                _prefetch_range(operands.out.at(token, value_offset), panel_width)

            for row_start, tile in panel_matmul.iter_tiles(_CHUNK_SIZE):
                panel_matmul.accumulate_product(
                    tile, k + row_start * key_size, (key_size, 1), state_panel, key_size
                )
                for row, j, predicted_value in panel_matmul.iter_results(row_start, tile):
                    errors[row * panel_width + j] = predicted_value * decays[row]
            for row in loop(_CHUNK_SIZE):
                for j in range(0, panel_width, lane_count):
                    value = chunked.load_value(
                        head_ops, chunks, chunk.get_token_index(row)[0], head, column + j
                    )
                    predicted_value = (errors + row * panel_width + j).load(lane_count)
                    errors[row * panel_width + j] = value - predicted_value

            for row_start, tile in panel_matmul.iter_tiles(_CHUNK_SIZE):
                panel_matmul.accumulate_product(
                    tile,
                    solution.at(chunk.index, head, row_start),
                    (_CHUNK_SIZE, 1),
                    errors,
                    row_start + tile.row_count,
                )
                for row, j, update in panel_matmul.iter_results(row_start, tile):
                    updates[row * panel_width + j] = update
                    decayed_updates[row * panel_width + j] = update * decays[_CHUNK_SIZE + row]

            for row_start, tile in panel_matmul.iter_tiles(_CHUNK_SIZE):
                panel_matmul.accumulate_product(
                    tile, q + row_start * key_size, (key_size, 1), state_panel, key_size
                )
                for i, j, state_output in tile:
                    tile[i, j].set(state_output * decays[row_start + i])
                panel_matmul.accumulate_product(
                    tile,
                    qk_matrix + row_start * _CHUNK_SIZE,
                    (_CHUNK_SIZE, 1),
                    updates,
                    row_start + tile.row_count,
                )
                for row, j, value in panel_matmul.iter_results(row_start, tile):
                    raw_output[row * sizes.value_size + column + j] = value

            decay = decays[_CHUNK_SIZE - 1]
            for row_start, tile in panel_matmul.iter_tiles(
                key_size,
                lambda row, j: (state_panel + row * panel_width + j).load(lane_count) * decay,
            ):
                # Prefetch the next chunk's Q and K, in proportion to the state already updated.
                processed_count = column * key_size + row_start * panel_width
                qk_row_count = 2 * _CHUNK_SIZE
                prefetch_count = tile.row_count * panel_width * qk_row_count // sizes.value_size
                _prefetch_range(
                    next_qk + processed_count * qk_row_count // sizes.value_size, prefetch_count
                )
                panel_matmul.accumulate_product(
                    tile, k + row_start, (1, key_size), decayed_updates, _CHUNK_SIZE
                )
                for row, j, value in panel_matmul.iter_results(row_start, tile):
                    state_panel[row * panel_width + j] = value

        for row in loop(minimum(chunk.end - token_start, _CHUNK_SIZE)):
            head_ops.store_gated_norm(raw_output + row * sizes.value_size, token_start + row, head)
