"""Chat templates, which convert a list of messages to prompt text and token ids."""

import json
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from quantlane.errors import ContextFullError, FormatError, MessageError
from quantlane.text.chat.capabilities import (
    MINIMAL_PROBE_VARIABLES,
    TemplateCapabilities,
    detect_capabilities,
    fill_message_fields,
    fill_optional_fields,
    fill_tool_fields,
    find_unrendered_message,
)
from quantlane.text.chat.coverage import Rewrite, apply_rewrites, select_rewrites
from quantlane.text.chat.escaping import PromptEscaper
from quantlane.text.chat.input_length import validate_input_length
from quantlane.text.chat.messages import (
    Json,
    Messages,
    Tools,
    normalize_messages,
    normalize_tools,
    to_json_value,
)
from quantlane.text.chat.reasoning import (
    EFFORT_LEVELS,
    ReasoningAdapter,
    adapt_reasoning,
    detect_effort_variables,
    detect_reasoning_adapter,
    extract_channels,
)
from quantlane.text.chat.renderer_client import RendererClient, create_template_error
from quantlane.text.chat.tool_schemas import adapt_tools
from quantlane.text.parsing.delimiters import detect_reasoning_format, detect_tool_call_format
from quantlane.text.tokenizer.tokenizer import Tokenizer

RENDER_TIMEOUT_SECONDS = 3.0
MAX_ADDED_CHARACTERS = 1 << 20  # the output limit is this plus twice the input length


class ChatTemplate:
    """The chat templates of a tokenizer, or the Jinja template `source` if given.

    Templates are compiled on first use, so an invalid template affects only chat.
    """

    def __init__(self, tokenizer: Tokenizer, source: str | None = None) -> None:
        if not isinstance(source, str | None):
            raise TypeError(f"the chat template must be a str, not {type(source).__name__}")
        self.source = tokenizer.chat_template if source is None else source
        self._tokenizer = tokenizer
        self._renderer = RendererClient()
        self._capabilities_cache: dict[tuple[str, bool], TemplateCapabilities] = {}
        # These caches are keyed by template source.
        self._escapers: dict[str, PromptEscaper] = {}
        self._reasoning_adapters: dict[str, ReasoningAdapter] = {}
        self._effort_variables: dict[str, dict[str, Json]] = {}
        self._default_variables: Json = {
            **{f"{role}_token": text for role, text in tokenizer.named_tokens.items()},
            "bos_token": self._get_token_text(tokenizer.bos_id),
            "eos_token": self._get_token_text(tokenizer.eos_id),
            "add_generation_prompt": True,
            "tools": None,
            "documents": None,
        }

    def start(self) -> None:
        """Start the renderer subprocess in the background, to reduce the first render's latency."""
        self._renderer.submit_request(self.source or "", "{}", 0, RENDER_TIMEOUT_SECONDS)

    def render(
        self, messages: Messages, add_generation_prompt: bool = True, **variables: Any
    ) -> str:
        """Render `messages` to text. `variables`, such as `tools`, are passed to the template."""
        source, variables = self._normalize_inputs(messages, add_generation_prompt, variables)
        variables, rewrites = self._adapt_inputs(source, variables)
        return self._render_messages(source, rewrites, variables)

    def encode(
        self,
        messages: Messages,
        add_generation_prompt: bool = True,
        *,
        parse_special: bool = False,
        **variables: Any,
    ) -> list[int]:
        """Render and tokenize `messages`. BOS appears once, even if the template also adds it.

        Unless `parse_special` is true, special tokens in messages and variables are plain text.
        """
        return self.encode_prompt(
            messages, None, variables, parse_special, None, add_generation_prompt
        )

    def encode_prompt(
        self,
        messages: Messages,
        tools: Tools | None = None,
        variables: Mapping[str, Any] | None = None,
        parse_special: bool = False,
        context_length: int | None = None,
        add_generation_prompt: bool = True,
    ) -> list[int]:
        """Render and tokenize `messages` like `encode`, with the options of `Model.chat`."""
        if context_length and isinstance(messages, list | tuple) and len(messages) > context_length:
            raise ContextFullError(
                f"the prompt has {len(messages):,} messages, which exceeds the context of "
                f"{context_length} tokens; shorten it, or load the model with a larger context"
            )
        variables = dict(variables or {}) | ({"tools": normalize_tools(tools)} if tools else {})
        source, variables = self._normalize_inputs(messages, add_generation_prompt, variables)
        if context_length is not None:
            validate_input_length(variables, source, self._tokenizer, context_length)
        variables, rewrites = self._adapt_inputs(source, variables)
        render = partial(self._render_messages, source, rewrites)
        text = render(variables)
        if parse_special:
            return self._tokenizer.encode_prompt(text, context_length)
        if context_length is not None:
            self._tokenizer.validate_prompt_length(text, context_length)
        text, escaped_offsets = self._get_escaper(source).escape_prompt(text, render, variables)
        return self._tokenizer.encode_prompt(text, context_length, escaped_offsets)

    def encode_assistant_prefix(self, text: str, context_length: int | None = None) -> list[int]:
        """Tokenize the start of a response to be continued, escaped like an assistant's content."""
        if context_length is not None:
            self._tokenizer.validate_prompt_length(text, context_length)
        text, escaped_offsets = self._get_escaper(self.select_source(None)).escape_prompt(
            text,
            lambda variables: variables["messages"][0]["content"],
            {"messages": [{"role": "assistant", "content": text}]},
        )
        return self._tokenizer.encode_continuation(text, context_length, escaped_offsets)

    def select_source(self, tools: Tools | None) -> str:
        """Return the template source, preferring the "tool_use" template if `tools` is set."""
        source = self.source
        if tools and source == self._tokenizer.chat_template:
            source = self._tokenizer.chat_templates.get("tool_use", source)
        if not source:
            raise FormatError("the model has no chat template; use a raw prompt, or supply one")
        return source

    def _normalize_inputs(
        self, messages: Messages, add_generation_prompt: bool, variables: Mapping[str, Any]
    ) -> tuple[str, Json]:
        """Return the selected template source, and normalized variables that include `messages`."""
        variables = {name: to_json_value(value, name) for name, value in variables.items()}
        variables["messages"] = normalize_messages(messages)
        source = self.select_source(variables.get("tools"))
        variables = extract_channels(variables, detect_reasoning_format(source))
        return source, {"add_generation_prompt": add_generation_prompt} | variables

    def _adapt_inputs(self, source: str, variables: Json) -> tuple[Json, list[Rewrite]]:
        """Return variables that the template accepts, and the rewrites that its messages need.

        Rewrites insert delimiters, so they are applied after the input is escaped.
        """
        render_probe = partial(self._render_probe, source)
        variables = adapt_tools(self._adapt_effort(source, variables), render_probe)
        final_rewrites: list[Rewrite] = []
        if any(message.get("reasoning_content") for message in variables["messages"]):
            if source not in self._reasoning_adapters:
                self._reasoning_adapters[source] = detect_reasoning_adapter(source, render_probe)
            final_rewrites = [partial(adapt_reasoning, adapter=self._reasoning_adapters[source])]
        rewrites = select_rewrites(
            variables,
            lambda probe_variables: render_probe(apply_rewrites(probe_variables, final_rewrites)),
            detect_tool_call_format(source, self._tokenizer.special_token_ids),
        )
        return variables, rewrites + final_rewrites

    def _adapt_effort(self, source: str, variables: Json) -> Json:
        if (level := variables.get("reasoning_effort")) not in EFFORT_LEVELS:
            return variables
        if source not in self._effort_variables:
            render_probe = partial(self._render_probe, source)
            self._effort_variables[source] = detect_effort_variables(source, render_probe)
        defaults = {"enable_thinking": False} if level == "none" else {}
        defaults |= self._effort_variables[source].get(level, {})
        return defaults | variables | {"reasoning_effort": defaults.get("reasoning_effort", level)}

    def _render_probe(self, source: str, variables: Json) -> str | None:
        status, text = self._render_input(source, fill_optional_fields(variables))
        return text if status == "ok" else None

    def _render_messages(self, source: str, rewrites: Sequence[Rewrite], variables: Json) -> str:
        variables = apply_rewrites(variables, rewrites)
        # Messages and tools get defaults separately, so that a new message cannot change the tools.
        for fill_fields in dict, fill_message_fields, fill_tool_fields, fill_optional_fields:
            filled_variables = fill_fields(variables)
            status, text = self._render_input(source, filled_variables)
            if status == "ok":
                message_index = find_unrendered_message(filled_variables["messages"], text)
                if message_index is None:
                    return text
        if status == "ok":
            raise MessageError(
                f"the chat template cannot render message {message_index}: pass its content as a "
                "string, and tool call arguments as a JSON object"
            )
        if status == "rejected":
            raise MessageError(f"the chat template rejected these messages: {text}")
        # If a minimal conversation also fails, the error is in the template, not in the messages.
        probe_status, _ = self._render_input(source, fill_optional_fields(MINIMAL_PROBE_VARIABLES))
        if probe_status == "failed":
            raise create_template_error(text)
        raise MessageError(f"the chat template cannot render these messages or tools ({text})")

    def _render_input(self, source: str, variables: Json) -> tuple[str, str]:
        """Adapt `variables` to the template's capabilities, and call `_request_render`."""
        has_tool_calls = any("tool_calls" in message for message in variables["messages"])
        capabilities = self._get_capabilities(source, has_tool_calls)
        try:
            return self._request_render(source, capabilities.adapt_variables(variables))
        except FormatError:  # the template rendered the capability probes within the same limits
            raise MessageError(
                "rendering these messages and tools exceeds the limit on time "
                f"({RENDER_TIMEOUT_SECONDS:g} seconds), memory or output length: shorten them"
            ) from None

    def _get_escaper(self, source: str) -> PromptEscaper:
        if source not in self._escapers:
            self._escapers[source] = PromptEscaper(self._tokenizer, source)
        return self._escapers[source]

    def _get_capabilities(self, source: str, has_tool_calls: bool) -> TemplateCapabilities:
        def render_probe(variables: Json) -> str | None:
            status, text = self._request_render(source, variables)
            return text if status == "ok" else None

        if (source, has_tool_calls) not in self._capabilities_cache:
            self._capabilities_cache[source, has_tool_calls] = detect_capabilities(
                source, render_probe, has_tool_calls
            )
        return self._capabilities_cache[source, has_tool_calls]

    def _request_render(self, source: str, variables: Json) -> tuple[str, str]:
        """Return "ok" and the rendered text, or "rejected" or "failed" and an error message."""
        variables_json = json.dumps(self._default_variables | variables)
        max_length = MAX_ADDED_CHARACTERS + 2 * len(variables_json)
        response = self._renderer.submit_request(
            source, variables_json, max_length, RENDER_TIMEOUT_SECONDS
        ).get()
        if isinstance(response, Exception):
            raise response
        status, text = response
        if status != "ok":
            text = repr(text)[1:-1]  # the template controls the message: escape terminal codes
        if status == "invalid":
            raise create_template_error(text)
        return status, text

    def _get_token_text(self, token_id: int | None) -> str:
        if token_id is None:
            return ""
        return self._tokenizer.token_bytes(token_id, special=True).decode("utf-8", "replace")
