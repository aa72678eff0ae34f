"""API errors, and their OpenAI and Anthropic response bodies."""

import logging
import traceback
from collections.abc import Mapping

from quantlane.errors import ContextFullError, GrammarError, QuantlaneError
from quantlane.text.chat.messages import Json

logger = logging.getLogger("quantlane.server")

CONTEXT_ERROR_CODE = "context_length_exceeded"
_ERROR_TYPES_BY_STATUS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


class APIError(Exception):
    """An HTTP error. `field` is the invalid request field, and `code` is an OpenAI error code."""

    def __init__(
        self,
        status_code: int,
        message: str,
        field: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self.status_code = status_code
        self.field = field
        self.code = code
        self.headers = headers
        self.message = f"{field}: {message}" if field else message
        self._error_type = _ERROR_TYPES_BY_STATUS.get(status_code, "invalid_request_error")

    def to_openai_body(self) -> Json:
        error_type = "server_error" if self.status_code >= 500 else self._error_type
        error = {
            "message": self.message,
            "type": error_type,
            "param": self.field,
            "code": self.code,
        }
        return {"error": error}

    def to_anthropic_body(self) -> Json:
        error_type = "api_error" if self.status_code >= 500 else self._error_type
        return {"type": "error", "error": {"type": error_type, "message": self.message}}


def create_context_error(error: ContextFullError) -> APIError:
    """Convert `error` to the form that clients match, to decide when to shorten a conversation.

    Claude Code parses "prompt is too long: N tokens > M". litellm searches for "this model's
    maximum context length is". Codex compares the error code.
    """
    if error.token_count is None:
        summary = "this model's maximum context length is exceeded"
    else:
        summary = (
            f"{error.token_count} tokens > {error.context_length} maximum. "
            f"This model's maximum context length is {error.context_length} tokens"
        )
    return APIError(400, f"prompt is too long: {summary} ({error})", code=CONTEXT_ERROR_CODE)


def create_overload_error(reason: str) -> APIError:
    message = f"{reason}; retry later"
    return APIError(429, message, None, "rate_limit_exceeded", {"Retry-After": "1"})


def to_api_error(error: Exception) -> APIError:
    """Convert `error` to an `APIError`, and log it if it is a server error.

    For unexpected exception types only the traceback is logged: the message may contain a prompt.
    """
    if isinstance(error, APIError):
        return error
    if isinstance(error, GrammarError):
        return APIError(400, str(error))
    if isinstance(error, QuantlaneError):
        logger.error("%s", error)
        return APIError(500, str(error))
    logger.error(
        "%s at\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
    )
    return APIError(500, f"internal error ({type(error).__name__}): see the server log")
