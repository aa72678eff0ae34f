"""Software prefetch for weights that are read once, sequentially."""

from collections.abc import Sequence

from quantlane.lang import Pointer, ceil_div, u8
from quantlane.lang.cpu.targets import get_cpu_target

CACHE_LINE_BYTES = 64
_L2_PREFETCH_BYTES = 12288  # L2 prefetch distance, summed over all streams


def prefetch_chunk(
    block_pointers: Sequence[Pointer], nbytes: int, chunk_index: int, chunk_count: int
) -> None:
    """Prefetch chunk `chunk_index` of a later block of each stream in `block_pointers`.

    A block has `nbytes` bytes, in `chunk_count` chunks. The prefetch distance is measured from the
    end of the current block, since a block's last fields may be read first.
    """
    # Thread-local scratch memory is already in the cache.
    if block_pointers[0].memory.address_space == "shared":
        return
    line_count = ceil_div(nbytes, CACHE_LINE_BYTES)
    stream_count = len(block_pointers)
    # With four streams, Zen 3's hardware prefetcher covers longer distances.
    if stream_count == 4:
        l1_distance_bytes = CACHE_LINE_BYTES
    else:
        l1_distance_bytes = get_cpu_target().prefetch_distance_bytes // stream_count
    start_line = chunk_index * line_count // chunk_count
    stop_line = (chunk_index + 1) * line_count // chunk_count
    for line_index in range(start_line, stop_line):
        for block_pointer in block_pointers:
            next_block_pointer = block_pointer.cast(u8) + nbytes + CACHE_LINE_BYTES * line_index
            if get_cpu_target().use_l2_prefetch:
                (next_block_pointer + _L2_PREFETCH_BYTES // stream_count).prefetch(l2_only=True)
            (next_block_pointer + l1_distance_bytes).prefetch()
