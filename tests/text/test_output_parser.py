"""The output parser gives the same result for any chunking of its input."""

import json
import re
from dataclasses import replace

import pytest
from text.template_outputs import (
    ARGUMENTS,
    STRING_SCHEMA,
    TEMPLATES,
    TOOLS,
    USER_MESSAGES,
    get_chat_template,
    get_example_calls,
    make_output_format,
    make_tool,
    read_template_source,
    render_output,
)

from quantlane import ToolCall
from quantlane.text import TextStream
from quantlane.text.parsing.delimiters import TOOL_CALL_FORMATS
from quantlane.text.parsing.output_parser import OutputParser, ParsingTextStream

QWEN_TEMPLATE = "Qwen-Qwen3-0.6B"
QWEN_XML_TEMPLATE = "Qwen3-Coder"
LLAMA_TEMPLATE = "meta-llama-Llama-3.1-8B-Instruct"
GPT_OSS_TEMPLATE = "openai-gpt-oss-120b"
LFM_TEMPLATE = "LFM2.5-8B-A1B"
GRANITE_TEMPLATE = "ibm-granite-granite-3.3-2B-Instruct"
CALL_JSON = '{"name": "get", "arguments": {}}'
TAGGED_CALL = f"<tool_call>\n{CALL_JSON}\n</tool_call>"


def join_output(parsed_output):
    calls = [(call.name, call.arguments) for call in parsed_output.tool_calls]
    return "".join(parsed_output.content), "".join(parsed_output.reasoning), calls


def join_call_deltas(parsed_output):
    """Return the name and argument text of each started call. Check the complete calls."""
    deltas_by_id = {}
    for call_delta in parsed_output.tool_call_deltas:
        deltas_by_id.setdefault(call_delta.id, []).append(call_delta)
        assert call_delta.index == len(deltas_by_id) - 1
    calls_by_id = {
        call_id: (deltas[0].name, "".join(call_delta.arguments for call_delta in deltas))
        for call_id, deltas in deltas_by_id.items()
    }
    for call in parsed_output.tool_calls:
        tool_name, arguments_json = calls_by_id[call.id]
        assert tool_name == call.name
        assert json.dumps(json.loads(arguments_json)) == json.dumps(call.arguments)
    return list(calls_by_id.values())


def run_parser(output_format, chunks, is_truncated=False):
    """Return the joined output and the joined call deltas."""
    parser = OutputParser(output_format)
    for chunk in chunks:
        parser.push(chunk)
    parser.finish(is_truncated)
    return join_output(parser.parsed_output), join_call_deltas(parser.parsed_output)


def parse_chunks(output_format, chunks):
    return run_parser(output_format, chunks)[0]


def parse_all_splits(output_format, text):
    expected = parse_chunks(output_format, [text])
    assert parse_chunks(output_format, text) == expected
    for split_offset in range(len(text)):
        assert (
            parse_chunks(output_format, [text[:split_offset], text[split_offset:]]) == expected
        ), split_offset
    return expected


def parse_tokens(output_format, text, stop=None):
    tokenizer = get_chat_template()._tokenizer
    token_ids = tokenizer.encode(text, False)
    stream = ParsingTextStream(tokenizer, stop, output_format)
    assert list(stream.pieces(token_ids)) == list(TextStream(tokenizer, stop).pieces(token_ids))
    return join_output(stream.parsed_output)


@pytest.mark.parametrize("name", TEMPLATES)
def test_template_output_round_trips_through_parser(name):
    variables = {"enable_thinking": True} if "R1" not in name else {}
    output_format = make_output_format(name, **variables)
    calls = get_example_calls(name)
    assert output_format.call_format == TOOL_CALL_FORMATS[TEMPLATES[name]]
    # These templates cannot render content and calls in one message.
    content = (
        "" if re.search("gpt-oss|Hermes|meta-llama|Mistral-(Nemo|Small)", name) else "Let me look."
    )
    text = render_output(name, calls, content, "It is\n\nwet?", **variables)
    expected = content * (content in text), "It is\n\nwet?" * ("wet?" in text), calls
    assert parse_all_splits(output_format, text) == expected
    assert parse_tokens(output_format, text) == expected
    # Unlike ==, this comparison distinguishes False from 0.
    assert json.dumps(parse_chunks(output_format, [text])[2][0][1]) == json.dumps(ARGUMENTS)
    plain_text = render_output(name, [], "A {b} <c>\n\n[d]", "Hm", **variables)
    assert parse_all_splits(output_format, plain_text) == (
        "A {b} <c>\n\n[d]",
        "Hm" * ("Hm" in plain_text),
        [],
    )


@pytest.mark.parametrize("name", TEMPLATES)
def test_incomplete_or_unknown_tool_call_is_parsed_as_content(name):
    def strip_header(message):
        return message.rpartition("<|message|>")[2]

    output_format = replace(make_output_format(name), prompt_suffix="")
    text = render_output(name, get_example_calls(name)[:1]).rpartition("</think>")[2].lstrip("\n")
    for split_offset in range(text.index("city"), text.index("kelvin"), 7):
        assert parse_chunks(output_format, text[:split_offset]) == (
            strip_header(text[:split_offset]),
            "",
            [],
        )
    unknown_call_text = text.replace("get_weather", "get_whether")
    assert parse_tokens(output_format, unknown_call_text) == (
        strip_header(unknown_call_text),
        "",
        [],
    )


@pytest.mark.parametrize(
    "name, text, expected",
    [
        (QWEN_TEMPLATE, "\n a <think>b</think> \n", ("\n a <think>b</think> \n", "", [])),
        (QWEN_TEMPLATE, "\n<think>\na\n</think>\n\n    b\n", ("    b\n", "a", [])),
        (QWEN_TEMPLATE, f"<think>{TAGGED_CALL} </thi", ("", f"{TAGGED_CALL} </thi", [])),
        (QWEN_TEMPLATE, f"a\n{TAGGED_CALL}\n{TAGGED_CALL}\nb\n", ("a\nb", "", [("get", {})] * 2)),
        (
            QWEN_TEMPLATE,
            f"<tool_call>{{oops {TAGGED_CALL}",
            ("<tool_call>{oops", "", [("get", {})]),
        ),
        (
            QWEN_TEMPLATE,
            r'<tool_call>{"arguments": "{\"a\": \"</tool_call>\\\\\"}", "name": "get"}</tool_call>',
            ("", "", [("get", {"a": "</tool_call>\\"})]),
        ),
        (
            LLAMA_TEMPLATE,
            '\n{"type": "function", "name": "get", "parameters": {}}',
            ("", "", [("get", {})]),
        ),
        (LLAMA_TEMPLATE, f"Like so: {CALL_JSON}", (f"Like so: {CALL_JSON}", "", [])),
        (LLAMA_TEMPLATE, '{"name": "Ann"}', ('{"name": "Ann"}', "", [])),
        (GRANITE_TEMPLATE, f"<|tool_call|>[{CALL_JSON}, {CALL_JSON}]", ("", "", [("get", {})] * 2)),
        (GRANITE_TEMPLATE, f'<|tool_call|>[{CALL_JSON}, {{"na', (' {"na', "", [("get", {})])),
        (GRANITE_TEMPLATE, f"<tool_call>[{CALL_JSON}]", ("", "", [("get", {})])),
        (GRANITE_TEMPLATE, "<think>a</think><response>b</response>", ("b", "a", [])),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "[THINK]a[/THINK]b", ("b", "a", [])),
        ("deepseek-ai-DeepSeek-R1-Distill-Llama-8B", "a\n</think>\n\nb", ("b", "a", [])),
        (
            GPT_OSS_TEMPLATE,
            "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>commentary"
            "<|message|>b<|end|><|start|>assistant<|channel|>commentary to=functions.get "
            "<|constrain|>json<|message|>{}",
            ("b", "a", [("get", {})]),
        ),
        (GPT_OSS_TEMPLATE, "<|channel|>final <|constrain|>json<|message|>{}", ("{}", "", [])),
        (
            GPT_OSS_TEMPLATE,
            "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>",
            ("", "a", []),
        ),
        (
            LFM_TEMPLATE,
            r"""<|tool_call_start|>[get(a='it\'s "\x41\d\n', b=(None, True), c={'d': -1e3})]"""
            "<|tool_call_end|>",
            ("", "", [("get", {"a": "it's \"A\\d\n", "b": [None, True], "c": {"d": -1000}})]),
        ),
    ],
)
def test_irregular_output_is_parsed(name, text, expected):
    assert parse_all_splits(make_output_format(name), text) == expected


@pytest.mark.parametrize(
    "arguments",
    ['{"a": b}', '{"a": NaN}', r'{"a": "\ud800"}', "[]", '{"a":' * 2000 + "1" + "}" * 2000],
)
def test_tool_call_with_non_object_arguments_is_parsed_as_content(arguments):
    text = TAGGED_CALL.replace("{}", arguments)
    assert parse_chunks(make_output_format(QWEN_TEMPLATE), [text]) == (text, "", [])


@pytest.mark.parametrize(
    "schema, text, value",
    [
        (STRING_SCHEMA, '"a"', '"a"'),
        (STRING_SCHEMA, "null", "null"),
        (STRING_SCHEMA, "\n a\n", "\n a\n"),
        ({"anyOf": [STRING_SCHEMA, {"type": "null"}], "default": None}, "None", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"$ref": "#/properties/b"}, "true", "true"),
        ({"type": "string", "pattern": "^[0-9]+$"}, "12", "12"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"type": "number"}, "2", 2),
        ({"type": "integer"}, "many", "many"),
        ({"type": "array"}, "['a', True]", ["a", True]),
        ({}, "[1]", [1]),
    ],
)
def test_schema_determines_type_of_tagged_value(schema, text, value):
    output_format = make_output_format(
        QWEN_XML_TEMPLATE, [make_tool("f", a=schema, b=STRING_SCHEMA)]
    )
    call = (
        f"<tool_call>\n<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function></tool_call>"
    )
    assert parse_chunks(output_format, [call])[2] == [("f", {"a": value})]


@pytest.mark.parametrize("name", TEMPLATES)
def test_tool_call_object_renders_like_dict(name):
    def render_call(call):
        assistant_message = {"role": "assistant", "content": "", "tool_calls": [call]}
        result = {"role": "tool", "tool_call_id": "call_1", "content": "Wet"}
        return re.sub(
            r"\d", "", template.render([*USER_MESSAGES, assistant_message, result], tools=TOOLS)
        )

    template = get_chat_template()
    function = {"name": "get_weather", "arguments": {"city": "Oslo"}}
    template.source = read_template_source(name)
    expected = render_call({"id": "call_1", "function": function})
    assert render_call(ToolCall("call_1", **function)) == expected


def test_stop_strings_do_not_match_inside_control_tokens():
    output_format = make_output_format(QWEN_TEMPLATE)
    actual = parse_tokens(output_format, f"a{TAGGED_CALL}b. c", ["tool_call", "a{x", ". "])
    assert actual == ("ab", "", [("get", {})])
    assert parse_tokens(output_format, f"a{TAGGED_CALL}", "<tool_call>") == ("a", "", [])


def test_unambiguous_output_is_emitted_immediately():
    parser = OutputParser(make_output_format(QWEN_TEMPLATE))
    for text, expected in [
        ("<think>a", ("", "a", [])),
        ("</think>b <", ("b", "a", [])),
        (" c", ("b < c", "a", [])),
        (TAGGED_CALL, ("b < c", "a", [("get", {})])),
    ]:
        parser.push(text)
        assert join_output(parser.parsed_output) == expected
