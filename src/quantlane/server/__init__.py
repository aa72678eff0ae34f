"""An HTTP server with OpenAI- and Anthropic-compatible APIs, built on `Model`."""

from quantlane.errors import QuantlaneError

try:
    import cachetools  # noqa: F401
    import fastapi  # noqa: F401
    import prometheus_client  # noqa: F401
    import uvicorn  # noqa: F401
except ModuleNotFoundError as error:
    raise QuantlaneError(
        f'the server needs {error.name}: pip install "quantlane[serve]"'
    ) from error

from quantlane.server.app import create_app

__all__ = ["create_app"]
