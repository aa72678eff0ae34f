"""Middleware for access control, queue admission, body limits, timeouts and disconnects."""

import asyncio
import time
from contextlib import closing, suppress

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from quantlane.server.access import AccessRules
from quantlane.server.errors import APIError, create_overload_error, logger, to_api_error
from quantlane.server.protocols.formatter import build_json_response
from quantlane.server.registry import ModelService
from quantlane.server.request_context import SCOPE_KEY, RequestContext
from quantlane.server.validation import validate_body_size

_UPLOAD_TIMEOUT_SECONDS = 60
_SEND_TIMEOUT_SECONDS = 30
_MAX_TOTAL_UPLOAD_BYTES = 256 << 20  # total size of the request bodies being received
# Bodies up to this size are exempt from the total limit, so stalled uploads cannot block them.
_SMALL_UPLOAD_BYTES = 256 << 10
_CLIENT_CLOSED_STATUS = 499  # nginx's "client closed request" status


class AdmissionMiddleware:
    def __init__(self, app: ASGIApp, service: ModelService, access_rules: AccessRules) -> None:
        self._app = app
        self._service = service
        self._access_rules = access_rules
        self._total_upload_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request = Request(scope, receive)
        request_context = RequestContext(self._service)
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        status_code = 0
        is_complete = False

        async def send_and_track_status(message: Message) -> None:
            nonlocal status_code, is_complete
            status_code = message.get("status", status_code)
            try:
                async with asyncio.timeout(_SEND_TIMEOUT_SECONDS):
                    await send(message)
            except TimeoutError:
                raise ClientDisconnect from None
            is_complete = "body" in message and not message.get("more_body")

        async def send_error(api_error: APIError) -> None:
            if not status_code:
                response = _build_error_response(api_error, path, request)
                with suppress(ClientDisconnect):
                    await response(scope, receive, send_and_track_status)

        try:
            with closing(request_context), suppress(ClientDisconnect):
                self._access_rules.validate_origin(request)
                if path != "/health":
                    self._access_rules.validate_api_key(request)
                await self._dispatch_request(request, path, request_context, send_and_track_status)
        except asyncio.CancelledError:
            await send_error(APIError(503, "the server is shutting down"))
            raise
        except Exception as error:
            await send_error(to_api_error(error))
        finally:
            # Only matched routes become labels, because other paths are client-controlled text.
            route = getattr(scope.get("route"), "path", "other")
            self._record_request(
                request_context, route, status_code if is_complete else _CLIENT_CLOSED_STATUS
            )

    async def _dispatch_request(
        self, request: Request, path: str, request_context: RequestContext, send: Send
    ) -> None:
        if request.method != "POST":
            return await self._app(request.scope, request.receive, send)
        request_context.body = await self._read_body(request, path)
        request_context.reserve_queue_slots(1)
        request.scope[SCOPE_KEY] = request_context
        # After the body, the only possible ASGI message is a disconnect.
        disconnect_task = asyncio.ensure_future(request.receive())
        handler_task = asyncio.ensure_future(
            self._app(request.scope, lambda: asyncio.shield(disconnect_task), send)
        )
        try:
            await asyncio.wait([disconnect_task, handler_task], return_when=asyncio.FIRST_COMPLETED)
        finally:
            disconnect_task.cancel()
            handler_task.cancel()
        if handler_task.done():
            handler_task.result()

    async def _read_body(self, request: Request, path: str) -> bytes:
        validate_body_size(int(request.headers.get("content-length", 0)), path)
        body = bytearray()
        try:
            async with asyncio.timeout(_UPLOAD_TIMEOUT_SECONDS):
                async for chunk in request.stream():
                    body += chunk
                    self._total_upload_bytes += len(chunk)
                    validate_body_size(len(body), path)
                    is_over_limit = self._total_upload_bytes > _MAX_TOTAL_UPLOAD_BYTES
                    if is_over_limit and len(body) > _SMALL_UPLOAD_BYTES:
                        raise create_overload_error(
                            f"concurrent uploads exceed {_MAX_TOTAL_UPLOAD_BYTES >> 20} MiB"
                        )
        except TimeoutError:
            message = f"the request body was not received within {_UPLOAD_TIMEOUT_SECONDS} seconds"
            raise APIError(408, message, headers={"Connection": "close"}) from None
        finally:
            self._total_upload_bytes -= len(body)
        return bytes(body)

    def _record_request(
        self, request_context: RequestContext, route: str, status_code: int
    ) -> None:
        elapsed_seconds = time.perf_counter() - request_context.start_time
        self._service.metrics.record_request(route, status_code, elapsed_seconds)
        if request_context.generations or status_code >= 400:
            generated_token_count = sum(
                generation.usage.generated_tokens for generation in request_context.generations
            )
            logger.info(
                "%s %d: %d tokens in %.2f s",
                route,
                status_code,
                generated_token_count,
                elapsed_seconds,
            )


def _build_error_response(api_error: APIError, path: str, request: Request) -> Response:
    is_anthropic = path.startswith("/v1/messages") or "anthropic-version" in request.headers
    body = api_error.to_anthropic_body() if is_anthropic else api_error.to_openai_body()
    return build_json_response(body, api_error.status_code, api_error.headers)
