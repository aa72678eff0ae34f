"""Signal safety and fork safety: Ctrl-C or `fork` can occur at almost any bytecode instruction.

Python runs signal handlers in the main thread, after a call, on function entry or at the end of a
loop iteration. A context manager or a finalizer is therefore interrupt-safe only if it is written
in C, as a lock is. An exception that a handler raises inside a finalizer is discarded.
"""

import _thread
import atexit
import importlib
import os
import signal
import threading
import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

# `fork` acquires this lock, so that no child inherits a partial compilation or import.
fork_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    # These modules also acquire locks before a fork, and the holder of `fork_lock` may need them.
    # Pre-fork hooks run in reverse order of registration, so import the modules first.
    importlib.import_module("logging")
    importlib.import_module("concurrent.futures.thread")
    os.register_at_fork(
        before=fork_lock.acquire,
        after_in_parent=fork_lock.release,
        after_in_child=fork_lock.release,
    )


@contextmanager
def defer_signals() -> Iterator[None]:
    """Defer signal handlers until the block ends. Use this for rare, short third-party calls."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers = {
        handled_signal: installed_handler
        for handled_signal in signal.valid_signals()
        if callable(installed_handler := signal.getsignal(handled_signal))
    }
    pending_signals: dict[Any, Any] = {}
    is_finished = False

    def record_signal(signal_number: Any, frame: Any) -> None:
        if is_finished:  # another signal interrupted the restoration of the handlers
            handlers[signal_number](signal_number, frame)
        else:
            pending_signals[signal_number] = frame

    try:
        for signal_number in handlers:
            signal.signal(signal_number, record_signal)
        yield
    finally:
        is_finished = True
        for signal_number, handler in handlers.items():
            signal.signal(signal_number, handler)
        for signal_number, frame in pending_signals.items():
            handlers[signal_number](signal_number, frame)


@cache
def lazy_import(name: str) -> Any:
    """Import a slow module on first use, protected against signals and `fork`."""
    with fork_lock, defer_signals():
        return importlib.import_module(name)


class _ExitDescriptor:
    """A descriptor that binds a new `__exit__` per `with` statement, with the same lifetime."""

    def __get__(self, scope: "ThreadScope[Any] | None", owner_type: Any) -> Callable[..., None]:
        if scope is None:  # `ExitStack` looks the method up on the class
            return ThreadScope.close
        exit_method = scope.close
        scope.exit_method_ref = weakref.ref(exit_method)
        return exit_method


class ThreadScope[T]:
    """A context manager that sets a `threading.local` attribute for the duration of a block.

    It calls `on_success` if the block raises no exception. The attribute is removed even if an
    interrupt arrives before the first line of `__exit__`.
    """

    exit_method_ref: Callable[[], object] | None = None
    __exit__ = _ExitDescriptor()

    def __init__(
        self,
        thread_local: threading.local,
        attribute_name: str,
        value: T,
        on_success: Callable[[], None] | None = None,
    ) -> None:
        self._state = vars(thread_local)
        self._attribute_name = attribute_name
        self._value = value
        self._on_success = on_success

    def __enter__(self) -> T:
        if self.exit_method_ref is not None:
            self._cleanup_ref = weakref.ref(
                self.exit_method_ref(), partial(self._state.pop, self._attribute_name)
            )
        self._state[self._attribute_name] = self._value
        return self._value

    def close(self, error_type: object, error: object, traceback: object) -> None:
        self._state.pop(self._attribute_name, None)
        if error_type is None and self._on_success is not None:
            self._on_success()


class WeakSet[T]:
    """A `weakref.WeakSet` replacement that runs no Python code when an item is collected."""

    def __init__(self) -> None:
        self._references: dict[int, weakref.ref[T]] = {}

    def add(self, item: T) -> None:
        self._references[id(item)] = weakref.ref(item, partial(self._references.pop, id(item)))

    def __iter__(self) -> Iterator[T]:
        items = (reference() for reference in self._references.copy().values())
        return (item for item in items if item is not None)


_finalizers: dict[int, object] = {}
atexit.register(_finalizers.clear)  # finalizers must not run during module teardown


def register_finalizer(owner: object, callback: Callable[[], None]) -> None:
    """Call `callback` when `owner` is garbage-collected, except at interpreter exit.

    Unlike `weakref.finalize`, this redelivers a KeyboardInterrupt that is raised in `callback`.
    """

    def run_finalizer() -> Generator[None, object, None]:
        try:  # a generator resumes inside the `try`, whereas a function would start outside it
            del _finalizers[id((yield))]
            callback()
        except KeyboardInterrupt:
            # Resend SIGINT from a new thread, so that KeyboardInterrupt is raised after the
            # finalizer returns.
            _thread.start_new_thread(_thread.interrupt_main, ())
        yield

    generator = run_finalizer()
    next(generator)
    reference = weakref.ref(owner, generator.send)
    _finalizers[id(reference)] = reference
