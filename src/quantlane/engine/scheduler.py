"""Continuous batching: selects the requests of each step. This module touches no device.

A step is either prefill, of up to `token_budget` prompt tokens, or decode, of one token and any
draft for each running request. The next step may be scheduled while a step is still in flight.
"""

import time
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from quantlane.engine.interface import (
    INVALID_TOKEN,
    LogitsEdits,
    RunnerOutput,
    ScheduledRequest,
    SchedulerOutput,
)
from quantlane.engine.kv_cache.manager import KVCacheManager, RequestCacheState
from quantlane.engine.kv_cache.page_pool import get_common_prefix_length
from quantlane.engine.logits_processors import add_logits_edits
from quantlane.engine.request import Request
from quantlane.engine.spec_decode.policy import MAX_DRAFT_LENGTH, SpeculationPolicy
from quantlane.errors import QuantlaneError

NON_FINITE_LOGITS_MESSAGE = "the model produced NaN or infinite logits; its weights may be corrupt"
_MIN_SHARED_PREFIX_LENGTH = 16  # a prompt waits for another request to compute this many tokens
_MAX_CONSECUTIVE_PREFILLS = 4  # prefill steps between two tokens of a streamed request
_MAX_RECOMPUTE_TOKENS = MAX_DRAFT_LENGTH + 1  # a recurrent state's lag after a rejected draft


class SchedulerStats(NamedTuple):
    """Counts of sequences, and of KV pages of 64 tokens. Cached pages are evicted on demand."""

    running: int
    waiting: int
    pages_used: int
    pages_cached: int
    pages_free: int


@dataclass
class _BatchEntry:
    """The scheduler's own record of a request in a step."""

    request: Request
    token_count: int  # without draft tokens
    draft_length: int = 0
    is_sampled: bool = False  # cleared to discard the token of a step in flight


class _InFlightStep(NamedTuple):
    output: SchedulerOutput
    entries: list[_BatchEntry]


class Scheduler:
    def __init__(
        self,
        cache_manager: KVCacheManager,
        max_batch: int,
        token_budget: int,
        speculation_policy: SpeculationPolicy | None = None,
    ) -> None:
        self.cache_manager = cache_manager
        self.max_batch = max_batch
        self.token_budget = token_budget
        self.speculation_policy = speculation_policy
        self.requests: dict[Request, None] = {}  # in order of arrival
        self.running: dict[Request, RequestCacheState] = {}  # in order of admission
        self._in_flight: deque[_InFlightStep] = deque()
        self._blocked_request: Request | None = None  # waits until KV pages are released
        self._prefill_step_count = 0
        self._consecutive_prefill_count = 0

    def add_requests(self, requests: Iterable[Request]) -> None:
        """Queue the requests that are not queued or running already."""
        self.requests.update(dict.fromkeys(requests))

    def schedule(self) -> SchedulerOutput | None:
        """Return the next step, or None if no request can run."""
        self.remove_finished_requests()
        awaiting_token = {
            entry.request for step in self._in_flight for entry in step.entries if entry.is_sampled
        }
        self._admit_requests(awaiting_token)
        while True:
            entries, is_prefill = self._select_requests(awaiting_token)
            if not entries:
                return None
            if all(self._allocate_slots(entry) for entry in entries):
                break
            # Preempt the newest request, so that the oldest always makes progress.
            self._free_request(next(reversed(self.running)))
        if self.speculation_policy and not is_prefill and not self._in_flight:
            self._schedule_drafts(entries, self.speculation_policy)

        output = SchedulerOutput(
            [self._build_scheduled_request(entry) for entry in entries],
            is_prefill,
            self.cache_manager.pool_sizes,
            self.cache_manager.pop_page_copies(),
        )
        for entry in entries:
            if not entry.draft_length:
                self.cache_manager.commit_tokens(self.running[entry.request], entry.token_count)
        self._in_flight.append(_InFlightStep(output, entries))
        self._prefill_step_count += is_prefill
        self._consecutive_prefill_count = self._consecutive_prefill_count + 1 if is_prefill else 0
        return output

    def build_logits_edits(self, draft_tokens: Sequence[Sequence[int]]) -> LogitsEdits:
        """Build the masks and penalties of the step in flight, after all earlier steps finish."""
        [(output, entries)] = self._in_flight
        edits = LogitsEdits({}, [])
        for entry, first_row, draft in zip(entries, output.logits_rows, draft_tokens):
            request = entry.request
            if request.has_logits_processors and entry.is_sampled and not request.is_finished:
                add_logits_edits(edits, request, first_row, draft)
        return edits

    def update_from_output(self, runner_output: RunnerOutput) -> None:
        """Apply the results of the oldest step in flight to its requests."""
        output, entries = self._in_flight.popleft()
        for index, (entry, scheduled_request) in enumerate(zip(entries, output.requests)):
            request = entry.request
            if output.is_prefill:
                _record_prefill_progress(request, scheduled_request)
            if request.prompt_scores and scheduled_request.scoring_span:
                logprob_table = runner_output.prompt_logprobs.get(index)
                request.prompt_scores.commit_span(scheduled_request.scoring_span, logprob_table)
            if entry.is_sampled:
                if request.logprobs:
                    logprob_table = runner_output.logprobs[index]
                    request.logprobs.store_rows(request.generated_token_count, logprob_table)
                self._append_tokens(entry, runner_output.sampled_token_ids[index])

    def should_draft(self) -> bool:
        """Whether the next step would draft, judged by the tokens that have arrived."""
        policy = self.speculation_policy
        return policy is not None and any(
            request.generated_token_count and self._select_draft_length(request, policy)
            for request in self.running
        )

    def remove_finished_requests(self) -> None:
        """Remove finished requests, and backpressured requests until their consumers resume."""
        for request in list(self.requests):
            if request.is_finished or request.is_backpressured:
                del self.requests[request]
                self._free_request(request)

    def remove_all_requests(self) -> None:
        for request in list(self.running):
            self._free_request(request)
        self.requests.clear()

    def reset_prefix_cache(self) -> None:
        for request in list(self.running):
            self._free_request(request, should_cache=False)
        self.cache_manager.reset_prefix_cache()

    def restart(self, pool_sizes: Sequence[int]) -> None:
        """Recover from any state: preempt all requests, and empty the KV cache."""
        self.running.clear()
        self._in_flight.clear()
        self._blocked_request = None
        self.cache_manager.clear(pool_sizes)

    def get_stats(self) -> SchedulerStats:
        pools = self.cache_manager.kv_pools
        return SchedulerStats(
            running=len(self.running),
            waiting=len(self.requests) - len(self.running),
            pages_used=sum(len(pool.ref_counts) for pool in pools),
            pages_cached=sum(len(pool.cached_pages) for pool in pools),
            pages_free=sum(len(pool.free_pages) for pool in pools),
        )

    def _admit_requests(self, awaiting_token: set[Request]) -> None:
        """Start waiting requests in order of arrival, while pages and batch slots remain."""
        for request in self.requests:
            if len(self.running) == self.max_batch or request is self._blocked_request:
                break
            if (
                request in self.running
                or request in awaiting_token
                or self._has_pending_shared_prefix(request)
            ):
                continue
            cache_state = self.cache_manager.allocate_request(
                request, self.token_budget, headroom_page_count=len(self.running)
            )
            if cache_state is None:
                self._blocked_request = request
                break
            self.running[request] = cache_state
            if not request.progress_events:
                request.start_time = time.perf_counter()
                uncached_count = len(request.tokens) - cache_state.computed_token_count
                request.progress_events.append((0, uncached_count))

    def _has_pending_shared_prefix(self, request: Request) -> bool:
        """Whether a running request is about to compute a prefix that `request` can reuse."""
        for running_request, cache_state in self.running.items():
            min_length = cache_state.computed_token_count + _MIN_SHARED_PREFIX_LENGTH
            if (
                min_length > min(len(running_request.tokens), request.reusable_token_count)
                or request.lora_id != running_request.lora_id
                or request.tokens[:min_length] != running_request.tokens[:min_length]
            ):
                continue
            if request.params.partial_page_reuse and not self.cache_manager.is_recurrent:
                return True
            shared_length = get_common_prefix_length(request.tokens, running_request.tokens)
            if shared_length < running_request.usage.prompt_tokens:
                shared_length = request.limit_shared_length(shared_length)
            if shared_length < min_length:
                continue
            snapshot_positions = running_request.snapshot_positions
            if self.cache_manager.is_recurrent and not any(
                0 <= shared_length - position < _MIN_SHARED_PREFIX_LENGTH
                for position in snapshot_positions
            ):
                snapshot_positions.add(shared_length)
            return True
        return False

    def _select_requests(self, awaiting_token: set[Request]) -> tuple[list[_BatchEntry], bool]:
        """Return the entries of the next step, and whether it is prefill."""
        prefill_entries: list[_BatchEntry] = []
        decode_entries: list[_BatchEntry] = []
        for request, cache_state in self.running.items():
            pending_count = int(request in awaiting_token)
            output_length = request.generated_token_count + pending_count
            computed_count = cache_state.computed_token_count
            if output_length < request.max_tokens:
                token_count = len(request.tokens) + pending_count - computed_count
                max_decode_count = min(_MAX_RECOMPUTE_TOKENS, self.token_budget)
                is_decode = output_length and 0 < token_count <= max_decode_count
                entries = decode_entries if is_decode else prefill_entries
                entries.append(_BatchEntry(request, token_count, is_sampled=True))
            elif request.prompt_scores and request.prompt_scores.unscored_positions:
                token_count = request.prompt_scores.stop_position - computed_count
                prefill_entries.append(_BatchEntry(request, token_count))

        # Prompts that arrive together are prefilled together; one prompt alternates with decode.
        max_consecutive_prefills = self.max_batch
        if any(entry.request.is_streamed for entry in decode_entries):
            max_consecutive_prefills = min(len(prefill_entries), _MAX_CONSECUTIVE_PREFILLS)
        may_prefill = self._consecutive_prefill_count < max_consecutive_prefills
        if prefill_entries and (may_prefill or not decode_entries):
            return self._fill_token_budget(prefill_entries), True
        return decode_entries, False

    def _fill_token_budget(self, candidates: list[_BatchEntry]) -> list[_BatchEntry]:
        """Chunk prompts, alternating oldest-first and shortest-first to prevent starvation."""
        if self._prefill_step_count % 2:
            candidates = sorted(candidates, key=lambda entry: entry.token_count)
        entries = []
        remaining_budget = self.token_budget
        for candidate in candidates:
            request = candidate.request
            start_position = self.running[request].computed_token_count
            token_count = min(candidate.token_count, remaining_budget)
            if self.cache_manager.is_recurrent:  # a snapshot needs a chunk that ends at it
                for position in request.snapshot_positions:
                    if position > start_position:
                        token_count = min(token_count, position - start_position)
            is_last_chunk = token_count == candidate.token_count
            if token_count or is_last_chunk:
                is_sampled = candidate.is_sampled and is_last_chunk
                entries.append(_BatchEntry(request, token_count, is_sampled=is_sampled))
                remaining_budget -= token_count
        return entries

    def _allocate_slots(self, entry: _BatchEntry) -> bool:
        return self.cache_manager.allocate_slots(self.running[entry.request], entry.token_count)

    def _schedule_drafts(self, entries: list[_BatchEntry], policy: SpeculationPolicy) -> None:
        """Set each entry's `draft_length`, and reserve KV slots for those tokens."""
        remaining_budget = policy.token_budget - sum(entry.token_count for entry in entries)
        for entry in entries:
            request = entry.request
            max_length = min(
                request.max_tokens - request.generated_token_count - 1,
                _MAX_RECOMPUTE_TOKENS - entry.token_count,
                remaining_budget,
            )
            draft_length = self._select_draft_length(request, policy, len(entries), max_length)
            if draft_length and self.cache_manager.allocate_draft_slots(
                self.running[request], entry.token_count + draft_length
            ):
                entry.draft_length = draft_length
                remaining_budget -= draft_length

    def _select_draft_length(
        self,
        request: Request,
        policy: SpeculationPolicy,
        batch_size: int | None = None,
        max_length: int = MAX_DRAFT_LENGTH,
    ) -> int:
        return policy.select_draft_length(
            request.acceptance_stats,
            request.tokens,
            request.generated_token_count,
            batch_size or len(self.running),
            max_length,
        )

    def _build_scheduled_request(self, entry: _BatchEntry) -> ScheduledRequest:
        request = entry.request
        cache_state = self.running[request]
        start_position = cache_state.computed_token_count
        random_values = []
        if entry.is_sampled:
            output_index = start_position + entry.token_count - request.usage.prompt_tokens
            random_values = request.get_random_values(output_index, 1 + entry.draft_length)
        scoring_span = None
        if request.prompt_scores and request.prompt_scores.unscored_positions:
            scoring_span = request.prompt_scores.get_span(start_position, entry.token_count)
        return ScheduledRequest(
            request.tokens,
            start_position,
            entry.token_count + entry.draft_length,
            cache_state.page_tables,
            cache_state.state_index,
            request.lora_id,
            request.params,
            random_values,
            request.has_logits_processors and entry.is_sampled,
            entry.draft_length,
            cache_state.backup_state_index,
            scoring_span,
        )

    def _append_tokens(self, entry: _BatchEntry, token_ids: list[int]) -> None:
        request = entry.request
        previous_length = len(request.tokens)
        for token_id in token_ids:
            if token_id != INVALID_TOKEN and not request.is_finished:
                request.tokens.append(token_id)
        if entry.draft_length:
            accepted_count = max(len(request.tokens) - 1 - previous_length, 0)
            self.cache_manager.commit_draft(
                self.running[request],
                entry.token_count + entry.draft_length,
                entry.token_count + accepted_count,
            )
            request.acceptance_stats.record_draft(
                entry.draft_length, accepted_count, request.generated_token_count
            )
            request.usage.drafted_tokens += entry.draft_length
            request.usage.accepted_tokens += accepted_count
        if token_ids[-1] == INVALID_TOKEN:
            self._handle_non_finite_logits(request)

    def _handle_non_finite_logits(self, request: Request) -> None:
        """Retry the request once without the prefix cache, and fail it the second time.

        A NaN spreads to earlier tokens of its chunk, so it may have come from a shared page.
        """
        for step in self._in_flight:
            for entry in step.entries:
                entry.is_sampled &= entry.request is not request
        if cache_state := self.running.get(request):
            self.cache_manager.invalidate_request(cache_state)
        self._free_request(request, should_cache=False)
        if not request.use_prefix_cache:
            request.error = QuantlaneError(NON_FINITE_LOGITS_MESSAGE)
        request.use_prefix_cache = False
        if request.prompt_scores and not request.generated_token_count:
            request.prompt_scores.scored_count = 0

    def _free_request(self, request: Request, should_cache: bool = True) -> None:
        """Release the request's pages. An unfinished request resumes from the prefix cache."""
        if cache_state := self.running.pop(request, None):
            self.cache_manager.free_request(cache_state, should_cache and request.error is None)
            self._blocked_request = None


def _record_prefill_progress(request: Request, scheduled_request: ScheduledRequest) -> None:
    usage = request.usage
    usage.computed_prompt_tokens += scheduled_request.token_count
    if request.generated_token_count:  # recomputation after preemption
        return
    usage.prompt_seconds = time.perf_counter() - request.start_time
    if scheduled_request.token_count:
        _, total_count = request.progress_events[0]
        remaining_count = (
            usage.prompt_tokens - scheduled_request.start_position - scheduled_request.token_count
        )
        request.progress_events.append((max(total_count - remaining_count, 0), total_count))
