"""The shared-memory pipeline that supplies keys and values to the tensor cores."""

from collections.abc import Iterator
from dataclasses import dataclass

from quantlane.lang import (
    Index,
    Pointer,
    Value,
    Variable,
    barrier,
    select,
    shared,
    u32,
    when,
)
from quantlane.lang.gpu import tensor_cores as cores
from quantlane.ops.attention.cache import KEYS, PAGE_SIZE, VALUES
from quantlane.ops.attention.params import QueryTile

_PADDING_WORDS = 4  # per value row, so that 8 consecutive rows have no bank conflicts


@dataclass(frozen=True)
class MmaPlan:
    block_q: int  # queries per workgroup
    # Warps per 16 queries. Each warp computes all the scores and a slice of the output columns.
    column_warp_count: int
    block_kv: int  # positions per pipeline stage
    use_warpgroups: bool = False  # use Hopper's asynchronous wgmma, which overlaps the softmax

    @property
    def prefetch_depth(self) -> int:
        """The number of KV blocks that are loaded in advance."""
        return 3 if self.use_warpgroups else 1

    @property
    def stage_count(self) -> int:
        """The number of stages. With wgmma, the two previous value blocks are still in use."""
        return self.prefetch_depth + (3 if self.use_warpgroups else 1)

    @property
    def thread_count(self) -> int:
        return 32 * self.column_warp_count * -(-self.block_q // 16)


def get_stage_word_count(head_sizes: tuple[int, int], block_kv: int) -> int:
    return block_kv * (sum(head_sizes) // 2 + _PADDING_WORDS)


class KVPipeline:
    """A ring buffer of f16 KV blocks in shared memory, so that loads overlap the MMAs.

    Offsets are in 32-bit words. Values past the last position are zeroed, because stale data may be
    NaN and 0 * NaN is NaN.
    """

    def __init__(self, tile: QueryTile, plan: MmaPlan, thread: Value, kv_start: Value) -> None:
        self.tile = tile
        self.plan = plan
        self.thread = thread
        self.layout = tile.params.cache.layout
        self.words_per_stage = get_stage_word_count(self.layout.head_sizes, plan.block_kv)
        if plan.use_warpgroups:
            self.words_per_stage = plan.block_kv * sum(self.layout.head_sizes) // 2
        self.shared_buffer = shared(u32, plan.stage_count * self.words_per_stage)
        self.pitch = self.layout.head_sizes[VALUES] // 2 + _PADDING_WORDS
        # The row that this lane addresses in `ldmatrix.x4`, which loads four 8x8 matrices.
        self.matrix_row = thread % 8
        self.matrix_index_low = thread // 8 % 2
        self.matrix_index_high = thread // 16 % 2
        # Quantized blocks are staged in registers until they are dequantized.
        self.prefetched_words: dict[tuple[int, int], list[Variable]] = {}
        self._issue_loads(tile.get_page(kv_start), kv_start)
        cores.commit_async_copies()
        self.next_page_id = Variable(tile.get_page_id(kv_start + plan.block_kv))
        for i in range(1, plan.prefetch_depth):
            self.prefetch_block(kv_start + i * plan.block_kv)

    def advance_stage(self, block_start: Value) -> None:
        """Wait for the block at `block_start` to load, then prefetch the next block."""
        if self.layout.is_quantized:
            self._dequantize_block(block_start)
        else:
            cores.wait_for_async_copies()
        barrier()
        self.prefetch_block(block_start + self.plan.block_kv)

    def prefetch_block(self, block_start: Value) -> None:
        """Start loading the block at `block_start`, if it is in range. Call in block order."""
        with when(block_start < self.tile.kv_range.stop):
            self._issue_loads(self.tile.get_page_by_id(self.next_page_id.get()), block_start)
        cores.commit_async_copies()
        self.next_page_id.set(self.tile.get_page_id(block_start + self.plan.block_kv))

    def load_key_fragments(self, block_start: Value, dim: int, key_index: int) -> list[Value]:
        lane_pointer = self.get_stage_pointer(
            block_start,
            KEYS,
            self.matrix_index_high * 8 + self.matrix_row,
            self.matrix_index_low * 8,
        )
        return cores.load_matrices(lane_pointer + (dim // 8 * self.plan.block_kv + key_index) * 4)

    def load_value_fragments(self, block_start: Value, key_index: int, dim: Index) -> list[Value]:
        lane_pointer = self.get_stage_pointer(
            block_start,
            VALUES,
            self.matrix_index_low * 8 + self.matrix_row,
            self.matrix_index_high * 8,
        )
        return cores.load_matrices(
            lane_pointer + key_index * self.pitch + dim // 2, transposed=True
        )

    def get_stage_pointer(
        self, block_start: Value, kv_index: int, key_index: Value, dim: Value
    ) -> Pointer:
        block_kv = self.plan.block_kv
        stage_count = self.plan.stage_count
        if stage_count == 2:
            stage_index = block_start // block_kv & 1
        else:
            stage_index = block_start.to(u32) // block_kv % stage_count
        stage_pointer = self.shared_buffer + stage_index * self.words_per_stage
        if kv_index == KEYS:
            return stage_pointer + (dim // 8 * block_kv + key_index) * 4
        stage_pointer += block_kv * self.layout.head_sizes[KEYS] // 2
        if self.plan.use_warpgroups:
            return (
                stage_pointer
                + ((dim >> 6) * block_kv + key_index) * 32
                + ((dim >> 3 ^ key_index) & 7) * 4
            )
        return stage_pointer + key_index * self.pitch + dim // 2

    def _iter_thread_vectors(
        self, kv_index: int, vector_width: int
    ) -> Iterator[tuple[int, Value, Value, Value | bool]]:
        """Yield (vector_start, key_index, dim, is_in_bounds) for each vector of this thread."""
        block_kv = self.plan.block_kv
        vectors_per_head = self.layout.head_sizes[kv_index] // vector_width
        for vector_start in range(0, block_kv * vectors_per_head, self.plan.thread_count):
            vector_index = self.thread + vector_start
            is_in_bounds = (
                vector_start + self.plan.thread_count <= block_kv * vectors_per_head
                or vector_index < block_kv * vectors_per_head
            )
            vector_index = select(is_in_bounds, vector_index, 0).to(u32)
            if kv_index == VALUES and not self.layout.is_quantized:
                # Consecutive threads load consecutive addresses, so the loads coalesce.
                key_index = vector_index // vectors_per_head
                column_index = vector_index % vectors_per_head
            else:
                key_index = vector_index % block_kv
                column_index = vector_index // block_kv
            yield (
                vector_start,
                key_index.to(self.thread.type),
                column_index.to(self.thread.type) * vector_width,
                is_in_bounds,
            )

    def _issue_loads(self, page: Pointer, block_start: Value) -> None:
        page_offset: Index = block_start % PAGE_SIZE if self.plan.block_kv < PAGE_SIZE else 0
        for kv_index in KEYS, VALUES:
            if self.layout.is_quantized:
                for vector_start, key_index, dim, _ in self._iter_thread_vectors(kv_index, 32):
                    words = self.layout.load_words(page, kv_index, page_offset + key_index, dim, 32)
                    key = kv_index, vector_start
                    if key in self.prefetched_words:
                        for register, word in zip(self.prefetched_words[key], words):
                            register.set(word)
                    else:
                        self.prefetched_words[key] = [Variable(word) for word in words]
                continue
            for _, key_index, dim, is_in_bounds in self._iter_thread_vectors(kv_index, 8):
                source = self.layout.get_f16_pointer(
                    page, kv_index, page_offset + key_index, dim
                ).cast(u32)
                is_valid = None
                if kv_index == VALUES:
                    is_valid = block_start + key_index < self.tile.kv_range.stop
                with when(is_in_bounds):
                    cores.start_async_copy(
                        self.get_stage_pointer(block_start, kv_index, key_index, dim),
                        source,
                        is_valid,
                    )

    def _dequantize_block(self, block_start: Value) -> None:
        for kv_index in KEYS, VALUES:
            vectors = self._iter_thread_vectors(kv_index, 32)
            for vector_start, key_index, dim, is_in_bounds in vectors:
                sub_block = self.layout.decode_sub_block(
                    [word.get() for word in self.prefetched_words[kv_index, vector_start]], dim, 32
                )
                is_valid = block_start + key_index < self.tile.kv_range.stop
                scale = select(is_valid, sub_block.effective_scale, 0.0)
                halves = cores.scale_codes(
                    sub_block.words, self.layout.block_format.zero_point, scale
                )
                with when(is_in_bounds):
                    for i in range(4):
                        self.get_stage_pointer(block_start, kv_index, key_index, dim + 8 * i).write(
                            halves[4 * i : 4 * i + 4]
                        )
