"""The results of generation."""

from dataclasses import dataclass, field
from typing import Literal

from quantlane.engine.request import Usage
from quantlane.text.chat.messages import ToolCall
from quantlane.text.parsing.parsed_output import ToolCallDelta

__all__ = ["Completion", "Delta", "ToolCallDelta", "Usage"]


@dataclass(frozen=True)
class Completion:
    """The whole output of one request."""

    text: str  # empty if the model's file has no supported tokenizer
    token_ids: list[int]  # without the stop token
    finish_reason: Literal["stop", "length", "tool_calls"]  # "length": `max_tokens` or the context
    usage: Usage
    content: str = ""  # `text` without reasoning and tool calls
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    # If requested: an entry for each output token, and for each prompt token after the first.
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None
    prompt_logprobs: list[float] | None = None
    prompt_top_logprobs: list[dict[int, float]] | None = None
    # The `stop` string or the id in `stop_ids` that ended the output; None for any other end.
    stop_reason: str | int | None = None


@dataclass(frozen=True)
class Delta:
    """An increment of a streamed output. A request's deltas add up to its `Completion`."""

    content: str
    reasoning: str
    tool_calls: list[ToolCall]  # complete calls only
    token_ids: list[int]
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None
    tool_call_deltas: tuple[ToolCallDelta, ...] = ()  # at most one per call
