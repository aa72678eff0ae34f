"""A progress bar for slow operations, shown after a delay and only on a terminal."""

import sys
import threading
from collections.abc import Iterator
from itertools import chain, islice
from typing import Self

from quantlane.devices import Device
from quantlane.progress import create_progress_bar

_DISPLAY_DELAY_SECONDS = 1.0
_REFRESH_INTERVAL_SECONDS = 0.1


class ProgressIndicator:
    """A progress bar with the latest `update` and the number of kernels compiled on `device`.

    A background thread renders the bar, because compilation can block the caller for seconds.
    """

    def __init__(self, label: str, device: Device | None = None) -> None:
        self._label = label
        self._device = device
        self._initial_kernel_count = len(device.kernels) if device else 0
        self._progress: tuple[int, int | None] = 0, None
        self._stop_event = threading.Event()
        self._is_visible = False
        self._render_thread = threading.Thread(target=self._run_render_loop, daemon=True)

    def __enter__(self) -> Self:
        if sys.stderr.isatty():
            self._render_thread.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    @property
    def compiled_kernel_count(self) -> int:
        return len(self._device.kernels) - self._initial_kernel_count if self._device else 0

    def update(self, completed_count: int, total_count: int) -> None:
        self._progress = completed_count, total_count

    def close_on_first_output(self, text_chunks: Iterator[str]) -> Iterator[str]:
        """Close the indicator at the first text chunk, and return an iterator over all chunks.

        A visible indicator stays open until the second chunk, which compiles the decode kernels.
        """
        initial_chunks = list(islice(text_chunks, 1))
        if self._is_visible:
            initial_chunks += islice(text_chunks, 1)
        self.close()
        return chain(initial_chunks, text_chunks)

    def close(self) -> None:
        """Stop the render thread, and wait until it has erased the progress bar."""
        self._stop_event.set()
        if self._render_thread.is_alive():
            self._render_thread.join()

    def _run_render_loop(self) -> None:
        self._stop_event.wait(_DISPLAY_DELAY_SECONDS)
        while not (self._progress[1] or self.compiled_kernel_count or self._stop_event.is_set()):
            # No progress yet: a download may be displaying its own progress bar.
            self._stop_event.wait(_REFRESH_INTERVAL_SECONDS)
        if self._stop_event.is_set():
            return
        progress_bar = create_progress_bar(
            self._label, "{task.description}", transient=True, auto_refresh=False
        )
        task_id = progress_bar.add_task("", total=None)
        self._is_visible = True
        with progress_bar:
            while not self._stop_event.is_set():
                completed_count, total_count = self._progress
                kernel_count = self.compiled_kernel_count
                description = f"compiling kernels: {kernel_count}" if kernel_count else ""
                progress_bar.update(
                    task_id,
                    description=description,
                    completed=completed_count,
                    total=total_count,
                    refresh=True,
                )
                self._stop_event.wait(_REFRESH_INTERVAL_SECONDS)
