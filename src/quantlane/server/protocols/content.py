"""Conversion of each protocol's content parts to the text and media parts of chat messages."""

import re
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import BeforeValidator

from quantlane.text.chat.messages import MEDIA_TYPES, Json, serialize_value

# Claude Code's first system block. It changes in each request, which would defeat prefix caching.
_BILLING_HEADER_PATTERN = re.compile(
    r"\A\s*+x-anthropic-billing-header:(?:[ \t]*+[\w-]++=[^;\s]*+;?)*+\s*+"
)


def build_text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def convert_content(content: Any) -> list[Json]:
    """Convert a string or a list of parts to non-empty text parts and unchanged media parts."""
    if not isinstance(content, str | list):
        raise ValueError(f"must be a string or a list of parts, got {type(content).__name__}")
    return [
        converted_part
        for content_part in ([content] if isinstance(content, str) else content)
        for converted_part in _convert_part(content_part)
        if converted_part.get("text") != ""
    ]


Content = Annotated[list[Json], BeforeValidator(convert_content)]


def build_message(role: str, content_parts: list[Json], **fields: Any) -> Json:
    """Return a chat message without empty `fields`, and without Claude Code's billing header."""
    if role in ("system", "developer"):
        content_parts = convert_content(list(map(_remove_billing_header, content_parts)))
    non_empty_fields = {name: value for name, value in fields.items() if value}
    return {"role": role, "content": content_parts or "", **non_empty_fields}


def serialize_hosted_record(record: Json) -> str:
    """Return the JSON text of a hosted tool's call or result from another provider's turn."""
    return serialize_value(_remove_opaque_fields(record))


def _convert_part(content_part: Any) -> Iterator[Json]:
    match content_part:
        case {"type": "text" | "input_text" | "output_text", "text": str(text)} | str(text):
            yield build_text_part(text)
        case {"type": "refusal", "refusal": str(text)}:
            yield build_text_part(text)
        case {"type": "tool_reference", "tool_name": str(tool_name)}:
            yield build_text_part(f"Tool available: {tool_name}")
        case {"type": "search_result", "content": content}:
            yield _build_heading(content_part, "title", "source")
            yield from convert_content(content)
        case {"type": "document", "source": source}:
            yield _build_heading(content_part, "title", "context")
            match source:
                case {"type": "text", "data": content} | {"type": "content", "content": content}:
                    yield from convert_content(content)
                case _:
                    yield {"type": "file", "file": source}
        case {"type": "browser_state" | "encrypted_content"}:
            yield build_text_part(serialize_hosted_record(content_part))
        case {"type": str(part_type)} if any(name in part_type for name in MEDIA_TYPES):
            yield content_part
        case {"type": str(part_type)} if not part_type.endswith("text"):
            raise ValueError(
                f"a content part of type {part_type[:40]!r} is not supported, "
                "or lacks a required field"
            )
        case _:
            raise ValueError(
                'a content part must be an object like {"type": "text", "text": "Hi"}, '
                f"with string values; got {type(content_part).__name__}"
            )


def _build_heading(content_part: Json, *field_names: str) -> Json:
    lines = (f"{name}: {content_part[name]}" for name in field_names if content_part.get(name))
    return build_text_part("\n".join(lines))


def _remove_billing_header(content_part: Json) -> Json | str:
    if content_part["type"] != "text":
        return content_part
    return _BILLING_HEADER_PATTERN.sub("", content_part["text"])


def _remove_opaque_fields(value: Any) -> Any:
    """Remove encrypted fields, base64 payloads and cache markers from a JSON value."""
    match value:
        case {"type": "base64" | "image_generation_call"}:
            return {key: item for key, item in value.items() if key not in ("data", "result")}
        case dict():
            return {
                key: _remove_opaque_fields(item)
                for key, item in value.items()
                if not key.startswith(("encrypted_", "cache_control"))
            }
        case list():
            return list(map(_remove_opaque_fields, value))
    return value
