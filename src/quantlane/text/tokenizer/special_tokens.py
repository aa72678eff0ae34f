"""Matching of special tokens by their full text, before any merging."""

import re
from collections.abc import Iterable, Iterator, Mapping

from quantlane.text.tokenizer.normalizers import WHITESPACE

_WORD_CHARACTER_PATTERN = re.compile(r"\w")


def build_alternation_pattern(literals: Iterable[str]) -> str:
    """Return a regular expression for the leftmost, longest match among `literals`."""
    return "|".join(map(re.escape, sorted(literals, key=len, reverse=True))) or "(?!)"


class SpecialTokenMatcher:
    """Finds special tokens in text.

    `token_flags` maps "lstrip", "rstrip" and "single_word" to the ids of the tokens with that flag.
    """

    def __init__(self, token_to_id: Mapping[str, int], token_flags: Mapping[str, set[int]]) -> None:
        self.token_to_id = token_to_id
        self._token_flags = token_flags
        # Vocabularies can reserve thousands of special tokens. Grouping them by prefix excludes
        # most of them with one substring search.
        self._names_by_prefix: dict[str, list[str]] = {}
        for name in filter(None, token_to_id):
            self._names_by_prefix.setdefault(name[:4], []).append(name)

    def find_token_names(self, text: str) -> list[str]:
        candidate_groups = (
            names for prefix, names in self._names_by_prefix.items() if prefix in text
        )
        return [name for names in candidate_groups for name in names if name in text]

    def iter_matches(self, text: str) -> Iterator[re.Match[str]]:
        return re.finditer(build_alternation_pattern(self.find_token_names(text)), text)

    def split_text(self, text: str) -> list[str | int]:
        """Split `text` into special token ids and the possibly empty strings between them."""
        segments: list[str | int] = []
        offset = 0
        for match in self.iter_matches(text):
            token_id = self.token_to_id[match[0]]
            start, end = match.span()
            adjacent_characters = text[max(start - 1, 0) : start] + text[end : end + 1]
            is_single_word = token_id in self._token_flags["single_word"]
            if is_single_word and _WORD_CHARACTER_PATTERN.search(adjacent_characters):
                continue
            preceding_text = text[offset:start]
            if token_id in self._token_flags["lstrip"]:
                preceding_text = preceding_text.rstrip(WHITESPACE)
            segments += preceding_text, token_id
            offset = end
            if token_id in self._token_flags["rstrip"]:
                while offset < len(text) and text[offset] in WHITESPACE:
                    offset += 1
        return [*segments, text[offset:]]
