"""Reasoning budgets: token masks that force the end delimiter of a reasoning block."""

import codecs
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from quantlane.engine.kv_cache.page_pool import get_common_prefix_length
from quantlane.engine.spec_decode.policy import MAX_DRAFT_LENGTH
from quantlane.lang import ceil_div
from quantlane.text import Tokenizer
from quantlane.text.parsing.output_parser import OutputFormat

_MAX_CONTINUATION_BYTES = 3  # of one UTF-8 character
_SUFFIX_BYTES = 128  # longer than any delimiter


class _State(NamedTuple):
    """The state after `output_token_count` tokens. Immutable, so a draft needs no rollback."""

    is_in_reasoning: bool
    output_token_count: int = 0
    reasoning_token_count: int = 0  # over all blocks, without start delimiters
    suffix: bytes = b""  # the last bytes of the output after the last delimiter
    has_closed_block: bool = False
    is_finished: bool = False  # content has started, and no reasoning can follow it


class ReasoningLimiter:
    """Ends the reasoning of one request after `budget` tokens.

    Delimiters are matched as bytes, because the model can generate them in any tokenization.
    """

    def __init__(
        self, budget: int, output_format: OutputFormat, tokenizer: Tokenizer, vocabulary_size: int
    ) -> None:
        reasoning_format = output_format.reasoning_format
        assert reasoning_format is not None
        self._budget = budget
        self._tokenizer = tokenizer
        self._mask_word_count = ceil_div(vocabulary_size, 32)
        self._start_delimiter = reasoning_format.start_delimiter.encode()
        self._end_delimiter = reasoning_format.end_delimiter.encode()
        self._can_follow_content = bool(reasoning_format.ignored_patterns)
        self._state = _State(output_format.starts_in_reasoning)
        self._end_token_ids = _map_prefixes_to_tokens(reasoning_format.end_delimiter, tokenizer)
        # In gpt-oss, the header of the next message follows the end delimiter.
        self._header_token_ids = _map_prefixes_to_tokens(reasoning_format.suffix.strip(), tokenizer)

        # A second block is prevented at the first token that distinguishes it from content.
        start_ids = tokenizer.encode_continuation(reasoning_format.start_delimiter)
        content_ids = tokenizer.encode_continuation(reasoning_format.content_delimiter)
        shared_length = get_common_prefix_length(start_ids, content_ids)
        self._shared_prefix = b"".join(map(self._get_token_bytes, start_ids[:shared_length]))
        is_special = start_ids[0] in tokenizer.special_token_ids.values()
        self._restart_token_id = start_ids[shared_length] if is_special else None

    def is_active(self, output_token_count: int) -> bool:
        """Whether the next step may need a mask, allowing for a token in flight and a draft."""
        can_reach_budget = output_token_count + 1 + MAX_DRAFT_LENGTH >= self._budget
        return can_reach_budget and not self._state.is_finished

    def compute_masks(
        self, output_tokens: Sequence[int], draft_tokens: Sequence[int]
    ) -> list[np.ndarray | None]:
        """Return the mask after the output, and after each draft token. None allows all tokens."""
        state = self._state
        for token_id in output_tokens[state.output_token_count :]:
            state = self._advance_state(state, token_id)
        self._state = state
        masks = [self._compute_mask(state)]
        for token_id in draft_tokens:
            state = self._advance_state(state, token_id)
            masks.append(self._compute_mask(state))
        return masks

    def _advance_state(self, state: _State, token_id: int) -> _State:
        if state.is_finished:
            return state
        is_in_reasoning = state.is_in_reasoning
        has_closed_block = state.has_closed_block
        is_finished = False
        suffix = state.suffix + self._get_token_bytes(token_id)
        while True:
            if is_in_reasoning:
                _, delimiter, remainder = suffix.partition(self._end_delimiter)
                if not delimiter and self._shared_prefix and suffix.endswith(self._shared_prefix):
                    # In gpt-oss, a new channel also ends a block that lacks its end delimiter.
                    delimiter = remainder = self._shared_prefix
                has_closed_block |= bool(delimiter)
            else:
                if not self._can_follow_content:
                    suffix = suffix.lstrip()
                    delimiter_prefix = suffix[: len(self._start_delimiter)]
                    is_finished = not self._start_delimiter.startswith(delimiter_prefix)
                _, delimiter, remainder = suffix.partition(self._start_delimiter)
            if is_finished or not delimiter:
                break
            is_in_reasoning = not is_in_reasoning
            suffix = remainder
        return _State(
            is_in_reasoning,
            state.output_token_count + 1,
            state.reasoning_token_count + state.is_in_reasoning,
            suffix[-_SUFFIX_BYTES:],
            has_closed_block,
            is_finished,
        )

    def _compute_mask(self, state: _State) -> np.ndarray | None:
        excess_token_count = state.reasoning_token_count - self._budget
        if excess_token_count < 0 or state.is_finished:
            return None
        if state.is_in_reasoning:
            if excess_token_count < _MAX_CONTINUATION_BYTES and _ends_mid_character(state.suffix):
                return None
            prefix = max(filter(state.suffix.endswith, self._end_token_ids), key=len)
            return self._build_token_mask(self._end_token_ids[prefix])
        if not state.has_closed_block:
            return None
        if state.suffix in self._header_token_ids:
            return self._build_token_mask(self._header_token_ids[state.suffix])
        if self._restart_token_id is not None and state.suffix.endswith(self._shared_prefix):
            return ~self._build_token_mask(self._restart_token_id)
        return None

    def _build_token_mask(self, token_id: int) -> np.ndarray:
        mask = np.zeros(self._mask_word_count, np.uint32)
        mask[token_id // 32] = 1 << token_id % 32
        return mask.view(np.int32)

    def _get_token_bytes(self, token_id: int) -> bytes:
        is_padding = token_id >= self._tokenizer.vocabulary_size
        return b"" if is_padding else self._tokenizer.token_bytes(token_id, special=True)


def _map_prefixes_to_tokens(text: str, tokenizer: Tokenizer) -> dict[bytes, int]:
    """Map each proper prefix of `text` that splits no special token to the token that follows."""
    next_token_ids = {}
    offset = 0
    while offset < len(text):
        token_id = tokenizer.encode_continuation(text[offset:])[0]
        next_token_ids[text[:offset].encode()] = token_id
        is_special = token_id in tokenizer.special_token_ids.values()
        offset += len(tokenizer.token_bytes(token_id, special=True).decode()) if is_special else 1
    return next_token_ids


def _ends_mid_character(text_bytes: bytes) -> bool:
    decoder = codecs.getincrementaldecoder("utf-8")("ignore")
    decoder.decode(text_bytes)
    return bool(decoder.getstate()[0])
