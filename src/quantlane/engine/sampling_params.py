"""The per-request options of generation, with their defaults."""

import math
import operator
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from quantlane.validation import validate_integer, validate_number, validate_optional_integer

MAX_REPEAT_PENALTY = 10**6  # keeps a penalized logit finite in float32


@dataclass(kw_only=True)
class SamplingParams:
    """The validated keyword arguments of `Model`'s generating methods (docs/sampling.md)."""

    max_tokens: int | None = None
    stop_ids: Collection[int] = frozenset()

    temperature: float = 0.0
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    seed: int | None = None

    logit_bias: Mapping[int, float] = field(default_factory=dict)
    repeat_penalty: float = 1.0  # applies to the last `repeat_last_n` tokens, prompt included
    repeat_last_n: int = 64  # -1 selects all tokens
    presence_penalty: float = 0.0  # applies only to output tokens, as in OpenAI's API
    frequency_penalty: float = 0.0

    logprobs: int | None = None
    prompt_logprobs: bool = False

    json_schema: Any = None
    regex: str | None = None
    grammar: str | None = None

    adapter: str | None = None
    checkpoint: int | None = None  # the prompt position of a recurrent-state snapshot
    # If false, cache hits end only at a page boundary or at the end of a whole cached prompt, so
    # that they cannot reveal another client's prompt token by token.
    partial_page_reuse: bool = True

    def __post_init__(self) -> None:
        self.max_tokens = validate_optional_integer("max_tokens", self.max_tokens, minimum=0)
        self.stop_ids = _validate_stop_ids(self.stop_ids)
        self.temperature = _validate_range("temperature", self.temperature)
        self.top_k = validate_integer("top_k", self.top_k, minimum=0)
        self.top_p = _validate_range("top_p", self.top_p, maximum=1)
        self.min_p = _validate_range("min_p", self.min_p, maximum=1)
        self.seed = validate_optional_integer("seed", self.seed, minimum=0)
        self.logit_bias = _validate_logit_bias(self.logit_bias)
        self.repeat_penalty = _validate_range(
            "repeat_penalty", self.repeat_penalty, 1 / MAX_REPEAT_PENALTY, MAX_REPEAT_PENALTY
        )
        self.repeat_last_n = validate_integer("repeat_last_n", self.repeat_last_n, minimum=-1)
        self.presence_penalty = _validate_finite("presence_penalty", self.presence_penalty)
        self.frequency_penalty = _validate_finite("frequency_penalty", self.frequency_penalty)
        self.logprobs = validate_optional_integer("logprobs", self.logprobs, minimum=0)
        self.checkpoint = validate_optional_integer("checkpoint", self.checkpoint, minimum=0)

    @classmethod
    def from_keywords(cls, **keywords: Any) -> Self:
        """Build from a caller's keyword arguments, where None selects the default."""
        if unknown_names := keywords.keys() - cls.__dataclass_fields__.keys():
            raise TypeError(f"unexpected keyword argument {min(unknown_names)!r}")
        return cls(**{name: value for name, value in keywords.items() if value is not None})

    @property
    def is_greedy(self) -> bool:
        return self.temperature == 0 or self.top_k == 1

    @property
    def has_output_penalties(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty)

    @property
    def has_logit_adjustments(self) -> bool:
        return bool(self.logit_bias or self.repeat_penalty != 1 or self.has_output_penalties)


def _validate_finite(name: str, value: object) -> float:
    number = validate_number(name, value)
    if not math.isfinite(number):
        raise ValueError(f"{name} must be finite, not {value}")
    return number


def _validate_range(
    name: str, value: object, minimum: float = 0, maximum: float = math.inf
) -> float:
    number = _validate_finite(name, value)
    if not minimum <= number <= maximum:
        is_bounded = maximum < math.inf
        expected_range = f"between {minimum} and {maximum}" if is_bounded else f"at least {minimum}"
        raise ValueError(f"{name} must be {expected_range}, not {value}")
    return number


def _validate_stop_ids(stop_ids: Collection[int | None]) -> frozenset[int]:
    """Return `stop_ids` as a set, omitting None (a special token that the file does not define)."""
    try:
        return frozenset(operator.index(token_id) for token_id in stop_ids if token_id is not None)
    except TypeError:
        raise TypeError(
            f"stop_ids must be a flat sequence of integers, got {stop_ids!r:.80}"
        ) from None


def _validate_logit_bias(logit_bias: Mapping[int, float]) -> dict[int, float]:
    try:
        biases = {operator.index(token_id): bias for token_id, bias in logit_bias.items()}
    except (AttributeError, TypeError):
        raise TypeError(
            f"logit_bias must map token ids to numbers, got {logit_bias!r:.80}"
        ) from None
    return {
        token_id: validate_number(f"logit_bias[{token_id}]", bias)
        for token_id, bias in biases.items()
    }
