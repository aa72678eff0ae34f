"""The parameters of all attention kernels, and the mapping from workgroups to query tiles.

The array fields of these named tuples are `Array`s on the host and `Tensor`s inside a kernel.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from quantlane.devices import Device
from quantlane.lang import (
    Index,
    Pointer,
    Value,
    ceil_div,
    grid_position,
    grid_shape,
    leave,
    loop,
    maximum,
    minimum,
    target,
    thread_index,
    when,
)
from quantlane.lang.gpu.targets import gpu
from quantlane.lang.trace import get_current_trace
from quantlane.ops.attention.cache import PAGE_SIZE, KVCache
from quantlane.ops.attention.softmax import OnlineSoftmax
from quantlane.ops.attention.variant import KVRange, Variant
from quantlane.ops.batch import Batch


class RopeCache(NamedTuple):
    """Rotary position embedding of the first `2 * cos_sin_cache.shape[2]` elements of a head."""

    cos_sin_cache: Any  # f32 [context, 2, rotary_size / 2]: cosines, then sines
    # True pairs element i with i + rotary_size / 2; False pairs 2i with 2i + 1.
    is_neox_style: bool
    query_scales: Any = None  # f32 [context]: query scale per position


class HeadNorms(NamedTuple):
    """Per-head RMS norms of queries and keys (QK norm)."""

    weights: Any  # f32 [2, key_size]: query weights, then key weights
    eps: Any
    normalize_values: bool = False  # also apply an unweighted RMS norm to values


class LatentInputs(NamedTuple):
    """MLA inputs: the rotary dimensions of queries and keys, and the latent's RMS norm."""

    q_rope: Any  # f32 [tokens, heads, rotary_size]
    k_rope: Any  # f32 [tokens, 1, rotary_size]
    norm_weight: Any  # f32 [value_size]
    eps: Any


@dataclass(frozen=True)
class HeadShape:
    """Compile-time head parameters that are not part of `PageLayout`."""

    group_size: int  # query heads per KV head
    rotary_pair_count: int


class SplitKV(NamedTuple):
    """Split-KV configuration. Workgroups divide a sequence's keys, and `merge` sums the splits."""

    max_splits: Any = 1  # upper bound for any sequence
    target_splits: Any = 1  # split count for a sequence of the batch's mean length
    min_blocks_per_split: Any = 1
    block_kv: Any = PAGE_SIZE  # split granularity in positions; must divide PAGE_SIZE

    def count_blocks(self, kv_range: KVRange) -> Value:
        block_count: Value = (
            ceil_div(kv_range.stop, self.block_kv) - kv_range.start // self.block_kv
        )
        return block_count


class AttentionParams(NamedTuple):
    q: Any
    k: Any
    v: Any
    scale: Any  # includes log2(e), because the softmax is computed in base 2
    rope: RopeCache | None
    norms: HeadNorms | None
    batch: Batch
    cache: KVCache
    variant: Variant
    head_shape: HeadShape
    latent: LatentInputs | None = None
    split_kv: SplitKV | None = None
    outputs: Any = None  # [split, token, head, value_size], normalized within each split
    lse: Any = None  # [split, token, head], or None if no merge follows

    @property
    def device(self) -> Device:
        device: Device = self.q.device
        return device

    @property
    def kv_head_count(self) -> Any:
        return self.cache.pages.shape[1]

    def get_grid(self, block_q: int) -> tuple[int, int, int]:
        """Return the grid (splits, query tiles, KV heads) for `block_q` queries per tile."""
        tile_count = self.batch.get_tile_count(block_q, self.head_shape.group_size)
        return len(self.outputs), tile_count, self.kv_head_count

    def get_blocks_per_split(self, kv_range: KVRange) -> Value:
        """Return the length of one split of `kv_range`, in blocks of `block_kv` positions."""
        split_kv = self.split_kv
        assert split_kv is not None
        mean_kv_length = minimum(self.batch.mean_sequence_length[0], self.variant.window_size)
        min_block_count = maximum(
            ceil_div(mean_kv_length, split_kv.block_kv * split_kv.target_splits),
            split_kv.min_blocks_per_split,
        )
        return maximum(
            ceil_div(split_kv.count_blocks(kv_range), split_kv.max_splits), min_block_count
        )


class QueryTile:
    """The queries of one workgroup: up to `block_q` from one sequence and one KV head.

    Queries are ordered by token, then by head. Out-of-range indices are clamped to the last query.
    Split-KV requires that the tile has a single token.
    """

    def __init__(self, params: AttentionParams, block_q: Index) -> None:
        self.params = params
        self._group_size = params.head_shape.group_size
        self.split_index, tile_index, self.kv_head = grid_position()
        # Start with the last tiles of a prompt, which have the most keys.
        reversed_tile_index = grid_shape()[1] - 1 - tile_index
        self.sequence, self._first_query = params.batch.locate_tile(
            reversed_tile_index, block_q, self._group_size
        )
        self.query_count = minimum(
            self.sequence.query_length * self._group_size - self._first_query, block_q
        )
        first_range = self.get_kv_range(0)
        last_range = self.get_kv_range(block_q - 1)
        self.kv_range = KVRange(first_range.start, last_range.stop)  # union over the queries
        self.common_kv_range = KVRange(last_range.start, first_range.stop)  # intersection
        if params.split_kv is not None:
            block_kv = params.split_kv.block_kv
            split_length = block_kv * params.get_blocks_per_split(self.kv_range)
            self.kv_range = self.kv_range.intersect_range(
                first_range.start // block_kv * block_kv + self.split_index * split_length,
                split_length,
            )
        self.has_last_key = self.kv_range.stop == last_range.stop

    def emit_prologue(self) -> None:
        """Prefetch the first page if PDL is supported, and exit if the tile is empty."""
        is_idle = (self.query_count <= 0) | (self.kv_range.start >= self.kv_range.stop)
        if target().is_gpu and gpu().supports_pdl:
            with when(~is_idle):  # prefetch into L2 while the previous kernel is still running
                page = self.get_page(self.kv_range.start)
                words_per_line = 32
                word_count = self.params.cache.layout.word_count
                for word_index in loop(
                    words_per_line * thread_index(),
                    word_count,
                    words_per_line * get_current_trace().thread_count,
                    unroll=0,
                ):
                    (page + word_index).prefetch()
                if self.params.batch.is_decode:
                    for pointer, float_count in self._iter_prefetch_ranges():
                        (pointer + minimum(8 * thread_index(), float_count - 1)).prefetch()
            gpu().wait_for_inputs()
        with when(is_idle):
            leave()

    def _iter_prefetch_ranges(self) -> Iterator[tuple[Pointer, Index]]:
        """Yield (pointer, float count) of the norm weights and RoPE coefficients.

        Both arrays need a prefetch because the layer's matmul weights have evicted them from L2.
        """
        params = self.params
        if params.latent is not None:
            yield params.latent.norm_weight.base_pointer, params.latent.norm_weight.shape[0]
        if params.norms is not None:
            yield params.norms.weights.base_pointer, 2 * params.norms.weights.shape[1]
        if params.rope is not None:
            cos_sin_pointer = params.rope.cos_sin_cache.at(self.get_position(0))
            yield cos_sin_pointer, 2 * params.head_shape.rotary_pair_count

    def get_token_index(self, i: Index) -> Value:
        if self.params.batch.is_decode:
            return self.sequence.query_start
        return self.sequence.query_start + self._get_query_index(i) // self._group_size

    def get_head(self, i: Index) -> Value:
        return self.kv_head * self._group_size + self._get_query_index(i) % self._group_size

    def get_position(self, i: Index) -> Value:
        return self.sequence.get_position(self.get_token_index(i))

    def get_kv_range(self, i: Index) -> KVRange:
        return self.params.variant.get_kv_range(self.sequence, self.get_position(i))

    def apply_sparse_mask(self, i: Index, score: Value, start: Value, offset: Index) -> Value:
        """Apply the block-sparse mask to query `i`'s score for the key at `start + offset`.

        `start` must be in the same page as that key.
        """
        selection = self.params.variant.selection
        if selection is None:
            return score
        return selection.mask_score(
            score, self.get_token_index(i), start // PAGE_SIZE, start % PAGE_SIZE + offset
        )

    def get_page_id(self, position: Value) -> Value:
        """Return the id of the page that holds `position`, clamped to the tile's last key."""
        return self.params.cache.get_page_id(
            self.sequence, minimum(position, self.kv_range.stop - 1)
        )

    def get_page(self, position: Value) -> Pointer:
        return self.get_page_by_id(self.get_page_id(position))

    def get_page_by_id(self, page_id: Value) -> Pointer:
        page: Pointer = self.params.cache.pages.at(page_id, self.kv_head)
        return page

    def get_output_pointer(self, i: Index) -> Pointer:
        output_pointer: Pointer = self.params.outputs.at(
            self.split_index, self.get_token_index(i), self.get_head(i)
        )
        return output_pointer

    def store_lse(self, i: Index, softmax: OnlineSoftmax, exp_sum: Value) -> None:
        if self.params.lse is not None:
            lse_index = self.split_index, self.get_token_index(i), self.get_head(i)
            self.params.lse[lse_index] = softmax.compute_lse(exp_sum)

    def _get_query_index(self, i: Index) -> Value:
        return self._first_query + minimum(i, self.query_count - 1)
