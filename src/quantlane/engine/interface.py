"""The data types that the scheduler and the model runner exchange at each step."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from quantlane.engine.sampling_params import SamplingParams
from quantlane.ops.sampling.sampler import INVALID_TOKEN

__all__ = [
    "INVALID_TOKEN",
    "LogitsEdits",
    "PageCopy",
    "RunnerOutput",
    "ScheduledRequest",
    "SchedulerOutput",
    "ScoringSpan",
]


class PageCopy(NamedTuple):
    """A copy of one entry of a pool: a KV page, or a sequence's state."""

    pool_index: int
    source_index: int  # or `ZERO_FILL_INDEX`
    target_index: int


class ScoringSpan(NamedTuple):
    """The prompt positions of one step whose logits a request needs."""

    positions: range
    top_count: int  # the number of alternatives to return with each log-probability
    logits_out: np.ndarray | None = None  # a buffer for raw logits, instead of logprobs


class ScheduledRequest(NamedTuple):
    """One sequence's part of a step.

    `token_ids` and `page_tables` are not copied: they are read-only, and valid until `execute`
    returns. A position just past `token_ids` holds the token that the previous step is sampling.
    """

    token_ids: "array[int]"  # the prompt and the generated token ids
    start_position: int
    token_count: int  # including draft tokens
    page_tables: Sequence["array[int]"]  # a page table for each KV pool
    state_index: int
    lora_id: int
    sampling_params: SamplingParams
    random_values: Sequence[float]  # one value per token to sample; empty for a non-final chunk
    has_logits_processors: bool = False
    draft_length: int = 0
    backup_state_index: int | None = None  # a copy of the recurrent state from before the draft
    scoring_span: ScoringSpan | None = None


@dataclass
class SchedulerOutput:
    """One step. The runner resizes the pools, copies pages in order, and then runs the model."""

    requests: list[ScheduledRequest]
    is_prefill: bool = False
    pool_sizes: Sequence[int] = ()
    page_copies: Sequence[PageCopy] = ()

    @cached_property
    def has_drafts(self) -> bool:
        return any(request.draft_length for request in self.requests)

    @cached_property
    def has_sampling(self) -> bool:
        return any(request.random_values for request in self.requests)

    @cached_property
    def has_scoring(self) -> bool:
        return any(request.scoring_span for request in self.requests)

    @cached_property
    def token_offsets(self) -> list[int]:
        """The index of each request's first token in the step, followed by the total."""
        return list(accumulate((request.token_count for request in self.requests), initial=0))

    @cached_property
    def logits_rows(self) -> Sequence[int]:
        """The first row of logits that each request samples from.

        A step with drafts has a row for each token; any other step has a row for each request.
        """
        if not self.has_drafts:
            return range(len(self.requests))
        return [
            end_offset - 1 - request.draft_length
            for request, end_offset in zip(self.requests, self.token_offsets[1:])
        ]


class LogitsEdits(NamedTuple):
    """The grammar masks, biases and penalties of a step, by row of logits."""

    masks: dict[int, np.ndarray]  # int32 bit masks of the allowed tokens
    adjustments: list[np.ndarray]  # rows for `adjust_logits`


class RunnerOutput(NamedTuple):
    """The results of one step. Indices are those of `SchedulerOutput.requests`."""

    # The accepted draft tokens, then the sampled token (`INVALID_TOKEN` for non-finite logits).
    sampled_token_ids: list[list[int]]
    logprobs: dict[int, np.ndarray]  # a row of `compute_logprobs` for each sampled token
    prompt_logprobs: dict[int, np.ndarray]  # a row for each position of a `ScoringSpan`
