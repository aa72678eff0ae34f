"""The Messages API, tested with the Anthropic client."""

from typing import Literal

import anthropic
import pydantic
import pytest
from served_models import GREETING_MESSAGES, SCHEMA, TOOLS

GREEDY_REQUEST = {
    "model": "tiny",
    "messages": GREETING_MESSAGES,
    "max_tokens": 12,
    "extra_body": {"temperature": 0},
}
FUNCTIONS = [{"name": name, "input_schema": SCHEMA} for name in "fg"]
SCRIPTED_REQUEST = GREEDY_REQUEST | {"model": "scripted", "max_tokens": 200, "tools": FUNCTIONS}
THINKING = {"type": "enabled", "budget_tokens": 1024}


class YesNoResult(pydantic.BaseModel):
    assistant_message: Literal["yes", "no"]


def request_streamed_and_unstreamed(anthropic_client, **fields):
    with anthropic_client.messages.stream(**fields) as stream:
        return stream.get_final_message(), anthropic_client.messages.create(**fields)


def count_input_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def test_response_matches_model_output(anthropic_client, local_model):
    expected = local_model.chat([("system", "One\n\nTwo"), *GREETING_MESSAGES], 12).result()
    cached_block = {"type": "text", "cache_control": {"type": "ephemeral"}}
    system = [cached_block | {"text": text} for text in ("One", "Two")]
    for message in request_streamed_and_unstreamed(
        anthropic_client, **GREEDY_REQUEST, system=system
    ):
        assert (message.content[0].text, message.stop_reason) == (expected.text, "max_tokens")
        assert count_input_tokens(message) == expected.usage.prompt_tokens
        assert message.usage.output_tokens == 12
    assert message.usage.input_tokens <= 1
    count_response = anthropic_client.messages.count_tokens(
        model="tiny", messages=GREETING_MESSAGES, system=system
    )
    assert count_response.input_tokens == expected.usage.prompt_tokens


def test_stop_reason_identifies_stop_condition(anthropic_client):
    fields = SCRIPTED_REQUEST | {"tools": []}
    for message in request_streamed_and_unstreamed(
        anthropic_client, **fields, stop_sequences=["é.", "l, é", "never"]
    ):
        assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "l, é")
        assert [block.text for block in message.content] == ["Wel"]
    for message in request_streamed_and_unstreamed(
        anthropic_client, **fields, stop_sequences=["never"]
    ):
        assert (message.stop_reason, message.stop_sequence) == ("end_turn", None)
    message = anthropic_client.messages.create(**GREEDY_REQUEST | {"max_tokens": 1000})
    assert message.stop_reason == "model_context_window_exceeded"


def test_thinking_and_tool_use_blocks_are_returned(anthropic_client):
    for message in request_streamed_and_unstreamed(
        anthropic_client, **SCRIPTED_REQUEST, thinking=THINKING
    ):
        thinking_block, text_block, *tool_uses = message.content
        assert thinking_block.thinking == "Hm, so."
        assert text_block.text == "Well, é."
        assert message.stop_reason == "tool_use"
        assert [(tool_use.name, tool_use.input) for tool_use in tool_uses] == [
            ("f", {"a": 1}),
            ("g", {"a": 2}),
        ]
    event_types = [
        event.type for event in anthropic_client.messages.create(**SCRIPTED_REQUEST, stream=True)
    ]
    blocks = [["start", *["delta"] * delta_count, "stop"] for delta_count in (2, 1, 1)]
    block_events = [f"content_block_{suffix}" for block in blocks for suffix in block]
    assert event_types == ["message_start", *block_events, "message_delta", "message_stop"]
    single_call_choice = {"type": "any", "disable_parallel_tool_use": True}
    for choice, name in (single_call_choice, "f"), ({"type": "tool", "name": "g"}, "g"):
        content = anthropic_client.messages.create(**SCRIPTED_REQUEST, tool_choice=choice).content
        assert [block.name for block in content if block.type == "tool_use"] == [name]


def test_response_content_round_trips_as_history(anthropic_client, local_model):
    content = anthropic_client.messages.create(**SCRIPTED_REQUEST, thinking=THINKING).content
    tool_uses = content[2:]
    results = [
        {"type": "tool_result", "tool_use_id": tool_use.id, "content": "<s>"}
        for tool_use in tool_uses
    ]
    messages = [
        *GREETING_MESSAGES,
        {"role": "assistant", "content": content},
        {"role": "user", "content": results},
        *GREETING_MESSAGES,
    ]
    assistant_message = {"role": "assistant", "content": "Well, é.", "reasoning_content": "Hm, so."}
    assistant_message["tool_calls"] = [
        {"id": tool_use.id, "function": {"name": tool_use.name, "arguments": tool_use.input}}
        for tool_use in tool_uses
    ]
    chat_messages = [
        *GREETING_MESSAGES,
        assistant_message,
        *(
            {"role": "tool", "tool_call_id": tool_use.id, "content": "<s>"}
            for tool_use in tool_uses
        ),
        *GREETING_MESSAGES,
    ]
    options = {"tools": TOOLS, "parse_special": False, "variables": {"enable_thinking": True}}
    expected = local_model.chat(chat_messages, 12, **options).result()
    fields = {"model": "tiny", "messages": messages, "tools": FUNCTIONS, "thinking": THINKING}
    assert (
        anthropic_client.messages.create(**GREEDY_REQUEST | fields).content[0].text == expected.text
    )
    assert (
        anthropic_client.messages.count_tokens(**fields).input_tokens
        == expected.usage.prompt_tokens
    )


def test_final_assistant_message_is_continued(anthropic_client, local_model):
    prefix_message = {"role": "assistant", "content": "The quick"}
    fields = GREEDY_REQUEST | {"messages": [*GREETING_MESSAGES, prefix_message]}
    prompt = local_model.template.render(GREETING_MESSAGES) + "The quick"
    expected = local_model.generate(prompt, 12).result().text
    assert anthropic_client.messages.create(**fields).content[0].text == expected
    with pytest.raises(anthropic.BadRequestError, match="end with a user message"):
        anthropic_client.messages.create(**fields, tools=FUNCTIONS)


def test_output_format_parses_into_pydantic_model(anthropic_client):
    message = anthropic_client.messages.parse(
        **GREEDY_REQUEST | {"max_tokens": 100}, output_format=YesNoResult
    )
    assert isinstance(message.parsed_output, YesNoResult)


def test_errors_map_to_anthropic_exception_types(anthropic_client):
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long") as bad_request:
        anthropic_client.messages.create(**GREEDY_REQUEST, system="z" * 600)
    assert (bad_request.value.body["type"], bad_request.value.type) == (
        "error",
        "invalid_request_error",
    )
    with pytest.raises(anthropic.NotFoundError) as not_found:
        anthropic_client.models.retrieve("claude")
    assert not_found.value.type == "not_found_error"
