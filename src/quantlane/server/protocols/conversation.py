"""The translated form of a chat request, from which all protocols generate and count tokens."""

from dataclasses import dataclass
from typing import Any

from quantlane.api.generation import Generation
from quantlane.api.model import Model
from quantlane.server.errors import APIError
from quantlane.text.chat.messages import Json, normalize_messages


@dataclass(frozen=True)
class Conversation:
    messages: list[Json]
    variables: Json  # for the chat template
    tool_options: dict[str, Any]  # the result of `build_tool_options`
    is_continuation: bool = False  # whether the last message is a prefix of the response

    @property
    def has_tools(self) -> bool:
        return bool(self.tool_options.get("tool_choice", "none") != "none")

    def encode_prompt(self, model: Model, context_length: int | None = None) -> list[int]:
        messages = self.messages
        prefix_ids = []
        if self.is_continuation:
            [last_message] = normalize_messages(messages[-1:])
            prefix = last_message["content"] or ""
            prefix_ids = model.template.encode_assistant_prefix(prefix, context_length)
            messages = messages[:-1]
        tools = self.tool_options["tools"] if self.has_tools else None
        prompt_ids = model.template.encode_prompt(
            messages, tools, self.variables, False, context_length
        )
        return prompt_ids + prefix_ids

    def can_continue(self, options: dict[str, Any]) -> bool:
        """Return whether the response is plain text, given its generation `options`."""
        return not (
            self.has_tools
            or self.variables.get("enable_thinking")
            or "tool_calls" in self.messages[-1]
            or "json_schema" in options
        )

    def start_generation(
        self, model: Model, max_tokens: int | None, options: dict[str, Any]
    ) -> Generation[Any]:
        if not self.is_continuation:
            return model.chat(
                self.messages,
                max_tokens,
                parse_special=False,
                variables=self.variables,
                **self.tool_options,
                **options,
            )
        if not self.can_continue(options):
            raise APIError(
                400,
                "a final assistant message cannot be combined with tools, thinking or an output "
                "format; end with a user message",
                "messages",
            )
        options = {name: value for name, value in options.items() if name != "reasoning_budget"}
        return model.generate(self.encode_prompt(model, model.context), max_tokens, **options)
