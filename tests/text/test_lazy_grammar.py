"""With `tool_choice="auto"`, a grammar masks tool calls and no other output."""

from functools import partial

import llguidance
import numpy as np
import pytest
from text.template_outputs import (
    STRING_SCHEMA,
    TEMPLATES,
    TOOLS,
    get_chat_template,
    get_example_calls,
    make_output_format,
    make_tool,
    render_output,
)
from text.test_output_grammar import GEMMA_TEMPLATE, ONE_TEMPLATE_PER_FORMAT, get_compiler
from text.test_output_parser import QWEN_TEMPLATE, QWEN_XML_TEMPLATE

from quantlane import GrammarError
from quantlane.engine.lazy_grammar import LazyGrammarMatcher
from quantlane.text.parsing.output_grammar import build_lazy_call_grammar
from quantlane.text.tokenizer.vocabulary import CONTROL, USER_DEFINED

LLAMA_TEMPLATE = "meta-llama-Llama-3.1-8B-Instruct"
ZOD_EMAIL_SCHEMA = {
    "type": "string",
    "format": "email",
    "pattern": r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]"
    r"@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$",
}


def create_matcher(name, tools=TOOLS, token_type=CONTROL):
    output_format = make_output_format(name, tools, token_type=token_type)
    special_token_ids = get_chat_template(token_type)._tokenizer.special_token_ids
    grammar, trigger = build_lazy_call_grammar(output_format, special_token_ids)
    return LazyGrammarMatcher(get_compiler(token_type), grammar, trigger)


def count_masked_tokens(name, text, tools=TOOLS, token_type=CONTROL):
    """Return None if a mask rejects a token of `text`, or if `text` ends inside a call."""
    matcher = create_matcher(name, tools, token_type)
    token_ids = get_chat_template(token_type)._tokenizer.encode(text, False)
    masked_count = 0
    for index, token_id in enumerate(token_ids):
        for mask in matcher.compute_masks(token_ids[:index], []):
            masked_count += 1
            if not mask[token_id // 32] >> token_id % 32 & 1:
                return None
    return None if len(matcher.compute_masks(token_ids, [])) else masked_count


def render_calls(name, calls):
    return render_output(name, calls, "", "A <b> c")


@pytest.mark.parametrize("token_type", [CONTROL, USER_DEFINED], ids=["control", "user-defined"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_template_output_is_accepted_only_if_valid(name, token_type):
    def count_masks(calls):
        text = render_calls(name, calls)
        if make_output_format(name).starts_in_reasoning and "</think>" not in text:
            text = f"</think>{text}"
        return count_masked_tokens(name, text, token_type=token_type)

    (tool_name, arguments), *remaining_calls = get_example_calls(name)
    arguments = arguments | {"city": "Zürich 🦙 {a, b}"}
    assert count_masks([(tool_name, arguments), *remaining_calls])
    assert count_masks([(tool_name, dict(reversed(arguments.items())))])
    for invalid_arguments in {"days": 10}, {"unit": "inch"}, {"other": 1}:
        assert count_masks([(tool_name, arguments | invalid_arguments)]) is None
    assert count_masks([(tool_name, {"days": 1})]) is None
    if TEMPLATES[name] != "llama-3":  # without a delimiter, this is ordinary JSON content
        assert count_masks([("undeclared", {})]) is None


@pytest.mark.parametrize("name", ONE_TEMPLATE_PER_FORMAT)
def test_content_is_never_masked(name):
    content = '{"name": "Ada"} uses <function=f> or to=functions.f in [a] 🦙'
    assert count_masked_tokens(name, render_output(name, [], content, "Hm")) == 0


def test_reasoning_and_text_after_call_are_not_masked():
    call = '<tool_call>\n{"name": "get", "arguments": {}}\n</tool_call>'
    text = f"<think><tool_call>?</think>Well.{call} Done."
    assert count_masked_tokens(QWEN_TEMPLATE, text) == count_masked_tokens(QWEN_TEMPLATE, call) > 0
    assert count_masked_tokens(QWEN_TEMPLATE, f"{text}<tool_call>?") is None


def test_json_escapes_and_indentation_are_accepted():
    arguments = '{\n    "city": "\\u00e9\\/\\ud83e\\udd99"\n  }'
    text = f'<tool_call>\n{{\n  "name": "get_weather",\n  "arguments": {arguments}\n}}</tool_call>'
    assert count_masked_tokens(QWEN_TEMPLATE, text)
    assert count_masked_tokens(QWEN_TEMPLATE, text.replace("\\udd99", "")) is None


def test_loosely_written_xml_call_is_accepted():
    call = "<function=get_weather>\n<parameter=zip>\n1\n{}<parameter=city>\nA\n</parameter>\n"
    call += "</function>"
    assert count_masked_tokens(QWEN_XML_TEMPLATE, call.format("</parameter>\n"))
    assert count_masked_tokens(QWEN_XML_TEMPLATE, call.format(""))
    assert count_masked_tokens(QWEN_XML_TEMPLATE, "<function=undeclared>") is None


@pytest.mark.parametrize("name", [QWEN_TEMPLATE, QWEN_XML_TEMPLATE, GEMMA_TEMPLATE, "GLM-4.6"])
@pytest.mark.parametrize(
    "schema, valid_value, invalid_value",
    [
        (ZOD_EMAIL_SCHEMA, "a.b@c.de", "a.b"),
        ({"type": "string", "minLength": 1}, '  "left-pad"', ""),
        ({"type": "string", "maxLength": 2, "format": "path"}, "/a", "/ab"),
        ({"type": "string", "pattern": "^a|b$"}, "xb", "ba"),
        ({"anyOf": [{"not": {}}, {"type": "integer"}]}, 1, "a"),
        ({"oneOf": [{"type": "integer"}, {"type": "boolean"}]}, 1, "a"),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, 9 * 10**18, 10**19),
        ({"type": "number", "minimum": 0, "maximum": 3.4e38}, 1.5, -1),
        ({"type": "array", "items": STRING_SCHEMA, "uniqueItems": True}, ["a"], [1]),
        (
            {
                "type": "object",
                "propertyNames": STRING_SCHEMA,
                "additionalProperties": STRING_SCHEMA,
            },
            {"a": "b"},
            {"a": 1},
        ),
    ],
)
def test_maskable_part_of_schema_is_enforced(name, schema, valid_value, invalid_value):
    tools = [make_tool("f", ["a"], a=schema)]
    assert count_masked_tokens(name, render_calls(name, [("f", {"a": valid_value})]), tools)
    invalid_text = render_calls(name, [("f", {"a": invalid_value})])
    assert count_masked_tokens(name, invalid_text, tools) is None


def test_tool_with_5000_optional_properties_is_enforced():
    tools = [make_tool("f", ["p7"], **{f"p{i}": {"type": "integer"} for i in range(5000)})]
    text = render_calls(QWEN_TEMPLATE, [("f", {"p4999": 1, "p7": 2, "p0": 3})])
    assert count_masked_tokens(QWEN_TEMPLATE, text, tools)
    assert count_masked_tokens(QWEN_TEMPLATE, text.replace("p7", "p8"), tools) is None


def test_draft_masks_equal_sequential_masks():
    text = f"Well.{render_output(QWEN_TEMPLATE, get_example_calls(QWEN_TEMPLATE))} Done."
    token_ids = get_chat_template()._tokenizer.encode(text, False)
    sequential_matcher = create_matcher(QWEN_TEMPLATE)
    expected_masks = [
        sequential_matcher.compute_masks(token_ids[:length], []) for length in range(len(token_ids))
    ]
    matcher = create_matcher(QWEN_TEMPLATE)
    for length in range(len(token_ids) - 3):
        masks = matcher.compute_masks(token_ids[:length], token_ids[length : length + 3])
        for index, expected in enumerate(expected_masks[length : length + 4]):
            actual = masks[index] if len(masks) else -1
            assert np.all(actual == (expected if len(expected) else -1))


def test_repeated_tools_are_compiled_once():
    first_matcher, second_matcher = (create_matcher(LLAMA_TEMPLATE) for _ in range(2))
    assert first_matcher._initial_matcher is second_matcher._initial_matcher


def test_lexer_failure_does_not_affect_later_requests(monkeypatch):
    limits_class = partial(llguidance.LLParserLimits, max_lexer_states=300)
    monkeypatch.setattr(llguidance, "LLParserLimits", limits_class)
    tools = [make_tool("f", ["a"], a={"type": "string", "pattern": "^a{1,999}$"})]
    short_call, long_call = (
        render_calls(QWEN_TEMPLATE, [("f", {"a": "a" * length})]) for length in (1, 900)
    )
    with pytest.raises(GrammarError, match="grammar failed"):
        count_masked_tokens(QWEN_TEMPLATE, long_call, tools)
    assert count_masked_tokens(QWEN_TEMPLATE, short_call, tools)
