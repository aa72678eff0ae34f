"""Validation and normalization of chat messages and tool definitions.

After normalization, text content is a string, missing content is None, and tool call arguments are
a dict. Other values, such as a tool result that is a dict, are passed to the template unchanged.
"""

import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from quantlane.errors import MessageError

Messages = Sequence[Any]  # dicts, pydantic models, dataclasses or (role, content) pairs
Tools = Sequence[Any]
Json = dict[str, Any]

_TEXT_KEYS_BY_PART_TYPE = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
}
MEDIA_TYPES = ("image", "audio", "video", "file")
_MEDIA_PAYLOAD_KEYS = {"source", "image_url", "file_id", "file_data", "file_url", "mimeType"}
SYSTEM_ROLES = ("system", "developer")


@dataclasses.dataclass(frozen=True)
class ToolCall:
    id: str = dataclasses.field(compare=False)  # generated; used as `tool_call_id`
    name: str
    arguments: dict[str, Any]


def to_json_value(value: Any, error_label: str) -> Any:
    """Return a deep copy of `value` that contains only JSON types. Strings are not copied."""
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, ToolCall):
        value = {"id": value.id, "function": {"name": value.name, "arguments": value.arguments}}
    if isinstance(value, Mapping):
        return {key: to_json_value(item, error_label) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, bytes | bytearray):
        return [to_json_value(item, error_label) for item in value]
    if not isinstance(value, type):
        if hasattr(value, "model_dump"):  # a pydantic model, such as the OpenAI client returns
            return value.model_dump(mode="json", by_alias=True, exclude_none=True)
        if dataclasses.is_dataclass(value):
            return to_json_value(dataclasses.asdict(value), error_label)  # type: ignore[arg-type]
    raise TypeError(
        f"{error_label} contains a {type(value).__name__} value, which is not JSON serializable"
    )


def iter_strings(value: Any) -> Iterator[str]:
    """Yield the strings in a JSON value, except for dict keys and "type" fields."""
    if isinstance(value, dict):
        value = [item for key, item in value.items() if key != "type"]
    if isinstance(value, str):
        yield value
    for item in value if isinstance(value, list) else ():
        yield from iter_strings(item)


def serialize_value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def join_paragraphs(*contents: Any) -> str:
    return "\n\n".join(serialize_value(content) for content in contents if content)


def unwrap_function(item: Json) -> Json:
    """Return the function of a tool or tool call, with or without OpenAI's "function" wrapper."""
    function: Json = item.get("function", item)
    return function


def normalize_messages(messages: Messages) -> list[Json]:
    if isinstance(messages, str | bytes) or not isinstance(messages, Sequence):
        raise TypeError(
            f'messages must be a list like [{{"role": "user", "content": "Hi"}}], '
            f"got {type(messages).__name__}"
        )
    if not messages:
        raise MessageError("messages is empty, expected at least one message")
    normalized_messages = []
    has_later_user_message = False
    for message_index in reversed(range(len(messages))):
        message = _normalize_message(
            messages[message_index], f"message {message_index}", has_later_user_message
        )
        has_later_user_message |= message["role"] == "user"
        normalized_messages.append(message)
    return normalized_messages[::-1]


def normalize_tools(tools: Tools) -> list[Json]:
    normalized_tools = to_json_value(tools, "tools")
    if not isinstance(normalized_tools, list) or not all(map(_has_function_name, normalized_tools)):
        raise TypeError(
            'tools must be a list like [{"type": "function", "function": {"name": "add", ...}}]'
            f", got {normalized_tools!r:.80}"
        )
    return normalized_tools


def _normalize_message(raw_message: Any, error_label: str, is_history: bool) -> Json:
    match to_json_value(raw_message, error_label):
        case [str(role), content]:
            fields = {"role": role, "content": content}
        case dict(fields):
            pass
        case _:
            raise TypeError(
                f'{error_label} must be a dict like {{"role": "user", "content": "Hi"}}, '
                f"got {type(raw_message).__name__}"
            )
    # Drop empty fields: clients serialize every field, and templates test only for presence.
    message = {
        key: value
        for key, value in fields.items()
        if key == "content" or (value is not None and value != [])
    }
    if not isinstance(message.get("role"), str):
        raise MessageError(
            f"{error_label} requires a string 'role' field, such as 'user', "
            f"got {message.get('role')!r:.80}"
        )
    if "tool_calls" in message:
        _normalize_tool_calls(message["tool_calls"], error_label)
    content = message.get("content")
    if content is None and "tool_calls" not in message:
        if "function_call" in message:
            raise MessageError(f"{error_label} has a function_call field: use tool_calls instead")
        is_content_optional = message["role"] in ("assistant", "tool") and len(fields) > 1
        if not is_content_optional:
            raise MessageError(f"{error_label} requires a 'content' field")
        content = message.get("refusal", "")
    is_tool_result = message["role"] == "tool"
    content = _normalize_content(
        content, message["role"], error_label, is_history or is_tool_result
    )
    if is_tool_result and message.pop("is_error", False):
        content = f"Error: {serialize_value(content)}"
    message["content"] = content
    if isinstance(message.get("reasoning"), str) and not message.get("reasoning_content"):
        message["reasoning_content"] = message["reasoning"]
    return message


def _normalize_content(content: Any, role: str, error_label: str, allow_media: bool) -> Any:
    if isinstance(content, int | float):
        if role != "tool":
            raise TypeError(
                f"the content of {error_label} must be a str, not {type(content).__name__}"
            )
        return json.dumps(content)
    if not isinstance(content, list | dict):
        return content
    content_parts = content if isinstance(content, list) else [content]
    if role == "tool" and not all(
        isinstance(content_part, dict) and _is_content_part(content_part)
        for content_part in content_parts
    ):
        return content
    texts = [_extract_part_text(part, error_label, allow_media) for part in content_parts]
    if None not in texts:
        return join_paragraphs(*texts)
    if isinstance(content, dict):
        return content
    return [
        part if text is None else {"type": "text", "text": text}
        for part, text in zip(content_parts, texts)
    ]


def _is_content_part(item: Json) -> bool:
    """Return whether `item` is a content part, as opposed to tool data with a "type" key."""
    part_type = str(item.get("type"))
    if _find_media_type(part_type) and (len(item) == 1 or item.keys() & _MEDIA_PAYLOAD_KEYS):
        return True
    return _TEXT_KEYS_BY_PART_TYPE.get(part_type, part_type) in item


def _find_media_type(part_type: str) -> str | None:
    return next((media_type for media_type in MEDIA_TYPES if media_type in part_type), None)


def _extract_part_text(content_part: Any, error_label: str, allow_media: bool) -> str | None:
    """Return the text of a content part, or None for a template-specific part.

    For example, Mistral's "thinking" parts are template-specific.
    """
    if isinstance(content_part, str):
        return content_part
    if not isinstance(content_part, dict):
        raise TypeError(
            f"a content part of {error_label} must be a dict like "
            f'{{"type": "text", "text": "Hi"}}, got {type(content_part).__name__}'
        )
    part_type = str(content_part.get("type", "text" if "text" in content_part else ""))
    if media_type := _find_media_type(part_type):
        if allow_media:
            return f"[{media_type} omitted: this model accepts only text]"
        raise MessageError(
            f"{error_label} has a content part of type {part_type!r}, but only text is supported"
        )
    if part_type not in _TEXT_KEYS_BY_PART_TYPE:
        return None
    text_key = _TEXT_KEYS_BY_PART_TYPE[part_type]
    if not isinstance(text := content_part.get(text_key), str):
        raise MessageError(
            f"{error_label} has a content part of type {part_type!r} with no {text_key!r} string"
        )
    # A part with other keys, such as TranslateGemma's language codes, is template-specific.
    standard_keys = {"type", text_key, "cache_control", "annotations", "logprobs"}
    return text if content_part.keys() <= standard_keys else None


def _normalize_tool_calls(tool_calls: Any, error_label: str) -> None:
    if not isinstance(tool_calls, list) or not all(map(_has_function_name, tool_calls)):
        raise MessageError(
            f"the tool_calls of {error_label} must be a list like "
            '[{"id": "1", "function": {"name": "add", "arguments": {"a": 2}}}]'
            f", with a string name in each call; got {type(tool_calls).__name__}"
        )
    for tool_call in tool_calls:
        if "function" in tool_call:
            tool_call.setdefault("type", "function")
        function = unwrap_function(tool_call)
        function["arguments"] = _normalize_arguments(function.get("arguments"))


def _normalize_arguments(arguments: Any) -> Json | str:
    """Return a dict, or the text of arguments that are not a JSON object, such as code."""
    if isinstance(arguments, dict):
        return arguments
    text = serialize_value(arguments or {})
    with suppress(ValueError, RecursionError):
        if isinstance(parsed_arguments := json.loads(text.strip() or "{}"), dict | None):
            return parsed_arguments or {}
    return text


def _has_function_name(item: Any) -> bool:
    function = unwrap_function(item) if isinstance(item, dict) else None
    return isinstance(function, dict) and isinstance(function.get("name"), str)
