"""Selects draft lengths from a cost model. It reads no clock, so runs are repeatable."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

MAX_DRAFT_LENGTH = 15
_STATS_DECAY = 0.85  # applied to the acceptance statistics after each draft
_MAX_DRAFT_COST_RATIO = 0.85  # the cost of a draft token, relative to a token without drafts


def _get_uniform_rejection_rates(token_ids: Sequence[int]) -> Sequence[float]:
    return [1.0] * MAX_DRAFT_LENGTH


class DraftProfile(NamedTuple):
    """A proposer's cost and rejection rates, from which the scheduler selects draft lengths."""

    cost_per_token: float = 0.0  # in decode steps of the target model
    rejection_prior: tuple[float, float] = 1.25, 5.0  # observed and expected rejections
    # The relative rejection probability of each token that could be drafted after `token_ids`.
    estimate_rejection_rates: Callable[[Sequence[int]], Sequence[float]] = (
        _get_uniform_rejection_rates
    )


class StepCost(NamedTuple):
    """The cost model of a decode step, in units of a step with one token."""

    per_token: float
    verification_overhead: float  # the fixed cost of a step with drafts, which is synchronous

    @staticmethod
    def estimate_cost(is_gpu: bool, has_experts: bool) -> "StepCost":
        """Return rounded measurements. In an MoE model, each token reads additional experts."""
        return StepCost(0.12 + 0.25 * has_experts, 0.25 if is_gpu else 0.05)


@dataclass
class AcceptanceStats:
    """A request's history: `observed_rejections / expected_rejections` scales rejection rates."""

    observed_rejections: float = 0.0
    expected_rejections: float = 0.0
    # The output length after which the prior is restored, so that drafting can resume.
    expiry_token_count: int = -1
    pending_rejection_rates: Sequence[float] = ()

    def record_draft(self, drafted_count: int, accepted_count: int, output_length: int) -> None:
        has_rejection = accepted_count < drafted_count
        expected_count = sum(self.pending_rejection_rates[: accepted_count + has_rejection])
        self.observed_rejections = _STATS_DECAY * self.observed_rejections + has_rejection
        self.expected_rejections = _STATS_DECAY * self.expected_rejections + expected_count
        if accepted_count:
            self.expiry_token_count = max(self.expiry_token_count, output_length + 64)


class SpeculationPolicy:
    def __init__(self, profile: DraftProfile, step_cost: StepCost, token_budget: int) -> None:
        """`token_budget` limits the token count, and thus the logits rows, of draft steps."""
        self.token_budget = token_budget
        self._profile = profile
        self._step_cost = step_cost

    def select_draft_length(
        self,
        stats: AcceptanceStats,
        token_ids: Sequence[int],
        output_length: int,
        batch_size: int,
        max_length: int = MAX_DRAFT_LENGTH,
    ) -> int:
        """Return the draft length with the best expected speedup, if all requests use it."""
        per_token_cost, verification_overhead = self._step_cost
        baseline_cost = 1 + per_token_cost * (batch_size - 1)
        token_cost = per_token_cost * batch_size / baseline_cost + self._profile.cost_per_token
        if token_cost > _MAX_DRAFT_COST_RATIO:
            return 0
        if output_length > stats.expiry_token_count:
            stats.observed_rejections, stats.expected_rejections = self._profile.rejection_prior
            stats.expiry_token_count = 4 * output_length + 64
        stats.pending_rejection_rates = self._profile.estimate_rejection_rates(token_ids)
        speedups = [1.0]
        acceptance_probability = 1.0
        expected_token_count = 1.0
        for relative_rate in islice(stats.pending_rejection_rates, max(max_length, 0)):
            rejection_rate = relative_rate * stats.observed_rejections / stats.expected_rejections
            acceptance_probability *= max(1 - rejection_rate, 0)
            expected_token_count += acceptance_probability
            step_cost = 1 + verification_overhead / baseline_cost + len(speedups) * token_cost
            speedups.append(expected_token_count / step_cost)
        return speedups.index(max(speedups))
