"""A cursor for incremental parsing of streamed text.

Each parsing method is a generator that yields until enough input is available. A parser built on it
is written like a non-streaming parser, resumes without restarting, and produces the same result for
any chunking of the input.
"""

import io
import re
from collections.abc import Callable, Collection, Generator
from functools import lru_cache
from typing import cast

from quantlane.text.tokenizer.special_tokens import build_alternation_pattern

type ParseCoroutine[T] = Generator[None, None, T]
type TextSink = Callable[[str], object]

_SEARCH_WINDOW_LENGTH = 64  # characters, in addition to the length of the longest delimiter
_FREE_BACKTRACK_LENGTH = 64  # characters per failure that are not counted: their cost is constant


class Cursor:
    """An offset into a growing text. Methods raise `ValueError` if the input does not match."""

    def __init__(self) -> None:
        self.offset = 0
        self.is_input_complete = False
        self.backtracked_length = 0  # characters counted for all failed `try_parse` calls
        self.max_failure_offset = 0
        self._buffer = io.StringIO(newline="")  # appending to a `str` would copy it
        self._text_length = 0

    @classmethod
    def from_text(cls, text: str) -> "Cursor":
        """Return a cursor whose complete input is `text`."""
        cursor = cls()
        cursor.append_text(text)
        cursor.is_input_complete = True
        return cursor

    def append_text(self, text: str) -> None:
        self._buffer.seek(self._text_length)
        self._text_length += self._buffer.write(text)

    def get_text(self, start_offset: int, end_offset: int) -> str:
        self._buffer.seek(start_offset)
        return self._buffer.read(end_offset - start_offset)

    def try_parse[T](self, coroutine: ParseCoroutine[T]) -> ParseCoroutine[T | None]:
        """Run `coroutine`. On `ValueError`, restore the offset and return None."""
        start_offset = self.offset
        try:
            return (yield from coroutine)
        except ValueError:
            self.backtracked_length += max(0, self.offset - start_offset - _FREE_BACKTRACK_LENGTH)
            self.max_failure_offset = max(self.max_failure_offset, self.offset)
            self.offset = start_offset
            return None

    def look_ahead[T](self, coroutine: ParseCoroutine[T]) -> ParseCoroutine[T]:
        """Run `coroutine`, then restore the offset."""
        start_offset = self.offset
        result = yield from coroutine
        self.offset = start_offset
        return result

    def peek(self) -> ParseCoroutine[str]:
        """Return the next character, or "" at the end of the input."""
        while self.offset == self._text_length and not self.is_input_complete:
            yield
        return self.get_text(self.offset, self.offset + 1)

    def peek_after_whitespace(self) -> ParseCoroutine[str]:
        """Advance past whitespace, and return the next character."""
        yield from self.skip_while(r"\s")
        return (yield from self.peek())

    def has_prefix(self, literal: str) -> ParseCoroutine[bool]:
        while (available_text := self.get_text(self.offset, self.offset + len(literal))) != literal:
            if self.is_input_complete or not literal.startswith(available_text):
                return False
            yield
        return True

    def skip_literal(self, literal: str) -> ParseCoroutine[bool]:
        """Advance past `literal` if it is next, and return whether it was."""
        has_literal = yield from self.has_prefix(literal)
        self.offset += len(literal) if has_literal else 0
        return has_literal

    def expect_literal(self, literal: str) -> ParseCoroutine[None]:
        if not (yield from self.skip_literal(literal)):
            raise ValueError(f"expected {literal!r} at offset {self.offset}")

    def skip_while(self, character_pattern: str) -> ParseCoroutine[None]:
        """Advance past all characters that match the regular expression `character_pattern`."""
        while re.match(character_pattern, (yield from self.peek())):
            self.offset += 1

    def copy_until(self, delimiters: Collection[str], sink: TextSink) -> ParseCoroutine[str]:
        """Pass text to `sink` up to the next delimiter. Return the delimiter, or "" at the end."""
        pattern, partial_pattern, window_length = _compile_search(tuple(delimiters))
        while True:
            window = self.get_text(self.offset, self.offset + window_length)
            has_more_text = self.offset + len(window) < self._text_length
            is_final_window = self.is_input_complete and not has_more_text
            match = pattern.search(window)
            partial_match = None if is_final_window else partial_pattern.search(window)
            unambiguous_length = partial_match.start() if partial_match else len(window)
            copy_length = min(match.start(), unambiguous_length) if match else unambiguous_length
            self.offset += copy_length
            sink(window[:copy_length])
            if match and match.start() < unambiguous_length:
                return match[0]
            if is_final_window:
                return ""
            if not has_more_text:
                yield

    def read_while(self, character_pattern: str, max_length: int) -> ParseCoroutine[str]:
        """Read at most `max_length` characters that match `character_pattern`."""
        start_offset = self.offset
        end_offset = start_offset + max_length
        while self.offset < end_offset and re.match(character_pattern, (yield from self.peek())):
            self.offset += 1
        return self.get_text(start_offset, self.offset)

    def read_until(self, delimiter: str, max_length: int) -> ParseCoroutine[str]:
        """Read at most `max_length` characters, up to `delimiter`."""
        start_offset = self.offset
        while not (yield from self.has_prefix(delimiter)):
            if self.offset - start_offset == max_length or not (yield from self.peek()):
                raise ValueError(f"expected {delimiter!r} after offset {start_offset}")
            self.offset += 1
        return self.get_text(start_offset, self.offset)


def run_to_completion[T](coroutine: ParseCoroutine[T]) -> T:
    """Return the result of `coroutine`, whose cursor must have its complete input."""
    try:
        next(coroutine)
    except StopIteration as stop:
        return cast(T, stop.value)
    raise RuntimeError("the coroutine requested more input from a complete cursor")


@lru_cache
def _compile_search(delimiters: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str], int]:
    """Return patterns for a delimiter and for a trailing delimiter prefix, and a window length."""
    delimiter_prefixes = {
        delimiter[:prefix_length]
        for delimiter in delimiters
        for prefix_length in range(1, len(delimiter))
    }
    return (
        re.compile(build_alternation_pattern(delimiters)),
        re.compile(rf"(?:{build_alternation_pattern(delimiter_prefixes)})\Z"),
        _SEARCH_WINDOW_LENGTH + max(map(len, delimiters), default=0),
    )
