"""Rewrites of a conversation into forms that more templates render.

Each function takes template variables, which include `messages`, and returns new ones.
"""

import copy
import json
from itertools import pairwise, zip_longest
from typing import Any

from quantlane.text.chat.messages import (
    SYSTEM_ROLES,
    Json,
    join_paragraphs,
    normalize_tools,
    serialize_value,
    unwrap_function,
)
from quantlane.text.chat.turns import replace_with_text
from quantlane.text.parsing.delimiters import PLACEHOLDER_PATTERN, ToolCallFormat

_EXAMPLE_CALL = {"name": "function_name", "arguments": {"parameter_name": "value"}}


def inline_tools(variables: Json, call_format: ToolCallFormat) -> Json:
    """Describe the tools, and the call syntax that the parser accepts, in the system message."""
    if not variables.get("tools"):
        return variables
    definitions = map(serialize_value, map(unwrap_function, normalize_tools(variables["tools"])))
    instructions = join_paragraphs(
        "You can call these functions:",
        "\n".join(definitions),
        "To call a function, reply in this format:",
        _format_calls([_EXAMPLE_CALL], call_format),
    )
    messages = variables["messages"]
    if messages[0]["role"] not in SYSTEM_ROLES:
        messages = [{"role": "system", "content": ""}, *messages]
    content = join_paragraphs(messages[0]["content"], instructions)
    messages = [messages[0] | {"content": content}, *messages[1:]]
    return variables | {"messages": messages, "tools": None}


def inline_calls(variables: Json, call_format: ToolCallFormat) -> Json:
    """Append each message's tool calls to its content, as the model would generate them."""
    messages = [dict(message) for message in variables["messages"]]
    for message in messages:
        if tool_calls := message.pop("tool_calls", None):
            calls_text = _format_calls(list(map(unwrap_function, tool_calls)), call_format)
            message["content"] = join_paragraphs(message["content"], calls_text)
    return variables | {"messages": messages}


def wrap_arguments(variables: Json) -> Json:
    """Convert arguments that are not a JSON object, such as truncated JSON, to an object."""
    messages = copy.deepcopy(variables["messages"])
    for message in messages:
        for function in map(unwrap_function, message.get("tool_calls", ())):
            if not isinstance(function["arguments"], dict):
                function["arguments"] = {"arguments": function["arguments"]}
    return variables | {"messages": messages}


def split_content(variables: Json, include_open_turn: bool) -> Json:
    """Move the content beside tool calls to its own message. The reasoning stays with the calls.

    The open turn consists of the messages after the last assistant message without calls.
    """
    messages = []
    is_selected = include_open_turn
    for message in reversed(variables["messages"]):
        if is_selected and "tool_calls" in message and message["content"]:
            messages.append(message | {"content": None})
            message = {"role": message["role"], "content": message["content"]}
        messages.append(message)
        is_selected |= message["role"] == "assistant" and "tool_calls" not in message
    return variables | {"messages": messages[::-1]}


def move_content_to_results(variables: Json) -> Json:
    """Move the content beside tool calls into the first result, which adds no message."""
    messages = [dict(message) for message in variables["messages"]]
    for message, next_message in pairwise(messages):
        if "tool_calls" in message and message["content"] and next_message["role"] == "tool":
            text = f"{message['role']}: {serialize_value(message['content'])}"
            next_message["content"] = join_paragraphs(text, next_message["content"])
            message["content"] = None
    return variables | {"messages": messages}


def split_calls(variables: Json) -> Json:
    """Give each parallel tool call its own message, followed by the call's result."""
    messages = []
    pending_messages = variables["messages"][::-1]
    while pending_messages:
        message = pending_messages.pop()
        if not (tool_calls := message.get("tool_calls")):
            messages.append(message)
            continue
        results = []
        while pending_messages and pending_messages[-1]["role"] == "tool":
            results.append(pending_messages.pop())
        call_indices = {str(call.get("id")): index for index, call in enumerate(tool_calls)}
        results.sort(key=lambda result: call_indices.get(str(result.get("tool_call_id")), 0))
        for tool_call, result in zip_longest(tool_calls, results):
            messages += [message | {"tool_calls": [tool_call]}] if tool_call else []
            messages += [result] if result else []
            message = {"role": message["role"], "content": None}
    return variables | {"messages": messages}


def inline_results(variables: Json, only_orphans: bool = False) -> Json:
    """Convert tool results to user text. An orphan is a result that does not follow a call."""
    texts = {}
    follows_call = False
    for index, message in enumerate(variables["messages"]):
        if message["role"] == "assistant":
            follows_call = "tool_calls" in message
        elif message["role"] == "tool" and not (only_orphans and follows_call):
            content = serialize_value(message["content"])
            texts[index] = f"<tool_response>\n{content}\n</tool_response>"
    return variables | {"messages": replace_with_text(variables["messages"], texts)}


def _format_calls(functions: list[Json], call_format: ToolCallFormat) -> str:
    calls = (
        _fill_pattern(
            call_format.call_patterns[0],
            name=function["name"],
            arguments=_format_arguments(function["arguments"], call_format),
            object=serialize_value({key: function[key] for key in ("name", "arguments")}),
            number=str(call_index),
        )
        for call_index, function in enumerate(functions)
    )
    separator = "\n" if call_format.separator is None else call_format.separator
    return call_format.start_delimiter + separator.join(calls) + call_format.end_delimiter


def _format_arguments(arguments: Any, call_format: ToolCallFormat) -> str:
    if isinstance(arguments, dict) and (notation := call_format.notation):
        items = (
            f"{key}{notation.key_separator}{_format_literal(value, notation.raw_quote)}"
            for key, value in arguments.items()
        )
        return notation.brackets[0] + notation.item_separator.join(items) + notation.brackets[1]
    if isinstance(arguments, dict) and (patterns := call_format.argument_patterns):
        return "".join(
            _fill_pattern(
                patterns[0 if isinstance(value, str) else -1],
                key=key,
                **dict.fromkeys(("value", "text", "json"), serialize_value(value)),
            )
            for key, value in arguments.items()
        )
    return serialize_value(arguments)


def _format_literal(value: Any, raw_quote: str) -> str:
    if isinstance(value, str):
        return raw_quote + value + raw_quote if raw_quote else json.dumps(value, ensure_ascii=False)
    return serialize_value(value) if raw_quote else repr(value)


def _fill_pattern(pattern: str, **values: str) -> str:
    return PLACEHOLDER_PATTERN.sub(lambda match: values[match[0][1:]], pattern)
