"""Exception types. Invalid arguments raise ValueError or TypeError instead."""

from collections.abc import Iterator
from contextlib import contextmanager


class QuantlaneError(Exception):
    """Base class of all file, model and device errors."""


class FormatError(QuantlaneError):
    """A file is corrupt or uses an unsupported feature."""


class DeviceError(QuantlaneError):
    """A device is unavailable or has failed."""


class OutOfMemoryError(DeviceError):
    """An allocation or a driver call failed for lack of device, host or pinned memory."""


class MessageError(QuantlaneError, ValueError):
    """A conversation is malformed, or the chat template rejects it."""


class GrammarError(QuantlaneError, ValueError):
    """Structured output exceeds the matcher's limits, or fails validation against its schema."""


class ContextFullError(QuantlaneError, ValueError):
    """The prompt, or the prompt plus the generated tokens, exceeds the context length."""

    def __init__(
        self, message: str, token_count: int | None = None, context_length: int | None = None
    ) -> None:
        """`token_count` and `context_length` are set if the whole prompt was tokenized."""
        super().__init__(message)
        self.token_count = token_count
        self.context_length = context_length


@contextmanager
def prefix_errors(prefix: object, *error_types: type[Exception]) -> Iterator[None]:
    """Prepend `prefix` to the message of any exception of `error_types` that the block raises."""
    try:
        yield
    except error_types as error:
        error.args = (f"{prefix}: {error}",)
        raise


def format_size(nbytes: float) -> str:
    for unit, unit_bytes in ("GB", 1e9), ("MB", 1e6):
        if nbytes >= unit_bytes:
            return f"{nbytes / unit_bytes:.1f} {unit}"
    return f"{nbytes / 1e3:.1f} kB"
