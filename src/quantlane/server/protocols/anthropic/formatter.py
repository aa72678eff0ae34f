"""Formatting of Messages API responses and stream events."""

from collections.abc import Iterator, Sequence

from quantlane.api.outputs import Completion, Usage
from quantlane.server.errors import APIError
from quantlane.server.metrics import count_cached_tokens
from quantlane.server.protocols.anthropic.request import MessagesRequest
from quantlane.server.protocols.formatter import (
    Events,
    GenerationOutput,
    ResponseFormatter,
    encode_sse_events,
    generate_id,
)
from quantlane.server.protocols.tools import CallFragment, get_call_fragments
from quantlane.server.registry import ServedModel
from quantlane.text.chat.messages import Json


class MessagesFormatter(ResponseFormatter):
    def __init__(self, served_model: ServedModel, body: MessagesRequest) -> None:
        super().__init__(served_model)
        self._body = body
        self.usage = Usage()  # the route replaces this with the usage of the generation
        self._common_fields = {"id": generate_id("msg_"), "type": "message", "role": "assistant"}
        self._common_fields["model"] = served_model.name
        self._block_index = 0
        self._open_block_key = ""  # "thinking", "text" or the id of a tool call

    def format_response(self, completions: Sequence[Completion]) -> Json:
        [completion] = completions
        content = [
            *self._iter_text_blocks(completion),
            *(
                _build_tool_use(call.id, call.name, call.arguments)
                for call in completion.tool_calls
            ),
        ]
        return self._common_fields | {
            "content": content,
            **self._format_stop_fields(completion),
            "usage": self._format_usage(),
        }

    def format_start(self) -> Events:
        initial_fields: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        message = self._common_fields | initial_fields | {"usage": self._format_usage()}
        yield {"type": "message_start", "message": message}

    def format_delta(self, choice_index: int, output: GenerationOutput) -> Events:
        fragments = get_call_fragments(output)
        if fragments and fragments[0].id == self._open_block_key:
            yield from self._append_call_fragment(fragments.pop(0))
        for block in self._iter_text_blocks(output):
            block_type = block["type"]
            delta = {"type": f"{block_type}_delta", block_type: block[block_type]}
            yield from self._open_block(block_type, block | {block_type: ""})
            yield self._build_delta_event(delta)
        for fragment in fragments:
            yield from self._append_call_fragment(fragment)

    def format_finish(self, choice_index: int, completion: Completion) -> Events:
        yield from self._close_block()
        yield {
            "type": "message_delta",
            "delta": self._format_stop_fields(completion),
            "usage": self._format_usage(),
        }
        yield {"type": "message_stop"}

    def format_ping(self) -> bytes:
        return encode_sse_events([{"type": "ping"}])

    def format_error(self, api_error: APIError) -> Events:
        return [api_error.to_anthropic_body()]

    def _iter_text_blocks(self, output: GenerationOutput) -> Iterator[Json]:
        # Clients that did not enable thinking expect `content[0]` to be a text block.
        if output.reasoning and self._body.is_thinking_enabled:
            yield {"type": "thinking", "thinking": output.reasoning, "signature": ""}
        if output.content:
            yield {"type": "text", "text": output.content}

    def _append_call_fragment(self, fragment: CallFragment) -> Events:
        yield from self._open_block(fragment.id, _build_tool_use(fragment.id, fragment.name, {}))
        if fragment.arguments:
            delta = {"type": "input_json_delta", "partial_json": fragment.arguments}
            yield self._build_delta_event(delta)

    def _build_delta_event(self, delta: Json) -> Json:
        return {"type": "content_block_delta", "index": self._block_index, "delta": delta}

    def _open_block(self, block_key: str, initial_block: Json) -> Events:
        if block_key != self._open_block_key:
            yield from self._close_block()
            self._open_block_key = block_key
            yield {
                "type": "content_block_start",
                "index": self._block_index,
                "content_block": initial_block,
            }

    def _close_block(self) -> Events:
        if self._open_block_key:
            yield {"type": "content_block_stop", "index": self._block_index}
            self._block_index += 1
            self._open_block_key = ""

    def _format_stop_fields(self, completion: Completion) -> Json:
        stop_reason = "tool_use"
        stop_sequence = None
        if completion.finish_reason == "length":
            is_context_full = completion.usage.generated_tokens < self._body.max_tokens
            stop_reason = "model_context_window_exceeded" if is_context_full else "max_tokens"
        elif completion.finish_reason == "stop":
            if isinstance(completion.stop_reason, str):
                stop_sequence = completion.stop_reason
            stop_reason = "end_turn" if stop_sequence is None else "stop_sequence"
        return {"stop_reason": stop_reason, "stop_sequence": stop_sequence}

    def _format_usage(self) -> Json:
        """Return the usage fields. Anthropic's `input_tokens` excludes cached tokens."""
        cached_token_count = count_cached_tokens(self.usage)
        return {
            "input_tokens": self.usage.prompt_tokens - cached_token_count,
            "cache_read_input_tokens": cached_token_count,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.usage.generated_tokens,
        }


def _build_tool_use(call_id: str, name: str, arguments: Json) -> Json:
    return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}
