"""Tool calls that deviate from the template's format are parsed, and typed by their schema."""

import json
from dataclasses import replace

import pytest
from text.template_outputs import STRING_SCHEMA, make_output_format, make_tool
from text.test_output_parser import (
    GPT_OSS_TEMPLATE,
    GRANITE_TEMPLATE,
    LFM_TEMPLATE,
    LLAMA_TEMPLATE,
    QWEN_TEMPLATE,
    QWEN_XML_TEMPLATE,
    parse_all_splits,
    parse_chunks,
    parse_tokens,
)
from text.test_parser_scaling import TEMPLATES_BY_FORMAT, get_format_and_call

from quantlane.text.parsing.output_parser import OutputParser

GEMMA_TEMPLATE = "google-gemma-4-31B-it"
DSML_TEMPLATE = "deepseek-ai-DeepSeek-V4"
GLM_TEMPLATE = "GLM-4.6"
KIMI_TEMPLATE = "Kimi-K2-Thinking"
MISTRAL_TEMPLATE = "mistralai-Ministral-3-14B-Reasoning-2512"
INTEGER_SCHEMA = {"type": "integer"}
NULL_SCHEMA = {"type": "null"}
TOOLS = [make_tool("f", s=STRING_SCHEMA, n=INTEGER_SCHEMA)]
CALL = ("f", {"s": "a, b", "n": 1})
ARGUMENTS_JSON = json.dumps(CALL[1])
CALL_JSON = f'{{"name": "f", "arguments": {ARGUMENTS_JSON}}}'
XML_ARGUMENTS = "<parameter=s>\na, b\n</parameter>\n<parameter=n>\n1\n</parameter>\n"
XML_CALL = f"<tool_call>\n<function=f>\n{XML_ARGUMENTS}</function>\n</tool_call>"
GEMMA_CALL = '<|tool_call>call:f{s:<|"|>a, b<|"|>,n:1}<tool_call|>'
GLM_CALL = (
    "<tool_call>f\n<arg_key>s</arg_key>\n<arg_value>a, b</arg_value>\n"
    "<arg_key>n</arg_key>\n<arg_value>1</arg_value>\n</tool_call>"
)
DSML_CALL = (
    '<|DSML|invoke name="f">\n<|DSML|parameter name="s" string="true">a, b</|DSML|parameter>\n'
    '<|DSML|parameter name="n" string="false">1</|DSML|parameter>\n</|DSML|invoke>'
).replace("|", "\uff5c")
KIMI_CALL = f"<|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{ARGUMENTS_JSON}"
MISTRAL_CALL = f"[TOOL_CALLS]f[ARGS]{ARGUMENTS_JSON}"
LFM_CALL = "f(s='a, b', n=1)"


def make_format(template_name, tools=TOOLS):
    return replace(make_output_format(template_name, tools), prompt_suffix="")


@pytest.mark.parametrize(
    "template_name, text",
    [
        (QWEN_TEMPLATE, f"<tool_call>{CALL_JSON}"),
        (QWEN_TEMPLATE, f"<tool_call>{CALL_JSON[:-1]}</tool_call>"),
        (QWEN_TEMPLATE, f"<tool_call>{CALL_JSON[:-2]}</tool_call>"),
        (QWEN_TEMPLATE, f"<tool_call>{CALL_JSON}}}</tool_call></tool_call>"),
        (QWEN_TEMPLATE, f"<tool_call>```json\n{CALL_JSON}\n```</tool_call>"),
        (QWEN_TEMPLATE, "<tool_call>{'name': 'f', 'arguments': {s: 'a, b', n: 1,}}</tool_call>"),
        (QWEN_TEMPLATE, f'<tool_call>{{"function": {CALL_JSON}, "id": "x"}}</tool_call>'),
        (QWEN_TEMPLATE, f'<tool_call>{{"args": {ARGUMENTS_JSON}, "name": "f"}}</tool_call>'),
        (QWEN_TEMPLATE, '<tool_call>{"name": "functions.f", "s": "a, b", "n": 1}</tool_call>'),
        (QWEN_XML_TEMPLATE, XML_CALL.replace("</parameter>\n", "", 1)),
        (QWEN_XML_TEMPLATE, XML_CALL.replace("</parameter>\n", "")),
        (QWEN_XML_TEMPLATE, XML_CALL.replace("</parameter>\n", "").replace("\n", "")),
        (QWEN_XML_TEMPLATE, XML_CALL.replace("</parameter>", "</parameter></parameter>")),
        (QWEN_XML_TEMPLATE, XML_CALL.replace("</function>", "")),
        (QWEN_XML_TEMPLATE, XML_CALL.replace("<tool_call>\n", "")),
        (QWEN_XML_TEMPLATE, XML_CALL.replace("=s>", ' name="s">').replace("=f>", '="f">')),
        (QWEN_XML_TEMPLATE, f"<function=f>{XML_ARGUMENTS}</function>"),
        (QWEN_XML_TEMPLATE, f"<tool_call>{CALL_JSON}</tool_call>"),
        (GLM_TEMPLATE, GLM_CALL.replace("</arg_value>", "")),
        (DSML_TEMPLATE, DSML_CALL),
        (DSML_TEMPLATE, DSML_CALL.replace('"false"', '"true"')),
        (DSML_TEMPLATE, DSML_CALL.replace('"true"', '"false"')),
        (DSML_TEMPLATE, DSML_CALL.replace(' string="false"', "")),
        (KIMI_TEMPLATE, KIMI_CALL),
        (KIMI_TEMPLATE, KIMI_CALL.replace("functions.f:0", "f")),
        (MISTRAL_TEMPLATE, MISTRAL_CALL.replace("[ARGS]", "")),
        (MISTRAL_TEMPLATE, f"[TOOL_CALLS][{CALL_JSON}]"),
        (GRANITE_TEMPLATE, f"<tool_call>{CALL_JSON}</tool_call>"),
        (LFM_TEMPLATE, f"<|tool_call_start|> [{LFM_CALL}] <|tool_call_end|>"),
        (LFM_TEMPLATE, f"<|tool_call_start|>{LFM_CALL}<|tool_call_end|>"),
        (LFM_TEMPLATE, '<|tool_call_start|>[f(s="""a, b""", n="1")]<|tool_call_end|>'),
        (GEMMA_TEMPLATE, GEMMA_CALL.replace('s:<|"|>', "s:")),
        (GEMMA_TEMPLATE, GEMMA_CALL.replace(">call:", ">:")),
        (GEMMA_TEMPLATE, GEMMA_CALL.replace(">call:", ">")),
        (GEMMA_TEMPLATE, GEMMA_CALL.replace(",n", "n")),
        (GEMMA_TEMPLATE, GEMMA_CALL.replace("{", "(").replace("}", ")")),
        (GEMMA_TEMPLATE, GEMMA_CALL.replace("{", "({").replace("}", "})")),
        (GEMMA_TEMPLATE, f"<|tool_call>call:{LFM_CALL}<tool_call|>"),
        (GEMMA_TEMPLATE, '<|tool_call>call:f{n:1s:<|"|>a, b<|"|>}<tool_call|>'),
        (GEMMA_TEMPLATE, '<|tool_call>call:f{n:1,s:<|"|>a, b}<tool_call|>'),
        (GPT_OSS_TEMPLATE, f"<|channel|>final<|channel|>analysis to=f<|message|>{ARGUMENTS_JSON}"),
        (GPT_OSS_TEMPLATE, f"<|start|>assistant to=functions.f<|message|>{ARGUMENTS_JSON}"),
    ],
)
def test_irregular_call_is_parsed(template_name, text):
    output_format = make_format(template_name)
    assert parse_all_splits(output_format, text) == ("", "", [CALL])
    assert parse_tokens(output_format, text) == ("", "", [CALL])


@pytest.mark.parametrize(
    "template_name, text",
    [
        (LLAMA_TEMPLATE, f"{CALL_JSON}; {CALL_JSON}"),
        (LLAMA_TEMPLATE, f"{CALL_JSON}\n{CALL_JSON}"),
        (QWEN_TEMPLATE, f"<tool_call>{CALL_JSON}\n{CALL_JSON}</tool_call>"),
        (QWEN_TEMPLATE, f"<tool_call>[{CALL_JSON}, {CALL_JSON}]</tool_call>"),
        (QWEN_TEMPLATE, f"<tool_call>{CALL_JSON}" * 2),
        (QWEN_XML_TEMPLATE, XML_CALL.replace("</parameter>\n", "") * 2),
        (QWEN_XML_TEMPLATE, (XML_CALL * 2).replace("</tool_call><tool_call>", "")),
        (DSML_TEMPLATE, DSML_CALL * 2),
        (KIMI_TEMPLATE, KIMI_CALL * 2),
    ],
)
def test_all_calls_are_parsed(template_name, text):
    output_format = make_format(template_name)
    assert parse_all_splits(output_format, text) == ("", "", [CALL] * 2)
    assert parse_chunks(replace(output_format, parallel_tool_calls=False), text)[2] == [CALL]


@pytest.mark.parametrize(
    "template_name, start_delimiter, end_delimiter, call",
    [
        ("Qwen3.5-4B", "<think>", "</think>", XML_CALL),
        (GEMMA_TEMPLATE, "<|channel>thought\n", "<channel|>", GEMMA_CALL),
        (MISTRAL_TEMPLATE, "[THINK]", "[/THINK]", MISTRAL_CALL),
        (KIMI_TEMPLATE, "<think>", "</think>", KIMI_CALL),
    ],
)
def test_call_in_reasoning_is_parsed_only_at_end_of_output(
    template_name, start_delimiter, end_delimiter, call
):
    output_format = make_format(template_name)
    incomplete_call = call[: call.index("a, b")]
    for text, expected in [
        (f"Hm\n{call}{call}\n", ("", "Hm", [CALL] * 2)),
        (f"{call} or {call}", ("", f"{call} or", [CALL])),
        (f"{call} no{end_delimiter}Yes.", ("Yes.", f"{call} no", [])),
        (f"{call}{end_delimiter}", ("", call, [])),
        (f"{incomplete_call}x{end_delimiter}{call}", ("", f"{incomplete_call}x", [CALL])),
    ]:
        assert parse_chunks(output_format, [start_delimiter + text]) == expected
        assert parse_chunks(output_format, start_delimiter + text) == expected
    parser = OutputParser(output_format)
    parser.push(start_delimiter + call)
    parser.finish(is_truncated=True)
    assert ("".join(parser.parsed_output.reasoning), parser.parsed_output.tool_calls) == (call, [])


@pytest.mark.parametrize(
    "template_name, text, reasoning",
    [
        (GPT_OSS_TEMPLATE, "<|channel|>final<|channel|>final<|message|>Yes.", ""),
        (GPT_OSS_TEMPLATE, "<|channel|>final<|message|>" * 2 + "Yes.", ""),
        (GPT_OSS_TEMPLATE, "<|channel|>commentary to=assistant<|channel|>final<|message|>Yes.", ""),
        (GPT_OSS_TEMPLATE, "<|channel|>commentary <|constrain|>text<|message|>Yes.", ""),
        (GPT_OSS_TEMPLATE, " to=user<|channel|>final<|message|>Yes.<|end|>", ""),
        (GPT_OSS_TEMPLATE, "<|start|>assistant<|message|>Yes.", ""),
        (GPT_OSS_TEMPLATE, "<|channel|>finalYes.<|end|>", ""),
        (GPT_OSS_TEMPLATE, "<|channel|>analysis<|channel|>final<|message|>Yes.", ""),
        (
            GPT_OSS_TEMPLATE,
            "<|channel|>analysis x<|message|>Hm<|channel|>final<|message|>Yes.",
            "Hm",
        ),
        (GEMMA_TEMPLATE, "<|channel><|channel>thought\nHm<channel|>Yes.<channel|>", "Hm"),
        (GEMMA_TEMPLATE, "Yes.<|channel>thought\n<channel|>", ""),
        (QWEN_TEMPLATE, "<think>Hm</think>\n</think>\n\nYes.", "Hm"),
        (LFM_TEMPLATE, "Yes.<|tool_call_start|>[]<|tool_call_end|>", ""),
    ],
)
def test_stray_delimiters_are_not_content(template_name, text, reasoning):
    output_format = make_format(template_name)
    assert parse_all_splits(output_format, text) == ("Yes.", reasoning, [])
    assert parse_tokens(output_format, text) == ("Yes.", reasoning, [])


def parse_value(template_name, schema, text):
    """Return the JSON of the parsed value, which distinguishes 1 from 1.0 and True."""
    call = {
        QWEN_TEMPLATE: f'<tool_call>{{"name": "f", "arguments": {{"v": {text}}}}}</tool_call>',
        QWEN_XML_TEMPLATE: f"<function=f>\n<parameter=v>\n{text}\n</parameter>\n</function>",
        GEMMA_TEMPLATE: f"<|tool_call>call:f{{v:{text}}}<tool_call|>",
        LFM_TEMPLATE: f"<|tool_call_start|>[f(v={text})]<|tool_call_end|>",
    }[template_name]
    output_format = make_format(template_name, [make_tool("f", v=schema, s=STRING_SCHEMA)])
    [(_, arguments)] = parse_all_splits(output_format, call)[2]
    return json.dumps(arguments["v"])


@pytest.mark.parametrize(
    "text",
    [
        '    "left-pad"',
        r'"D:\temp"',
        "3.10",
        "[1]",
        "",
        "a\n",
        "use <parameter=s> or\n<parameter=other> here",
        "a</parameter> b\n</function>\n</tool_call> c",
    ],
)
@pytest.mark.parametrize(
    "schema",
    [
        {"type": "string", "minLength": 1},
        {"oneOf": [STRING_SCHEMA, NULL_SCHEMA]},
        {"allOf": [{"$ref": "#/properties/s"}, {}], "description": "A path"},
        {"anyOf": [{"not": {}}, {"type": "STRING"}]},
    ],
)
def test_tagged_string_is_unchanged(schema, text):
    assert parse_value(QWEN_XML_TEMPLATE, schema, text) == json.dumps(text)


@pytest.mark.parametrize(
    "schema, text, expected",
    [
        ({"type": ["string", "integer"]}, "007", "007"),
        ({"type": ["string", "integer"]}, "2 days", "2 days"),
        ({"type": ["string", "integer"]}, "2", 2),
        ({"type": ["string", "object"]}, "{not json", "{not json"),
        ({"type": ["string", "object"]}, '{"a": 1}', {"a": 1}),
        ({"type": "string", "nullable": True}, "null", None),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["a"]}, '"a"', "a"),
        ({"type": "boolean"}, "TRUE", True),
        (INTEGER_SCHEMA, '"3"', 3),
        ({"type": "array", "items": STRING_SCHEMA}, "[1.10]", ["1.10"]),
    ],
)
def test_tagged_value_has_type_of_schema(schema, text, expected):
    assert parse_value(QWEN_XML_TEMPLATE, schema, text) == json.dumps(expected)


@pytest.mark.parametrize("template_name", [QWEN_TEMPLATE, GEMMA_TEMPLATE, LFM_TEMPLATE])
@pytest.mark.parametrize(
    "schema, text, expected",
    [
        (STRING_SCHEMA, "3.10", "3.10"),
        (STRING_SCHEMA, '{"a": "b"}', '{"a": "b"}'),
        (STRING_SCHEMA, "null", None),
        (STRING_SCHEMA, r'"\ud83e\udd99 \d C:\users"', r"🦙 \d C:\users"),
        (INTEGER_SCHEMA, '"3"', 3),
        (INTEGER_SCHEMA, "3.0", 3),
        (INTEGER_SCHEMA, "3.5", 3.5),
        (INTEGER_SCHEMA, '"many"', "many"),
        ({"type": "boolean"}, '"false"', False),
        ({"type": ["string", "integer"]}, '"3"', "3"),
        ({}, "108.", 108.0),
        ({"type": "array", "items": INTEGER_SCHEMA}, "\"['1', 2]\"", [1, 2]),
        ({"prefixItems": [STRING_SCHEMA], "items": INTEGER_SCHEMA}, '[1, "2"]', ["1", 2]),
        ({"additionalProperties": {"$ref": "#/properties/s"}}, '{"a": 1}', {"a": "1"}),
    ],
)
def test_literal_has_type_of_schema(template_name, schema, text, expected):
    assert parse_value(template_name, schema, text) == json.dumps(expected)


@pytest.mark.parametrize("format_name", TEMPLATES_BY_FORMAT)
@pytest.mark.parametrize("schema", [STRING_SCHEMA, {"anyOf": [STRING_SCHEMA, NULL_SCHEMA]}])
@pytest.mark.parametrize("marker", ["Zürich", "x}"])  # a top-level and a nested string
def test_string_argument_is_streamed_before_its_end(format_name, schema, marker):
    output_format, call = get_format_and_call(format_name)
    properties = output_format.tool_schemas["get_weather"]["properties"] | {"city": schema}
    tool_schemas = {"get_weather": {"properties": properties}}
    parser = OutputParser(replace(output_format, tool_schemas=tool_schemas))
    parser.push(call[: call.index(marker)] + "first word")
    call_deltas = parser.parsed_output.tool_call_deltas
    for word_index in range(5):
        call_deltas.clear()
        parser.push(f" word{word_index}")
        assert "".join(call_delta.arguments for call_delta in call_deltas) == f" word{word_index}"
    parser.finish(is_truncated=True)
    assert not parser.parsed_output.content and not parser.parsed_output.tool_calls
