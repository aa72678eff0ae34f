"""A grammar that applies only inside tool calls. Other output is scanned, and never masked."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from quantlane.engine.structured_output import GrammarCompiler, probe_matcher, raise_matcher_error
from quantlane.lang import ceil_div
from quantlane.text.parsing.call_trigger import SECTION_START, CallTrigger

_WINDOW_BYTES = 256  # longer than any trigger


class _ScanState(NamedTuple):
    window: bytes  # the most recent output
    is_in_reasoning: bool = False
    matcher: Any = None  # llguidance's matcher, inside a call


class LazyGrammarMatcher:
    """The state of one request with `tool_choice="auto"`."""

    def __init__(self, compiler: GrammarCompiler, grammar: str, trigger: CallTrigger) -> None:
        self._compiler = compiler
        self._initial_matcher = compiler.get_initial_matcher(grammar)
        self._trigger = trigger
        self._initial_state = _ScanState(SECTION_START, trigger.starts_in_reasoning)
        self._state = self._initial_state
        # None during an update, so that a child forked at that moment scans the output again.
        self._consumed_token_count: int | None = 0

    def compute_masks(
        self, output_tokens: Sequence[int], draft_tokens: Sequence[int]
    ) -> np.ndarray:
        """Return the masks that `GrammarMatcher` does, or no rows if every token is allowed."""
        consumed_count = self._consumed_token_count
        self._consumed_token_count = None
        state = self._initial_state if consumed_count is None else self._state
        for token_id in output_tokens[consumed_count:]:
            state = self._advance_state(state, token_id)
        self._state = state
        word_count = ceil_div(len(self._compiler.tokens), 32)
        masks = np.empty((0, word_count), np.int32)
        rollback_count = 0
        for mask_index, draft_token in enumerate([*draft_tokens, None]):
            if matcher := state.matcher:
                if not len(masks):
                    masks = np.full((1 + len(draft_tokens), word_count), -1, np.int32)
                mask = masks[mask_index]
                matcher.unsafe_compute_mask_ptr(mask.ctypes.data, mask.nbytes)
                raise_matcher_error(matcher)
            if draft_token is None or (matcher and not matcher.validate_tokens([draft_token])):
                break
            rollback_count += matcher is not None and matcher is self._state.matcher
            state = self._advance_state(state, draft_token)
        if rollback_count:
            self._state.matcher.rollback(rollback_count)
        self._consumed_token_count = len(output_tokens)
        return masks

    def _advance_state(self, state: _ScanState, token_id: int) -> _ScanState:
        token_bytes = self._compiler.tokens[token_id]
        window = state.window[-_WINDOW_BYTES:] + token_bytes
        if not (matcher := state.matcher):
            return self._scan_window(window, state.is_in_reasoning)
        matcher.consume_token(token_id)
        raise_matcher_error(matcher)
        if matcher.is_accepting() or self._trigger.release_pattern.search(window):
            return _ScanState(_get_text_after_call(token_bytes))
        return _ScanState(window, matcher=matcher)

    def _scan_window(self, window: bytes, is_in_reasoning: bool) -> _ScanState:
        trigger = self._trigger
        if is_in_reasoning:
            _, delimiter, remainder = window.partition(trigger.reasoning_end)
            if not delimiter:
                return _ScanState(window, is_in_reasoning=True)
            window = SECTION_START + remainder
        if not (match := trigger.start_pattern.search(window)):
            return _ScanState(window)
        if match["reasoning"]:
            return self._scan_window(window[match.end() :], is_in_reasoning=True)
        call_bytes = window[match.start(str(match.lastgroup)) :]
        matcher = self._initial_matcher.deep_copy()
        call_tokens = self._compiler.tokenize_bytes(call_bytes, trigger.special_token_ids)
        # The token that completes a trigger is not masked, so it may show that this is no call.
        if matcher.try_consume_tokens(call_tokens) < len(call_tokens):
            raise_matcher_error(probe_matcher(self._initial_matcher))
            return self._scan_window(window[match.end() :], is_in_reasoning=False)
        if matcher.is_accepting():
            return _ScanState(_get_text_after_call(call_bytes))
        return _ScanState(call_bytes, matcher=matcher)


def _get_text_after_call(token_bytes: bytes) -> bytes:
    """Return the part of a call's last token that may begin the next section."""
    return SECTION_START + re.split(rb"[>}\]]", token_bytes)[-1]
