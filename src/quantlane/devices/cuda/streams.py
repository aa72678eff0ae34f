"""CUDA stream selection, and ordering of launches across streams."""

import threading
from typing import Any, Protocol

from cuda.bindings import driver as cu

from quantlane.devices.cuda.driver import check_result


class CudaArrayLibrary(Protocol):
    """An array library with its own CUDA streams and allocator, such as torch."""

    def get_current_stream(self, device_index: int) -> tuple[int, object]:
        """Return the current stream on `device_index`, and an object that keeps it alive."""

    def allocate_scratch(self, nbytes: int, device_index: int) -> tuple[int, object]:
        """Allocate from the library's capture-aware allocator. Return the address and its owner."""


class _CurrentLibrary(threading.local):
    library: CudaArrayLibrary | None = None


def create_event() -> Any:
    return check_result(cu.cuEventCreate(int(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)))


class StreamTracker:
    """Orders each launch after all earlier ones on any stream, so that streams can share a pool."""

    def __init__(self, device_index: int) -> None:
        self.thread_state = _CurrentLibrary()
        self._device_index = device_index
        self._last_stream: tuple[int, object] = (0, None)
        self._event = create_event()

    def get_current_stream(self) -> tuple[int, object]:
        library = self.thread_state.library
        return (0, None) if library is None else library.get_current_stream(self._device_index)

    def is_capturing(self) -> bool:
        stream = self.get_current_stream()[0]
        return stream != 0 and bool(check_result(cu.cuStreamIsCapturing(stream)))

    def acquire_stream(self) -> int:
        """Return the current stream, after making it wait for the previously used stream."""
        current_stream = self.get_current_stream()
        if current_stream[0] != self._last_stream[0] and not self.is_capturing():
            self.add_dependency(self._last_stream[0], current_stream[0])
            self._last_stream = current_stream
        return current_stream[0]

    def add_dependency(self, producer_stream: int, consumer_stream: int) -> None:
        check_result(cu.cuEventRecord(self._event, producer_stream))
        check_result(cu.cuStreamWaitEvent(consumer_stream, self._event, 0))
