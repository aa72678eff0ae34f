"""The input items of the Responses API, and their translation to chat messages."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from quantlane.server.protocols.content import (
    Content,
    build_message,
    build_text_part,
    serialize_hosted_record,
)
from quantlane.server.protocols.custom_tools import build_custom_call
from quantlane.server.protocols.reasoning import ReasoningConfig
from quantlane.server.protocols.responses.tools import Tools, declare_tools
from quantlane.server.protocols.tools import (
    TOOL_SEARCH_NAME,
    build_function_call,
    qualify_tool_name,
)
from quantlane.server.validation import BaseSchema, FailFastList
from quantlane.text.chat.messages import Json

_HOSTED_ITEM_TYPES = (
    "code_interpreter_call",
    "file_search_call",
    "image_generation_call",
    "mcp_call",
    "mcp_list_tools",
    "web_search_call",
)


class MessageItem(BaseSchema):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class AgentMessageItem(BaseSchema):
    """A message between Codex's agents."""

    type: Literal["agent_message"]
    author: str
    recipient: str
    content: Content


class ReasoningPart(BaseSchema):
    text: str


class ReasoningItem(BaseSchema):
    type: Literal["reasoning"]
    content: FailFastList[ReasoningPart] = Field([])
    summary: FailFastList[ReasoningPart] = Field([])


class FunctionCallItem(BaseSchema):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str

    def to_function_call(self) -> Json:
        name = qualify_tool_name(self.namespace, self.name)
        return build_function_call(self.call_id, name, self.arguments)


class CustomCallItem(BaseSchema):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    input: str

    def to_function_call(self) -> Json:
        name = qualify_tool_name(self.namespace, self.name)
        return build_custom_call(self.call_id, name, self.input)


class SearchCallItem(BaseSchema):
    type: Literal["tool_search_call"]
    call_id: str = TOOL_SEARCH_NAME  # a hosted search has no id
    arguments: Json | str = Field({})

    def to_function_call(self) -> Json:
        return build_function_call(self.call_id, TOOL_SEARCH_NAME, self.arguments)


class CallOutputItem(BaseSchema):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    name: str | None = None
    output: Content
    status: str | None = None


class SearchOutputItem(BaseSchema):
    type: Literal["tool_search_output"]
    call_id: str = TOOL_SEARCH_NAME
    tools: Tools


class AdditionalToolsItem(BaseSchema):
    type: Literal["additional_tools"]
    tools: Tools


class ConfigurationItem(BaseSchema):
    unsupported_fields: ClassVar = {"tools": (), "text": ()}
    type: Literal["configuration_update"]
    reasoning: ReasoningConfig = ReasoningConfig()


class ReferenceItem(BaseSchema):
    """An output item of a stored response. The store replaces it before translation."""

    type: Literal["item_reference"]
    id: str


CallItem = FunctionCallItem | CustomCallItem | SearchCallItem
InputItem = (
    MessageItem
    | AgentMessageItem
    | ReasoningItem
    | CallItem
    | CallOutputItem
    | SearchOutputItem
    | AdditionalToolsItem
    | ConfigurationItem
    | ReferenceItem
)


def _normalize_items(raw_input: Any) -> Any:
    """Convert a string to a user message, add default types, and convert hosted calls to text."""

    def normalize_item(item: Any) -> Any:
        if not isinstance(item, dict):
            return item
        if item.get("type") in _HOSTED_ITEM_TYPES:
            item = {"role": "assistant", "content": serialize_hosted_record(item)}
        default_type = "item_reference" if "id" in item and "role" not in item else "message"
        return item | {"type": item.get("type") or default_type}

    items = [{"role": "user", "content": raw_input}] if isinstance(raw_input, str) else raw_input
    return list(map(normalize_item, items)) if isinstance(items, list) else items


InputItems = Annotated[
    FailFastList[Annotated[InputItem, Field(discriminator="type")]],
    BeforeValidator(_normalize_items),
]


def iter_chat_messages(items: Iterable[InputItem]) -> Iterator[Json]:
    """Convert `items` to chat messages. Consecutive assistant items become one message."""
    visible_items = (
        item for item in items if not isinstance(item, AdditionalToolsItem | ConfigurationItem)
    )
    for is_assistant_turn, turn_items in groupby(visible_items, _is_assistant_item):
        if is_assistant_turn:
            yield _build_assistant_message(turn_items)
        else:
            yield from map(_build_input_message, turn_items)


def _is_assistant_item(item: InputItem) -> bool:
    if isinstance(item, MessageItem):
        return item.role == "assistant"
    return isinstance(item, ReasoningItem | CallItem)


def _build_assistant_message(items: Iterable[InputItem]) -> Json:
    content_parts = []
    reasoning_texts = []
    tool_calls = []
    for item in items:
        if isinstance(item, MessageItem):
            content_parts += item.content
        elif isinstance(item, ReasoningItem):
            reasoning_texts += [part.text for part in item.content or item.summary]
        elif isinstance(item, CallItem):
            tool_calls.append(item.to_function_call())
    reasoning = "\n\n".join(filter(None, reasoning_texts))
    return build_message(
        "assistant", content_parts, reasoning_content=reasoning, tool_calls=tool_calls
    )


def _build_input_message(item: InputItem) -> Json:
    match item:
        case MessageItem():
            return build_message(item.role, item.content)
        case AgentMessageItem():
            heading = build_text_part(f"Message from {item.author} to {item.recipient}:")
            return build_message("user", [heading, *item.content])
        case CallOutputItem(call_id=None):
            heading = build_text_part(f"Output of {item.name or 'a tool'}:")
            return build_message("user", [heading, *item.output])
        case CallOutputItem():
            is_error = item.status == "failed"
            return build_message("tool", item.output, tool_call_id=item.call_id, is_error=is_error)
        case SearchOutputItem():
            text = "Tools available: " + (", ".join(declare_tools(item.tools)) or "none")
            return build_message("tool", [build_text_part(text)], tool_call_id=item.call_id)
    raise AssertionError(f"unexpected item type {item.type!r}")
