"""A thread-safe client for the renderer.py subprocess.

A dedicated thread does all pipe I/O, and callers use only `SimpleQueue`, which is implemented in C.
Python raises KeyboardInterrupt only in the main thread, so Ctrl-C can neither interrupt a partially
written request nor be swallowed by a finalizer.
"""

import _thread
import json
import os
import subprocess
import sys
import time
import weakref
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

from quantlane.errors import FormatError, QuantlaneError
from quantlane.process import fork_lock


class _RenderRequest(NamedTuple):
    source: str
    arguments_json: str
    timeout_seconds: float
    response_queue: SimpleQueue[Any]


class RendererClient:
    """Starts the subprocess at the first request, and stops it when garbage collected."""

    def __init__(self) -> None:
        # Keyed by process id, because a forked child does not inherit the I/O thread.
        self._request_queues_by_pid: dict[int, SimpleQueue[Any]] = {}

    def submit_request(
        self, source: str, variables_json: str, max_length: int, timeout_seconds: float
    ) -> SimpleQueue[Any]:
        """Submit a request. Return a queue that receives `[status, text]` or an exception."""
        if (request_queue := self._request_queues_by_pid.get(os.getpid())) is None:
            request_queue = SimpleQueue()
            client_ref = weakref.ref(self, request_queue.put)
            # Unlike `threading.Thread.start`, this call is atomic with respect to Ctrl-C.
            _thread.start_new_thread(_forward_requests, (request_queue, client_ref))
            request_queue = self._request_queues_by_pid.setdefault(os.getpid(), request_queue)
        response_queue: SimpleQueue[Any] = SimpleQueue()
        arguments_json = f"[{variables_json}, {max_length}, {timeout_seconds}]"
        request_queue.put(_RenderRequest(source, arguments_json, timeout_seconds, response_queue))
        return response_queue


def _forward_requests(request_queue: SimpleQueue[Any], client_ref: object) -> None:
    """Forward requests until `client_ref`, a weak reference, enqueues itself on collection."""
    connection = _RendererConnection()
    while (request := request_queue.get()) is not client_ref:
        try:
            request.response_queue.put(connection.request_render(request))
        except Exception as error:
            connection.close()
            request.response_queue.put(error)
        del request  # release a large request before blocking on the queue
    connection.close()


class _RendererConnection:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._source: str | None = None  # the template most recently sent to the subprocess

    def request_render(self, request: _RenderRequest) -> Any:
        was_running = self._process is not None
        if not was_running:
            self._start_process()
        start_time = time.monotonic()
        template_line = "" if request.source == self._source else json.dumps(request.source)
        self._source = request.source
        if response := self._send_request(f"{template_line}\n{request.arguments_json}\n"):
            return json.loads(response)
        self.close()
        # Retry once if the subprocess may have exited while it was idle.
        if was_running and time.monotonic() - start_time < request.timeout_seconds:
            return self.request_render(request)
        raise create_template_error(
            f"rendering exceeds the timeout of {request.timeout_seconds:g} seconds "
            "or the memory limit"
        )

    def close(self) -> None:
        process = self._process
        self._process = None
        self._source = None
        if process is not None:
            with suppress(OSError), process:  # `__exit__` closes the pipes and waits
                process.kill()

    def _start_process(self) -> None:
        command = [sys.executable, "-S", "-P", str(Path(__file__).with_name("renderer.py"))]
        # Passing `sys.path` selects the same Jinja installation, and is faster than `site`.
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        try:
            with fork_lock:  # a concurrent fork would keep open a pipe that Popen waits on
                self._process = subprocess.Popen(
                    command,
                    bufsize=0,  # a forked child would inherit a buffer's contents and its lock
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    env=environment,
                    # Do not deliver the terminal's Ctrl-C to the subprocess.
                    start_new_session=True,
                    creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
                )
        except OSError as error:
            raise QuantlaneError(f"cannot start the chat template renderer: {error}") from None
        if not self._send_request(""):  # wait for the "ready" line
            raise QuantlaneError(
                f"the chat template renderer exited at startup: {sys.executable} cannot run Jinja"
            )

    def _send_request(self, request: str) -> bytes:
        """Send `request` and return one response line, or b"" if the subprocess has exited."""
        assert self._process and self._process.stdin and self._process.stdout
        unsent_bytes = memoryview(request.encode())
        response = bytearray()
        with suppress(OSError):  # a broken pipe, which Windows reports as EINVAL
            while unsent_bytes:
                unsent_bytes = unsent_bytes[self._process.stdin.write(unsent_bytes) :]
            while chunk := self._process.stdout.read(1 << 16):
                response += chunk
                if chunk.endswith(b"\n"):
                    return bytes(response)
        return b""


def create_template_error(reason: str) -> FormatError:
    return FormatError(
        f"the chat template is invalid ({reason}); use a raw prompt, or supply another template"
    )
