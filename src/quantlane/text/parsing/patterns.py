"""Matching of the patterns of `delimiters.py` at a cursor."""

import re
from collections.abc import Collection, Iterable
from functools import lru_cache

from quantlane.text.parsing.cursor import Cursor, ParseCoroutine
from quantlane.text.parsing.delimiters import HEADER_DELIMITERS, PLACEHOLDER_PATTERN

type Captures = dict[str, str]  # placeholder -> text, and "pattern" -> the pattern that matched

MAX_LABEL_LENGTH = 256  # characters in an unquoted key or a message header
_SKIPPED_CHARACTER_PATTERNS = {"$number": r"\d", "$word": r"\w"}


@lru_cache(1024)
def split_pattern(pattern: str) -> tuple[str, ...]:
    """Return the literals and placeholders of `pattern`. Whitespace may precede each of them."""
    return tuple(
        element
        for segment in PLACEHOLDER_PATTERN.split(pattern)
        for element in re.findall(r"<?[^\s<>]*>?", segment)
        if element
    )


def get_first_literals(patterns: Iterable[str]) -> list[str]:
    """Return the distinct literals that `patterns` start with."""
    first_elements = (element for pattern in patterns for element in split_pattern(pattern)[:1])
    return [element for element in dict.fromkeys(first_elements) if not element.startswith("$")]


class PatternMatcher:
    """Matches patterns that contain no arguments or values. `$name` matches one of `tool_names`."""

    def __init__(self, cursor: Cursor, tool_names: Collection[str] = ()) -> None:
        self._cursor = cursor
        self._tool_names = sorted(tool_names, key=len, reverse=True)

    def match_any(self, *patterns: str) -> ParseCoroutine[Captures | None]:
        """Advance past the first of `patterns` that matches. Return None if none matches."""
        cursor = self._cursor
        if not patterns:
            return None
        character = yield from cursor.look_ahead(cursor.peek_after_whitespace())
        for pattern in patterns:
            can_match = split_pattern(pattern)[0][0] in (character, "$")
            if can_match and (
                captures := (yield from cursor.try_parse(self._match_pattern(pattern)))
            ):
                return captures
        return None

    def peek_any(self, *patterns: str) -> ParseCoroutine[Captures | None]:
        """Return the result of `match_any` without advancing."""
        return self._cursor.look_ahead(self.match_any(*patterns))

    def _match_pattern(self, pattern: str) -> ParseCoroutine[Captures]:
        cursor = self._cursor
        elements = split_pattern(pattern)
        captures = {"pattern": pattern}
        for element_index, element in enumerate(elements):
            yield from cursor.skip_while(r"\s")
            match element:
                case "$name":
                    captures[element] = yield from self._read_tool_name()
                case "$key" | "$any":
                    delimiter = elements[element_index + 1]
                    captures[element] = yield from cursor.read_until(delimiter, MAX_LABEL_LENGTH)
                case "$number" | "$word":
                    yield from cursor.skip_while(_SKIPPED_CHARACTER_PATTERNS[element])
                case "$header":
                    yield from cursor.read_while("[^<]", MAX_LABEL_LENGTH)
                    if not (yield from self.peek_any(*HEADER_DELIMITERS)):
                        raise ValueError(f"expected a header delimiter at offset {cursor.offset}")
                case "$end":
                    if (yield from cursor.peek()):
                        raise ValueError(f"expected the end of input at offset {cursor.offset}")
                case _:
                    yield from cursor.expect_literal(element)
        return captures

    def _read_tool_name(self) -> ParseCoroutine[str]:
        cursor = self._cursor
        for tool_name in self._tool_names:
            if (yield from cursor.skip_literal(tool_name)):
                if not re.match(r"[\w.-]", (yield from cursor.peek())):
                    return tool_name
                break
        raise ValueError(f"expected the name of a declared tool at offset {cursor.offset}")
