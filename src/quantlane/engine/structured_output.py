"""Structured output: llguidance computes the tokens that a grammar allows next."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, Protocol

import numpy as np

from quantlane.errors import FormatError, GrammarError
from quantlane.lang import ceil_div
from quantlane.process import lazy_import
from quantlane.text import Tokenizer
from quantlane.text.tokenizer.special_tokens import build_alternation_pattern

_TAG_PATTERN = re.compile(rb"<[^<>\s]+>|\[[A-Z_/]+\]")
_CACHED_GRAMMAR_COUNT = 8  # an agent sends the same tools in every request
_MIN_ROW_ITEMS = 2000  # llguidance's default limit on the Earley items at one position
_MAX_ROW_ITEMS = 1 << 15


class MaskProvider(Protocol):
    def compute_masks(
        self, output_tokens: Sequence[int], draft_tokens: Sequence[int]
    ) -> np.ndarray: ...


class GrammarMatcher:
    """The state of one request's grammar."""

    def __init__(self, matcher: Any, vocabulary_size: int) -> None:
        self._matcher = matcher
        self._mask_word_count = ceil_div(vocabulary_size, 32)
        # None during an update, so that a child forked at that moment resets the matcher.
        self._consumed_token_count: int | None = 0

    def compute_masks(
        self, output_tokens: Sequence[int], draft_tokens: Sequence[int]
    ) -> np.ndarray:
        """Return bit masks of the tokens allowed after the output, and after each draft token."""
        matcher = self._matcher
        masks = np.full((1 + len(draft_tokens), self._mask_word_count), -1, np.int32)
        consumed_count = self._consumed_token_count
        self._consumed_token_count = None
        if consumed_count is None:
            matcher.reset()
        matcher.consume_tokens(list(output_tokens[consumed_count:]))
        valid_draft_count = matcher.validate_tokens(list(draft_tokens)) if draft_tokens else 0
        for mask_index, mask in enumerate(masks[: valid_draft_count + 1]):
            if mask_index:
                matcher.consume_token(draft_tokens[mask_index - 1])
            matcher.unsafe_compute_mask_ptr(mask.ctypes.data, mask.nbytes)
        if valid_draft_count:
            matcher.rollback(valid_draft_count)
        raise_matcher_error(matcher)
        self._consumed_token_count = len(output_tokens)
        return masks


class GrammarCompiler:
    """Compiles grammars for one vocabulary, which llguidance indexes once.

    llguidance's `TokenizerWrapper` reads this object's public attributes, and calls it.
    """

    bos_token_id = None
    _llguidance_tokenizer: Any = None  # still None when `LLTokenizer` first calls `__call__`

    def __init__(self, tokenizer: Tokenizer, vocabulary_size: int) -> None:
        if not tokenizer.end_ids:
            raise FormatError(
                "structured output requires an end token: tokenizer.ggml.eos_token_id is not set"
            )
        self._tokenizer = tokenizer
        self._llguidance = lazy_import("llguidance")
        self._named_token_ids = set(tokenizer.special_token_ids.values())
        self.eos_token_id = min(tokenizer.end_ids)
        self.tokens = list[bytes]()
        self.special_token_ids = list[int]()
        for token_id in range(vocabulary_size):
            is_padding = token_id >= tokenizer.vocabulary_size
            token_bytes = b"" if is_padding else tokenizer.token_bytes(token_id, special=True)
            # Grammars refer to tags by name, and text never matches them.
            is_tag = token_id in self._named_token_ids and _TAG_PATTERN.fullmatch(token_bytes)
            has_text = bool(token_bytes and tokenizer.token_bytes(token_id))
            if is_tag or token_id in tokenizer.end_ids or not has_text:
                self.special_token_ids.append(token_id)
            self.tokens.append(token_bytes or b"<unused %d>" % token_id)
        self._llguidance_tokenizer = self._llguidance.LLTokenizer(
            self._llguidance.TokenizerWrapper(self), eos_token=sorted(tokenizer.end_ids)
        )
        self._get_cached_matcher = lru_cache(_CACHED_GRAMMAR_COUNT)(
            partial(_compile_matcher, self._llguidance_tokenizer)
        )

    def __call__(self, text: bytes) -> list[int]:
        """Tokenize text that a grammar forces."""
        decoded_text = text.decode()
        token_ids = self._tokenizer.encode_continuation(decoded_text)
        is_round_trip = b"".join(self.tokens[token_id] for token_id in token_ids) == text
        is_plain_text = is_round_trip and self._named_token_ids.isdisjoint(token_ids)
        if is_plain_text or self._llguidance_tokenizer is None:
            return token_ids
        return list(self._llguidance_tokenizer.greedy_tokenize(decoded_text))

    def compile_grammar(self, grammar: str) -> GrammarMatcher:
        matcher = _compile_matcher(self._llguidance_tokenizer, grammar)
        return GrammarMatcher(matcher, len(self.tokens))

    def get_initial_matcher(self, grammar: str) -> Any:
        """Return a cached llguidance matcher in its initial state, which callers must copy."""
        if probe_matcher(self._get_cached_matcher(grammar)).is_error():
            self._get_cached_matcher.cache_clear()
        return self._get_cached_matcher(grammar)

    def tokenize_bytes(self, text: bytes, special_token_ids: Mapping[str, int]) -> list[int]:
        """Tokenize `text` for a grammar that matches `special_token_ids` by id."""
        token_ids = []
        for segment in re.split(f"({build_alternation_pattern(special_token_ids)})".encode(), text):
            if (name := segment.decode(errors="replace")) in special_token_ids:
                token_ids.append(special_token_ids[name])
            else:
                token_ids += self._llguidance_tokenizer.greedy_tokenize(name)
        return token_ids


def _compile_matcher(llguidance_tokenizer: Any, grammar: str) -> Any:
    llguidance = lazy_import("llguidance")
    # A long grammar has many alternatives without being ambiguous, so the limits scale with it.
    row_item_count = min(max(len(grammar) // 2, _MIN_ROW_ITEMS), _MAX_ROW_ITEMS)
    limits = llguidance.LLParserLimits(
        max_items_in_row=row_item_count,
        step_max_items=25 * row_item_count,
        step_lexer_fuel=100 * row_item_count,
        verbose_errors=False,
    )
    matcher = llguidance.LLMatcher(llguidance_tokenizer, grammar, log_level=0, limits=limits)
    matcher.compute_bitmask()
    if matcher.is_error():
        raise ValueError(f"the constraint cannot be enforced: {_format_error(matcher.get_error())}")
    return matcher


def validate_grammar(grammar: str) -> None:
    """Raise `ValueError` if `grammar` does not compile."""
    if message := lazy_import("llguidance").LLMatcher.validate_grammar(grammar):
        raise ValueError(f"the constraint cannot be enforced: {_format_error(message)}")


def probe_matcher(initial_matcher: Any) -> Any:
    """Return a copy, advanced by one token, that is in the error state if the lexer has failed.

    Copies share their lexer, so one copy that exceeds the lexer's limits fails all others.
    """
    matcher = initial_matcher.deep_copy()
    mask = int.from_bytes(matcher.compute_bitmask(), "little")
    matcher.consume_token(max(mask.bit_length() - 1, 0))
    matcher.compute_bitmask()
    return matcher


def raise_matcher_error(matcher: Any) -> None:
    """Raise `GrammarError` if llguidance's `matcher` has failed."""
    if matcher.is_error():
        message = _format_error(matcher.get_error())
        raise GrammarError(f"the grammar failed during generation: {message}")


def _format_error(message: str) -> str:
    """Return llguidance's message without its excerpt of the grammar, which may be generated."""
    message = re.sub(r"(?m)^at \d+\(\d+\): |^ *\d* \| .*|^ *\^+ *$", "", message)
    return " ".join(message.split())[:500]
