"""The base class and helpers for formatting streaming and non-streaming responses."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence

from fastapi import Response
from pydantic_core import to_json

from quantlane.api.outputs import Completion, Delta
from quantlane.server.errors import APIError
from quantlane.server.registry import ServedModel
from quantlane.text.chat.messages import Json

GenerationOutput = Delta | Completion  # a Completion has all the fields of a Delta
Events = Iterable[Json]
_MIN_LOGPROB = -9999.0  # OpenAI's substitute for -inf, which JSON cannot represent


class ResponseFormatter(ABC):
    """Formats generation outputs for one protocol.

    A stream consists of `format_start`, `format_delta` for each delta, `format_finish` for each
    completion, and `format_stream_end`. A non-streaming response uses `format_response`.
    """

    stream_terminator = b""  # sent after the last event
    streams_context_errors = False  # if true, a stream reports an oversized prompt as an event

    def __init__(self, served_model: ServedModel) -> None:
        self.served_model = served_model
        self.created_timestamp = int(time.time())

    @abstractmethod
    def format_response(self, completions: Sequence[Completion]) -> Json: ...

    @abstractmethod
    def format_start(self) -> Events: ...

    @abstractmethod
    def format_delta(self, choice_index: int, output: GenerationOutput) -> Events: ...

    @abstractmethod
    def format_finish(self, choice_index: int, completion: Completion) -> Events: ...

    def format_stream_end(self, completions: Sequence[Completion]) -> Events:
        return ()

    def format_ping(self) -> bytes:
        """Return the encoded keep-alive event for an idle stream. Clients ignore SSE comments."""
        return b": ping\n\n"

    def format_events(self, choice_index: int, output: GenerationOutput) -> Events:
        if isinstance(output, Completion):
            return self.format_finish(choice_index, output)
        return self.format_delta(choice_index, output)

    def format_error(self, api_error: APIError) -> Events:
        """Return the events that end a stream on an error, after the HTTP status was sent."""
        return [api_error.to_openai_body()]

    def format_token_logprobs(self, output: GenerationOutput) -> list[Json]:
        """Return per-token logprobs in the format of the Chat Completions and Responses APIs."""

        def format_entry(token_id: int, logprob: float) -> Json:
            token_bytes = self.served_model.model.tokenizer.token_bytes(token_id, special=True)
            return {
                "token": format_token_text(token_bytes),
                "logprob": clamp_logprob(logprob),
                "bytes": list(token_bytes),
            }

        return [
            format_entry(token_id, logprob)
            | {"top_logprobs": [format_entry(*candidate) for candidate in top_logprobs.items()]}
            for token_id, logprob, top_logprobs in zip(
                output.token_ids, output.logprobs or (), output.top_logprobs or ()
            )
        ]


def encode_sse_events(events: Events) -> bytes:
    """Encode `events` as server-sent events. A `type` field becomes the event name."""
    lines = []
    for event in events:
        if "type" in event:
            lines.append(b"event: %b\n" % event["type"].encode())
        lines.append(b"data: %b\n\n" % to_json(event))
    return b"".join(lines)


def build_json_response(
    body: Json | list[Json], status_code: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(to_json(body), status_code, headers, "application/json")


def generate_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


def clamp_logprob(logprob: float) -> float:
    return max(logprob, _MIN_LOGPROB)


def format_token_text(token_bytes: bytes) -> str:
    """Decode a token. Invalid UTF-8 uses OpenAI's `bytes:` notation, so tokens stay distinct."""
    try:
        return token_bytes.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token_bytes)
