"""Detection of the message format that a chat template requires.

Templates do not declare their format, and a mismatch rarely raises an error: a tool call is
dropped, or the prompt contains "None". So a probe conversation is rendered in each candidate
format, and the first format that renders it completely is used.
"""

import copy
import hashlib
import itertools
import json
import re
import time
from collections.abc import Callable
from typing import NamedTuple

from quantlane.text.chat.messages import (
    Json,
    iter_strings,
    normalize_tools,
    serialize_value,
    unwrap_function,
)

# Maps template variables to the rendered text, or to None if rendering fails.
RenderFunction = Callable[[Json], str | None]

_PROBE_USER_MESSAGE = {"role": "user", "content": "probe_question"}
_PROBE_FUNCTION_CALL = {"name": "probe_function", "arguments": {"probe_key": "probe_value"}}
PROBE_SCHEMA = {
    "type": "object",
    "properties": {"probe_key": {"type": "string", "description": "Key"}},
}
MINIMAL_PROBE_VARIABLES: Json = {"messages": [_PROBE_USER_MESSAGE]}
TOOL_PROBE_VARIABLES: Json = {
    "messages": [
        _PROBE_USER_MESSAGE,
        {"role": "assistant", "content": None, "tool_calls": [{"function": _PROBE_FUNCTION_CALL}]},
        {"role": "tool", "content": "probe_result"},
    ],
    "tools": [{"name": "probe_function", "description": "Probe", "parameters": PROBE_SCHEMA}],
}


class TemplateCapabilities(NamedTuple):
    requires_content_parts: bool = False  # content is a list of parts instead of a string
    supports_developer_role: bool = False  # otherwise "developer" is converted to "system"
    requires_null_content: bool = False  # a tool call message's empty content is None, not ""
    requires_json_arguments: bool = False  # tool call arguments are a JSON string, not a dict

    def adapt_variables(self, variables: Json) -> Json:
        return variables | {
            "messages": [self._adapt_message(message) for message in variables["messages"]]
        }

    def _adapt_message(self, message: Json) -> Json:
        content = message["content"]
        if "tool_calls" in message and not content:
            content = None if self.requires_null_content else ""
        if self.requires_content_parts and isinstance(content, str):
            content = [{"type": "text", "text": content}]
        message = message | {"content": content}
        if message["role"] == "developer" and not self.supports_developer_role:
            message["role"] = "system"
        if self.requires_json_arguments and "tool_calls" in message:
            message["tool_calls"] = copy.deepcopy(message["tool_calls"])
            for function in map(unwrap_function, message["tool_calls"]):
                function["arguments"] = serialize_value(function["arguments"])
        return message


def detect_capabilities(
    source: str, render: RenderFunction, has_tool_calls: bool
) -> TemplateCapabilities:
    def is_first_message_rendered(capabilities: TemplateCapabilities, *messages: Json) -> bool:
        variables = fill_optional_fields({"messages": list(messages)})
        return messages[0]["content"] in (render(capabilities.adapt_variables(variables)) or "")

    def score_capabilities(capabilities: TemplateCapabilities) -> tuple[bool, ...]:
        variables = capabilities.adapt_variables(fill_optional_fields(TOOL_PROBE_VARIABLES))
        text = render(variables) or ""
        # The arguments were rendered as a Python repr, or JSON-encoded twice.
        is_misencoded = "'probe_value'}" in text or '\\"probe_value' in text
        return "probe_value" in text, bool(text), not is_misencoded, "None" not in text

    requires_content_parts = False
    if not is_first_message_rendered(TemplateCapabilities(), _PROBE_USER_MESSAGE):
        candidate = TemplateCapabilities(requires_content_parts=True)
        requires_content_parts = is_first_message_rendered(candidate, _PROBE_USER_MESSAGE)
    # Many templates render any role name, even one that the model was not trained on, so the
    # template source must also mention the role.
    supports_developer_role = False
    if re.search("[\"']developer[\"']", source):
        candidate = TemplateCapabilities(requires_content_parts, supports_developer_role=True)
        developer_message = {"role": "developer", "content": "probe_rule"}
        supports_developer_role = is_first_message_rendered(
            candidate, developer_message, _PROBE_USER_MESSAGE
        )
    if not has_tool_calls:
        return TemplateCapabilities(requires_content_parts, supports_developer_role)
    candidates = [
        TemplateCapabilities(requires_content_parts, supports_developer_role, *flags)
        for flags in itertools.product((False, True), repeat=2)
    ]
    return max(candidates, key=score_capabilities)


def fill_optional_fields(variables: Json) -> Json:
    """Return a copy with defaults for the optional OpenAI fields that some templates require."""
    return fill_message_fields(fill_tool_fields(variables))


def fill_tool_fields(variables: Json) -> Json:
    variables = dict(variables)
    variables["tools"] = [
        _wrap_function(tool) for tool in normalize_tools(variables.get("tools") or [])
    ]
    functions = [unwrap_function(tool) for tool in variables["tools"]]
    for function in functions:
        function["description"] = function.get("description") or ""
        schema = function.get("parameters") or {"type": "object"}
        function["parameters"] = schema
        properties = schema.setdefault("properties", {}) if isinstance(schema, dict) else {}
        for property_schema in properties.values():
            if isinstance(property_schema, dict):
                property_schema.setdefault("description", "")
    # The FireFunction template requires these two non-standard variables.
    variables.setdefault("functions", json.dumps(functions, indent=2))
    variables.setdefault("datetime", time.strftime("%b %d %Y"))
    return variables


def fill_message_fields(variables: Json) -> Json:
    variables = variables | {"messages": copy.deepcopy(variables["messages"])}
    pending_call_names: dict[str, str] = {}  # call id -> function name, for calls with no result
    for message_index, message in enumerate(variables["messages"]):
        if message["role"] == "assistant" and "think>" not in str(message["content"]):
            message.setdefault("reasoning_content", "")
        if "tool_calls" in message:
            tool_calls = [_wrap_function(tool_call) for tool_call in message["tool_calls"]]
            message["tool_calls"] = tool_calls
            for call_index, tool_call in enumerate(tool_calls):
                call_id = tool_call.get("id") or f"{message_index}.{call_index}"
                tool_call["id"] = _shorten_call_id(call_id)
            pending_call_names = {
                tool_call["id"]: tool_call["function"]["name"] for tool_call in tool_calls
            }
        if message["role"] == "tool":
            call_id = _shorten_call_id(
                message.get("tool_call_id") or next(iter(pending_call_names), message_index)
            )
            message.setdefault("name", pending_call_names.pop(call_id, ""))
            message |= {"tool_call_id": call_id, "content": serialize_value(message["content"])}
    return variables


def find_unrendered_message(messages: list[Json], rendered_text: str) -> int | None:
    """Return the index of the first message whose data was dropped or rendered as a Python repr."""
    for message_index, message in enumerate(messages):
        arguments = (
            unwrap_function(tool_call)["arguments"] for tool_call in message.get("tool_calls", ())
        )
        structured_values = [value for value in arguments if not isinstance(value, dict)]
        if not isinstance(message["content"], str | None):
            structured_values.append(message["content"])
        for value in structured_values:
            words = re.findall(r"[A-Za-z0-9]+", " ".join(iter_strings(value)) or json.dumps(value))
            is_repr = str(value) != serialize_value(value) and str(value) in rendered_text
            if is_repr or (words and not any(word in rendered_text for word in words)):
                return message_index
    return None


def _wrap_function(item: Json) -> Json:
    id_field = {"id": item.pop("id")} if "id" in item else {}
    return id_field | {"type": "function", "function": unwrap_function(item)}


def _shorten_call_id(call_id: object) -> str:
    """Return a 9-character id, as Mistral templates require. Other lengths are hashed."""
    call_id = str(call_id)
    return call_id if len(call_id) == 9 else hashlib.sha256(ascii(call_id).encode()).hexdigest()[:9]
