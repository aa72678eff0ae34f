"""Inputs of embedding models and rerankers: a text or a text pair with its special tokens."""

import re
from typing import NamedTuple

from quantlane.errors import ContextFullError
from quantlane.text.tokenizer.tokenizer import Tokenizer

_TRUNCATION_MARGIN_TOKENS = 128  # exceeds the number of tokens that truncating a text can change
_PLACEHOLDER_PATTERN = re.compile(r"\{(query|document)\}")


class PoolingInput(NamedTuple):
    token_ids: list[int]
    first_segment_length: int  # later tokens have token type id 1


class PoolingInputBuilder:
    """Builds model inputs. More than `context_length` tokens raise unless `truncate` is set."""

    def __init__(
        self, context_length: int, truncate: bool, parse_special: bool, prompt: str, error_hint: str
    ) -> None:
        self._context_length = context_length
        self._truncate = truncate
        self._parse_special = parse_special
        self._prompt = prompt
        self._error_hint = error_hint

    def build_from_ids(self, token_ids: list[int], suffix_ids: list[int]) -> PoolingInput:
        if len(token_ids) > self._context_length:
            if token_ids[len(token_ids) - len(suffix_ids) :] != suffix_ids:
                suffix_ids = []
            token_budget = self._get_token_budget(len(token_ids), len(suffix_ids))
            token_ids = token_ids[:token_budget] + suffix_ids
        return PoolingInput(token_ids, len(token_ids))

    def build_from_text(self, tokenizer: Tokenizer, text: str) -> PoolingInput:
        token_ids = self.encode_with_prompt(tokenizer, text)
        return self.build_from_ids(
            tokenizer.prefix_ids + token_ids + tokenizer.suffix_ids, tokenizer.suffix_ids
        )

    def build_from_pair(
        self, tokenizer: Tokenizer, first_ids: list[int], second_ids: list[int]
    ) -> PoolingInput:
        """Build an input from a pair, truncating the longer text first, as transformers does."""
        special_token_count = len(
            tokenizer.prefix_ids + tokenizer.separator_ids + tokenizer.suffix_ids
        )
        token_budget = self._get_token_budget(
            special_token_count + len(first_ids) + len(second_ids), special_token_count
        )
        half_budget = (token_budget + (len(first_ids) > len(second_ids))) // 2
        first_ids = first_ids[: max(half_budget, token_budget - len(second_ids))]
        first_segment_ids = tokenizer.prefix_ids + first_ids + tokenizer.separator_ids
        second_ids = second_ids[: token_budget - len(first_ids)]
        token_ids = first_segment_ids + second_ids + tokenizer.suffix_ids
        first_segment_length = len(first_segment_ids if tokenizer.has_token_type_ids else token_ids)
        return PoolingInput(token_ids, first_segment_length)

    def build_from_template(
        self, tokenizer: Tokenizer, template: str, **texts: str
    ) -> PoolingInput:
        """Fill in `template`, truncating only the segment that contains the document."""
        segment_ids = []
        document_index = 0
        for segment in tokenizer.control_tokens.split_text(template):
            if isinstance(segment, int):
                segment_ids.append([segment])
                continue
            document_index = len(segment_ids) if "{document}" in segment else document_index
            text = _PLACEHOLDER_PATTERN.sub(lambda match: texts[match[1]], segment)
            segment_ids.append(self.encode_bounded(tokenizer, text))
        token_count = sum(map(len, segment_ids))
        document_ids = segment_ids[document_index]
        token_budget = self._get_token_budget(token_count, token_count - len(document_ids))
        segment_ids[document_index] = document_ids[:token_budget]
        token_ids = [token_id for segment in segment_ids for token_id in segment]
        return PoolingInput(token_ids, len(token_ids))

    def encode_with_prompt(self, tokenizer: Tokenizer, text: str) -> list[int]:
        """Tokenize `prompt + text`. Special tokens in the prompt are always parsed."""
        token_ids: list[int] = []
        pending_text = ""
        for segment in tokenizer.control_tokens.split_text(self._prompt):
            if isinstance(segment, int):
                token_ids += [*self.encode_bounded(tokenizer, pending_text), segment]
                pending_text = ""
            else:
                pending_text += segment
        return token_ids + self.encode_bounded(tokenizer, pending_text + text)

    def encode_bounded(self, tokenizer: Tokenizer, text: str) -> list[int]:
        """Tokenize `text`, or only a prefix of it that is long enough to fill the context."""
        token_limit = self._context_length + _TRUNCATION_MARGIN_TOKENS
        character_limit = 16 * token_limit
        while True:
            token_ids = tokenizer.encode(text[:character_limit], False, self._parse_special)
            if character_limit >= len(text) or len(token_ids) > token_limit:
                return token_ids
            character_limit *= 2

    def _get_token_budget(self, token_count: int, reserved_token_count: int) -> int:
        """Return the number of unreserved context tokens, or raise if the input cannot fit."""
        if token_count > self._context_length and (
            not self._truncate or reserved_token_count >= self._context_length
        ):
            hint = "shorten it" if self._truncate else "pass truncate=True, or shorten it"
            raise ContextFullError(
                f"the input exceeds the context of {self._context_length} tokens; "
                f"{hint}{self._error_hint}"
            )
        return self._context_length - reserved_token_count
