"""Lark grammars for tool calls, alone or with unconstrained reasoning and structured content."""

import re
from collections.abc import Mapping

from quantlane.text.parsing.argument_grammar import ArgumentCompiler
from quantlane.text.parsing.call_trigger import CallTrigger, build_call_trigger
from quantlane.text.parsing.delimiters import PLACEHOLDER_PATTERN
from quantlane.text.parsing.lark_builder import (
    COMPACT_WHITESPACE,
    INDENTED_WHITESPACE,
    LarkBuilder,
    join_alternatives,
    quote_literal,
)
from quantlane.text.parsing.output_parser import OutputFormat

_JSON_CALL_PATTERN = '{ "name" : "$name", "$field" : $arguments$id }'
_WORD = "/[a-zA-Z0-9_]{1,32}/"
_CONSTRAINT_TAG = "<|constrain|>"  # gpt-oss's marker of a content type
_GRAMMAR_PLACEHOLDERS = {"$name", "$arguments", "$object", "$number", "$word", "$any"}


def build_output_grammar(
    output_format: OutputFormat, special_token_ids: Mapping[str, int], content_grammar: str | None
) -> str:
    """Return a grammar for optional reasoning followed by tool calls or `content_grammar`.

    `special_token_ids` maps token names to ids. If `content_grammar` is None, a tool call is
    required.
    """
    builder = LarkBuilder(output_format, special_token_ids, COMPACT_WHITESPACE)
    reasoning_format = output_format.reasoning_format
    call_format = output_format.call_format
    body_alternatives = []
    if output_format.tool_schemas:
        [call_rule] = _compile_calls(builder, output_format, [call_format.call_patterns[0]])
        body_alternatives.append(
            _compile_section(builder, output_format, call_format.start_delimiter, call_rule)
        )
    if content_grammar is not None:
        content_rule = builder.add_rule(f"%lark {{\n{content_grammar}\n}}")
        delimiter = reasoning_format.content_delimiter if reasoning_format else ""
        body_alternatives.append(f"{builder.compile_pattern(delimiter)} {content_rule}")
    reasoning_expression = ""
    prompt_suffix = output_format.prompt_suffix.rstrip()
    if reasoning_format and not prompt_suffix.endswith(reasoning_format.end_delimiter):
        text_expression = builder.compile_text_until(reasoning_format.end_delimiter)
        reasoning_expression = (
            f"{text_expression} {builder.compile_pattern(reasoning_format.suffix)}"
        )
        if not output_format.starts_in_reasoning:
            start_pattern = reasoning_format.prefix + reasoning_format.start_delimiter
            reasoning_expression = (
                f"({builder.compile_pattern(start_pattern)} {reasoning_expression})?"
            )
    return builder.join_rules(f"{reasoning_expression} {join_alternatives(body_alternatives)}")


def build_lazy_call_grammar(
    output_format: OutputFormat, special_token_ids: Mapping[str, int]
) -> tuple[str, CallTrigger]:
    """Return a grammar for one call or one section of calls, and the trigger that starts it."""
    builder = LarkBuilder(output_format, special_token_ids, INDENTED_WHITESPACE)
    call_format = output_format.call_format
    patterns = [
        pattern
        for pattern in call_format.call_patterns
        if _GRAMMAR_PLACEHOLDERS.issuperset(PLACEHOLDER_PATTERN.findall(pattern))
    ]
    # Qwen3-Coder often omits the outer tags of a call.
    patterns += re.findall(r"(?s)^<tool_call>\n(<.*>)\n</tool_call>$", patterns[0])
    call_rules = _compile_calls(builder, output_format, patterns)
    branches = []
    trigger_patterns = []
    for pattern, call_rule in zip(patterns, call_rules):
        if call_format.is_undelimited or not pattern.startswith("$"):
            branches.append(call_rule)
            trigger_patterns.append(pattern)
    if call_format.start_delimiter:
        call_rule = builder.add_rule(join_alternatives(call_rules))
        for delimiter in call_format.start_delimiter, *call_format.alternate_start_delimiters:
            branches.append(_compile_section(builder, output_format, delimiter, call_rule))
            trigger_patterns.append(f"{delimiter} {patterns[0]}")
    trigger = build_call_trigger(
        output_format,
        [pattern.replace("$object", _JSON_CALL_PATTERN) for pattern in trigger_patterns],
        builder.special_token_ids,
    )
    # The token that ends the call may continue with any text.
    return builder.join_rules(f"{join_alternatives(branches)} /(?s:.+)/?"), trigger


def _compile_calls(
    builder: LarkBuilder, output_format: OutputFormat, patterns: list[str]
) -> list[str]:
    """Return a rule for each pattern, which matches one call of any tool."""
    call_format = output_format.call_format
    argument_rules = {
        name: builder.add_rule(ArgumentCompiler(builder, call_format, schema).compile_arguments())
        for name, schema in output_format.tool_schemas.items()
    }
    id_expression = builder.compile_pattern(', "id": "$word"', True, word=_WORD)
    attributes = f'(" " {_WORD}?)? ({builder.compile_pattern(f"{_CONSTRAINT_TAG} ")} {_WORD})?'
    placeholders = {
        "number": "/[0-9]{1,4}/",
        "word": _WORD,
        "field": '("arguments" | "parameters")',
        "id": f"({id_expression})?" if call_format.start_delimiter else "",  # Mistral Nemo's
        "attributes": attributes,
        "any": f"{_WORD}? {attributes}",
    }
    call_rules = []
    for pattern in patterns:
        expanded_pattern = pattern.replace("$object", _JSON_CALL_PATTERN)
        expanded_pattern = expanded_pattern.replace("$name$any", "$name$attributes")
        prefix, _, remainder = expanded_pattern.partition("$name")
        calls = join_alternatives(
            f"{quote_literal(name)} "
            + builder.compile_pattern(remainder, True, arguments=rule, **placeholders)
            for name, rule in argument_rules.items()
        )
        prefix_expression = builder.compile_pattern(prefix, True, **placeholders)
        call_rules.append(builder.add_rule(f"{prefix_expression} {calls}"))
    return call_rules


def _compile_section(
    builder: LarkBuilder, output_format: OutputFormat, start_delimiter: str, call_rule: str
) -> str:
    call_format = output_format.call_format
    calls = call_rule
    if output_format.parallel_tool_calls and call_format.separator is not None:
        calls += f" ({builder.compile_pattern(call_format.separator, True)} {call_rule})*"
    padding = " " if start_delimiter else ""
    start_expression = builder.compile_pattern(start_delimiter + padding, True)
    end_expression = builder.compile_pattern(padding + call_format.end_delimiter, True)
    return f"{start_expression} {calls} {end_expression}"
