"""The listening socket, and the uvicorn server that runs until SIGTERM or SIGINT."""

import asyncio
import gc
import logging
import signal
import socket
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

import uvicorn
from starlette.types import ASGIApp

from quantlane.server.access import is_loopback
from quantlane.server.http_protocol import HeaderTimeoutProtocol
from quantlane.server.startup import StartupApp, build_unavailable_app

_TCP_TIMEOUT_MILLISECONDS = 120_000
_GIL_SWITCH_INTERVAL_SECONDS = 2e-4
_GC_THRESHOLD = 2000
_SIGNAL_POLL_SECONDS = 0.1  # a signal does not always interrupt a blocking wait


def create_listener(host: str, port: int, is_loopback_only: bool) -> socket.socket:
    """Bind and listen. Connections wait in the backlog until `run_server` starts."""
    try:
        address_family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if is_loopback_only and not is_loopback(str(address[0])):
            raise ValueError(
                f"--host {host} accepts connections from other machines: set --api-key or "
                "QUANTLANE_API_KEY, or pass --no-auth to serve without authentication"
            )
        listener = socket.create_server(address, family=address_family)
    except OSError as error:
        message = f"cannot listen on {host}, port {port}: {error.strerror}"
        raise OSError(f"{message}; choose another --host or --port") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if sys.platform == "linux":
        # uvicorn keeps a closed connection and its write buffer until the client has read it.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _TCP_TIMEOUT_MILLISECONDS)
    return listener


def run_server(
    load_app: Callable[[], ASGIApp],
    report_ready: Callable[[], None],
    listener: socket.socket,
    shutdown_timeout_seconds: int,
) -> None:
    """Serve `load_app()` until SIGTERM or Ctrl-C, then drain for `shutdown_timeout_seconds`.

    uvicorn runs in a second thread, so that /health responds while this thread loads the models.
    """
    startup_app = StartupApp()
    server = _create_server(startup_app, shutdown_timeout_seconds)
    with ThreadPoolExecutor(1, "quantlane-http") as executor:
        server_future = executor.submit(server.run, [listener])
        try:
            app = load_app()
            _configure_interpreter()
            # uvicorn re-raises the signal after shutdown. Ignore it, so that the exit status is 0.
            signal.signal(signal.SIGTERM, lambda *_: None)
            with server.capture_signals():
                startup_app.app_future.set_result(app)
                report_ready()
                while not server_future.done():
                    wait([server_future], _SIGNAL_POLL_SECONDS)
            server_future.result()
        finally:
            if not startup_app.app_future.done():
                startup_app.app_future.set_result(build_unavailable_app("the server did not start"))
            server.should_exit = True


def _configure_interpreter() -> None:
    # An engine step reacquires the GIL several times, and by default would wait 5 ms each time
    # another thread is busy.
    sys.setswitchinterval(_GIL_SWITCH_INTERVAL_SECONDS)
    # Freeze the long-lived objects of the loaded models, so that garbage collections can be
    # frequent and short.
    gc.collect()
    gc.freeze()
    gc.set_threshold(_GC_THRESHOLD)


def _create_server(app: ASGIApp, shutdown_timeout_seconds: int) -> uvicorn.Server:
    logging.getLogger("uvicorn.error").addFilter(_should_log_record)
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,  # URLs may contain private data
        http=HeaderTimeoutProtocol,
        lifespan="off",
        ws="none",
        # Longer than client idle timeouts, so that clients do not reuse a closed connection.
        timeout_keep_alive=75,
        timeout_graceful_shutdown=shutdown_timeout_seconds,
    )
    return uvicorn.Server(config)


def _should_log_record(record: logging.LogRecord) -> bool:
    """Drop the traceback of each request cancelled at shutdown; uvicorn logs their count."""
    return not (record.exc_info and record.exc_info[0] is asyncio.CancelledError)
