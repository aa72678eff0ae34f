"""Adaptation of earlier reasoning, and of the reasoning effort, to a chat template."""

import re
from collections.abc import Callable
from functools import partial
from typing import Literal, get_args

from quantlane.text.chat.capabilities import (
    MINIMAL_PROBE_VARIABLES,
    TOOL_PROBE_VARIABLES,
    RenderFunction,
)
from quantlane.text.chat.messages import Json, join_paragraphs
from quantlane.text.parsing.delimiters import ReasoningFormat, detect_reasoning_format

# Returns a copy of an assistant message, with its `reasoning_content` where the template reads it.
ReasoningAdapter = Callable[[Json], Json]

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

EFFORT_LEVELS: tuple[str, ...] = get_args(ReasoningEffort)
_STANDARD_LEVELS = ("low", "medium", "high")
_EFFORT_VARIABLES = ("reasoning_effort", "thinking_effort", "reasoning_strength")
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking", "tool_plan")


def detect_effort_variables(source: str, render: RenderFunction) -> dict[str, Json]:
    """Return, for each effort level, the variables that select the nearest supported level."""
    name = next((name for name in _EFFORT_VARIABLES if re.search(rf"\b{name}\b", source)), None)
    if name is None:
        return {}

    def render_level(value: str) -> str | None:
        return render(MINIMAL_PROBE_VARIABLES | {"enable_thinking": True, name: value})

    unknown_level_text = render_level("probe_level") or ""

    def is_supported(value: str) -> bool:
        text = render_level(value)
        # A template that prints or ignores any value is assumed to support the standard levels.
        is_recognized = text != unknown_level_text.replace("probe_level", value)
        return text is not None and (is_recognized or value in _STANDARD_LEVELS)

    values = dict(enumerate(EFFORT_LEVELS)) | ({0: "no_think"} if "no_think" in source else {})
    values |= {0: "none"} if is_supported("none") else {}
    supported_indices = [index for index, value in values.items() if is_supported(value)]
    variables_by_level = {}
    for level_index, level in enumerate(EFFORT_LEVELS):
        # A tie selects the higher level, and only "none" may disable reasoning.
        candidates = [index for index in reversed(supported_indices) if index or not level_index]
        if candidates:
            nearest_index = min(candidates, key=lambda index: abs(index - level_index))
            variables_by_level[level] = {name: values[nearest_index]}
    return variables_by_level


def detect_reasoning_adapter(source: str, render: RenderFunction) -> ReasoningAdapter:
    """Return the first adapter with which the template renders the reasoning beside a tool call."""
    user_message, call_message, result_message = TOOL_PROBE_VARIABLES["messages"]

    def render_probe(adapter: ReasoningAdapter, content: str) -> str:
        message = call_message | {"content": content, "reasoning_content": "probe_reasoning"}
        messages = [user_message, adapter(message), result_message]
        return render(TOOL_PROBE_VARIABLES | {"messages": messages, "enable_thinking": True}) or ""

    def is_reasoning_rendered(adapter: ReasoningAdapter, content: str) -> bool:
        text = render_probe(adapter, content)
        is_serialized = re.search("probe_reasoning['\"]", text)
        return "probe_reasoning" in text and not is_serialized

    for field in _REASONING_FIELDS:
        adapter = partial(_copy_to_field, field=field)
        if field in source and is_reasoning_rendered(adapter, ""):
            if is_reasoning_rendered(adapter, "probe_content"):
                return adapter
            return partial(_copy_to_exclusive_field, field=field)
    if re.search("[\"']thinking[\"']", source) and is_reasoning_rendered(_move_to_part, ""):
        return _move_to_part
    if reasoning_format := detect_reasoning_format(source):
        adapter = partial(_move_to_content, reasoning_format=reasoning_format)
        # DeepSeek V3.1 writes an empty reasoning block, which a second block must not follow.
        turn_start = render_probe(adapter, "").partition("probe_reasoning")[0]
        has_own_block = reasoning_format.end_delimiter in turn_start.rpartition("probe_question")[2]
        if is_reasoning_rendered(adapter, "") and not (
            has_own_block or "reasoning_content" in source
        ):
            return adapter
    return dict


def adapt_reasoning(variables: Json, adapter: ReasoningAdapter) -> Json:
    messages = [
        adapter(message)
        if message["role"] == "assistant" and message.get("reasoning_content")
        else message
        for message in variables["messages"]
    ]
    return variables | {"messages": messages}


def extract_channels(variables: Json, reasoning_format: ReasoningFormat | None) -> Json:
    """Split gpt-oss's raw output into reasoning and content, as its template requires."""
    if not (reasoning_format and reasoning_format.content_delimiter):
        return variables
    prefixes = reasoning_format.start_delimiter, reasoning_format.content_delimiter
    transition = reasoning_format.end_delimiter + reasoning_format.suffix
    messages = [dict(message) for message in variables["messages"]]
    for message in messages:
        if message["role"] != "assistant":
            continue
        if str(message["content"]).startswith(prefixes):
            analysis, _, content = message["content"].partition(reasoning_format.content_delimiter)
            message["content"] = content
            if reasoning := analysis.removeprefix(prefixes[0]).removesuffix(transition):
                message["reasoning_content"] = reasoning
        # The template rejects text that quotes a channel header, so a space is inserted into it.
        for field in "content", "reasoning_content":
            for prefix in prefixes if isinstance(message.get(field), str) else ():
                message[field] = message[field].replace(prefix, prefix.replace(">", "> ", 1))
    return variables | {"messages": messages}


def _copy_to_field(message: Json, field: str) -> Json:
    return {field: message["reasoning_content"]} | message


def _copy_to_exclusive_field(message: Json, field: str) -> Json:
    """Adapt to gpt-oss, which renders either reasoning or content beside a call, as reasoning."""
    if "tool_calls" not in message or not message["content"]:
        return _copy_to_field(message, field)
    content = join_paragraphs(message["reasoning_content"], message["content"])
    return message | {"content": content, field: ""}


def _move_to_part(message: Json) -> Json:
    parts = message["content"] or []
    if not isinstance(parts, list):
        parts = [{"type": "text", "text": parts}]
    thinking_part = {"type": "thinking", "thinking": message["reasoning_content"]}
    return message | {"content": [thinking_part, *parts]}


def _move_to_content(message: Json, reasoning_format: ReasoningFormat) -> Json:
    if "tool_calls" not in message or not isinstance(message["content"], str | None):
        return message
    reasoning = f"{reasoning_format.start_delimiter}{message['reasoning_content']}"
    content = reasoning + reasoning_format.end_delimiter + (message["content"] or "")
    return message | {"content": content}
