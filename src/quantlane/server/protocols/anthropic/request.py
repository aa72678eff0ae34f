"""Translation of Messages API requests to conversations."""

from collections.abc import Iterator
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from quantlane.server.errors import APIError
from quantlane.server.protocols.content import (
    Content,
    build_message,
    build_text_part,
    serialize_hosted_record,
)
from quantlane.server.protocols.conversation import Conversation
from quantlane.server.protocols.reasoning import ReasoningRequest
from quantlane.server.protocols.sampling import ResponseFormat
from quantlane.server.protocols.tools import (
    ToolList,
    build_function_call,
    build_function_tool,
    build_tool_options,
)
from quantlane.server.validation import BaseSchema, FailFastList
from quantlane.text.chat.messages import Json, serialize_value


class AnthropicTool(BaseSchema):
    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    input_schema: Json
    input_examples: FailFastList[Json] = Field([])
    strict: bool | None = None

    def to_function_tool(self) -> Json:
        examples = [f"Example: {serialize_value(example)}" for example in self.input_examples]
        description = "\n".join(filter(None, [self.description, *examples]))
        return build_function_tool(
            {
                "name": self.name,
                "description": description or self.description,
                "parameters": self.input_schema,
                "strict": self.strict,
            }
        )


class PartsBlock(BaseSchema):
    """A block that `convert_content` translates. `_normalize_blocks` adds the `content` field."""

    type: Literal["text", "image", "document", "search_result"]
    content: Content


class ThinkingBlock(BaseSchema):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(BaseSchema):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class ToolResultBlock(BaseSchema):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Content = Field([])
    is_error: bool = False
    status: Literal["running", "completed", "failed"] = "completed"


class ToolReference(BaseSchema):
    type: Literal["tool_reference"]
    name: str


class ToolDefinition(BaseSchema):
    type: Literal["tool_definition"]
    definition: AnthropicTool

    @property
    def name(self) -> str:
        return self.definition.name


class ToolChangeBlock(BaseSchema):
    type: Literal["tool_addition", "tool_removal"]
    tool: Annotated[ToolReference | ToolDefinition, Field(discriminator="type")]


ContentBlock = PartsBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock | ToolChangeBlock


def _normalize_blocks(content: Any) -> Any:
    def normalize_block(block: Any) -> Any:
        match block:
            case {"type": "text" | "image" | "document" | "search_result" as block_type}:
                return {"type": block_type, "content": [block]}
            case {"type": str(block_type)} if block_type.endswith(("_tool_use", "_tool_result")):
                return {"type": "text", "content": serialize_hosted_record(block)}
        return block

    blocks = [build_text_part(content)] if isinstance(content, str) else content
    return list(map(normalize_block, blocks)) if isinstance(blocks, list) else blocks


class OutputConfig(BaseSchema):
    effort: str | None = None
    format: ResponseFormat | None = None


class AnthropicMessage(BaseSchema):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        FailFastList[Annotated[ContentBlock, Field(discriminator="type")]],
        BeforeValidator(_normalize_blocks),
    ]
    clear_at: Literal["next_user_message", "never"] = "never"
    output_config: OutputConfig = OutputConfig()


def _default_system_content(message: Any) -> Any:
    """A system message that sets `output_config` needs no content."""
    is_system_message = isinstance(message, dict) and message.get("role") == "system"
    return {"content": []} | message if is_system_message else message


class AnthropicToolChoice(BaseSchema):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class ThreadConfig(BaseSchema):
    # With "continue", `messages` would omit the earlier turns.
    type: Literal["create"]


def _reject_compaction(edit: Json) -> Json:
    if str(edit.get("type")).startswith("compact"):
        raise ValueError("compaction is not supported; shorten the conversation in the client")
    return edit


class ContextManagement(BaseSchema):
    edits: FailFastList[Annotated[Json, AfterValidator(_reject_compaction)]] = Field(default=[])


class CountTokensRequest(ReasoningRequest):
    unsupported_fields: ClassVar = {
        **ReasoningRequest.unsupported_fields,
        **dict.fromkeys(["container", "mcp_servers"], ()),
    }

    messages: Annotated[
        FailFastList[Annotated[AnthropicMessage, BeforeValidator(_default_system_content)]],
        Field(min_length=1),
    ]
    system: Content = Field([])
    tools: ToolList[AnthropicTool] = Field([])
    tool_choice: AnthropicToolChoice = AnthropicToolChoice()
    output_config: OutputConfig = OutputConfig()
    thread: ThreadConfig | None = None

    @property
    def is_thinking_enabled(self) -> bool:
        return self.thinking is not None and self.thinking.type != "disabled"

    def to_conversation(self) -> Conversation:
        messages = list(
            _iter_chat_messages("system", [PartsBlock(type="text", content=self.system)])
        )
        # Consecutive messages with the same role are one turn.
        for role, turn_messages in groupby(self._get_visible_messages(), lambda item: item.role):
            blocks = [block for message in turn_messages for block in message.content]
            messages += _iter_chat_messages(role, blocks)
        is_continuation = bool(messages) and messages[-1]["role"] == "assistant"
        effort = self.output_config.effort
        for message in self.messages:
            effort = message.output_config.effort or effort
        variables = self.build_reasoning_variables(effort, False)
        if is_continuation and not self.is_thinking_enabled:
            variables = self.build_template_variables(effort, False)
        return Conversation(messages, variables, self._build_tool_options(), is_continuation)

    def _get_visible_messages(self) -> list[AnthropicMessage]:
        """Return the messages without the text that `clear_at` has expired."""
        last_user_index = max(
            (index for index, message in enumerate(self.messages) if message.role == "user"),
            default=0,
        )
        return [
            message
            for index, message in enumerate(self.messages)
            if message.role != "system" or message.clear_at == "never" or index >= last_user_index
        ]

    def _build_tool_options(self) -> dict[str, Any]:
        tools = {tool.name: tool for tool in self.tools}
        is_removed: dict[str, bool] = {}
        for message in self.messages:
            for block in message.content:
                if isinstance(block, ToolChangeBlock):
                    is_removed[block.tool.name] = block.type == "tool_removal"
                    if isinstance(block.tool, ToolDefinition):
                        tools[block.tool.name] = block.tool.definition
        choice_by_type: Json = {
            "any": "required",
            "tool": {"type": "function", "name": self.tool_choice.name},
        }
        return build_tool_options(
            [tool.to_function_tool() for name, tool in tools.items() if not is_removed.get(name)],
            choice_by_type.get(self.tool_choice.type, self.tool_choice.type),
            not self.tool_choice.disable_parallel_tool_use,
        )


class MessagesRequest(CountTokensRequest):
    unsupported_fields: ClassVar = {**CountTokensRequest.unsupported_fields, "compaction": ()}

    max_tokens: int = Field(ge=0)
    context_management: ContextManagement = ContextManagement()


def _iter_chat_messages(role: str, blocks: list[ContentBlock]) -> Iterator[Json]:
    """Convert content blocks to chat messages. Each tool result becomes a separate message."""
    content_parts = []
    reasoning_texts = []
    tool_calls = []
    has_tool_results = False
    for block in blocks:
        match block, role:
            case PartsBlock(content=content), _:
                content_parts += content
            case ThinkingBlock(thinking=text), "assistant":
                reasoning_texts.append(text)
            case ToolUseBlock() as tool_use, "assistant":
                tool_calls.append(build_function_call(tool_use.id, tool_use.name, tool_use.input))
            case ToolResultBlock() as tool_result, "user":
                has_tool_results = True
                yield build_message(
                    "tool",
                    tool_result.content,
                    tool_call_id=tool_result.tool_use_id,
                    is_error=tool_result.is_error or tool_result.status == "failed",
                )
            case ToolChangeBlock(type=change_type, tool=tool), "system":
                state = "available" if change_type == "tool_addition" else "removed"
                content_parts.append(build_text_part(f"Tool {state}: {tool.name}"))
            case _:
                error_message = (
                    f"a {block.type} block is not allowed in a message with role {role!r}"
                )
                raise APIError(400, error_message, "messages")
    reasoning = "\n\n".join(filter(None, reasoning_texts))
    message = build_message(role, content_parts, reasoning_content=reasoning, tool_calls=tool_calls)
    if message["content"] or not (has_tool_results or role == "system"):
        yield message
