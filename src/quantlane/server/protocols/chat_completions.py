"""The OpenAI Chat Completions API."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from fastapi import APIRouter, Response
from pydantic import AliasChoices, BeforeValidator, ConfigDict, Field

from quantlane.api.generation import Generation
from quantlane.api.outputs import Completion
from quantlane.server.errors import APIError
from quantlane.server.protocols.choices import ChoicesFormatter, ChoicesRequest
from quantlane.server.protocols.content import Content, build_message
from quantlane.server.protocols.conversation import Conversation
from quantlane.server.protocols.custom_tools import (
    CustomInputDecoder,
    CustomTool,
    build_custom_call,
)
from quantlane.server.protocols.formatter import Events, GenerationOutput
from quantlane.server.protocols.reasoning import ReasoningRequest
from quantlane.server.protocols.sampling import MaxTokens, TopLogprobCount
from quantlane.server.protocols.tools import (
    CallFragment,
    ToolList,
    build_function_tool,
    build_tool_options,
    get_call_fragments,
)
from quantlane.server.registry import ServedModel
from quantlane.server.request_context import RequestContextDependency
from quantlane.server.validation import BaseSchema, FailFastList
from quantlane.text.chat.messages import Json

router = APIRouter()

_DefaultToFunctionType = BeforeValidator(
    lambda item: item | {"type": item.get("type") or "function"} if isinstance(item, dict) else item
)


class ChatFunction(BaseSchema):
    """The `function` object of a tool definition or a tool call."""

    model_config = ConfigDict(extra="allow")
    name: str


class ChatFunctionTool(BaseSchema):
    type: Literal["function"]
    function: ChatFunction

    def to_function(self) -> Json:
        return self.function.model_dump()


class ChatCustomTool(BaseSchema):
    type: Literal["custom"]
    custom: CustomTool

    def to_function(self) -> Json:
        return self.custom.to_function()


class ChatFunctionCall(ChatFunctionTool):
    id: str = ""

    def to_function_call(self) -> Json:
        return self.model_dump()


class CustomCallBody(BaseSchema):
    name: str
    input: str


class ChatCustomCall(BaseSchema):
    type: Literal["custom"]
    id: str = ""
    custom: CustomCallBody

    def to_function_call(self) -> Json:
        return build_custom_call(self.id, self.custom.name, self.custom.input)


ChatTool = Annotated[
    ChatFunctionTool | ChatCustomTool, Field(discriminator="type"), _DefaultToFunctionType
]
ChatToolCall = Annotated[
    ChatFunctionCall | ChatCustomCall, Field(discriminator="type"), _DefaultToFunctionType
]


class ChatMessage(BaseSchema):
    unsupported_fields: ClassVar = {"audio": (), "function_call": (), "images": ()}
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # vLLM's and OpenRouter's name for `reasoning_content`
    tool_calls: FailFastList[ChatToolCall] = Field([])
    tool_call_id: str | None = None
    is_error: bool = False

    def to_chat_message(self) -> Json:
        message = build_message(
            self.role,
            self.content or [],
            reasoning_content=self.reasoning_content or self.reasoning,
            tool_calls=[tool_call.to_function_call() for tool_call in self.tool_calls],
            tool_call_id=self.tool_call_id,
            **self.model_dump(include={"name", "refusal", "is_error"}),
        )
        return message | {"content": None} if self.content is None else message


class ChatCompletionRequest(ChoicesRequest, ReasoningRequest):
    unsupported_fields: ClassVar = {
        **ChoicesRequest.unsupported_fields,
        **dict.fromkeys(["audio", "web_search_options", "functions"], ()),
        "function_call": ("none",),
        "modalities": (["text"],),
    }

    messages: Annotated[FailFastList[ChatMessage], Field(min_length=1)]
    max_tokens: MaxTokens = Field(
        None, validation_alias=AliasChoices("n_predict", "max_completion_tokens", "max_tokens")
    )
    logprobs: bool = False
    top_logprobs: TopLogprobCount = 0
    tools: ToolList[ChatTool] = Field([])
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None

    def to_conversation(self, options: dict[str, Any]) -> Conversation:
        """Translate the request. `options` are its generation options."""
        tools = [build_function_tool(tool.to_function()) for tool in self.tools]
        conversation = Conversation(
            [message.to_chat_message() for message in self.messages],
            self.build_reasoning_variables(self.reasoning_effort),
            build_tool_options(tools, self.tool_choice, self.parallel_tool_calls),
        )
        if not self._should_continue(conversation.can_continue(options)):
            return conversation
        variables = self.build_reasoning_variables(self.reasoning_effort, False)
        return replace(conversation, variables=variables, is_continuation=True)

    def _should_continue(self, can_continue: bool) -> bool:
        has_prefix = len(self.messages) > 1 and self.messages[-1].role == "assistant"
        if self.continue_final_message:
            if not has_prefix:
                message = "requires a final assistant message after another message"
                raise APIError(400, message, "continue_final_message")
            return True
        if self.add_generation_prompt is False:
            message = "can be false only if continue_final_message is true"
            raise APIError(400, message, "add_generation_prompt")
        is_new_turn = self.continue_final_message is False or self.add_generation_prompt
        return has_prefix and can_continue and not is_new_turn


@router.post("/v1/chat/completions")
async def create_chat_completion(request_context: RequestContextDependency) -> Response:
    body = await request_context.read_body(ChatCompletionRequest)
    served_model = request_context.service.resolve_model(body.model, "generate")
    formatter = ChatCompletionFormatter(served_model, body)

    def start_generation(choice_index: int) -> Generation[Any]:
        options = body.to_generation_options(served_model, body.response_format, choice_index)
        options["logprobs"] = body.top_logprobs if formatter.has_logprobs else None
        conversation = body.to_conversation(options)
        return conversation.start_generation(served_model.model, body.max_tokens, options)

    return await request_context.generate_response(formatter, start_generation, body.stream, body.n)


class ChatCompletionFormatter(ChoicesFormatter):
    id_prefix = "chatcmpl-"
    response_object_type = "chat.completion"
    chunk_object_type = "chat.completion.chunk"

    def __init__(self, served_model: ServedModel, body: ChatCompletionRequest) -> None:
        super().__init__(served_model, body)
        self.has_logprobs = body.logprobs or body.top_logprobs > 0
        self._custom_tool_names = {tool.custom.name for tool in body.tools if tool.type == "custom"}
        # For each choice, the index of each started call by its id.
        self._call_indices: defaultdict[int, dict[str, int]] = defaultdict(dict)
        self._input_decoders = defaultdict[str, CustomInputDecoder](CustomInputDecoder)

    def format_response(self, completions: Sequence[Completion]) -> Json:
        choices = []
        for choice_index, completion in enumerate(completions):
            base_message: Json = {
                "role": "assistant",
                "content": None if completion.tool_calls else "",
            }
            message = base_message | {"refusal": None} | _format_text_fields(completion)
            if fragments := get_call_fragments(completion):
                message["tool_calls"] = [self._format_call(fragment) for fragment in fragments]
            choice = self._format_choice(choice_index, completion, completion.finish_reason)
            choices.append(choice | {"message": message})
        return self.build_response(choices, completions)

    def format_start(self) -> Events:
        for choice_index in range(self._choice_count):
            delta = {"role": "assistant", "content": ""}
            yield self.format_chunk(self._format_choice(choice_index) | {"delta": delta})

    def format_delta(self, choice_index: int, output: GenerationOutput) -> Events:
        delta = _format_text_fields(output)
        if call_deltas := list(self._iter_call_deltas(choice_index, output)):
            delta["tool_calls"] = call_deltas
        if delta or self.has_logprobs:
            yield self.format_chunk(self._format_choice(choice_index, output) | {"delta": delta})

    def format_finish(self, choice_index: int, completion: Completion) -> Events:
        choice = self._format_choice(choice_index, None, completion.finish_reason)
        yield self.format_chunk(choice | {"delta": {}})

    def _iter_call_deltas(self, choice_index: int, output: GenerationOutput) -> Iterator[Json]:
        call_indices = self._call_indices[choice_index]
        for fragment in get_call_fragments(output):
            is_first_fragment = fragment.id not in call_indices
            call_index = call_indices.setdefault(fragment.id, len(call_indices))
            yield {"index": call_index} | self._format_call(fragment, is_first_fragment)

    def _format_call(self, fragment: CallFragment, is_first_fragment: bool = True) -> Json:
        """Clients concatenate the strings of a call, so only its first fragment has the name."""
        call_type = "function"
        fields = {"arguments": fragment.arguments}
        if fragment.name in self._custom_tool_names:
            call_type = "custom"
            fields = {"input": self._input_decoders[fragment.id].decode_fragment(fragment)}
        if not is_first_fragment:
            return {call_type: fields}
        return {"id": fragment.id, "type": call_type, call_type: {"name": fragment.name} | fields}

    def _format_choice(
        self,
        choice_index: int,
        output: GenerationOutput | None = None,
        finish_reason: str | None = None,
    ) -> Json:
        logprobs = None
        if output is not None and self.has_logprobs:
            logprobs = {"content": self.format_token_logprobs(output), "refusal": None}
        return {"index": choice_index, "logprobs": logprobs, "finish_reason": finish_reason}


def _format_text_fields(output: GenerationOutput) -> Json:
    fields: Json = {"content": output.content} if output.content else {}
    if output.reasoning:
        fields["reasoning_content"] = output.reasoning
    return fields
