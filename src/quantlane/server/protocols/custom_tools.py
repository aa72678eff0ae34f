"""OpenAI's custom tools, whose input is free text. The model sees a function of one string."""

import json
import re
from typing import Literal

from pydantic import AliasChoices, AliasPath, Field

from quantlane.server.protocols.lark_patterns import convert_lark_to_regex
from quantlane.server.protocols.sampling import MAX_GRAMMAR_LENGTH
from quantlane.server.protocols.tools import CallFragment, build_function_call
from quantlane.server.validation import BaseSchema
from quantlane.text.chat.messages import Json, serialize_value

_INPUT_START_PATTERN = re.compile(r'\s*\{\s*"input"\s*:\s*"')
_MAX_INPUT_START_LENGTH = 64
# Complete characters of a JSON string: this stops before a partial escape or surrogate pair.
_STRING_CHARACTERS_PATTERN = re.compile(
    r'(?:[^"\\]|\\[^u]|\\u(?![dD][89abAB])\w{4}|\\u\w{4}(?:\\u\w{4}|(?=[^\\]|\\[^u])))*+'
)


class InputFormat(BaseSchema):
    """Chat Completions nests `syntax` and `definition` under "grammar"."""

    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] | None = Field(
        default=None, validation_alias=AliasChoices("syntax", AliasPath("grammar", "syntax"))
    )
    definition: str | None = Field(
        default=None,
        max_length=MAX_GRAMMAR_LENGTH,
        validation_alias=AliasChoices("definition", AliasPath("grammar", "definition")),
    )


class CustomTool(BaseSchema):
    type: Literal["custom"] = "custom"
    name: str
    description: str = ""
    format: InputFormat = InputFormat()

    def to_function(self) -> Json:
        input_schema = {"type": "string", "description": "The raw input text."}
        if definition := self.format.definition:
            input_schema["description"] += (
                f" It must match this {self.format.syntax} grammar:\n{definition}"
            )
            is_lark = self.format.syntax == "lark"
            if pattern := convert_lark_to_regex(definition) if is_lark else definition:
                input_schema["pattern"] = f"^(?:{pattern})$"
        parameters = {
            "type": "object",
            "properties": {"input": input_schema},
            "required": ["input"],
            "additionalProperties": False,
        }
        return {"name": self.name, "description": self.description, "parameters": parameters}


def build_custom_call(call_id: str, name: str, input_text: str) -> Json:
    return build_function_call(call_id, name, {"input": input_text})


class CustomInputDecoder:
    """Incrementally extracts the input text from the JSON arguments of one call."""

    def __init__(self) -> None:
        self._buffer = ""
        self._state: Literal["before_input", "in_input", "after_input"] = "before_input"
        self._decoded_length = 0

    def decode_fragment(self, fragment: CallFragment) -> str:
        """Return the input text that `fragment` adds."""
        if fragment.tool_call:
            return _get_input_text(fragment.tool_call.arguments)[self._decoded_length :]
        if self._state == "after_input":
            return ""
        self._buffer += fragment.arguments
        if self._state == "before_input":
            if not (start_match := _INPUT_START_PATTERN.match(self._buffer)):
                if len(self._buffer) > _MAX_INPUT_START_LENGTH:
                    self._state = "after_input"
                return ""
            self._buffer = self._buffer[start_match.end() :]
            self._state = "in_input"
        characters_match = _STRING_CHARACTERS_PATTERN.match(self._buffer)
        assert characters_match  # the pattern matches the empty string
        self._buffer = self._buffer[characters_match.end() :]
        if self._buffer.startswith('"'):
            self._state = "after_input"
        text: str = json.loads(f'"{characters_match[0]}"')
        self._decoded_length += len(text)
        return text


def _get_input_text(arguments: Json) -> str:
    """Return the `input` argument. Other arguments reach the client as JSON, which it rejects."""
    input_text = arguments.get("input")
    return input_text if isinstance(input_text, str) else serialize_value(arguments)
