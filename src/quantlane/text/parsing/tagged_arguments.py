"""Incremental conversion of arguments that have one tag each to JSON, typed by a schema."""

import re
from collections.abc import Container, Sequence

from quantlane.text.parsing.cursor import Cursor, ParseCoroutine, TextSink
from quantlane.text.parsing.patterns import Captures, PatternMatcher, get_first_literals
from quantlane.text.parsing.value_parser import (
    MAX_SCALAR_LENGTH,
    SCALAR_CHARACTER_PATTERN,
    ValueParser,
    convert_scalar,
    convert_text,
    encode_json,
    open_json_string,
)
from quantlane.text.parsing.value_schema import CONTAINER_TYPES, ValueSchema


class TaggedArgumentParser:
    """Passes JSON fragments to a sink. Methods raise `ValueError` for invalid input.

    Values have no escapes, so a tag inside a value is text unless the rest of a call follows it.
    """

    def __init__(
        self,
        cursor: Cursor,
        argument_patterns: Sequence[str],
        call_start_delimiters: Sequence[str],
        call_end_delimiters: Sequence[str],
    ) -> None:
        self._cursor = cursor
        self._matcher = PatternMatcher(cursor)
        self._call_start_delimiters = call_start_delimiters
        self._call_end_delimiters = call_end_delimiters
        split_patterns = [re.split(r"(\$value|\$text|\$json)", item) for item in argument_patterns]
        self._placeholders_by_opening_tag = {
            tag: placeholder for tag, placeholder, _ in split_patterns
        }
        self._opening_tags = list(self._placeholders_by_opening_tag)
        self._opening_delimiters = get_first_literals(self._opening_tags)
        closing_pattern = split_patterns[0][2]
        self._closing_tag = closing_pattern.strip()
        self._has_newline_padding = closing_pattern.startswith("\n")
        self._value_parser = ValueParser(cursor, None, [self._closing_tag, *call_end_delimiters])

    def parse_arguments(self, schema: ValueSchema, sink: TextSink) -> ParseCoroutine[None]:
        missing_keys = set(schema.properties)
        separator = "{"
        while captures := (yield from self._matcher.match_any(*self._opening_tags)):
            key = _get_key(captures)
            missing_keys.discard(key)
            sink(f"{separator}{encode_json(key)}: ")
            separator = ", "
            yield from self._parse_value(
                self._placeholders_by_opening_tag[captures["pattern"]],
                schema.get_property_schema(key),
                missing_keys if schema.properties else None,
                sink,
            )
            while (yield from self._matcher.match_any(self._closing_tag)):
                pass
        if not (yield from self._matcher.peek_any(*self._call_end_delimiters)):
            raise ValueError(f"expected the end of the call at offset {self._cursor.offset}")
        sink("{}" if separator == "{" else "}")

    def _parse_value(
        self,
        placeholder: str,
        schema: ValueSchema,
        next_keys: Container[str] | None,
        sink: TextSink,
    ) -> ParseCoroutine[None]:
        cursor = self._cursor
        allows_string = "string" in schema.types
        character = yield from cursor.look_ahead(cursor.peek_after_whitespace())
        if (placeholder == "$json" and character == '"') or (
            not allows_string and CONTAINER_TYPES.get(character) in schema.types
        ):
            yield from self._value_parser.parse_value(schema, sink)
        elif allows_string and (
            placeholder == "$text" or (yield from cursor.look_ahead(self._is_plain_text(schema)))
        ):
            with open_json_string(sink) as string_sink:
                yield from self._copy_value_text(next_keys, string_sink)
        else:
            chunks: list[str] = []
            yield from self._copy_value_text(next_keys, chunks.append)
            sink(convert_text("".join(chunks), schema))

    def _is_plain_text(self, schema: ValueSchema) -> ParseCoroutine[bool]:
        """Return whether the start of the value rules out every type other than a string."""
        cursor = self._cursor
        character = yield from cursor.peek_after_whitespace()
        if schema.enum_strings or schema.can_start_literal(character):
            return False
        if schema.types == {"string"}:
            return True
        token = yield from cursor.read_while(SCALAR_CHARACTER_PATTERN, MAX_SCALAR_LENGTH)
        return not (
            convert_scalar(token, schema) and (yield from cursor.peek_after_whitespace()) == "<"
        )

    def _copy_value_text(
        self, next_keys: Container[str] | None, sink: TextSink
    ) -> ParseCoroutine[None]:
        """Copy up to the value's end. A tag for a key in `next_keys` (None: any) also ends it."""
        cursor = self._cursor
        is_block = self._has_newline_padding and (yield from cursor.skip_literal("\n"))
        implicit_ends = [*self._opening_delimiters, *self._call_end_delimiters]
        delimiters = [self._closing_tag, *("\n" + delimiter for delimiter in implicit_ends)]
        delimiters += ["\n" + self._closing_tag] if self._has_newline_padding else []
        delimiters += [] if is_block else implicit_ends
        can_be_empty = is_block and (yield from cursor.has_prefix("<"))
        if can_be_empty and (yield from cursor.look_ahead(self._is_value_end(next_keys))):
            return
        while delimiter := (yield from cursor.copy_until(delimiters, sink)):
            if (yield from cursor.look_ahead(self._is_value_end(next_keys))):
                return
            sink(delimiter)
            cursor.offset += len(delimiter)
        raise ValueError(f"expected {self._closing_tag!r} at offset {cursor.offset}")

    def _is_value_end(self, next_keys: Container[str] | None) -> ParseCoroutine[bool]:
        matcher = self._matcher
        if (yield from matcher.match_any(self._closing_tag)):
            yield from matcher.match_any(self._closing_tag)  # some models repeat it
            return bool(
                (yield from matcher.match_any(*self._opening_tags, *self._call_end_delimiters))
            )
        if captures := (yield from matcher.match_any(*self._opening_tags)):
            return next_keys is None or _get_key(captures) in next_keys
        start_offset = self._cursor.offset
        for delimiter in self._call_end_delimiters:
            yield from matcher.match_any(delimiter)
        return self._cursor.offset > start_offset and bool(
            (yield from matcher.match_any("$end", *self._call_start_delimiters))
        )


def _get_key(captures: Captures) -> str:
    return captures["$key"].strip().strip('"')
