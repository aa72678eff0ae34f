"""Rejection of conversations that exceed the context, before they cost rendering time or memory."""

import json
from collections.abc import Iterator
from typing import Any

from quantlane.text.chat.messages import Json, unwrap_function
from quantlane.text.parsing.delimiters import detect_reasoning_format
from quantlane.text.tokenizer.tokenizer import Tokenizer

# Text that a template may drop, such as old reasoning, counts toward the context only in an input
# whose JSON length exceeds `_MAX_DROPPABLE_LENGTH + _DROPPABLE_LENGTH_PER_TOKEN * context_length`.
_MAX_DROPPABLE_LENGTH = 1 << 20
_DROPPABLE_LENGTH_PER_TOKEN = 32
# Templates that render schemas as TypeScript omit these keys, and may omit these whole fields.
_OMITTED_KEYS = {"function", "name", "description", "parameters", "properties", "items"}
_OMITTED_FIELDS = {"type", "title", "required", "additionalProperties", "$schema", "strict"}


def validate_input_length(
    variables: Json, template_source: str, tokenizer: Tokenizer, context_length: int
) -> None:
    """Raise `ContextFullError` if the text that every template renders exceeds the context."""
    reasoning_format = detect_reasoning_format(template_source)
    texts = list(_iter_rendered_texts(variables.get("tools")))
    for message in variables["messages"]:
        content = message["content"]
        if message["role"] == "assistant" and reasoning_format and isinstance(content, str):
            content = content.rpartition(reasoning_format.end_delimiter)[2]
        calls = [unwrap_function(call)["arguments"] for call in message.get("tool_calls", ())]
        texts += "\n", *_iter_rendered_texts([content, calls])
    tokenizer.validate_prompt_length(" ".join(texts), context_length)
    input_json = json.dumps(variables, ensure_ascii=False)
    if len(input_json) > _MAX_DROPPABLE_LENGTH + _DROPPABLE_LENGTH_PER_TOKEN * context_length:
        tokenizer.validate_prompt_length(input_json, context_length)


def _iter_rendered_texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            if key not in _OMITTED_FIELDS:
                yield from () if key in _OMITTED_KEYS else (str(key),)
                yield from _iter_rendered_texts(item)
    elif isinstance(value, list):
        for item in value:
            yield from _iter_rendered_texts(item)
    elif value is not None:
        yield str(value)
