"""Translation of Responses API requests to conversations."""

from collections.abc import Mapping
from typing import ClassVar

from pydantic import AliasChoices, Field

from quantlane.server.protocols.content import build_message, convert_content
from quantlane.server.protocols.conversation import Conversation
from quantlane.server.protocols.reasoning import ReasoningRequest
from quantlane.server.protocols.responses.items import (
    AdditionalToolsItem,
    ConfigurationItem,
    InputItem,
    InputItems,
    SearchOutputItem,
    iter_chat_messages,
)
from quantlane.server.protocols.responses.tools import DeclaredTool, Tools, declare_tools
from quantlane.server.protocols.sampling import MaxTokens, ResponseFormat, TopLogprobCount
from quantlane.server.protocols.tools import build_tool_options
from quantlane.server.validation import BaseSchema, FailFastList
from quantlane.text.chat.messages import Json


class TextSettings(BaseSchema):
    format: ResponseFormat | None = None


class ResponsesRequest(ReasoningRequest):
    unsupported_fields: ClassVar = {
        **ReasoningRequest.unsupported_fields,
        **dict.fromkeys(["conversation", "prompt", "context_management"], ()),
        "background": (False,),
        # Both values reject a prompt that exceeds the context length.
        "truncation": ("disabled", "auto"),
    }

    input: InputItems = Field([])
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: MaxTokens = Field(
        None, validation_alias=AliasChoices("n_predict", "max_output_tokens")
    )
    tools: Tools = Field([])
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    text: TextSettings = TextSettings()
    include: FailFastList[str] = Field([])
    top_logprobs: TopLogprobCount = 0
    metadata: Json = Field({})

    def collect_tools(self, items: list[InputItem]) -> dict[str, DeclaredTool]:
        """Return the request's tools, followed by those that `items` load."""
        tools = list(self.tools)
        for item in items:
            if isinstance(item, SearchOutputItem | AdditionalToolsItem):
                tools += item.tools
        return declare_tools(tools)

    def to_conversation(
        self, items: list[InputItem], declared_tools: Mapping[str, DeclaredTool]
    ) -> Conversation:
        """Translate the request. `items` is its input, including the stored history."""
        messages = list(iter_chat_messages(items))
        if self.instructions:
            messages.insert(0, build_message("system", convert_content(self.instructions)))
        effort = None
        for item in items:
            if isinstance(item, ConfigurationItem):
                effort = item.reasoning.effort or effort
        tools = [tool.definition for tool in declared_tools.values() if tool.definition]
        return Conversation(
            messages,
            self.build_reasoning_variables(effort),
            build_tool_options(tools, self.tool_choice, self.parallel_tool_calls),
        )
