"""The ASGI application: the routes of all protocols, behind the admission middleware."""

from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from fastapi import FastAPI, Request
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException

from quantlane.api.model import Model
from quantlane.server.access import AccessRules
from quantlane.server.errors import APIError
from quantlane.server.middleware import AdmissionMiddleware
from quantlane.server.protocols import (
    anthropic,
    chat_completions,
    completions,
    embeddings,
    responses,
    status,
    tokenization,
)
from quantlane.server.protocols.responses.store import ResponseStore
from quantlane.server.registry import ModelService


def create_app(
    models: Mapping[str, Model],
    api_key: str | None = None,
    *,
    allow_origins: Iterable[str] = (),
    max_queue: int = 512,
    defaults: Mapping[str, Any] | None = None,
) -> FastAPI:
    """Create an ASGI application that serves `models` and their LoRA adapters by name.

    `api_key` is required on every route except /health. Cross-origin browser requests are accepted
    only from `allow_origins`. At most `max_queue` completions can be running or waiting; further
    requests get status 429. `defaults` has values for the sampling, reasoning and template fields
    that a request omits.
    """
    service = ModelService(models, max_queue, defaults)
    access_rules = AccessRules(api_key, allow_origins)
    app = FastAPI(openapi_url=None, exception_handlers={HTTPException: _handle_http_exception})
    app.state.service = service
    app.state.response_store = ResponseStore()
    for protocol in (
        chat_completions,
        completions,
        responses,
        anthropic,
        embeddings,
        tokenization,
        status,
    ):
        app.include_router(protocol.router)
    app.add_middleware(AdmissionMiddleware, service, access_rules)
    if access_rules.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=access_rules.allowed_origins,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            allow_private_network=True,
        )
    return app


async def _handle_http_exception(request: Request, error: HTTPException) -> NoReturn:
    message = f"{error.detail}: {request.method} {request.url.path}"
    raise APIError(error.status_code, message, headers=error.headers)
