"""The request shapes of coding agents, sent by the official clients to an in-process server."""

import json
from unittest import mock

import anthropic
import openai
import pytest
from fastapi.testclient import TestClient
from scripted_models import write_scripted_model
from served_models import DELIMITERS, GREETING_MESSAGES, SCHEMA, TEMPLATE

import quantlane as ql
from quantlane.server import create_app
from quantlane.server.protocols.custom_tools import CustomInputDecoder
from quantlane.server.protocols.responses.store import ResponseStore
from quantlane.server.protocols.tools import CallFragment
from quantlane.text.chat.messages import ToolCall

PATCH_TEXT = 'one\n"two" three'
SCRIPTED_CHUNKS = [
    *("[THINK]", "Hm.", "[/THINK]", "Sure.", "<|tool_call|>"),
    *('[{"name": "patch", "arguments": {"input": "one', '\\n\\"two\\"', ' three"}}'),
    ', {"name": "crm__find", "arguments": {"a": 1}}',
    ', {"name": "tool_search", "arguments": {"a": 2}}]',
]
TRUNCATING_TOKEN_COUNT = 7  # ends inside the input of the first call
GRAMMAR = {"syntax": "lark", "definition": "start: /(?s:.+)/"}
INPUT_SCHEMA = {"type": "object", "properties": {"input": {"type": "string"}}}
SCHEMAS = {"patch": INPUT_SCHEMA, "crm__find": SCHEMA, "tool_search": SCHEMA}
FIND_TOOL = {"type": "function", "name": "find", "parameters": SCHEMA, "strict": True}
NAMESPACE_TOOL = {"type": "namespace", "name": "crm", "description": "CRM.", "tools": [FIND_TOOL]}
CODEX_TOOLS = [
    {"type": "custom", "name": "patch", "format": {"type": "grammar", **GRAMMAR}},
    NAMESPACE_TOOL,
    {"type": "tool_search", "execution": "client", "parameters": SCHEMA},
    {"type": "web_search", "external_web_access": False},
]
RESPONSES_REQUEST = {"model": "agent", "input": "Hi", "temperature": 0, "tools": CODEX_TOOLS}
CHAT_REQUEST = {"model": "agent", "messages": GREETING_MESSAGES, "temperature": 0}
MESSAGES_REQUEST = {"model": "agent", "messages": GREETING_MESSAGES, "max_tokens": 50}
IMAGE_BLOCK = {
    "type": "image",
    "source": {"type": "base64", "media_type": "image/png", "data": "QUJD" * 5000},
}
TOOL_USE_MESSAGE = {
    "role": "assistant",
    "content": [{"type": "tool_use", "id": "call_1", "name": "read", "input": {}}],
}


@pytest.fixture(scope="module")
def agent_model(tmp_path_factory):
    path = tmp_path_factory.mktemp("agent") / "agent.gguf"
    write_scripted_model(path, SCRIPTED_CHUNKS, f"{{# {DELIMITERS} #}}{TEMPLATE}", DELIMITERS)
    with ql.load_model(path, "cpu", 2048, "exact", chunk=16, max_batch=4) as model:
        yield model


@pytest.fixture
def app(agent_model):
    return create_app({"agent": agent_model})


@pytest.fixture
def client(app):
    options = {"max_retries": 0, "_strict_response_validation": True, "api_key": "first"}
    return openai.OpenAI(base_url="http://localhost/v1", http_client=TestClient(app), **options)


@pytest.fixture
def anthropic_client(app):
    options = {"max_retries": 0, "_strict_response_validation": True, "api_key": "first"}
    return anthropic.Anthropic(base_url="http://localhost", http_client=TestClient(app), **options)


@pytest.fixture
def chat_spy(agent_model):
    with mock.patch.object(agent_model, "chat", wraps=agent_model.chat) as spy:
        yield spy


@pytest.fixture
def get_prompt(agent_model, chat_spy):
    """A function that returns the prompt of the last request."""

    def render_last_prompt():
        (messages, _), options = chat_spy.call_args
        return agent_model.template.render(messages, tools=options.get("tools"))

    return render_last_prompt


def get_tool_functions(chat_spy):
    return {tool["function"]["name"]: tool["function"] for tool in chat_spy.call_args[1]["tools"]}


def send_tool_result(anthropic_client, **fields):
    result = {"type": "tool_result", "tool_use_id": "call_1", **fields}
    messages = [*GREETING_MESSAGES, TOOL_USE_MESSAGE, {"role": "user", "content": [result]}]
    anthropic_client.beta.messages.create(**MESSAGES_REQUEST | {"messages": messages})


@pytest.mark.parametrize("separator", [None, "\n", ""])
def test_billing_header_is_removed(separator, client, anthropic_client, get_prompt):
    anthropic_client.messages.create(**MESSAGES_REQUEST, system="Be brief.")
    expected = get_prompt()
    texts = ["x-anthropic-billing-header: cc_version=2.1.9.f; cch=1a2b3;", "Be brief."]
    system = [{"type": "text", "text": text} for text in texts]
    if separator is not None:
        system = separator.join(texts)
    anthropic_client.messages.create(**MESSAGES_REQUEST, system=system)
    assert get_prompt() == expected
    messages = [{"role": "system", "content": system}, *GREETING_MESSAGES]
    client.chat.completions.create(**CHAT_REQUEST | {"messages": messages})
    assert get_prompt() == expected


def test_system_messages_keep_position_until_cleared(anthropic_client, chat_spy, get_prompt):
    messages = [
        *GREETING_MESSAGES,
        {"role": "system", "content": "Expired", "clear_at": "next_user_message"},
        {"role": "assistant", "content": "Hello"},
        *GREETING_MESSAGES,
        {"role": "system", "content": "Current", "clear_at": "next_user_message"},
        {"role": "system", "output_config": {"effort": "low"}},
    ]
    anthropic_client.beta.messages.create(**MESSAGES_REQUEST | {"messages": messages})
    roles = [message["role"] for message in chat_spy.call_args[0][0]]
    assert roles == ["user", "assistant", "user", "system"]
    assert "Current" in get_prompt() and "Expired" not in get_prompt()
    assert chat_spy.call_args[1]["variables"]["reasoning_effort"] == "low"


def test_consecutive_texts_are_separated(client, anthropic_client, get_prompt):
    texts = "My PIN is 12", "34 is my age"
    turns = [{"role": "user", "content": text} for text in texts]
    blocks = [{"role": "user", "content": [{"type": "text", "text": text} for text in texts]}]
    for messages in turns, blocks:
        anthropic_client.messages.create(**MESSAGES_REQUEST | {"messages": messages})
        assert "12\n" in get_prompt() and "\n34" in get_prompt()
    client.responses.create(model="agent", input=blocks)
    assert "12\n" in get_prompt() and "\n34" in get_prompt()


def test_structured_blocks_become_text_and_media_is_omitted(anthropic_client, get_prompt):
    text_blocks = [{"type": "text", "text": "Snippet"}]
    content = [
        {"type": "tool_reference", "tool_name": "Lookup"},
        {"type": "document", "title": "Memo", "source": {"type": "text", "data": "Body"}},
        {"type": "document", "source": IMAGE_BLOCK["source"]},
        {"type": "search_result", "title": "Hit", "source": "Wiki", "content": text_blocks},
        IMAGE_BLOCK,
    ]
    send_tool_result(anthropic_client, content=content)
    prompt = get_prompt()
    assert all(text in prompt for text in ("Lookup", "Memo", "Body", "Hit", "Wiki", "Snippet"))
    assert "QUJD" not in prompt and "image" in prompt


def test_failed_tool_result_is_an_error(anthropic_client, get_prompt):
    prompts = []
    for fields in {}, {"status": "failed"}, {"is_error": True}:
        send_tool_result(anthropic_client, content="No such file", **fields)
        prompts.append(get_prompt())
    assert prompts[0] != prompts[1] == prompts[2]


def test_hosted_tools_are_skipped_and_their_history_is_text(
    client, anthropic_client, chat_spy, get_prompt
):
    result = {"type": "web_search_result", "title": "Forecast", "encrypted_content": "QUJD"}
    blocks = [
        {"type": "server_tool_use", "id": "1", "name": "web_search", "input": {"query": "rain"}},
        {"type": "web_search_tool_result", "tool_use_id": "1", "content": [result]},
    ]
    messages = [*GREETING_MESSAGES, {"role": "assistant", "content": blocks}, *GREETING_MESSAGES]
    tools = [
        {"type": "web_search_20250305", "name": "web_search"},
        {"name": "patch", "input_schema": INPUT_SCHEMA, "strict": True},
    ]
    fields = {"messages": messages, "tools": tools, "max_tokens": 1}
    anthropic_client.messages.create(**MESSAGES_REQUEST | fields)
    [function] = get_tool_functions(chat_spy).values()
    assert function == {"name": "patch", "parameters": INPUT_SCHEMA, "strict": True}
    assert "rain" in get_prompt() and "Forecast" in get_prompt() and "QUJD" not in get_prompt()
    items = [
        *GREETING_MESSAGES,
        {"type": "web_search_call", "action": {"type": "search", "query": "snow"}},
        {"type": "image_generation_call", "result": "QUJD"},
        *GREETING_MESSAGES,
    ]
    client.responses.create(model="agent", input=items, tools=[{"type": "web_search"}])
    assert "snow" in get_prompt() and "QUJD" not in get_prompt()


def test_system_message_adds_and_removes_tools(anthropic_client, chat_spy):
    definition = {"name": "new", "input_schema": SCHEMA}
    changes = [
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": definition}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "old"}},
    ]
    fields = {"messages": [*GREETING_MESSAGES, {"role": "system", "content": changes}]}
    fields |= {"tools": [definition | {"name": "old"}], "max_tokens": 1}
    anthropic_client.beta.messages.create(**MESSAGES_REQUEST | fields)
    assert list(get_tool_functions(chat_spy)) == ["new"]


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"thread": {"type": "continue", "previous_message_id": "msg_1"}}, "thread"),
        ({"compaction": {"type": "summarize"}}, "compaction"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "compaction"),
        ({"messages": [{"role": "assistant", "content": [{"type": "compaction"}]}]}, "compaction"),
    ],
)
def test_server_side_history_is_rejected(fields, expected_message, anthropic_client):
    with pytest.raises(anthropic.BadRequestError, match=expected_message):
        anthropic_client.beta.messages.create(**MESSAGES_REQUEST | fields)


def test_earlier_reasoning_reaches_prompt(client, get_prompt):
    for field in "reasoning", "reasoning_content":
        message = {"role": "assistant", "content": "Hello", field: "Greet back"}
        messages = [*GREETING_MESSAGES, message, *GREETING_MESSAGES]
        client.chat.completions.create(**CHAT_REQUEST | {"messages": messages})
        assert "Greet back" in get_prompt()
    items = [
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": text}]}
        for text in ("First", "Second")
    ]
    client.responses.create(model="agent", input=[*GREETING_MESSAGES, *items, *GREETING_MESSAGES])
    assert "First\n\nSecond" in get_prompt()


@pytest.mark.parametrize(
    "fields",
    [
        {"thinking": {"type": "enabled", "budget_tokens": 0}},
        {"reasoning": {"max_tokens": 0}},
    ],
)
def test_reasoning_budget_is_passed_to_model(fields, client, anthropic_client, chat_spy):
    client.chat.completions.create(**CHAT_REQUEST, max_tokens=3, extra_body=fields)
    client.responses.create(model="agent", input="Hi", max_output_tokens=3, extra_body=fields)
    anthropic_client.messages.create(**MESSAGES_REQUEST, extra_body=fields)
    assert [call[1]["reasoning_budget"] for call in chat_spy.call_args_list] == [0] * 3


def test_n_predict_limits_output(client):
    options = {"extra_body": {"n_predict": 2}}
    assert client.chat.completions.create(**CHAT_REQUEST, **options).usage.completion_tokens == 2
    assert client.responses.create(model="agent", input="Hi", **options).usage.output_tokens == 2
    body = {"prompt": "Hi", "n_predict": 2}
    assert client.post("/completions", cast_to=object, body=body)["usage"]["completion_tokens"] == 2


def test_idle_streams_send_protocol_ping_events(client, anthropic_client, monkeypatch):
    monkeypatch.setattr("quantlane.server.request_context._PING_INTERVAL_SECONDS", 0)
    with client.responses.stream(**RESPONSES_REQUEST) as stream:
        events = list(stream)
        assert stream.get_final_response().output_text == "Sure."
    assert [event.type for event in events].count("response.in_progress") > 1
    assert [event.sequence_number for event in events] == list(range(len(events)))
    create_message = anthropic_client.messages.with_streaming_response.create
    with create_message(**MESSAGES_REQUEST, stream=True) as response:
        assert 'event: ping\ndata: {"type":"ping"}\n\n' in response.read().decode()


def test_codex_tools_produce_typed_output_items(client, chat_spy):
    with client.responses.stream(**RESPONSES_REQUEST) as stream:
        events = list(stream)
        streamed_response = stream.get_final_response()
    for response in streamed_response, client.responses.create(**RESPONSES_REQUEST):
        custom_call, function_call, search_call = response.output[2:]
        assert (custom_call.type, custom_call.input) == ("custom_tool_call", PATCH_TEXT)
        assert (function_call.namespace, function_call.name) == ("crm", "find")
        assert json.loads(function_call.arguments) == {"a": 1}
        assert (search_call.type, search_call.arguments) == ("tool_search_call", {"a": 2})
    input_deltas = [event.delta for event in events if event.type.endswith("call_input.delta")]
    assert len(input_deltas) > 1 and "".join(input_deltas) == PATCH_TEXT
    functions = get_tool_functions(chat_spy)
    assert list(functions) == list(SCHEMAS) and functions["crm__find"]["strict"]
    assert GRAMMAR["definition"] in str(functions["patch"])


def test_codex_history_round_trips_and_loads_searched_tools(client, chat_spy, get_prompt):
    response = client.responses.create(**RESPONSES_REQUEST)
    custom_id, function_id, search_id = (call.call_id for call in response.output[2:])
    image_part = {"type": "input_image", "image_url": "data:image/png;base64,QUJD"}
    loaded_tool = NAMESPACE_TOOL | {"name": "mcp__mail"}
    results = [
        {"type": "custom_tool_call_output", "call_id": custom_id, "output": "Patched"},
        {"type": "function_call_output", "call_id": function_id, "output": [image_part]},
        {"type": "tool_search_output", "call_id": search_id, "tools": [loaded_tool]},
    ]
    references = [{"type": "item_reference", "id": item.id} for item in response.output]
    prompts = set()
    for fields in (
        {"input": [*GREETING_MESSAGES, *response.output, *results]},
        {"input": [*GREETING_MESSAGES, *references, *results]},
        {"input": results, "previous_response_id": response.id},
    ):
        usage = client.responses.create(**RESPONSES_REQUEST | fields).usage
        prompts.add(get_prompt())
        count_response = client.responses.input_tokens.count(tools=CODEX_TOOLS, **fields)
        assert count_response.input_tokens == usage.input_tokens
    [prompt] = prompts
    assert json.dumps({"input": PATCH_TEXT}) in prompt and 'crm__find{"a": 1}' in prompt
    assert "Patched" in prompt and "QUJD" not in prompt
    assert list(get_tool_functions(chat_spy)) == [*SCHEMAS, "mcp__mail__find"]


def test_colliding_tool_names_are_rejected(client):
    tools = [NAMESPACE_TOOL, FIND_TOOL | {"name": "crm__find"}]
    with pytest.raises(openai.BadRequestError, match="two different tools"):
        client.responses.create(**RESPONSES_REQUEST | {"tools": tools})


def test_truncated_call_is_incomplete_and_not_in_history(client, chat_spy):
    *_, last_event = client.responses.create(
        **RESPONSES_REQUEST, max_output_tokens=TRUNCATING_TOKEN_COUNT, stream=True
    )
    response = last_event.response
    [call] = [item for item in response.output if item.type == "custom_tool_call"]
    assert (response.status, call.status) == ("incomplete", "incomplete")
    client.responses.create(**RESPONSES_REQUEST, previous_response_id=response.id)
    _, assistant_message, _ = chat_spy.call_args[0][0]
    assert "Sure." in str(assistant_message["content"]) and "tool_calls" not in assistant_message


def test_arguments_stream_in_fragments(client, anthropic_client):
    expected = [{"input": PATCH_TEXT}, {"a": 1}, {"a": 2}]
    functions = [{"name": name, "parameters": schema} for name, schema in SCHEMAS.items()]
    tools = [{"type": "function", "function": function} for function in functions]
    with client.chat.completions.stream(**CHAT_REQUEST, tools=tools) as stream:
        event_types = [event.type for event in stream]
        calls = stream.get_final_completion().choices[0].message.tool_calls
    assert [call.function.name for call in calls] == list(SCHEMAS)
    assert [json.loads(call.function.arguments) for call in calls] == expected
    assert event_types.count("tool_calls.function.arguments.delta") > len(calls)

    tools = [{"type": "function", **function} for function in functions]
    *events, last_event = client.responses.create(
        **RESPONSES_REQUEST | {"tools": tools}, stream=True
    )
    call = last_event.response.output[2]
    deltas = [
        event.delta for event in events if event.type.endswith("delta") and event.item_id == call.id
    ]
    assert len(deltas) > 1 and "".join(deltas) == call.arguments

    tools = [{"name": name, "input_schema": schema} for name, schema in SCHEMAS.items()]
    with anthropic_client.messages.stream(
        **MESSAGES_REQUEST, tools=tools, extra_body={"temperature": 0}
    ) as stream:
        event_types = [event.type for event in stream]
        blocks = stream.get_final_message().content
    assert [block.input for block in blocks[1:]] == expected
    assert event_types.count("input_json") > len(expected)


def test_chat_custom_tool_round_trips(client, get_prompt):
    custom_tool = {"name": "patch", "format": {"type": "grammar", "grammar": GRAMMAR}}
    fields = CHAT_REQUEST | {"tools": [{"type": "custom", "custom": custom_tool}]}
    fields["tool_choice"] = {"type": "custom", "custom": {"name": "patch"}}
    message = client.chat.completions.create(**fields, max_tokens=50).choices[0].message
    [call] = message.tool_calls
    assert call.type == "custom" and call.custom.name == "patch"
    result = {"role": "tool", "tool_call_id": call.id, "content": "Patched"}
    fields["messages"] = [*GREETING_MESSAGES, message, result]
    client.chat.completions.create(**fields, max_tokens=1)
    assert json.dumps({"input": call.custom.input}) in get_prompt()
    assert GRAMMAR["definition"] in get_prompt()


@pytest.mark.parametrize("ensure_ascii", [False, True])
def test_custom_input_is_decoded_at_every_split(ensure_ascii):
    arguments = {"input": 'a\\u "é"\n😀\\', "other": "b"}
    text = json.dumps(arguments, ensure_ascii=ensure_ascii)
    for chunks in [text, *([text[:offset], text[offset:]] for offset in range(len(text)))]:
        decoder = CustomInputDecoder()
        texts = [decoder.decode_fragment(CallFragment("1", "f", chunk, None)) for chunk in chunks]
        assert "".join(texts) == arguments["input"]
        assert not decoder.decode_fragment(
            CallFragment("1", "f", "", ToolCall("1", "f", arguments))
        )


def test_stored_response_is_retrieved_continued_and_deleted(client, get_prompt):
    first_response = client.responses.create(model="agent", input="One", instructions="Old")
    assert client.responses.retrieve(first_response.id) == first_response
    *_, last_event = client.responses.create(
        model="agent", input="Two", previous_response_id=first_response.id, stream=True
    )
    client.responses.delete(first_response.id)
    client.responses.create(model="agent", input="End", previous_response_id=last_event.response.id)
    assert "One" in get_prompt() and "Two" in get_prompt() and "Old" not in get_prompt()
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(first_response.id)


def test_response_is_visible_only_if_stored_with_same_api_key(client):
    stored_response = client.responses.create(model="agent", input="Hi")
    unstored_response = client.responses.create(model="agent", input="Hi", store=False)
    for api_key, response in ("second", stored_response), ("first", unstored_response):
        responses = client.with_options(api_key=api_key).responses
        for method in responses.retrieve, responses.delete:
            with pytest.raises(openai.NotFoundError):
                method(response.id)
        with pytest.raises(openai.BadRequestError) as bad_request:
            responses.create(model="agent", input="Hi", previous_response_id=response.id)
        assert bad_request.value.code == "previous_response_not_found"
        with pytest.raises(openai.BadRequestError, match="item_reference"):
            responses.create(model="agent", input=[{"id": response.output[0].id}])
    assert client.responses.retrieve(stored_response.id).id == stored_response.id


def test_store_evicts_least_recently_used_response(app, client):
    app.state.response_store = ResponseStore(max_bytes=60_000)

    def create_response(metadata_bytes):
        metadata = {"padding": "x" * metadata_bytes}
        return client.responses.create(model="agent", input="Hi", metadata=metadata)

    used_response = create_response(20_000)
    unused_response = create_response(20_000)
    client.responses.retrieve(used_response.id)
    assert create_response(20_000).store and not create_response(60_000).store
    assert client.responses.retrieve(used_response.id).store
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(unused_response.id)
