"""The request fields that control reasoning. Clients send each spelling to several protocols."""

from typing import Literal

from pydantic import Field

from quantlane.server.protocols.sampling import ConversationRequest, MaxTokens
from quantlane.server.validation import BaseSchema
from quantlane.text.chat.messages import Json


class ThinkingConfig(BaseSchema):
    """Anthropic's `thinking`, which litellm and DeepSeek clients also send to Chat Completions."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "disabled"
    budget_tokens: MaxTokens = None


class ReasoningConfig(BaseSchema):
    """The Responses API's `reasoning`, with OpenRouter's `max_tokens` and `enabled`."""

    effort: str | None = None
    max_tokens: MaxTokens = Field(default=None, exclude=True)
    enabled: bool | None = Field(default=None, exclude=True)


class ReasoningRequest(ConversationRequest):
    thinking: ThinkingConfig | None = None
    reasoning: ReasoningConfig = ReasoningConfig()

    def get_reasoning_budget(self) -> int | None:
        if self.thinking and self.thinking.budget_tokens is not None:
            return self.thinking.budget_tokens
        return self.reasoning.max_tokens

    def build_reasoning_variables(
        self, effort: str | None = None, default_enable_thinking: bool | None = None
    ) -> Json:
        """Return the template variables. `effort` overrides `reasoning.effort`."""
        effort = effort or self.reasoning.effort
        enable_thinking = self.reasoning.enabled
        if self.thinking:
            enable_thinking = self.thinking.type != "disabled"
        if enable_thinking is None and effort is None:
            enable_thinking = default_enable_thinking
        if effort == "ultra":  # Codex's level above "max"
            effort = "max"
        return self.build_template_variables(effort, enable_thinking)
