"""Incremental parsing of model output into content, reasoning and tool calls."""

from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from quantlane.text.chat.messages import Json
from quantlane.text.parsing.call_parser import CallParser, get_call_start_delimiters
from quantlane.text.parsing.cursor import Cursor, ParseCoroutine, TextSink
from quantlane.text.parsing.delimiters import ReasoningFormat, ToolCallFormat
from quantlane.text.parsing.parsed_output import ParsedOutput
from quantlane.text.parsing.patterns import PatternMatcher, get_first_literals
from quantlane.text.stream import TextStream
from quantlane.text.tokenizer.tokenizer import Tokenizer

# A malformed call is searched again for calls that start inside it. To keep parsing linear, the
# search is skipped while the total backtracking exceeds this multiple of the text length.
_MAX_BACKTRACK_RATIO = 4


@dataclass(frozen=True)
class OutputFormat:
    """The reasoning format, tool call format and tools that apply to one response."""

    reasoning_format: ReasoningFormat | None
    call_format: ToolCallFormat
    tool_schemas: Mapping[str, Json]  # tool name -> JSON schema of its arguments
    prompt_suffix: str = ""
    parallel_tool_calls: bool = True

    @property
    def starts_in_reasoning(self) -> bool:
        """Whether the prompt ends with the reasoning start delimiter."""
        return bool(
            self.reasoning_format
            and self.prompt_suffix.rstrip().endswith(self.reasoning_format.start_delimiter)
        )

    @property
    def delimiter_patterns(self) -> list[str]:
        reasoning_format = self.reasoning_format
        call_format = self.call_format
        patterns = []
        if reasoning_format:
            patterns += [reasoning_format.start_delimiter, reasoning_format.end_delimiter]
            patterns += reasoning_format.ignored_patterns
        if self.tool_schemas:
            patterns += (
                call_format.start_delimiter,
                *call_format.alternate_start_delimiters,
                *call_format.call_patterns,
                *call_format.lenient_call_patterns,
                *call_format.argument_patterns,
                call_format.end_delimiter,
            )
            patterns += [call_format.notation.raw_quote] if call_format.notation else []
        return patterns

    @property
    def ignored_patterns(self) -> tuple[str, ...]:
        return self.reasoning_format.ignored_patterns if self.reasoning_format else ()

    @property
    def start_delimiters(self) -> list[str]:
        """The literals at which content may end."""
        start_patterns = list(self.ignored_patterns)
        if reasoning_format := self.reasoning_format:
            start_patterns += [reasoning_format.start_delimiter, reasoning_format.end_delimiter]
        return get_first_literals(start_patterns) + self.call_start_delimiters

    @property
    def call_start_delimiters(self) -> list[str]:
        return get_call_start_delimiters(self.call_format) if self.tool_schemas else []


class OutputParser:
    """Fills `parsed_output` from text that includes the delimiters.

    A malformed tool call, or a call of an unknown tool, is treated as content. Whitespace is
    stripped only around reasoning and tool calls.
    """

    def __init__(self, output_format: OutputFormat) -> None:
        self.parsed_output = ParsedOutput()
        self.is_finished = False
        self.is_in_reasoning = output_format.starts_in_reasoning
        self._output_format = output_format
        self._cursor = Cursor()
        self._start_delimiters = output_format.start_delimiters
        self._matcher = PatternMatcher(self._cursor)
        self._call_parser = self._build_call_parser(self.parsed_output)
        self._draft_call_parser = self._build_call_parser(ParsedOutput())  # for look-ahead
        self._is_in_call_section = False
        self._is_truncated = False
        self._pending_whitespace: list[str] = []  # buffered until the following text is parsed
        self._is_after_delimiter = False
        self._coroutine = self._parse_output()

    def push(self, text: str) -> None:
        self._cursor.append_text(text)
        next(self._coroutine, None)

    def finish(self, is_truncated: bool = False) -> None:
        """End the input. If a token limit truncated it, an incomplete call is not content."""
        is_undelimited = self._output_format.call_format.is_undelimited
        has_call_started = not is_undelimited or self.parsed_output.tool_call_deltas
        if is_truncated and self._is_in_call_section and has_call_started:
            return
        self._is_truncated = is_truncated
        self._cursor.is_input_complete = True
        self.push("")

    def _build_call_parser(self, parsed_output: ParsedOutput) -> CallParser:
        output_format = self._output_format
        return CallParser(
            self._cursor, output_format.call_format, output_format.tool_schemas, parsed_output
        )

    def _parse_output(self) -> ParseCoroutine[None]:
        output_format = self._output_format
        cursor = self._cursor
        reasoning_format = output_format.reasoning_format
        if reasoning_format and output_format.starts_in_reasoning:
            yield from self._parse_reasoning(reasoning_format)
        while not self.is_finished and (
            yield from cursor.copy_until(self._start_delimiters, self._append_content)
        ):
            if (yield from self._parse_delimited_section()):
                if not self.parsed_output.content:
                    self._pending_whitespace.clear()
                self._is_after_delimiter = True
                self._copy_unparsed_text(0, self._append_content)
            else:
                self._copy_unparsed_text(1, self._append_content)
        if self._pending_whitespace and not self.parsed_output.tool_calls:
            self.parsed_output.content.append("".join(self._pending_whitespace))

    def _copy_unparsed_text(
        self, min_length: int, sink: TextSink, stop_delimiter: str = ""
    ) -> None:
        """Copy `min_length` characters or, past the backtracking limit, all rejected text."""
        cursor = self._cursor
        end_offset = cursor.offset + min_length
        is_over_limit = cursor.backtracked_length > _MAX_BACKTRACK_RATIO * cursor.max_failure_offset
        if is_over_limit and not self.is_finished:
            end_offset = max(end_offset, cursor.max_failure_offset)
        text = cursor.get_text(cursor.offset, end_offset)
        text = text.partition(stop_delimiter)[0] if stop_delimiter else text
        cursor.offset += len(text)
        sink(text)

    def _append_content(self, text: str) -> None:
        if self._is_after_delimiter:
            text = text.lstrip("\n")
            self._is_after_delimiter = not text
        output_format = self._output_format
        if output_format.tool_schemas or (
            output_format.reasoning_format and not self.parsed_output.content and not text.strip()
        ):
            text = _buffer_trailing_whitespace(text, self._pending_whitespace)
        else:
            text = "".join(self._pending_whitespace) + text
            self._pending_whitespace.clear()
        self.parsed_output.content += filter(None, [text])

    def _parse_delimited_section(self) -> ParseCoroutine[bool]:
        """Parse tool calls, reasoning or an ignored pattern. Return False if none matches."""
        output_format = self._output_format
        is_output_start = not self.parsed_output.content
        can_call_tool = output_format.tool_schemas and (
            is_output_start or not output_format.call_format.is_undelimited
        )
        if can_call_tool and (yield from self._parse_tool_calls()):
            return True
        reasoning_format = output_format.reasoning_format
        if not (reasoning_format and (is_output_start or reasoning_format.ignored_patterns)):
            return False
        start_patterns = reasoning_format.start_delimiter, *reasoning_format.lenient_start_patterns
        if (yield from self._matcher.match_any(*start_patterns)):
            yield from self._parse_reasoning(reasoning_format)
            return True
        ignored_patterns = *reasoning_format.ignored_patterns, reasoning_format.end_delimiter
        return bool((yield from self._matcher.match_any(*ignored_patterns)))

    def _parse_tool_calls(self) -> ParseCoroutine[bool]:
        allows_multiple_calls = self._output_format.parallel_tool_calls
        self._is_in_call_section = True
        has_section = yield from self._call_parser.parse_section(allows_multiple_calls)
        self._is_in_call_section = False
        self.is_finished = bool(self.parsed_output.tool_calls) and not allows_multiple_calls
        return has_section

    def _parse_reasoning(self, reasoning_format: ReasoningFormat) -> ParseCoroutine[None]:
        reasoning_chunks = self.parsed_output.reasoning
        pending_whitespace = ["\n"] if reasoning_chunks else []

        def append_reasoning(text: str) -> None:
            text = _buffer_trailing_whitespace(text, pending_whitespace)
            reasoning_chunks.extend(filter(None, [text]))

        cursor = self._cursor
        output_format = self._output_format
        end_delimiters = [reasoning_format.end_delimiter, *reasoning_format.implicit_end_delimiters]
        is_undelimited = output_format.call_format.is_undelimited
        delimiters = end_delimiters + (
            [] if is_undelimited else output_format.call_start_delimiters
        )
        self.is_in_reasoning = True
        yield from cursor.skip_while(r"\s")
        while delimiter := (yield from cursor.copy_until(delimiters, append_reasoning)):
            if delimiter in end_delimiters or (
                yield from cursor.look_ahead(
                    cursor.try_parse(self._expect_final_calls(end_delimiters[0]))
                )
            ):
                break
            self._copy_unparsed_text(1, append_reasoning, reasoning_format.end_delimiter)
        if delimiter == reasoning_format.end_delimiter:
            cursor.offset += len(delimiter)
        self.is_in_reasoning = False
        self._is_after_delimiter = True

    def _expect_final_calls(self, end_delimiter: str) -> ParseCoroutine[bool]:
        """Match calls that end the output inside reasoning. Any other call there is a draft."""
        cursor = self._cursor
        start_offset = cursor.offset
        while (yield from self._draft_call_parser.parse_section(allows_multiple_calls=True)):
            if (yield from self._matcher.match_any("$end")):
                is_closed = end_delimiter in cursor.get_text(start_offset, cursor.offset)
                if not (is_closed or self._is_truncated):
                    return True
        raise ValueError(f"expected tool calls from offset {start_offset} to the end of the input")


def _buffer_trailing_whitespace(text: str, pending_whitespace: list[str]) -> str:
    """Return the text to emit, and move the trailing whitespace to `pending_whitespace`."""
    emitted_text = text.rstrip()
    trailing_whitespace = text[len(emitted_text) :]
    if emitted_text:
        emitted_text = "".join(pending_whitespace) + emitted_text
        pending_whitespace.clear()
    pending_whitespace += filter(None, [trailing_whitespace])
    return emitted_text


class ParsingTextStream(TextStream):
    """A `TextStream` that also parses its output, including delimiters that are control tokens."""

    def __init__(
        self, tokenizer: Tokenizer, stop: str | Iterable[str] | None, output_format: OutputFormat
    ) -> None:
        super().__init__(tokenizer, stop)
        control_token_ids = tokenizer.control_tokens.token_to_id
        delimiter_names = tokenizer.control_tokens.find_token_names(
            "\0".join(output_format.delimiter_patterns)
        )
        self._delimiters_by_token_id = {
            control_token_ids[name]: name
            for name in delimiter_names
            if not tokenizer.token_bytes(control_token_ids[name])
        }
        if output_format.tool_schemas or output_format.ignored_patterns:
            self.is_expensive = True  # one token can complete a call or cause backtracking
        self._parser = OutputParser(output_format)
        self.parsed_output = self._parser.parsed_output
        self._forwarded_length = 0  # characters passed to the parser
        # (offset, delimiter) pairs, queued until the text before the offset is emitted.
        self._pending_delimiters: deque[tuple[int, str]] = deque()

    def push(self, token_id: int) -> str:
        was_in_reasoning = self._parser.is_in_reasoning
        text = super().push(token_id)
        if token_id in self._delimiters_by_token_id and not self.is_stopped:
            buffered_text = self._buffered_text.translate(self._sentinel_removal_table)
            offset = self._forwarded_length + len(text) + len(buffered_text)
            self._pending_delimiters.append((offset, self._delimiters_by_token_id[token_id]))
        self._feed_parser(text)
        self.reasoning_token_count += was_in_reasoning or self._parser.is_in_reasoning
        if self._parser.is_finished:
            self.is_stopped = True
        return text

    def finish(self) -> str:
        text = super().finish()
        self._feed_parser(text)
        self._parser.finish(self.is_truncated)
        return text

    def _feed_parser(self, text: str) -> None:
        while self._pending_delimiters:
            delimiter_offset = self._pending_delimiters[0][0] - self._forwarded_length
            if delimiter_offset > len(text):
                break
            self._parser.push(text[:delimiter_offset] + self._pending_delimiters.popleft()[1])
            text = text[delimiter_offset:]
            self._forwarded_length += delimiter_offset
        self._parser.push(text)
        self._forwarded_length += len(text)
