"""The Python side of the thread pool, which starts, wakes and parks the worker threads."""

import ctypes
import os
import struct
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal

import numpy as np

from quantlane.devices.cpu import workers
from quantlane.devices.cpu.host import get_usable_core_count
from quantlane.devices.cpu.memory import allocate_aligned
from quantlane.lang import i64
from quantlane.lang.kernel import Signature, TensorSpec
from quantlane.process import ThreadScope, defer_signals

_INT64_VECTOR_TYPE = TensorSpec(i64, 1, is_dense=True, is_aligned=False)
WORKER_SIGNATURE = Signature(
    workers.run_worker,
    0,
    (_INT64_VECTOR_TYPE, _INT64_VECTOR_TYPE, _INT64_VECTOR_TYPE, _INT64_VECTOR_TYPE, int, int),
)
# Spin time of an idle worker before parking. Longer than the Python code between two model steps.
_IDLE_TIMEOUT_NS = 1_000_000

# Called as (function_address, argument_bytes, thread_count). Runs a C function that takes one
# `void *` argument on each thread.
ExternalPool = Callable[[int, bytes, int], None]

_ARGUMENT_LAYOUT = struct.Struct("=6q")  # arguments of `workers.run_worker`
_PoolMode = Literal["spinning", "sleeping", "external"]
_Job = ctypes.c_int64 * 3


class _PoolState:
    """A job queue, per-rank scratch memory, and a wakeup lock for each internal worker."""

    def __init__(self, thread_count: int, scratch_bytes: int, idle_timeout_ns: int) -> None:
        self.thread_count = thread_count
        self.queue = allocate_aligned(8 * workers.QUEUE_WORD_COUNT).view(np.int64)
        self.queue[:] = 0
        function_indices = [
            workers.CLOCK_FUNCTION_INDEX,
            workers.YIELD_FUNCTION_INDEX,
            workers.SLEEP_FUNCTION_INDEX,
        ]
        self.queue[function_indices] = _get_system_function_addresses()
        self.queue[workers.IDLE_TIMEOUT_INDEX] = idle_timeout_ns
        self._scratch = allocate_aligned(thread_count * scratch_bytes, use_huge_pages=False)
        self._addresses = self.queue.ctypes.data, self._scratch.ctypes.data
        self.wakeup_locks: list[threading.Lock] = []
        self.is_stopped = False

    def pack_arguments(self, rank: int, table_address: int = 0, job_address: int = 0) -> bytes:
        queue_address, scratch_address = self._addresses
        return _ARGUMENT_LAYOUT.pack(
            queue_address, scratch_address, table_address, job_address, scratch_address, rank
        )

    def wake_workers(self) -> None:
        """Release the wakeup locks. A worker that is about to park does not miss the wakeup."""
        for wakeup_lock in self.wakeup_locks:
            if wakeup_lock.locked():
                try:
                    wakeup_lock.release()
                except RuntimeError:  # a signal handler launched kernels and released the lock
                    continue


class _ThreadPoolOverride(threading.local):
    pool_override: tuple[ExternalPool | None, int] | None = None


class ThreadPool:
    def __init__(self, worker_address: int, scratch_bytes: int) -> None:
        self.thread_count = get_usable_core_count()
        self._worker_address = worker_address
        self._run_worker = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(worker_address)
        self._scratch_bytes = scratch_bytes
        self._thread_state = _ThreadPoolOverride()
        self._reset_state()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset_state)

    def run_launches(
        self, table_address: int, launch_count: int, *, is_single_threaded: bool = False
    ) -> None:
        """Run `launch_count` launches from the table at `table_address`. Callers are serialized.

        `is_single_threaded` means that every launch has one task, so no worker is woken.
        """
        pool_override = self._thread_state.pool_override
        job = _Job()
        job[workers.JOB_LAUNCH_COUNT] = launch_count
        external_pool = None if is_single_threaded or pool_override is None else pool_override[0]
        with self._lock:
            if pool_override is None:
                pool = self._get_or_create_pool("spinning", self.thread_count)
            else:
                pool = self._get_or_create_pool(
                    "external" if pool_override[0] else "sleeping", pool_override[1]
                )
            arguments = pool.pack_arguments(
                -1 if external_pool else 0, table_address, ctypes.addressof(job)
            )
            try:
                while job[workers.JOB_NEXT_LAUNCH] < launch_count:
                    pool.queue[workers.BUSY_FLAG_INDEX] = 1
                    if external_pool:
                        pool.queue[workers.NEXT_RANK_INDEX] = 0
                        external_pool(self._worker_address, arguments, pool.thread_count)
                        continue
                    if not is_single_threaded:
                        pool.wake_workers()
                    self._run_worker(arguments)
            except BaseException:
                pool.queue[workers.BUSY_FLAG_INDEX] = 0  # otherwise the workers never park
                raise

    def use_external_pool(
        self, external_pool: ExternalPool | None, thread_count: int
    ) -> AbstractContextManager[object]:
        """Run this thread's kernels on `external_pool`, to avoid oversubscribing the cores.

        If `external_pool` is None, use internal workers that park between calls. If overrides are
        nested, the outermost override applies.
        """
        if self._thread_state.pool_override is not None:
            return nullcontext()
        return ThreadScope(self._thread_state, "pool_override", (external_pool, thread_count))

    def call_with_pool[T](
        self, pool_override: tuple[ExternalPool | None, int], function: Callable[..., T], *args: Any
    ) -> T:
        """Call `function` under `pool_override`, with less overhead than `use_external_pool`."""
        thread_state = self._thread_state
        previous_override = thread_state.pool_override
        try:
            thread_state.pool_override = previous_override or pool_override
            return function(*args)
        finally:
            thread_state.pool_override = previous_override

    def _reset_state(self) -> None:
        """Reset to a state without worker threads, at construction and after `fork`."""
        self._lock = threading.RLock()
        self._pools: dict[_PoolMode, _PoolState] = {}

    def _get_or_create_pool(self, mode: _PoolMode, thread_count: int) -> _PoolState:
        existing_pool = self._pools.get(mode)
        if existing_pool is not None and existing_pool.thread_count == thread_count:
            return existing_pool
        with defer_signals():
            idle_timeout_ns = _IDLE_TIMEOUT_NS if mode == "spinning" else 0
            pool = self._pools[mode] = _PoolState(
                thread_count, self._scratch_bytes, idle_timeout_ns
            )
            if existing_pool is not None:
                existing_pool.is_stopped = True
                existing_pool.wake_workers()
            if mode != "external":
                self._start_workers(pool)
        return pool

    def _start_workers(self, pool: _PoolState) -> None:
        for rank in range(1, pool.thread_count):
            wakeup_lock = threading.Lock()
            wakeup_lock.acquire()
            pool.wakeup_locks.append(wakeup_lock)
            worker = threading.Thread(
                None, self._run_worker_loop, "quantlane", (pool, rank), daemon=True
            )
            try:
                worker.start()
            except RuntimeError as error:  # the thread limit is reached, or Python is exiting
                warnings.warn(
                    f"cannot start a worker thread, running on {rank} of {pool.thread_count} "
                    f"threads: {error}",
                    stacklevel=1,
                )
                return

    def _run_worker_loop(self, pool: _PoolState, rank: int) -> None:
        wakeup_lock = pool.wakeup_locks[rank - 1]
        arguments = pool.pack_arguments(rank)
        while not pool.is_stopped and wakeup_lock.acquire():
            self._run_worker(arguments)


def _get_system_function_addresses() -> list[int]:
    """Return the addresses of the system's clock, yield and sleep functions."""
    if sys.platform == "win32":
        kernel32 = ctypes.windll.kernel32
        functions = (
            ctypes.cdll.ucrtbase._timespec64_get,
            kernel32.SwitchToThread,
            kernel32.SwitchToThread,
        )
    else:
        libc = ctypes.CDLL(None)
        functions = libc.timespec_get, libc.sched_yield, libc.usleep
    return [ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions]
