"""Helpers that detect kernel memory errors: poison values, guard elements and guard pages."""

import ctypes
import mmap
import sys
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from quantlane.arrays import asarray
from quantlane.devices import Block, Buffer, get_device

# Guard elements on each side of an output; a multiple of 16 bytes, to preserve alignment.
GUARD_ELEMENTS = 64
LAYOUTS = ["contiguous", "column-major", "spaced", "reversed", "offset"]


def seeded_settings(example_count):
    """Return Hypothesis settings that generate the same examples on every run."""
    return settings(
        max_examples=example_count,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


def mark_many_kernels(*values):
    """Mark parameters that each compile separate kernels, which is slow on GPUs."""
    return [pytest.param(value, marks=pytest.mark.many_kernels) for value in values]


layouts = st.sampled_from(LAYOUTS)


def compute_nmse(actual, expected):
    """Return the normalized mean squared error. A NaN input gives NaN, which fails every bound."""
    actual = np.asarray(actual).astype(np.float64)
    expected = np.asarray(expected).astype(np.float64)
    assert actual.shape == expected.shape
    error = np.square(actual - expected).sum()
    return error / np.square(expected).sum() if error else 0.0


def get_poison_value(dtype):
    return np.iinfo(dtype).min + 5 if np.dtype(dtype).kind in "iu" else np.nan


def _get_storage_layout(shape, layout):
    """Return a storage shape, and a function that maps that storage to a view of `shape`."""
    axes = range(len(shape))
    if layout == "contiguous" or not shape:
        return shape, lambda storage: storage
    if layout == "column-major":
        return shape[::-1], lambda storage: storage.transpose(*reversed(axes))
    if layout == "channels-last":
        return (shape[0], *shape[2:], shape[1]), lambda storage: storage.transpose(
            0, -1, *axes[1:-1]
        )
    if layout == "reversed":
        return shape, lambda storage: storage[(slice(None, None, -1),) * len(shape)]
    if layout == "spaced":
        return (*shape[:-1], 2 * shape[-1]), lambda storage: storage[..., ::2]
    assert layout == "offset"
    return tuple(size + 1 for size in shape), lambda storage: storage[
        (slice(1, None),) * len(shape)
    ]


class GuardedArray:
    """A device array in `layout`, filled with poison values and surrounded by guard elements.

    Pass `.array` as `out=`. `.read()` returns its values, and fails if any other element changed.
    """

    def __init__(self, shape, dtype, device, layout="contiguous", values=None):
        storage_shape, make_view = _get_storage_layout(tuple(shape), layout)
        # A guard page replaces the guard elements.
        guard_count = 0 if _guard_page_stack else GUARD_ELEMENTS
        size = int(np.prod(storage_shape))
        elements = slice(guard_count, guard_count + size)
        self._view = lambda flat_array: make_view(flat_array[elements].reshape(*storage_shape))
        if not storage_shape:
            self._view = lambda flat_array: flat_array[guard_count, ...]
        self._initial_values = np.full(size + 2 * guard_count, get_poison_value(dtype), dtype)
        if values is not None:
            self._view(self._initial_values)[...] = values
        self._flat = asarray(_copy_to_host_buffer(self._initial_values), device)
        self.array = self._view(self._flat)

    def read(self):
        current_values = np.asarray(self._flat)
        values = self._view(current_values).copy()
        self._view(current_values)[...] = self._view(self._initial_values)
        assert current_values.tobytes() == self._initial_values.tobytes(), (
            "out-of-bounds write to a guard element"
        )
        return values


def upload_guarded(values, device, layout="contiguous"):
    """Copy `values` to `device`, with poison values around them and in the gaps of `layout`."""
    values = np.asarray(values)
    return GuardedArray(values.shape, values.dtype, device, layout, values).array


def run_guarded(
    operation, *inputs, shape, dtype=np.float32, device, layout="contiguous", **options
):
    """Call `operation(*inputs, out=...)` with a guarded output, and return its values."""
    out = GuardedArray(shape, dtype, device, layout)
    assert operation(*inputs, out=out.array, **options) is out.array
    return out.read()


# One entry per active `use_guard_pages`: the buffer boundary, "start" or "end", with a guard page.
_guard_page_stack = []


def allocate_fenced_bytes(nbytes, end):
    """Allocate bytes of 0xFF (NaN as floats) with a guard page at `end`: "start" or "end"."""
    page_bytes = mmap.PAGESIZE
    padded_bytes = -(-nbytes // page_bytes) * page_bytes
    mapping = np.frombuffer(mmap.mmap(-1, padded_bytes + 2 * page_bytes), np.uint8)
    mapping[:] = 0xFF
    mprotect = ctypes.CDLL(None).mprotect
    for start in (0, page_bytes + padded_bytes):
        address = ctypes.c_void_p(mapping.ctypes.data + start)
        assert mprotect(address, ctypes.c_size_t(page_bytes), 0) == 0
    data_offset = page_bytes if end == "start" else page_bytes + padded_bytes - nbytes
    return mapping[data_offset : data_offset + nbytes]


def _copy_to_host_buffer(flat_array):
    if not _guard_page_stack:
        return flat_array.copy()
    copy = allocate_fenced_bytes(flat_array.nbytes, _guard_page_stack[-1]).view(flat_array.dtype)
    copy[:] = flat_array
    return copy


@contextmanager
def use_guard_pages(end):
    """Yield the CPU device, with a guard page at `end` of each buffer: "start" or "end".

    An out-of-bounds access at that boundary causes a segmentation fault. This covers the device's
    allocations (weights, scratch), `upload_guarded` and `GuardedArray`.
    """
    if sys.platform == "win32":
        pytest.skip("requires mprotect")
    device = get_device("cpu")

    def allocate(nbytes, *, persistent=False):
        memory = allocate_fenced_bytes(nbytes, end)
        return Buffer(device, Block(memory, nbytes, memory.ctypes.data))

    _guard_page_stack.append(end)
    try:
        with mock.patch.object(device, "allocate", allocate):
            yield device
    finally:
        _guard_page_stack.pop()
