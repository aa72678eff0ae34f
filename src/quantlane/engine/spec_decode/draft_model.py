"""Drafting with a separate, smaller model."""

from array import array
from collections.abc import Sequence

import numpy as np

from quantlane.engine.core import EngineCore
from quantlane.engine.interface import ScheduledRequest
from quantlane.engine.request import Request
from quantlane.engine.sampling_params import SamplingParams
from quantlane.engine.spec_decode.policy import DraftProfile
from quantlane.engine.spec_decode.proposer import DraftProposer
from quantlane.errors import QuantlaneError

_MIN_DRAFT_COST = 0.05  # in steps of the target model, however small the draft model is


class DraftModelProposer(DraftProposer):
    """Runs the draft model on its own `EngineCore`, whose prefix cache keeps the accepted tokens.

    It samples with the target request's random values, so equal distributions give equal tokens.
    """

    def __init__(
        self,
        core: EngineCore,
        weight_bytes_ratio: float,
        target_vocabulary_size: int,
        draft_vocabulary_size: int,
    ) -> None:
        """`weight_bytes_ratio` is the ratio of bytes read per step, draft model to target."""
        self.profile = DraftProfile(cost_per_token=weight_bytes_ratio + _MIN_DRAFT_COST)
        self._core = core
        self._max_target_token_id = target_vocabulary_size - 1
        self._max_draft_token_id = draft_vocabulary_size - 1

    def propose_drafts(self, requests: Sequence[ScheduledRequest]) -> list[list[int]]:
        draft_requests = [self._create_draft_request(request) for request in requests]
        while unfinished := [request for request in draft_requests if not request.is_finished]:
            self._core.step(unfinished)
        drafts = []
        for request in draft_requests:
            if request.error:
                raise QuantlaneError(f"in the draft model: {request.error}") from request.error
            draft_tokens = request.tokens[-request.max_tokens :]
            drafts.append([min(token, self._max_target_token_id) for token in draft_tokens])
        return drafts

    def reset_after_fork(self, was_stepping: bool) -> None:
        self._core.reset_after_fork(was_stepping)

    def _create_draft_request(self, request: ScheduledRequest) -> Request:
        token_ids = np.minimum(request.token_ids, self._max_draft_token_id, dtype=np.int32)
        params = request.sampling_params
        is_recurrent = self._core.scheduler.cache_manager.is_recurrent
        return Request(
            array("i", token_ids.tobytes()),
            request.draft_length,
            SamplingParams(
                temperature=params.temperature,
                top_k=params.top_k,
                top_p=params.top_p,
                min_p=params.min_p,
            ),
            snapshot_positions={len(token_ids)} if is_recurrent else set(),
            is_streamed=False,
            is_draft=True,
            random_values=list(request.random_values),
        )
