"""A request: the state of one sequence that the scheduler and its consumer share."""

import random
import weakref
from array import array
from collections.abc import Collection
from dataclasses import dataclass, field

from quantlane.engine.logprobs import Logprobs, PromptScores
from quantlane.engine.reasoning_budget import ReasoningLimiter
from quantlane.engine.sampling_params import SamplingParams
from quantlane.engine.spec_decode.policy import AcceptanceStats
from quantlane.engine.structured_output import MaskProvider
from quantlane.ops.attention import PAGE_SIZE
from quantlane.ops.matmul.lora_update import NO_ADAPTER

MAX_UNCONSUMED_TOKENS = 32  # a request pauses when its consumer has this many unread tokens


@dataclass
class Usage:
    """Token counts and timings. Prefill yields the first generated token."""

    prompt_tokens: int = 0
    computed_prompt_tokens: int = 0  # excludes prefix cache hits
    prompt_seconds: float = 0.0
    generated_tokens: int = 0
    generation_seconds: float = (
        0.0  # from the first token to the last, the consumer's time included
    )
    drafted_tokens: int = 0
    accepted_tokens: int = 0  # the draft tokens that passed verification
    reasoning_tokens: int = 0  # the generated tokens of reasoning, delimiters included

    @property
    def prompt_speed(self) -> float:
        """Prefill throughput, in tokens per second."""
        return self.computed_prompt_tokens / self.prompt_seconds if self.prompt_seconds else 0.0

    @property
    def generation_speed(self) -> float:
        """Decode throughput, in tokens per second."""
        decoded_count = self.generated_tokens - 1
        return decoded_count / self.generation_seconds if self.generation_seconds else 0.0


@dataclass(eq=False)
class Request:
    """The scheduler only appends to the outputs, so the consumer reads them without a lock."""

    # Inputs.
    tokens: "array[int]"  # the prompt, followed by the output so far
    max_tokens: int  # `params.max_tokens`, limited by the context length
    params: SamplingParams = field(default_factory=SamplingParams)
    stop_ids: Collection[int] = frozenset()  # `params.stop_ids`, and the model's end tokens
    snapshot_positions: set[int] = field(default_factory=set)  # where to cache the sequence's state
    lora_id: int = NO_ADAPTER
    grammar_matcher: MaskProvider | None = None
    reasoning_limiter: ReasoningLimiter | None = None
    use_prefix_cache: bool = True
    is_streamed: bool = True  # if True, the scheduler limits inter-token latency
    is_draft: bool = False  # a draft model's request, which may overwrite cached draft tokens

    # Written by the consumer.
    consumer_ref: weakref.ref[object] | None = None  # the request ends with its consumer
    is_closed: bool = False
    consumed_token_count: int = 0

    # Written by the scheduler.
    logprobs: Logprobs | None = None
    prompt_scores: PromptScores | None = None
    error: Exception | None = None
    progress_events: list[tuple[int, int]] = field(default_factory=list)  # prefill: done, total
    start_time: float = 0.0
    acceptance_stats: AcceptanceStats = field(default_factory=AcceptanceStats)
    random_values: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.usage = Usage(prompt_tokens=len(self.tokens))
        # Importing NumPy's generators would add to the time to first token.
        self._rng = random.Random(self.params.seed)

    @property
    def generated_token_count(self) -> int:
        return len(self.tokens) - self.usage.prompt_tokens

    @property
    def has_logits_processors(self) -> bool:
        limiter = self.reasoning_limiter
        is_limiter_active = limiter and limiter.is_active(self.generated_token_count)
        return bool(self.grammar_matcher or self.params.has_logit_adjustments or is_limiter_active)

    @property
    def is_finished(self) -> bool:
        """Whether the engine has no more work for this request."""
        if self.is_closed or self.error or (self.consumer_ref and self.consumer_ref() is None):
            return True
        generated_count = self.generated_token_count
        if generated_count >= self.max_tokens:
            return not (self.prompt_scores and self.prompt_scores.unscored_positions)
        return generated_count > 0 and self.tokens[-1] in self.stop_ids

    @property
    def is_backpressured(self) -> bool:
        return self.generated_token_count - self.consumed_token_count >= MAX_UNCONSUMED_TOKENS

    @property
    def reusable_token_count(self) -> int:
        """The number of leading tokens that may come from the prefix cache."""
        if not self.use_prefix_cache:
            return 0
        unscored_positions = self.prompt_scores and self.prompt_scores.unscored_positions
        return unscored_positions.start if unscored_positions else len(self.tokens)

    def limit_shared_length(self, length: int) -> int:
        """Round `length` down to a page boundary, unless `params.partial_page_reuse` is set."""
        return length if self.params.partial_page_reuse else length - length % PAGE_SIZE

    def get_random_values(self, output_index: int, token_count: int) -> list[float]:
        """Return a uniform sample for each output token. Recomputation reuses the same samples."""
        while len(self.random_values) < output_index + token_count:
            self.random_values.append(self._rng.random())
        return self.random_values[output_index : output_index + token_count]
