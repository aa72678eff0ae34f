"""Incremental parsing of tool calls into deltas and complete calls."""

import re
import secrets
from collections.abc import Mapping
from dataclasses import replace

from quantlane.text.chat.messages import Json, ToolCall
from quantlane.text.parsing.cursor import Cursor, ParseCoroutine
from quantlane.text.parsing.delimiters import ToolCallFormat
from quantlane.text.parsing.parsed_output import ParsedOutput, ToolCallDelta
from quantlane.text.parsing.patterns import PatternMatcher, get_first_literals, split_pattern
from quantlane.text.parsing.tagged_arguments import TaggedArgumentParser
from quantlane.text.parsing.tool_arguments import parse_json
from quantlane.text.parsing.value_parser import ValueParser, convert_arguments, encode_json
from quantlane.text.parsing.value_schema import ValueSchema

_BODY_PLACEHOLDER_PATTERN = re.compile(r"(\$arguments|\$object)")
_NAME_KEYS = ("name", "function")
_ARGUMENTS_KEYS = ("arguments", "parameters", "args")
_PUNCTUATION = (",", ";", "}", "]")  # separators and surplus brackets after a call


def get_call_start_delimiters(call_format: ToolCallFormat) -> list[str]:
    """Return the literals that can start a section of calls."""
    if call_format.is_undelimited:
        return ["{"]
    return get_first_literals(
        [
            call_format.start_delimiter,
            *call_format.alternate_start_delimiters,
            *call_format.call_patterns,
            *call_format.lenient_call_patterns,
        ]
    )


class _CallWriter:
    """Appends one call to `parsed_output`. The call starts with its first fragment."""

    def __init__(self, parsed_output: ParsedOutput, tool_name: str) -> None:
        call_deltas = parsed_output.tool_call_deltas
        call_index = call_deltas[-1].index + 1 if call_deltas else 0
        self._empty_delta = ToolCallDelta(
            call_index, f"call_{secrets.token_hex(12)}", tool_name, ""
        )
        self._parsed_output = parsed_output
        self._fragments: list[str] = []

    def write_fragment(self, fragment: str) -> None:
        if fragment:
            self._fragments.append(fragment)
            call_delta = replace(self._empty_delta, arguments=fragment)
            self._parsed_output.tool_call_deltas.append(call_delta)

    def finish_call(self) -> None:
        arguments = parse_json("".join(self._fragments))
        call = ToolCall(self._empty_delta.id, self._empty_delta.name, arguments)
        self._parsed_output.tool_calls.append(call)


class CallParser:
    """Appends calls to `parsed_output`. A call is complete at the end of its arguments."""

    def __init__(
        self,
        cursor: Cursor,
        call_format: ToolCallFormat,
        tool_schemas: Mapping[str, Json],
        parsed_output: ParsedOutput,
    ) -> None:
        self._cursor = cursor
        self._call_format = call_format
        self._parsed_output = parsed_output
        self._schemas = {
            name: ValueSchema([schema], schema) for name, schema in tool_schemas.items()
        }
        self._matcher = PatternMatcher(cursor, tool_schemas)
        self._section_starts = get_first_literals(
            [call_format.start_delimiter, *call_format.alternate_start_delimiters]
        )
        # The last of `call_patterns` is the most general one.
        patterns = [*reversed(call_format.call_patterns), *call_format.lenient_call_patterns]
        split_patterns = [_BODY_PLACEHOLDER_PATTERN.split(pattern) for pattern in patterns]
        self._headers = [(header, placeholder) for header, placeholder, _ in split_patterns]
        trailers = [trailer for _, _, trailer in split_patterns]
        self._final_delimiters = split_pattern(trailers[0] + call_format.end_delimiter)[-1:]
        self._end_delimiters = list(
            dict.fromkeys(split_pattern(" ".join([*trailers, call_format.end_delimiter])))
        )
        self._end_tags = [
            delimiter for delimiter in self._end_delimiters if delimiter.startswith("<")
        ]
        self._value_parser = ValueParser(cursor, call_format.notation, self._end_tags)
        self._argument_parser: ValueParser | TaggedArgumentParser = self._value_parser
        if call_format.argument_patterns:
            self._argument_parser = TaggedArgumentParser(
                cursor,
                call_format.argument_patterns + call_format.lenient_argument_patterns,
                get_call_start_delimiters(call_format),
                self._end_tags,
            )

    def parse_section(self, allows_multiple_calls: bool) -> ParseCoroutine[bool]:
        """Parse consecutive calls with their delimiters. Return False if there is no valid call."""
        return bool((yield from self._cursor.try_parse(self._parse_section(allows_multiple_calls))))

    def _parse_section(self, allows_multiple_calls: bool) -> ParseCoroutine[bool]:
        matcher = self._matcher
        end_delimiter = self._call_format.end_delimiter
        has_section_start = bool((yield from matcher.match_any(*self._section_starts)))
        if has_section_start:
            yield from matcher.match_any("[")
            if end_delimiter and (yield from matcher.match_any(end_delimiter)):
                return True
        yield from self._parse_call(has_section_start or self._call_format.is_undelimited)
        while allows_multiple_calls or self._final_delimiters:
            if captures := (yield from matcher.match_any(*self._end_delimiters, *_PUNCTUATION)):
                if captures["pattern"] in self._final_delimiters:
                    break
            elif not (
                allows_multiple_calls
                and (yield from self._cursor.try_parse(self._parse_call(True)))
            ):
                break
        while allows_multiple_calls and (yield from matcher.match_any(*self._end_tags)):
            pass
        return True

    def _parse_call(self, is_in_section: bool) -> ParseCoroutine[bool]:
        """Parse one call. A call without a delimiter of its own requires `is_in_section`."""
        for header, placeholder in self._headers:
            if not (is_in_section or get_first_literals([header])):
                continue
            if placeholder == "$object":
                if (yield from self._matcher.match_any(header + " {")):
                    yield from self._parse_call_object()
                    return True
            elif captures := (yield from self._matcher.match_any(header)):
                yield from self._parse_arguments(captures["$name"], self._argument_parser)
                return True
        raise ValueError(f"expected a tool call at offset {self._cursor.offset}")

    def _parse_arguments(
        self, tool_name: str, argument_parser: ValueParser | TaggedArgumentParser
    ) -> ParseCoroutine[None]:
        writer = _CallWriter(self._parsed_output, tool_name)
        yield from argument_parser.parse_arguments(self._schemas[tool_name], writer.write_fragment)
        writer.finish_call()

    def _parse_call_object(self) -> ParseCoroutine[None]:
        """Parse the members of an object with a name and arguments, after its opening brace."""
        tool_name = None
        open_brace_count = 1
        member_texts: dict[str, str] = {}
        while (key := (yield from self._value_parser.read_next_key("}"))) is not None:
            if tool_name and key in _ARGUMENTS_KEYS:
                yield from self._parse_arguments(tool_name, self._value_parser)
                yield from self._cursor.try_parse(self._skip_members(open_brace_count))
                return
            if key == "function" and (yield from self._matcher.match_any("{")):
                open_brace_count += 1  # OpenAI's form nests the name and the arguments
            elif key in _NAME_KEYS and not tool_name:
                tool_name = yield from self._read_tool_name()
            else:
                member_texts[key] = yield from self._read_value_text()
        if not tool_name:
            raise ValueError(f"expected the key 'name' before offset {self._cursor.offset}")
        schema = self._schemas[tool_name]
        writer = _CallWriter(self._parsed_output, tool_name)
        writer.write_fragment(convert_arguments(_get_arguments_text(member_texts, schema), schema))
        writer.finish_call()

    def _read_tool_name(self) -> ParseCoroutine[str]:
        patterns = ('"$name"', "'$name'", '"functions.$name"')
        if not (captures := (yield from self._matcher.match_any(*patterns))):
            raise ValueError(f"expected a declared tool's name at offset {self._cursor.offset}")
        return captures["$name"]

    def _read_value_text(self) -> ParseCoroutine[str]:
        start_offset = self._cursor.offset
        yield from self._value_parser.parse_value(ValueSchema([], {}), len)
        return self._cursor.get_text(start_offset, self._cursor.offset)

    def _skip_members(self, open_brace_count: int) -> ParseCoroutine[None]:
        for _ in range(open_brace_count):
            while (yield from self._value_parser.read_next_key("}")) is not None:
                yield from self._read_value_text()


def _get_arguments_text(member_texts: Mapping[str, str], schema: ValueSchema) -> str:
    """Return the arguments member, or else an object of the members that `schema` declares."""
    for key in _ARGUMENTS_KEYS:
        if key in member_texts:
            return member_texts[key]
    members = (
        f"{encode_json(key)}:{text}"
        for key, text in member_texts.items()
        if key in schema.properties
    )
    return f"{{{','.join(members)}}}"
