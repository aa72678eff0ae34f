"""The ASGI application that accepts connections while the models load and warm up."""

import asyncio
from concurrent.futures import Future

from starlette.types import ASGIApp, Receive, Scope, Send

from quantlane.server.errors import APIError
from quantlane.server.protocols.formatter import build_json_response


class StartupApp:
    """Delegates to the result of `app_future`. Until then, /health is 503 and other routes wait."""

    def __init__(self) -> None:
        self.app_future: Future[ASGIApp] = Future()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self.app_future.done():
            app = self.app_future.result()
        elif scope["path"] == "/health":
            app = build_unavailable_app("the models are loading or warming up")
        else:
            app = await asyncio.shield(asyncio.wrap_future(self.app_future))
        await app(scope, receive, send)


def build_unavailable_app(message: str) -> ASGIApp:
    """Return an application that responds to every request with status 503."""
    return build_json_response(APIError(503, message).to_openai_body(), 503)
