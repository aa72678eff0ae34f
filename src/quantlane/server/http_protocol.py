"""uvicorn's HTTP/1.1 protocol, with a timeout for request headers."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_HEADER_TIMEOUT_SECONDS = 60


class HeaderTimeoutProtocol(HttpToolsProtocol):
    """Closes a connection that is slow to send headers, which uvicorn would keep indefinitely."""

    _header_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_header_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_header_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes | memoryview) -> None:
        # Any data cancels uvicorn's keep-alive timer, even data that starts no request.
        if self.cycle is None or self.cycle.response_complete:
            self._start_header_timer()
        super().data_received(data)

    def on_headers_complete(self) -> None:
        self._cancel_header_timer()
        super().on_headers_complete()

    def _start_header_timer(self) -> None:
        if self._header_timer is None:
            self._header_timer = self.loop.call_later(_HEADER_TIMEOUT_SECONDS, self.transport.close)

    def _cancel_header_timer(self) -> None:
        if self._header_timer is not None:
            self._header_timer.cancel()
            self._header_timer = None
