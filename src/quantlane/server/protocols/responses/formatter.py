"""Formatting of Responses API output items and stream events."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

from quantlane.api.outputs import Completion
from quantlane.server.errors import CONTEXT_ERROR_CODE, APIError
from quantlane.server.metrics import count_cached_tokens
from quantlane.server.protocols.custom_tools import CustomInputDecoder
from quantlane.server.protocols.formatter import (
    Events,
    GenerationOutput,
    ResponseFormatter,
    encode_sse_events,
    generate_id,
)
from quantlane.server.protocols.responses.request import ResponsesRequest
from quantlane.server.protocols.responses.store import build_item_id
from quantlane.server.protocols.responses.tools import DeclaredTool
from quantlane.server.protocols.tools import CallFragment, get_call_fragments
from quantlane.server.registry import ServedModel
from quantlane.text.chat.messages import Json, ToolCall


class _TextItemTemplate(NamedTuple):
    item_fields: Json
    id_prefix: str
    part_fields: Json  # initial fields of the part in the item's `content`


_TEXT_ITEM_TEMPLATES = {
    "reasoning_text": _TextItemTemplate({"type": "reasoning", "summary": []}, "rs_", {}),
    "output_text": _TextItemTemplate(
        {"type": "message", "role": "assistant"}, "msg_", {"annotations": []}
    ),
}


class _CallItemTemplate(NamedTuple):
    item_fields: Json
    id_prefix: str
    payload_field: str  # the item's field for the arguments or the input
    event_prefix: str | None  # of the events that stream the payload


_CALL_ITEM_TEMPLATES = {  # by tool type
    "function": _CallItemTemplate(
        {"type": "function_call", "arguments": ""}, "fc_", "arguments", "function_call_arguments"
    ),
    "custom": _CallItemTemplate(
        {"type": "custom_tool_call", "input": ""}, "ctc_", "input", "custom_tool_call_input"
    ),
    "tool_search": _CallItemTemplate(
        {"type": "tool_search_call", "execution": "client", "arguments": {}},
        "tsc_",
        "arguments",
        None,
    ),
}


@dataclass
class _OpenCall:
    id: str
    tool: DeclaredTool
    payload_chunks: list[str] = field(default_factory=list)
    input_decoder: CustomInputDecoder = field(default_factory=CustomInputDecoder)


class ResponsesFormatter(ResponseFormatter):
    """Builds the response's `output` from events. A non-streaming response uses the last event."""

    streams_context_errors = True  # Codex detects an overflow only in `response.failed`

    def __init__(
        self,
        served_model: ServedModel,
        body: ResponsesRequest,
        declared_tools: Mapping[str, DeclaredTool],
        save_response: Callable[[Json], bool],
    ) -> None:
        """`save_response` receives the final response, and returns whether it was stored."""
        super().__init__(served_model)
        self._declared_tools = declared_tools
        self._save_response = save_response
        self._open_call: _OpenCall | None = None
        self._output_items: list[Json] = []
        self._sequence_numbers = count()
        # The type, text and logprobs of the text item that is currently open.
        self._open_text_type = ""
        self._text_chunks: list[str] = []
        self._logprobs: list[Json] = []
        echoed_fields = {"instructions", "max_output_tokens", "tools", "tool_choice", "metadata"}
        echoed_fields |= {"parallel_tool_calls", "temperature", "top_p", "reasoning"}
        echoed_fields |= {"previous_response_id", "store"}
        self._response: Json = body.model_dump(include=echoed_fields) | {
            "id": generate_id("resp_"),
            "object": "response",
            "created_at": self.created_timestamp,
            "model": served_model.name,
            "status": "in_progress",
            "output": self._output_items,
            **dict.fromkeys(["error", "incomplete_details", "usage"]),
        }

    def format_response(self, completions: Sequence[Completion]) -> Json:
        [completion] = completions
        *_, last_event = *self.format_delta(0, completion), *self.format_finish(0, completion)
        response: Json = last_event["response"]
        return response

    def format_start(self) -> Events:
        yield self._build_event("created", response=self._response)
        yield self._build_event("in_progress", response=self._response)

    def format_delta(self, choice_index: int, output: GenerationOutput) -> Events:
        fragments = get_call_fragments(output)
        if fragments and self._open_call and fragments[0].id == self._open_call.id:
            yield from self._append_call_fragment(self._open_call, fragments.pop(0))
        if output.reasoning:
            yield from self._append_text("reasoning_text", output.reasoning)
        logprobs = self.format_token_logprobs(output)
        self._logprobs += logprobs
        if output.content:
            yield from self._append_text("output_text", output.content, logprobs=logprobs)
        for fragment in fragments:
            yield from self._start_call(fragment)

    def format_finish(self, choice_index: int, completion: Completion) -> Events:
        is_truncated = completion.finish_reason == "length"
        status = "incomplete" if is_truncated else "completed"
        usage = completion.usage
        yield from self._close_text_item(status)
        yield from self._close_call(None)
        if is_truncated:
            self._response["incomplete_details"] = {"reason": "max_output_tokens"}
        self._response["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": count_cached_tokens(usage),
                "cache_write_tokens": 0,
            },
            "output_tokens": usage.generated_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.generated_tokens,
        }
        response = self._response | {"status": status}
        response["store"] = response["store"] and self._save_response(response)
        yield self._build_event(status, response=response)

    def format_ping(self) -> bytes:
        """Return an event, because an SSE comment does not reset Codex's idle timeout."""
        return encode_sse_events([self._build_event("in_progress", response=self._response)])

    def format_error(self, api_error: APIError) -> Events:
        code = "server_error" if api_error.status_code >= 500 else "invalid_prompt"
        if api_error.code == CONTEXT_ERROR_CODE:
            code = CONTEXT_ERROR_CODE
        error = {"code": code, "message": api_error.message}
        response = self._response | {"status": "failed", "error": error}
        yield self._build_event("failed", response=response)

    def _append_text(self, text_type: str, text: str, **fields: Any) -> Events:
        if text_type != self._open_text_type:
            template = _TEXT_ITEM_TEMPLATES[text_type]
            yield from self._open_item(template.item_fields | {"content": []}, template.id_prefix)
            self._open_text_type = text_type
            content_part = template.part_fields | {"type": text_type, "text": ""}
            yield self._build_item_event("content_part.added", content_index=0, part=content_part)
        self._text_chunks.append(text)
        yield self._build_item_event(f"{text_type}.delta", content_index=0, delta=text, **fields)

    def _close_text_item(self, status: str) -> Events:
        if text_type := self._open_text_type:
            fields: Json = {"text": "".join(self._text_chunks)}
            if text_type == "output_text":
                fields["logprobs"] = self._logprobs
                self._logprobs = []
            self._open_text_type = ""
            self._text_chunks = []
            content_part = (
                _TEXT_ITEM_TEMPLATES[text_type].part_fields | {"type": text_type} | fields
            )
            yield self._build_item_event(f"{text_type}.done", content_index=0, **fields)
            yield self._build_item_event("content_part.done", content_index=0, part=content_part)
            yield self._close_item(status, content=[content_part])

    def _start_call(self, fragment: CallFragment) -> Events:
        tool = self._declared_tools.get(fragment.name, DeclaredTool("function", fragment.name))
        template = _CALL_ITEM_TEMPLATES[tool.type]
        fields = template.item_fields | {"call_id": fragment.id}
        if tool.type != "tool_search":
            fields["name"] = tool.name
        if tool.namespace:
            fields["namespace"] = tool.namespace
        yield from self._open_item(fields, template.id_prefix)
        self._open_call = _OpenCall(fragment.id, tool)
        yield from self._append_call_fragment(self._open_call, fragment)

    def _append_call_fragment(self, open_call: _OpenCall, fragment: CallFragment) -> Events:
        chunk = fragment.arguments
        if open_call.tool.type == "custom":
            chunk = open_call.input_decoder.decode_fragment(fragment)
        if chunk and (event_prefix := _CALL_ITEM_TEMPLATES[open_call.tool.type].event_prefix):
            open_call.payload_chunks.append(chunk)
            yield self._build_item_event(f"{event_prefix}.delta", delta=chunk)
        if fragment.tool_call:
            yield from self._close_call(fragment.tool_call)

    def _close_call(self, tool_call: ToolCall | None) -> Events:
        """Close the open call, if any. `tool_call` is None if the model did not complete it."""
        if open_call := self._open_call:
            self._open_call = None
            template = _CALL_ITEM_TEMPLATES[open_call.tool.type]
            fields: Json = {template.payload_field: "".join(open_call.payload_chunks)}
            if not template.event_prefix:
                fields["arguments"] = tool_call.arguments if tool_call else {}
            elif tool_call:
                yield self._build_item_event(
                    f"{template.event_prefix}.done", name=open_call.tool.name, **fields
                )
            yield self._close_item("completed" if tool_call else "incomplete", **fields)

    def _open_item(self, fields: Json, id_prefix: str) -> Events:
        yield from self._close_text_item("completed")
        yield from self._close_call(None)
        output_index = len(self._output_items)
        item_id = build_item_id(id_prefix, self._response["id"], output_index)
        item = fields | {"id": item_id, "status": "in_progress"}
        self._output_items.append(item)
        yield self._build_event("output_item.added", output_index=output_index, item=item)

    def _close_item(self, status: str, **fields: Any) -> Json:
        output_index = len(self._output_items) - 1
        item = self._output_items[output_index] | fields | {"status": status}
        self._output_items[output_index] = item
        return self._build_event("output_item.done", output_index=output_index, item=item)

    def _build_item_event(self, event_type: str, **fields: Any) -> Json:
        output_index = len(self._output_items) - 1
        return self._build_event(
            event_type,
            item_id=self._output_items[output_index]["id"],
            output_index=output_index,
            **fields,
        )

    def _build_event(self, event_type: str, **fields: Any) -> Json:
        return {
            "type": f"response.{event_type}",
            "sequence_number": next(self._sequence_numbers),
            **fields,
        }
