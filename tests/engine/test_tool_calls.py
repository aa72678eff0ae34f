"""Reasoning and tool calls in the results of `Model.chat`."""

import asyncio
import json

import pytest
from scripted_models import write_scripted_model
from tiny_models import CHAT_TEMPLATE, get_tiny_model

import quantlane as ql

SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"]}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in "fg"]
CHUNKS = ["[THINK]", "Hm,", " so.", "[/THINK]", "Well.", "<|tool_call|>"]
CHUNKS += ['[{"name": "f", ', '"arguments": {"a": 1}}', ', {"name": "g", "arguments": {"a": 2}}]']
DELIMITERS = "[THINK]", "[/THINK]", "<|tool_call|>"
EXPECTED_CALLS = [ql.ToolCall("", "f", {"a": 1}), ql.ToolCall("", "g", {"a": 2})]
MESSAGES = [("user", "Hi")]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    template = f"{{# {DELIMITERS} #}}{{{{ tools | tojson if tools }}}}{CHAT_TEMPLATE}"
    path = tmp_path_factory.mktemp("scripted") / "model.gguf"
    return ql.load_model(
        write_scripted_model(path, CHUNKS, template, DELIMITERS), "cpu", 512, "exact"
    )


def test_completion_is_parsed_and_streamed_text_is_raw(model):
    generation = model.chat(MESSAGES, tools=TOOLS)
    assert list(generation) == [chunk for chunk in CHUNKS if chunk not in DELIMITERS]
    completion = generation.result()
    assert (completion.reasoning, completion.content, completion.tool_calls) == (
        "Hm, so.",
        "Well.",
        EXPECTED_CALLS,
    )
    assert (
        completion.finish_reason == "tool_calls"
        and completion.tool_calls[0].id != completion.tool_calls[1].id
    )
    assert model.chat_batch([MESSAGES], tools=TOOLS)[0].tool_calls == EXPECTED_CALLS


def test_reasoning_tokens_include_delimiters(model):
    assert model.chat(MESSAGES).result().usage.reasoning_tokens == 4
    assert model.chat(MESSAGES, max_tokens=2).result().usage.reasoning_tokens == 2
    assert model.generate("Hi").result().usage.reasoning_tokens == 0


def test_stop_reason_is_stop_string_or_stop_id(model):
    token_ids = model.chat(MESSAGES).result().token_ids
    for options, expected in [
        ({}, None),
        ({"max_tokens": 2}, None),
        ({"stop": ["Well", ", so"]}, ", so"),
        ({"stop": "so.[/THINK]"}, "so.[/THINK]"),
        ({"stop_ids": [token_ids[2]]}, token_ids[2]),
    ]:
        assert model.chat(MESSAGES, **options).result().stop_reason == expected


def test_chat_deltas_separate_reasoning_content_and_tool_calls(model):
    async def collect_deltas():
        return [delta async for delta in model.chat(MESSAGES, tools=TOOLS).deltas()]

    generation = model.chat(MESSAGES, tools=TOOLS)
    deltas = list(generation.deltas())
    assert [(d.reasoning, d.content, d.tool_calls, len(d.token_ids)) for d in deltas] == [
        ("Hm,", "", [], 2),
        (" so.", "", [], 1),
        ("", "Well.", [], 2),
        ("", "", EXPECTED_CALLS[:1], 3),
        ("", "", EXPECTED_CALLS[1:], 1),
    ]
    assert [i for delta in deltas for i in delta.token_ids] == generation.result().token_ids
    assert deltas[-1].tool_calls[0].id == generation.result().tool_calls[1].id
    assert asyncio.run(collect_deltas()) == deltas


def test_tool_call_deltas_concatenate_to_arguments(model):
    generation = model.chat(MESSAGES, tools=TOOLS)
    call_deltas = [item for delta in generation.deltas() for item in delta.tool_call_deltas]
    assert {call_delta.index for call_delta in call_deltas} == {0, 1}
    for index, call in enumerate(generation.result().tool_calls):
        fragments = [call_delta for call_delta in call_deltas if call_delta.index == index]
        assert {(fragment.id, fragment.name) for fragment in fragments} == {(call.id, call.name)}
        assert json.loads("".join(fragment.arguments for fragment in fragments)) == call.arguments


def test_generate_and_generate_ids_yield_deltas(model):
    generation = model.generate("Hi", stop="ell")
    assert [delta.content for delta in generation.deltas()] == ["Hm,", " so.", "W"]
    assert generation.result().content == "Hm, so.W"
    assert [len(delta.token_ids) for delta in model.generate_ids([7], 3).deltas()] == [1, 1, 1]


def test_truncated_tool_call_is_not_content(model):
    completion = model.chat(MESSAGES, 7, tools=TOOLS).result()
    assert (completion.content, completion.finish_reason) == ("Well.", "length")


def test_disabling_parallel_tool_calls_stops_after_first_call(model):
    completion = model.chat(MESSAGES, tools=TOOLS, parallel_tool_calls=False).result()
    assert completion.tool_calls == EXPECTED_CALLS[:1]
    assert completion.finish_reason == "tool_calls"
    assert len(completion.token_ids) == 9


def test_tool_choice_none_omits_tools_from_prompt(model):
    completion = model.chat(MESSAGES, tools=TOOLS, tool_choice="none").result()
    baseline = model.chat(MESSAGES).result()
    assert (completion.tool_calls, completion.finish_reason) == ([], "stop")
    assert completion.usage.prompt_tokens == baseline.usage.prompt_tokens


@pytest.mark.parametrize(
    "options, message",
    [
        ({"tool_choice": "required"}, "no tools are given"),
        ({"tool_choice": "h", "tools": TOOLS}, "one of the tools: f, g"),
        ({"tool_choice": True, "tools": TOOLS}, "tool_choice must be"),
        ({"tools": [{"name": "f", "parameters": "a"}]}, "parameters of the tool 'f'"),
    ],
)
def test_invalid_tool_options_raise_before_generation(model, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        model.chat(MESSAGES, **options)


@pytest.mark.parametrize("choice, names", [("required", "fg"), ("g", "g")])
def test_tool_choice_forces_call_without_template_support(choice, names):
    model = ql.load_model(get_tiny_model("qwen2").to_gguf(), "cpu", 512, "exact")
    for seed in range(3):
        options = {"temperature": 1.5, "seed": seed, "parallel_tool_calls": False}
        completion = model.chat(MESSAGES, tools=TOOLS, tool_choice=choice, **options).result()
        [call] = completion.tool_calls
        assert call.name in names and call.arguments in ({"a": 1}, {"a": 2})
        assert (completion.content, completion.finish_reason) == ("", "tool_calls")


def test_constraint_applies_after_reasoning(model):
    completion = model.chat(MESSAGES, regex="[0-9]{3}").result()
    assert (
        completion.reasoning == "Hm, so."
        and completion.content.isdigit()
        and len(completion.content) == 3
    )


@pytest.mark.parametrize("draft", [None, "ngram"])
def test_auto_tool_choice_constrains_call_but_not_content(tmp_path, draft):
    template = f"{{# {DELIMITERS} #}}{{{{ tools | tojson if tools }}}}{CHAT_TEMPLATE}"
    path = write_scripted_model(tmp_path / "model.gguf", CHUNKS, template, DELIMITERS)
    model = ql.load_model(path, "cpu", 512, "exact", draft=draft)
    schema = SCHEMA | {"properties": {"a": {"const": 7}}}
    tools = [{"name": "h", "parameters": schema}]
    completion = model.chat(MESSAGES, 300, tools=tools, parallel_tool_calls=False).result()
    assert (completion.reasoning, completion.content) == ("Hm, so.", "Well.")
    assert completion.tool_calls == [ql.ToolCall("", "h", {"a": 7})]


def test_only_strict_call_is_validated_after_generation(model):
    function = {"name": "f", "parameters": SCHEMA | {"not": {"required": ["a"]}}}
    assert model.chat(MESSAGES, tools=[function, TOOLS[1]]).result().tool_calls == EXPECTED_CALLS
    with pytest.raises(ql.GrammarError, match="call of tool 'f' violates the schema's not"):
        for delta in model.chat(MESSAGES, tools=[function | {"strict": True}]).deltas():
            assert not delta.tool_calls


def test_malformed_schema_is_refused_only_for_strict_tool(model):
    function = {"name": "f", "parameters": {"properties": {"a": {"$ref": "#/missing"}}}}
    assert model.chat(MESSAGES, tools=[function, TOOLS[1]]).result().tool_calls == EXPECTED_CALLS
    with pytest.raises(ValueError, match=r"tool 'f'.*missing"):
        model.chat(MESSAGES, tools=[function | {"strict": True}])
