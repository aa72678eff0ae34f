"""Host memory: aligned allocation with huge pages, and free-memory queries."""

import mmap
import sys
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from quantlane.errors import OutOfMemoryError

_HUGE_PAGE_BYTES = 2 << 20
# Sandboxes omit the swap-in and swap-out counters, which are not used here.
warnings.filterwarnings("ignore", "'sin' and 'sout' swap memory stats", RuntimeWarning)


def allocate_aligned(nbytes: int, *, use_huge_pages: bool = True) -> np.ndarray:
    try:
        if nbytes < 1 << 16 or not hasattr(mmap, "MADV_HUGEPAGE"):
            raw_bytes = np.empty(nbytes + 63, np.uint8)
            return raw_bytes[-raw_bytes.ctypes.data % 64 :][:nbytes]
        # Unlike heap memory, a dedicated mapping is always returned to the OS when freed.
        padding_bytes = _HUGE_PAGE_BYTES if use_huge_pages and nbytes >= _HUGE_PAGE_BYTES else 0
        mapping = mmap.mmap(-1, nbytes + padding_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (MemoryError, OSError, OverflowError):
        raise OutOfMemoryError(
            f"the CPU is out of memory: {nbytes:,} more bytes are needed"
        ) from None
    raw_bytes = np.frombuffer(mapping, np.uint8)
    start_offset = -raw_bytes.ctypes.data % _HUGE_PAGE_BYTES if padding_bytes else 0
    if padding_bytes:
        with suppress(OSError):  # the OS may not support transparent huge pages
            mapping.madvise(
                mmap.MADV_HUGEPAGE, start_offset, nbytes // _HUGE_PAGE_BYTES * _HUGE_PAGE_BYTES
            )
    return raw_bytes[start_offset : start_offset + nbytes]


def get_free_host_bytes(root: Path = Path("/")) -> float:
    """Return the available host memory in bytes, capped by the cgroup limit.

    With overcommit, a larger allocation succeeds, but the OS later kills the process.
    """
    memory_stats = psutil.virtual_memory()
    if sys.platform == "darwin":  # macOS compresses or swaps all non-wired memory on demand
        limits = [memory_stats.total - memory_stats.wired]
    else:
        limits = [memory_stats.available + get_free_swap_bytes()]
    for filename in "memory.max", "memory/memory.limit_in_bytes":
        with suppress(OSError, ValueError):
            limits.append(int((root / "sys/fs/cgroup" / filename).read_text()))
    return min(limits)


def get_free_swap_bytes() -> int:
    with suppress(OSError, RuntimeError):  # Windows performance counters may be disabled
        return 0 if sys.platform == "darwin" else psutil.swap_memory().free
    return 0
