"""Disk-offloaded experts and their cache. Kernels in a step's graph read uncached experts."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from quantlane.arrays import Array, QuantizedTensor, empty, zeros
from quantlane.arrays.array import upload_array
from quantlane.arrays.packed import PackedWeight, interleave_tile
from quantlane.devices import Device
from quantlane.devices.cpu.file_io import FileSpan
from quantlane.lang import (
    Pointer,
    Tensor,
    Value,
    Variable,
    as_value,
    ceil_div,
    grid_position,
    loop,
    maximum,
    minimum,
    select,
    shared,
    target,
    u8,
    when,
)
from quantlane.ops.offload.disk import DiskTensor, check_read_errors

# A thread reads this many bytes per call, and interleaves them while they are in its CPU cache.
READ_CHUNK_BYTES = 256 << 10
_SCORE_DECAY = 0.98  # per-step exponential decay of an expert's usage score
_ADMISSION_SCORE_RATIO = 1.3  # a new expert must exceed the victim's score by this factor
_INVALID_INDEX = -1


class _ExpertCacheIndex(NamedTuple):
    """The cache's metadata. A key identifies an expert in any layer; a slot stores one expert."""

    key_to_slot: Any  # [key]: the slot most recently assigned to the key, possibly stale
    scores: Any  # [key]: exponentially decayed selection frequency
    slot_to_key: Any  # [slot]: the key whose weights are completely loaded, or _INVALID_INDEX
    is_pinned: Any  # [slot]: nonzero if the current matmul uses the slot


class ExpertCache:
    """An LFU cache for the experts of one format and shape, across `layer_count` layers.

    The capacity is all experts of one layer, which prefill needs at once, plus `cache_fraction` of
    the experts of the other layers.
    """

    def __init__(
        self,
        format: str,
        shape: Sequence[int],
        layer_count: int,
        cache_fraction: float,
        device: Device,
    ) -> None:
        self.format = format
        self.shape = tuple(shape)
        self.key_count = 0
        expert_count, *expert_shape = QuantizedTensor.storage_shape(format, shape, device)
        slot_count = expert_count + int(cache_fraction * (layer_count - 1) * expert_count)
        self.words = empty((slot_count, *expert_shape), np.uint32, device, persistent=True)
        self.cache_index = _ExpertCacheIndex(
            key_to_slot=zeros((layer_count * expert_count,), np.int32, device),
            scores=zeros((layer_count * expert_count,), np.float32, device),
            slot_to_key=upload_array(np.full(slot_count, _INVALID_INDEX, np.int32), device),
            is_pinned=zeros((slot_count,), np.int32, device),
        )


class ExpertSource(NamedTuple):
    """A kernel argument that locates one layer's experts in the file and in the cache."""

    spans: tuple[tuple[FileSpan, Any], ...]  # (span, rows per expert), concatenated by rows
    cache_index: _ExpertCacheIndex
    key_offset: Any

    def is_cached(self, expert_id: Value) -> Value:
        key = self.key_offset + expert_id
        is_hit: Value = self.cache_index.slot_to_key[self.cache_index.key_to_slot[key]] == key
        return is_hit

    def read_tiles(
        self,
        destination: Pointer,
        weight: PackedWeight,
        expert_id: Value,
        start_tile: Value,
        tile_count: Value,
    ) -> Callable[[Value], list[Pointer]]:
        """Read the rows of `tile_count` tiles from the file into `destination`.

        Return a function that maps a tile index, relative to `start_tile`, to its row pointers.
        """
        rows_per_tile = weight.layout.rows_per_tile
        row_bytes = weight.blocks_per_row * weight.layout.format.block_bytes
        start_row = start_tile * rows_per_tile
        stop_row = minimum((start_tile + tile_count) * rows_per_tile, weight.row_count)
        span_row_offset = as_value(0)  # total row count of the preceding spans
        for span, row_count in self.spans:
            read_start = maximum(start_row, span_row_offset)
            read_stop = minimum(stop_row, span_row_offset + row_count)
            offset = (expert_id * row_count + read_start - span_row_offset) * row_bytes
            span_destination = destination + (read_start - start_row) * row_bytes
            span.read(span_destination, offset, (read_stop - read_start) * row_bytes)
            span_row_offset += row_count
        last_row = stop_row - start_row - 1
        return lambda tile_index: [
            destination + minimum(tile_index * rows_per_tile + i, last_row) * row_bytes
            for i in range(rows_per_tile)
        ]


class DiskExperts(QuantizedTensor):
    """One layer's disk-offloaded experts. Call `fetch_experts` before a kernel reads them."""

    def __init__(self, cache: ExpertCache, disk_tensors: Sequence[DiskTensor]) -> None:
        expert_count = cache.shape[0]
        key_offset = cache.key_count
        super().__init__(cache.words[:expert_count], cache.format, cache.shape)
        cache.key_count += expert_count
        spans = tuple(
            (file.get_span(byte_offset), row_count) for file, byte_offset, row_count in disk_tensors
        )
        self.source = ExpertSource(spans, cache.cache_index, key_offset)
        self._files = [disk_tensor.file for disk_tensor in disk_tensors]
        self.packed = self.packed._replace(
            cache_slots=cache.cache_index.key_to_slot[key_offset:][:expert_count]
        )

    @staticmethod
    def is_supported(format: str, shape: Sequence[int], device: Device) -> bool:
        tile_bytes = 4 * QuantizedTensor.storage_shape(format, shape, device)[2]
        return tile_bytes <= device.target.shared_bytes // 2

    def fetch_experts(self, ids: Array, should_admit_all: bool) -> None:
        """Cache the experts `ids`: only frequently selected experts, unless `should_admit_all`."""
        device = self.device
        expert_count, tile_count, tile_words = self.words.shape
        missing_ids = empty((min(ids.size, expert_count),), np.int32, device)
        admission_ratio = 0.0 if should_admit_all else _ADMISSION_SCORE_RATIO
        device.launch(
            allocate_cache_slots, (1,), ids, self.source, expert_count, admission_ratio, missing_ids
        )
        tiles_per_task = max(READ_CHUNK_BYTES // (4 * tile_words), 1)
        grid = len(missing_ids), ceil_div(tile_count, tiles_per_task)
        device.launch(read_experts, grid, self.source, missing_ids, self.packed, tiles_per_task)
        # Mark the slots valid last, since Ctrl-C or a read error can interrupt the reads.
        device.launch(commit_cache_slots, (1,), self.source, missing_ids)
        for file in self._files:
            check_read_errors(file, device)


def allocate_cache_slots(
    ids: Tensor,
    source: ExpertSource,
    expert_count: Value,
    admission_ratio: Value,
    missing_ids: Tensor,
) -> None:
    """Assign cache slots to the uncached experts in `ids`, and list them in `missing_ids`.

    An expert is admitted only if its score exceeds `admission_ratio` times the victim's score.
    """
    key_to_slot, scores, slot_to_key, is_pinned = source.cache_index
    key_offset = source.key_offset
    for cache_slot in loop(slot_to_key.shape[0]):
        is_pinned[cache_slot] = 0
    selection_counts = shared(target().index_type, target().shared_bytes // 16)
    missing_count = Variable(0)
    for expert_id in loop(expert_count):
        selection_counts[expert_id] = 0
    for output_row in loop(ids.shape[0]):
        selection_counts[minimum(maximum(ids[output_row], 0), expert_count - 1)] += 1
    for expert_id in loop(expert_count):
        key = key_offset + expert_id
        frequency = selection_counts[expert_id].to(scores.type) / ids.shape[0].to(scores.type)
        # The lower bound avoids subnormal floats, which are slow.
        scores[key] = maximum(scores[key] * _SCORE_DECAY + frequency, 1e-20)
        with when((selection_counts[expert_id] > 0) & source.is_cached(expert_id)):
            is_pinned[key_to_slot[key]] = 1
            selection_counts[expert_id] = 0
    for expert_id in loop(expert_count):
        with when(selection_counts[expert_id] > 0):
            cache_slot, victim_score = _find_eviction_slot(source.cache_index)
            with when(scores[key_offset + expert_id] > admission_ratio * victim_score):
                key_to_slot[key_offset + expert_id] = cache_slot
                slot_to_key[cache_slot] = _INVALID_INDEX
                is_pinned[cache_slot] = 1
                missing_ids[missing_count] = expert_id
                missing_count += 1
    for padding_index in loop(missing_count, missing_ids.shape[0]):
        missing_ids[padding_index] = _INVALID_INDEX


def _find_eviction_slot(cache_index: _ExpertCacheIndex) -> tuple[Value, Value]:
    victim_slot = Variable(0)
    min_score = Variable(1e30)
    for cache_slot in loop(cache_index.slot_to_key.shape[0]):
        key = cache_index.slot_to_key[cache_slot]
        score = select(key == _INVALID_INDEX, 0.0, cache_index.scores[maximum(key, 0)])
        with when((score < min_score) & (cache_index.is_pinned[cache_slot] == 0)):
            victim_slot.set(cache_slot)
            min_score.set(score)
    return victim_slot.get(), min_score.get()


def read_experts(
    source: ExpertSource, missing_ids: Tensor, weight: PackedWeight, tiles_per_task: Value
) -> None:
    """Read and interleave `tiles_per_task` tiles of one missing expert into its cache slot."""
    i, task_index = grid_position()
    raw_bytes = shared(u8, target().shared_bytes // 2)
    expert_id = missing_ids[i].to(target().index_type)
    start_tile = task_index * tiles_per_task
    with when(expert_id != _INVALID_INDEX):
        get_row_pointers = source.read_tiles(
            raw_bytes, weight, expert_id, start_tile, tiles_per_task
        )
        stop_tile = minimum(start_tile + tiles_per_task, weight.words.shape[1])
        for tile_index in loop(start_tile, stop_tile):
            destination = weight.get_writable_block_pointer(expert_id, tile_index)
            row_pointers = get_row_pointers(tile_index - start_tile)
            interleave_tile(row_pointers, weight.layout, weight.blocks_per_row, destination)


def commit_cache_slots(source: ExpertSource, missing_ids: Tensor) -> None:
    failure_count = sum(span.error_flag[0] for span, _ in source.spans)
    for i in loop(missing_ids.shape[0]):
        with when((missing_ids[i] != _INVALID_INDEX) & (failure_count == 0)):
            key = source.key_offset + missing_ids[i]
            source.cache_index.slot_to_key[source.cache_index.key_to_slot[key]] = key
