"""Incremental conversion of JSON, Python and Gemma literals to JSON, typed by a schema."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from quantlane.text.parsing.cursor import Cursor, ParseCoroutine, TextSink, run_to_completion
from quantlane.text.parsing.delimiters import ArgumentNotation
from quantlane.text.parsing.patterns import MAX_LABEL_LENGTH, PatternMatcher
from quantlane.text.parsing.strings import copy_quoted_string
from quantlane.text.parsing.tool_arguments import JSON_TYPE_NAMES
from quantlane.text.parsing.value_schema import CONTAINER_TYPES, QUOTES, ValueSchema

SCALAR_CHARACTER_PATTERN = r"[\w.+-]"
MAX_SCALAR_LENGTH = 1024
_MAX_NESTING_DEPTH = 100
_CLOSING_BRACKETS = {"{": "}", "[": "]", "(": ")"}
_CONSTANTS = {"true": True, "false": False, "null": None, "none": None}
_SCALAR_PATTERN = re.compile(r"(?ai)true|false|null|none|[+-]?(\d++\.?\d*+|\.\d++)(e[+-]?\d++)?")
# The spellings that are not treated as text if the schema also allows a string.
_CANONICAL_SCALAR_PATTERN = re.compile(
    r"(?a)[Tt]rue|[Ff]alse|null|None|-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?"
)


class ValueParser:
    """Passes JSON fragments to a sink. Methods raise `ValueError` for invalid input.

    A value whose type the schema disallows is converted to an allowed type if possible, and is
    otherwise unchanged. One of `closing_delimiters` closes all open brackets.
    """

    def __init__(
        self,
        cursor: Cursor,
        notation: ArgumentNotation | None = None,
        closing_delimiters: Sequence[str] = (),
    ) -> None:
        self._cursor = cursor
        self._matcher = PatternMatcher(cursor)
        self._raw_quote = notation.raw_quote if notation else ""
        self._is_python = bool(notation) and not self._raw_quote
        self._closing_delimiters = closing_delimiters
        self._quote_search_range = range(0)  # offsets of the last failed search for a closing quote

    def parse_arguments(self, schema: ValueSchema, sink: TextSink) -> ParseCoroutine[None]:
        """Parse an object, keyword arguments in parentheses, or a string that encodes an object."""
        if (yield from self._cursor.peek_after_whitespace()) in QUOTES:
            arguments_text = yield from self._read_string()
            sink(convert_arguments(arguments_text, schema))
        elif (yield from self._matcher.peek_any("( {")):
            self._cursor.offset += 1
            yield from self.parse_arguments(schema, sink)
            yield from self._matcher.match_any(")")
        elif (yield from self._matcher.peek_any("{", "(")):
            yield from self._parse_object(schema, sink, 0)
        elif (yield from self._matcher.match_any("null", "None")) or (
            yield from self._matcher.peek_any(*self._closing_delimiters)
        ):
            sink("{}")
        else:
            raise ValueError(f"expected arguments at offset {self._cursor.offset}")

    def parse_value(
        self, schema: ValueSchema, sink: TextSink, depth: int = 0, sibling_keys: Sequence[str] = ()
    ) -> ParseCoroutine[None]:
        if depth > _MAX_NESTING_DEPTH:
            raise ValueError(f"the value has more than {_MAX_NESTING_DEPTH} levels of nesting")
        character = yield from self._cursor.peek_after_whitespace()
        if (yield from self._is_at_string()):
            if "string" in schema.types:
                with open_json_string(sink) as string_sink:
                    yield from self._copy_string(string_sink)
            else:
                sink(convert_text((yield from self._read_string()), schema, depth + 1))
        elif character in CONTAINER_TYPES:
            parse_container = self._parse_object if character == "{" else self._parse_array
            if CONTAINER_TYPES[character] in schema.types or "string" not in schema.types:
                yield from parse_container(schema, sink, depth + 1)
            else:
                with open_json_string(sink) as string_sink:
                    yield from parse_container(schema, string_sink, depth + 1)
        else:
            sink((yield from self._read_unquoted_value(schema, sibling_keys)))

    def read_next_key(self, closing_bracket: str) -> ParseCoroutine[str | None]:
        """Advance to the next value of an object. Return its key, or None at the object's end."""
        cursor = self._cursor
        yield from cursor.skip_while(r"[\s,]")
        if (yield from self._skip_closing_bracket(closing_bracket)):
            return None
        if (yield from self._is_at_string()):
            key = yield from self._read_string()
        else:
            key = (yield from cursor.read_while(r'[^,:=(){}\[\]"<]', MAX_LABEL_LENGTH)).rstrip()
        if not (yield from self._matcher.match_any(":", "=")):
            raise ValueError(f"expected ':' or '=' after key {key!r} at offset {cursor.offset}")
        return key

    def _parse_object(
        self, schema: ValueSchema, sink: TextSink, depth: int
    ) -> ParseCoroutine[None]:
        closing_bracket = _CLOSING_BRACKETS[(yield from self._cursor.read_while(".", 1))]
        declared_keys = list(schema.properties)
        separator = "{"
        while (key := (yield from self.read_next_key(closing_bracket))) is not None:
            sink(f"{separator}{encode_json(key)}: ")
            separator = ", "
            yield from self.parse_value(schema.get_property_schema(key), sink, depth, declared_keys)
        sink("{}" if separator == "{" else "}")

    def _parse_array(self, schema: ValueSchema, sink: TextSink, depth: int) -> ParseCoroutine[None]:
        closing_bracket = _CLOSING_BRACKETS[(yield from self._cursor.read_while(".", 1))]
        sink("[")
        item_index = 0
        has_comma = True
        while not (yield from self._skip_closing_bracket(closing_bracket)):
            if not has_comma:
                raise ValueError(f"expected ',' at offset {self._cursor.offset}")
            sink(", " if item_index else "")
            yield from self.parse_value(schema.get_item_schema(item_index), sink, depth)
            item_index += 1
            has_comma = bool((yield from self._matcher.match_any(",")))
        sink("]")

    def _skip_closing_bracket(self, closing_bracket: str) -> ParseCoroutine[bool]:
        yield from self._cursor.skip_while(r"\s")
        return (yield from self._cursor.skip_literal(closing_bracket)) or bool(
            (yield from self._matcher.peek_any(*self._closing_delimiters))
        )

    def _is_at_string(self) -> ParseCoroutine[bool]:
        if self._raw_quote and (yield from self._cursor.has_prefix(self._raw_quote)):
            return True
        return (yield from self._cursor.peek()) in QUOTES

    def _read_string(self) -> ParseCoroutine[str]:
        chunks: list[str] = []
        yield from self._copy_string(chunks.append)
        return "".join(chunks)

    def _copy_string(self, sink: TextSink) -> ParseCoroutine[None]:
        cursor = self._cursor
        if (yield from cursor.peek()) in QUOTES:
            yield from copy_quoted_string(cursor, sink, self._is_python)
            return
        cursor.offset += len(self._raw_quote)
        call_ends = ["}" + delimiter for delimiter in self._closing_delimiters]
        delimiters = [self._raw_quote, *call_ends]
        while (delimiter := (yield from cursor.copy_until(delimiters, sink))) in call_ends:
            if (yield from self._matcher.peek_any(delimiter + "$end")):
                return  # the closing quote is missing
            sink(delimiter)
            cursor.offset += len(delimiter)
        yield from cursor.expect_literal(self._raw_quote)

    def _read_unquoted_value(
        self, schema: ValueSchema, sibling_keys: Sequence[str]
    ) -> ParseCoroutine[str]:
        cursor = self._cursor
        token = yield from cursor.look_ahead(
            cursor.read_while(SCALAR_CHARACTER_PATTERN, MAX_SCALAR_LENGTH)
        )
        if (match := _SCALAR_PATTERN.match(token)) and token[match.end() :] in sibling_keys:
            token = match[0]  # the comma before the next key is missing
        scalar_json = convert_scalar(token, schema)
        if self._raw_quote and not scalar_json:
            if text := (yield from self._read_until_closing_quote(sibling_keys)):
                return convert_text(text, schema)
            if not _SCALAR_PATTERN.fullmatch(token):
                text = yield from cursor.read_while(r"[^,}\])<]", MAX_SCALAR_LENGTH)
                if text or "string" in schema.types:
                    return encode_json(text.rstrip())
        cursor.offset += len(token)
        value = _parse_scalar(token)
        has_allowed_type = value is None or JSON_TYPE_NAMES[type(value)] in schema.types
        is_text = "string" in schema.types and not has_allowed_type
        return scalar_json or encode_json(token if is_text else value)

    def _read_until_closing_quote(self, sibling_keys: Sequence[str]) -> ParseCoroutine[str]:
        """Read a raw string that has no opening quote. Return "" if no closing quote follows."""
        cursor = self._cursor
        start_offset = cursor.offset
        if start_offset in self._quote_search_range:
            return ""
        next_keys = [f"{comma}{key}:" for key in sibling_keys for comma in (",", ", ")]
        delimiters = [self._raw_quote, *self._closing_delimiters, *next_keys]
        delimiter = yield from cursor.copy_until(delimiters, len)
        text = cursor.get_text(start_offset, cursor.offset)
        if delimiter == self._raw_quote and not text.rstrip().endswith(tuple(":=,[")):
            cursor.offset += len(delimiter)
            return text
        self._quote_search_range = range(start_offset, cursor.offset)
        cursor.offset = start_offset
        return ""


def encode_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


@contextmanager
def open_json_string(sink: TextSink) -> Iterator[TextSink]:
    """Yield a sink that escapes text, between the quotes of a JSON string."""
    sink('"')
    yield lambda text: sink(encode_json(text)[1:-1])
    sink('"')


def convert_arguments(text: str, schema: ValueSchema) -> str:
    """Return the JSON for the complete text of an arguments object."""
    fragments: list[str] = []
    cursor = Cursor.from_text(text.strip() or "{}")
    run_to_completion(ValueParser(cursor).parse_arguments(schema, fragments.append))
    if run_to_completion(cursor.peek()):
        raise ValueError(f"expected the end of the arguments at offset {cursor.offset}")
    return "".join(fragments)


def convert_text(text: str, schema: ValueSchema, depth: int = 0) -> str:
    """Return the JSON for `text`: the literal that it spells if `schema` allows it, or a string."""
    literal = text.strip()
    for candidate in text, literal, literal.strip("\"'"):
        if candidate in schema.enum_strings:
            return encode_json(candidate)
    if scalar_json := convert_scalar(literal, schema):
        return scalar_json
    if schema.can_start_literal(literal[:1]):
        with suppress(ValueError):
            fragments: list[str] = []
            cursor = Cursor.from_text(literal)
            run_to_completion(ValueParser(cursor).parse_value(schema, fragments.append, depth))
            if cursor.offset == len(literal):
                return "".join(fragments)
    is_null = literal in ("null", "None") and "string" not in schema.types
    return encode_json(None if is_null else text)


def convert_scalar(token: str, schema: ValueSchema) -> str | None:
    """Return the JSON for a number, boolean or null of a type that `schema` allows, or None."""
    allows_string = "string" in schema.types
    if allows_string and not _CANONICAL_SCALAR_PATTERN.fullmatch(token):
        return None
    with suppress(ValueError):
        value = _parse_scalar(token)
        if isinstance(value, float) and not (allows_string or "number" in schema.types):
            value = int(value) if value.is_integer() else value
        if JSON_TYPE_NAMES[type(value)] in schema.types:
            return encode_json(value)
    return None


def _parse_scalar(token: str) -> float | None:
    if not _SCALAR_PATTERN.fullmatch(token):
        raise ValueError(f"expected a number, boolean or null, got {token!r}")
    if token.lower() in _CONSTANTS:
        return _CONSTANTS[token.lower()]
    return int(token) if token.lstrip("+-").isdecimal() else float(token)
