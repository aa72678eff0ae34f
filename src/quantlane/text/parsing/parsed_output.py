"""The results of incremental output parsing."""

from dataclasses import dataclass, field

from quantlane.text.chat.messages import ToolCall


@dataclass(frozen=True)
class ToolCallDelta:
    """A fragment of a tool call. The first delta of an `index` starts that call."""

    index: int  # counts the calls that the response has started
    id: str = field(compare=False)  # equals `ToolCall.id`
    name: str
    arguments: str  # the next fragment of the JSON text of `ToolCall.arguments`


@dataclass
class ParsedOutput:
    """The chunks parsed so far. The lists are append-only."""

    content: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    tool_calls: list[ToolCall] = field(default_factory=list)
    tool_call_deltas: list[ToolCallDelta] = field(default_factory=list)
