"""N-gram drafting, also known as prompt lookup."""

from collections.abc import Sequence

import numpy as np

from quantlane.engine.interface import ScheduledRequest
from quantlane.engine.spec_decode.policy import MAX_DRAFT_LENGTH, DraftProfile
from quantlane.engine.spec_decode.proposer import DraftProposer

_MAX_MATCH_LENGTH = 24  # in tokens; a longer match barely raises the acceptance rate


def _estimate_rejection_rates(token_ids: Sequence[int]) -> list[float]:
    """Return rates that fall with the match length: a long repetition tends to continue."""
    match_length, _ = _find_longest_match(token_ids)
    return [1 / (match_length + 1 + i) for i in range(MAX_DRAFT_LENGTH if match_length else 0)]


class NgramProposer(DraftProposer):
    """Proposes the tokens that followed the longest earlier occurrence of a sequence's suffix."""

    profile = DraftProfile(0.0, (0.75, 0.5), _estimate_rejection_rates)

    def propose_drafts(self, requests: Sequence[ScheduledRequest]) -> list[list[int]]:
        drafts = []
        for request in requests:
            _, match_end = _find_longest_match(request.token_ids)
            continuation = request.token_ids[match_end : match_end + request.draft_length].tolist()
            # If the continuation reaches the end of the sequence, it repeats.
            drafts.append((continuation * request.draft_length)[: request.draft_length])
        return drafts


def _find_longest_match(token_ids: Sequence[int]) -> tuple[int, int]:
    """Return the length of the longest repeated suffix, and the end of its latest occurrence."""
    tokens = np.array(token_ids)
    candidate_ends = np.flatnonzero(tokens[:-1] == tokens[-1]) + 1
    match_length = match_end = 0
    while len(candidate_ends) and match_length < _MAX_MATCH_LENGTH:
        match_length += 1
        match_end = int(candidate_ends[-1])
        candidate_ends = candidate_ends[candidate_ends > match_length]
        preceding_tokens = tokens[candidate_ends - 1 - match_length]
        candidate_ends = candidate_ends[preceding_tokens == tokens[-1 - match_length]]
    return match_length, match_end
