"""The Responses API, tested with the OpenAI client."""

import json
from typing import Literal

import pydantic
from served_models import GREETING_MESSAGES, SCHEMA, TOOLS

GREEDY_REQUEST = {"model": "tiny", "input": "Hi", "max_output_tokens": 12, "temperature": 0}
FUNCTIONS = [{"type": "function", "name": name, "parameters": SCHEMA} for name in "fg"]
SCRIPTED_REQUEST = {"model": "scripted", "input": "Hi", "temperature": 0, "tools": FUNCTIONS}


class YesNoResult(pydantic.BaseModel):
    assistant_message: Literal["yes", "no"]


def test_response_matches_model_output(client, local_model):
    messages = [("system", "Be kind."), ("developer", "And brief."), *GREETING_MESSAGES]
    expected = local_model.chat(messages, 12, logprobs=2).result()
    fields = {"instructions": "Be kind.", "top_logprobs": 2}
    fields["input"] = [{"role": "developer", "content": "And brief."}, *GREETING_MESSAGES]
    unstreamed_response = client.responses.create(**GREEDY_REQUEST | fields)
    *_, last_event = client.responses.create(**GREEDY_REQUEST | fields, stream=True)
    assert last_event.type == "response.incomplete"
    for response in unstreamed_response, last_event.response:
        assert (response.output_text, response.status) == (expected.text, "incomplete")
        assert response.incomplete_details.reason == "max_output_tokens"
        assert response.usage.total_tokens == expected.usage.prompt_tokens + 12
        assert [len(entry.top_logprobs) for entry in response.output[0].content[0].logprobs] == [
            2
        ] * 12
    assert last_event.response.usage.input_tokens_details.cached_tokens > 20


def test_reasoning_and_function_calls_emit_ordered_events(client):
    with client.responses.stream(**SCRIPTED_REQUEST) as stream:
        events = list(stream)
        streamed_response = stream.get_final_response()
    for response in streamed_response, client.responses.create(**SCRIPTED_REQUEST):
        reasoning_item, _, *calls = response.output
        assert (reasoning_item.content[0].text, response.output_text) == ("Hm, so.", "Well, é.")
        actual_calls = [(call.name, json.loads(call.arguments)) for call in calls]
        assert actual_calls == [("f", {"a": 1}), ("g", {"a": 2})]
        usage = response.usage
        assert 0 < usage.output_tokens_details.reasoning_tokens < usage.output_tokens

    def get_item_events(*content_events):
        return ["output_item.added", *content_events, "output_item.done"]

    def get_text_events(text_type):
        text_events = f"{text_type}.delta", f"{text_type}.delta", f"{text_type}.done"
        return get_item_events("content_part.added", *text_events, "content_part.done")

    call_events = get_item_events("function_call_arguments.delta", "function_call_arguments.done")
    event_types = [
        "created",
        "in_progress",
        *get_text_events("reasoning_text"),
        *get_text_events("output_text"),
        *call_events,
        *call_events,
    ]
    assert [event.type for event in events] == [
        f"response.{event_type}" for event_type in (*event_types, "completed")
    ]
    assert [event.sequence_number for event in events] == list(range(len(events)))


def test_output_items_round_trip_as_input(client, local_model):
    output = client.responses.create(**SCRIPTED_REQUEST).output
    calls = output[2:]
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": "<s>"} for call in calls
    ]
    assistant_message = {"role": "assistant", "content": "Well, é.", "reasoning_content": "Hm, so."}
    assistant_message["tool_calls"] = [
        {"id": call.call_id, "function": {"name": call.name, "arguments": call.arguments}}
        for call in calls
    ]
    chat_messages = [
        *GREETING_MESSAGES,
        assistant_message,
        *({"role": "tool", "tool_call_id": call.call_id, "content": "<s>"} for call in calls),
    ]
    expected = local_model.chat(chat_messages, 12, tools=TOOLS, parse_special=False).result()
    input_items = [*GREETING_MESSAGES, *output, *results]
    response = client.responses.create(**GREEDY_REQUEST | {"input": input_items}, tools=FUNCTIONS)
    assert response.output_text == expected.text
    assert response.usage.input_tokens == expected.usage.prompt_tokens


def test_text_format_parses_into_pydantic_model(client):
    fields = GREEDY_REQUEST | {"max_output_tokens": 100, "text_format": YesNoResult}
    assert isinstance(client.responses.parse(**fields).output_parsed, YesNoResult)
    with client.responses.stream(**fields) as stream:
        assert isinstance(stream.get_final_response().output_parsed, YesNoResult)
