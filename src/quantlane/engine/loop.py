"""The engine's thread, and the handle through which other threads and asyncio tasks use it.

The loop steps only while a consumer waits, so a single-threaded program gets the same batches, and
thus the same rounding, in every run. Requests of asyncio tasks also run ahead of their consumers.

Python raises KeyboardInterrupt only in the main thread, where it cannot interrupt a step. All that
a consumer shares with the loop is a `SimpleQueue`, whose operations are atomic.
"""

import atexit
import os
import sys
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any, NamedTuple

from quantlane.engine.core import EngineCore
from quantlane.engine.request import Request
from quantlane.errors import QuantlaneError
from quantlane.process import WeakSet, defer_signals, fork_lock, lazy_import

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, Future

# On Windows, Ctrl-C does not end a blocking wait.
_REPLY_TIMEOUT_SECONDS = 0.25 if sys.platform == "win32" else None
_EXIT_TIMEOUT_SECONDS = 1.0

type _ReplyChannel = SimpleQueue[_Reply] | Future[None]


class _Reply(NamedTuple):
    result: Any = None
    error: BaseException | None = None


class _Waiter(NamedTuple):
    """Asks the loop to run `requests` until `is_ready()`."""

    requests: Collection[Request]
    is_ready: Callable[[], bool]
    channel: _ReplyChannel


class _Command(NamedTuple):
    """Asks the loop to call `function` between two steps."""

    function: Callable[[EngineCore], object]
    channel: _ReplyChannel


class Engine:
    """A thread-safe handle to an `EngineCore`. Its thread starts at first use."""

    def __init__(self, core: EngineCore) -> None:
        self.max_batch = core.scheduler.max_batch
        self._core: EngineCore | None = core
        self._loop = _EngineLoop(core)
        _engines.add(self)

    def run_until(self, is_ready: Callable[[], bool], requests: Collection[Request]) -> None:
        """Run `requests` until `is_ready()`, which the engine's thread calls after each step."""
        channel: SimpleQueue[_Reply] = SimpleQueue()
        self._send_message(_Waiter(requests, is_ready, channel))
        _receive_reply(channel)

    async def run_until_async(self, is_ready: Callable[[], bool], request: Request) -> None:
        """Await `is_ready()`. The request then continues until it is finished or backpressured."""
        future = lazy_import("asyncio").get_running_loop().create_future()
        self._send_message(_Waiter([request], is_ready, future))
        await future

    def call_between_steps[T](self, function: Callable[[EngineCore], T]) -> T:
        """Call `function` in the engine's thread, with no step in flight."""
        channel: SimpleQueue[_Reply] = SimpleQueue()
        self._send_message(_Command(function, channel))
        result: T = _receive_reply(channel)
        return result

    def close(self) -> None:
        """Wait for the current step, stop the thread, and release the core."""
        self._core = None
        self._loop.stop()

    def require_open(self) -> None:
        if self._core is None:
            raise _create_closed_error()

    def reset_after_fork(self) -> None:
        if self._core is not None:
            self._core.reset_after_fork(was_stepping=self._loop.step_lock.locked())
            self._loop = _EngineLoop(self._core)

    def wait_at_exit(self) -> None:
        """Wait for a running step. On timeout, acquire `fork_lock` to block further compilation.

        A thread that is inside LLVM would crash when the process runs LLVM's destructors.
        """
        if self._loop.step_lock.acquire(timeout=_EXIT_TIMEOUT_SECONDS):
            self._loop.step_lock.release()
        else:
            fork_lock.acquire()

    def _send_message(self, message: _Waiter | _Command) -> None:
        self.require_open()
        self._loop.ensure_started()
        self._loop.inbox.put(message)
        self.require_open()  # the loop may have stopped before the message arrived


class _EngineLoop:
    """Holds the core weakly between steps, so that dropping a model frees it at once."""

    def __init__(self, core: EngineCore) -> None:
        self.inbox: SimpleQueue[object] = SimpleQueue()  # any other object stops the loop
        self.step_lock = threading.Lock()
        self._core_ref = weakref.ref(core, self.inbox.put)
        self._start_lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._waiters: list[_Waiter] = []
        self._commands: list[_Command] = []
        self._is_command_turn = False
        self._async_requests: dict[Request, None] = {}

    def ensure_started(self) -> None:
        if self._thread is None:
            with defer_signals(), self._start_lock:
                if self._thread is None:
                    thread = threading.Thread(
                        target=self._run, name="quantlane-engine", daemon=True
                    )
                    thread.start()
                    self._thread = thread

    def stop(self) -> None:
        self.inbox.put(None)
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join()

    def _run(self) -> None:
        while self._receive_messages():
            with self.step_lock:
                replies = self._run_iteration()
            _send_replies(replies)  # after the references to the core are gone
            del replies
        messages: list[_Waiter | _Command] = [*self._waiters, *self._commands]
        self._waiters.clear()
        self._commands.clear()
        reply = _Reply(error=_create_closed_error())
        _send_replies([(message.channel, reply) for message in messages])

    def _receive_messages(self) -> bool:
        """Drain `inbox`, blocking if there is no work. Return False to stop the loop."""
        is_running = True
        is_idle = not (self._waiters or self._commands or self._async_requests)
        while is_idle or not self.inbox.empty():
            is_idle = False
            message = self.inbox.get()
            if isinstance(message, _Waiter):
                self._waiters.append(message)
                if not isinstance(message.channel, SimpleQueue):
                    self._async_requests.update(dict.fromkeys(message.requests))
            elif isinstance(message, _Command):
                self._commands.append(message)
            else:
                is_running = False
        return is_running

    def _run_iteration(self) -> list[tuple[_ReplyChannel, _Reply]]:
        """Run the queued commands or one step, and return the replies that are due."""
        core = self._core_ref()
        if core is None:
            return []
        # Commands and steps alternate, so that frequent commands cannot starve the requests.
        self._is_command_turn = bool(self._commands) and not self._is_command_turn
        if self._is_command_turn:
            commands = self._commands
            self._commands = []
            return [(command.channel, _call_command(command, core)) for command in commands]
        if replies := self._pop_ready_waiters():
            return replies
        requests = [request for waiter in self._waiters for request in waiter.requests]
        if requests or self._async_requests:
            core.step([*self._async_requests, *requests])
        return self._pop_ready_waiters()

    def _pop_ready_waiters(self) -> list[tuple[_ReplyChannel, _Reply]]:
        self._async_requests = {
            request: None
            for request in self._async_requests
            if not (request.is_finished or request.is_backpressured)
        }
        replies = []
        remaining_waiters = []
        for waiter in self._waiters:
            if waiter.is_ready():
                replies.append((waiter.channel, _Reply()))
            else:
                remaining_waiters.append(waiter)
        self._waiters = remaining_waiters
        return replies


def _call_command(command: _Command, core: EngineCore) -> _Reply:
    try:
        core.synchronize()
        return _Reply(command.function(core))
    except Exception as error:
        return _Reply(error=error)


def _send_replies(replies: list[tuple[_ReplyChannel, _Reply]]) -> None:
    """Wake the consumers, with one `call_soon_threadsafe` per event loop, since each is slow."""
    by_event_loop: dict[AbstractEventLoop, list[tuple[Future[None], _Reply]]] = defaultdict(list)
    for channel, reply in replies:
        if isinstance(channel, SimpleQueue):
            channel.put(reply)
        else:
            by_event_loop[channel.get_loop()].append((channel, reply))
    for event_loop, future_replies in by_event_loop.items():
        with suppress(RuntimeError):  # the event loop is closed
            event_loop.call_soon_threadsafe(_resolve_futures, future_replies)


def _resolve_futures(future_replies: list[tuple["Future[None]", _Reply]]) -> None:
    for future, reply in future_replies:
        if future.done():  # its task was cancelled
            continue
        if reply.error:
            future.set_exception(reply.error)
        else:
            future.set_result(None)


def _receive_reply(channel: SimpleQueue[_Reply]) -> Any:
    while True:
        try:
            reply = channel.get(timeout=_REPLY_TIMEOUT_SECONDS)
        except Empty:
            continue
        if reply.error:
            raise reply.error
        return reply.result


def _create_closed_error() -> QuantlaneError:
    return QuantlaneError("the model is closed")


def _reset_engines_after_fork() -> None:
    for engine in _engines:
        engine.reset_after_fork()


@atexit.register
def _wait_for_engines_at_exit() -> None:
    for engine in _engines:
        engine.wait_at_exit()


_engines = WeakSet[Engine]()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_engines_after_fork)
