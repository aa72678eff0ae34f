"""A tool call round trip with a real model, in each protocol."""

import json

import pytest

pytestmark = pytest.mark.exhaustive
USER_MESSAGES = [{"role": "user", "content": "What is the weather in Paris right now?"}]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER_FUNCTION = {"name": "get_weather", "description": "Get the current weather in a city."}
TOOL_RESULT = '{"temperature_celsius": 23, "sky": "sunny"}'


@pytest.fixture(scope="module")
def server_and_log(start_server):
    flags = "--device", "cpu", "--context", 1024, "--chunk", 64, "--max-batch", 1
    with start_server("ibm-granite/granite-3.1-1b-a400m-instruct", *flags) as started_server:
        yield started_server


def test_chat_completions_tool_call_round_trips(client):
    tools = [{"type": "function", "function": WEATHER_FUNCTION | {"parameters": SCHEMA}}]
    fields = {"model": "gpt-4o", "tools": tools, "temperature": 0, "max_tokens": 100}
    with client.chat.completions.stream(messages=USER_MESSAGES, **fields) as stream:
        message = stream.get_final_completion().choices[0].message
    [call] = message.tool_calls
    assert json.loads(call.function.arguments) == {"city": "Paris"}
    messages = [
        *USER_MESSAGES,
        message,
        {"role": "tool", "tool_call_id": call.id, "content": TOOL_RESULT},
    ]
    response = client.chat.completions.create(messages=messages, **fields)
    assert (
        "23" in response.choices[0].message.content and response.choices[0].finish_reason == "stop"
    )
    assert response.usage.prompt_tokens_details.cached_tokens > response.usage.prompt_tokens / 2


def test_responses_tool_call_round_trips(client):
    tools = [WEATHER_FUNCTION | {"type": "function", "parameters": SCHEMA}]
    fields = {"model": "gpt-4o", "tools": tools, "temperature": 0, "max_output_tokens": 100}
    with client.responses.stream(input=USER_MESSAGES, **fields) as stream:
        [call] = stream.get_final_response().output
    assert json.loads(call.arguments) == {"city": "Paris"}
    result = {"type": "function_call_output", "call_id": call.call_id, "output": TOOL_RESULT}
    assert (
        "23" in client.responses.create(input=[*USER_MESSAGES, call, result], **fields).output_text
    )


def test_messages_tool_call_round_trips(anthropic_client):
    fields = {
        "model": "claude",
        "tools": [WEATHER_FUNCTION | {"input_schema": SCHEMA}],
        "max_tokens": 100,
    }
    fields["extra_body"] = {"temperature": 0}
    with anthropic_client.messages.stream(messages=USER_MESSAGES, **fields) as stream:
        [tool_use] = stream.get_final_message().content
    assert tool_use.input == {"city": "Paris"}
    result = {"type": "tool_result", "tool_use_id": tool_use.id, "content": TOOL_RESULT}
    turns = [{"role": "assistant", "content": [tool_use]}, {"role": "user", "content": [result]}]
    response = anthropic_client.messages.create(messages=USER_MESSAGES + turns, **fields)
    assert "23" in response.content[0].text and response.stop_reason == "end_turn"
