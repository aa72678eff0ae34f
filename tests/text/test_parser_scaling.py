"""Parsing work is linear in the output's length, and its result is independent of chunking."""

import random
import re
from dataclasses import replace
from functools import cache

import pytest
from text.template_outputs import (
    STRING_SCHEMA,
    TEMPLATES,
    get_example_calls,
    make_output_format,
    render_output,
)
from text.test_output_parser import (
    QWEN_TEMPLATE,
    QWEN_XML_TEMPLATE,
    TAGGED_CALL,
    parse_chunks,
    run_parser,
)

from quantlane.text.parsing.cursor import Cursor
from quantlane.text.parsing.output_grammar import build_output_grammar
from quantlane.text.parsing.tool_arguments import expand_schema_variants

TEMPLATES_BY_FORMAT = {format_name: name for name, format_name in TEMPLATES.items()}


@cache
def get_format_and_call(format_name):
    name = TEMPLATES_BY_FORMAT[format_name]
    output_format = replace(make_output_format(name), prompt_suffix="")
    text = render_output(name, get_example_calls(name)[:1])
    return output_format, text.rpartition("</think>")[2].lstrip("\n")


def split_text(text, chunk_length):
    return [text[offset : offset + chunk_length] for offset in range(0, len(text), chunk_length)]


@pytest.fixture
def count_read_characters(monkeypatch):
    """Return a function that parses a text, and counts the characters read from the buffer."""
    read_lengths = []
    original_get_text = Cursor.get_text

    def get_text(cursor, start_offset, end_offset):
        text = original_get_text(cursor, start_offset, end_offset)
        read_lengths.append(len(text))
        return text

    def parse_and_count(output_format, text):
        read_lengths.clear()
        parse_chunks(output_format, split_text(text, 16))
        return sum(read_lengths)

    monkeypatch.setattr(Cursor, "get_text", get_text)
    return parse_and_count


@pytest.mark.parametrize("format_name", TEMPLATES_BY_FORMAT)
def test_parsing_complexity_is_linear_for_each_format(format_name, count_read_characters):
    output_format, call = get_format_and_call(format_name)
    prefix, _, suffix = call.partition("Zürich")
    reasoning_format = output_format.reasoning_format
    reasoning_start = reasoning_format.start_delimiter if reasoning_format else ""
    for build_text in (
        lambda repeat_count: call * repeat_count,
        lambda repeat_count: prefix * repeat_count,
        lambda repeat_count: f"{reasoning_start}{call * repeat_count} and",
        lambda repeat_count: prefix * repeat_count + suffix[:-3],
        lambda repeat_count: call[: call.index("city")] * repeat_count,
        lambda repeat_count: prefix + "some words " * 10 * repeat_count + suffix,
        lambda repeat_count: call[: call.index("get_weather")] + " \n" * 10 * repeat_count,
    ):
        # The smaller size is large enough to reach the backtracking limit.
        base_count = count_read_characters(output_format, build_text(16))
        assert count_read_characters(output_format, build_text(160)) < 20 * base_count


def test_valid_call_after_many_unclosed_calls_is_parsed():
    content = TAGGED_CALL.replace("{}}", "{?") * 4000
    actual = parse_chunks(make_output_format(QWEN_TEMPLATE), split_text(content + TAGGED_CALL, 16))
    assert actual == (content, "", [("get", {})])


@pytest.mark.parametrize("unit", ["word ", " \n   ", "a < b"])
def test_long_content_and_reasoning_are_preserved(unit):
    text = f"a{unit * 100_000}b"
    chunks = split_text(f"<think>{text}</think>{text}", 16)
    assert parse_chunks(make_output_format(QWEN_TEMPLATE), chunks) == (text, text, [])


@pytest.mark.parametrize("unit", ["word ", "a\nb, ", "\\'\\\" ", ",    "])
def test_long_tagged_value_is_preserved(unit):
    value = unit * 64_000
    call = (
        f"<tool_call>\n<function=get_weather>\n<parameter=city>\n{value}\n</parameter>\n"
        "</function>\n</tool_call>"
    )
    actual = parse_chunks(make_output_format(QWEN_XML_TEMPLATE), split_text(call, 16))
    assert actual == ("", "", [("get_weather", {"city": value})])


def test_literal_keys_may_be_unquoted_or_quoted():
    text = """<|tool_call>call:get{ a b : 1, 'c:d' = {e's=(True, "f")},\n"g": <|"|>h, i:<|"|>}"""
    [(_, actual)] = parse_chunks(get_format_and_call("gemma-4")[0], [text])[2]
    assert actual == {"a b": 1, "c:d": {"e's": [True, "f"]}, "g": "h, i:"}


@pytest.mark.parametrize("format_name", TEMPLATES_BY_FORMAT)
def test_incremental_parsing_matches_single_chunk_parsing(format_name):
    rng = random.Random(0)
    output_format, call = get_format_and_call(format_name)
    literals = re.split(r"\$[a-z]+", "$x".join(output_format.delimiter_patterns))
    literals += [call, "get", "{}", "x" * 70, *"{}[]\"'\\ \n"]
    for _ in range(60):
        fragments = [*literals, *(call[: rng.randrange(len(call))] for _ in range(10))]
        for deletion_offset in rng.sample(range(len(call)), 10):
            fragments.append(call[:deletion_offset] + call[deletion_offset + rng.randint(1, 12) :])
        text = "".join(
            rng.choice(fragments) * rng.choice([1, 1, 1, 2, 50]) for _ in range(rng.randint(1, 5))
        )
        is_truncated = rng.random() < 0.25
        expected = run_parser(output_format, [text], is_truncated)
        chunks = split_text(text, rng.randint(1, 9))
        assert run_parser(output_format, chunks, is_truncated) == expected, text


def test_recursive_reference_is_expanded_once():
    schema = {"anyOf": [{"$ref": "#"}] * 1000 + [STRING_SCHEMA]}
    assert expand_schema_variants({"$ref": "#"}, schema) == [STRING_SCHEMA]


def test_schema_that_expands_quadratically_is_rejected():
    properties = {
        f"key_{index}": {"$ref": "#", "title": "x" * 10_000, "minProperties": index}
        for index in range(100)
    }
    tool_schemas = {"f": {"type": "object", "properties": properties}}
    output_format = replace(get_format_and_call("gemma-4")[0], tool_schemas=tool_schemas)
    with pytest.raises(ValueError, match="more than 8,388,608 characters"):
        build_output_grammar(output_format, {}, None)
