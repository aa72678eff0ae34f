"""The reasoning and tool call formats of each model family, for both parsing and grammars.

Whitespace in a pattern is optional. A pattern can contain these placeholders:

    $name, $arguments   the function name and the arguments of a tool call
    $object             a JSON object with both the name and the arguments
    $key, $value        one argument; its schema determines whether the value is unquoted text
    $text, $json        an argument value as unquoted text, or as JSON
    $number, $word      digits or word characters, which are skipped
    $any                any text up to the next literal, which is skipped
    $header             the text of a message header, up to one of `HEADER_DELIMITERS`
    $end                the end of the output
"""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace

PLACEHOLDER_PATTERN = re.compile(r"(\$[a-z]+)")
HEADER_DELIMITERS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>")  # of gpt-oss


@dataclass(frozen=True)
class ArgumentNotation:
    """A non-JSON syntax for tool call arguments: bracketed items with unquoted keys."""

    brackets: str
    key_separator: str
    item_separator: str
    raw_quote: str = ""  # delimits strings without escapes; if empty, values are Python literals


@dataclass(frozen=True)
class ToolCallFormat:
    """A tool call syntax: `start_delimiter`, calls joined by `separator`, `end_delimiter`."""

    signatures: tuple[str, ...]  # the format applies if the template contains all of these
    call_patterns: tuple[str, ...]  # the parser accepts all; the grammar enforces the first
    start_delimiter: str = ""
    separator: str | None = "\n"  # None means at most one call per response
    end_delimiter: str = ""
    # The patterns of one argument, for formats that tag each argument separately.
    argument_patterns: tuple[str, ...] = ()
    notation: ArgumentNotation | None = None
    alternate_start_delimiters: tuple[str, ...] = ()
    is_undelimited: bool = False  # if true, a call is recognized only at the start of the output
    # Deviations that models generate, which only the parser accepts. A call pattern that starts
    # with a placeholder applies only after `start_delimiter` or another call.
    lenient_call_patterns: tuple[str, ...] = ()
    lenient_argument_patterns: tuple[str, ...] = ()


@dataclass(frozen=True)
class ReasoningFormat:
    start_delimiter: str
    end_delimiter: str
    prefix: str = "\n"  # optional text before `start_delimiter`
    suffix: str = "\n\n"
    content_delimiter: str = ""  # starts the content section
    # Patterns that the parser discards. If any are set, reasoning may also follow content.
    ignored_patterns: tuple[str, ...] = ()
    signature: str = ""  # identifies the format in a template; the default is `end_delimiter`
    lenient_start_patterns: tuple[str, ...] = ()  # only the parser accepts these
    implicit_end_delimiters: tuple[str, ...] = ()  # end a block that lacks `end_delimiter`


def _to_fullwidth_bars(text: str) -> str:
    return text.replace("|", "\uff5c")


_DEEPSEEK_FORMAT = ToolCallFormat(
    (_to_fullwidth_bars("<|tool▁sep|>"),),
    (_to_fullwidth_bars("<|tool▁call▁begin|>$name<|tool▁sep|>$arguments<|tool▁call▁end|>"),),
    start_delimiter=_to_fullwidth_bars("<|tool▁calls▁begin|>"),
    end_delimiter=_to_fullwidth_bars("<|tool▁calls▁end|>"),
)
_DEEPSEEK_R1_PATTERN = (
    "<|tool▁call▁begin|>function<|tool▁sep|>$name\n```json\n$arguments\n```<|tool▁call▁end|>"
)


def _build_dsml_format(section_tag: str) -> ToolCallFormat:
    return ToolCallFormat(
        (_to_fullwidth_bars("|DSML|"), section_tag),
        (_to_fullwidth_bars('<|DSML|invoke name="$name">\n$arguments\n</|DSML|invoke>'),),
        start_delimiter=_to_fullwidth_bars(f"<|DSML|{section_tag}>\n"),
        end_delimiter=_to_fullwidth_bars(f"\n</|DSML|{section_tag}>"),
        argument_patterns=(
            _to_fullwidth_bars(
                '<|DSML|parameter name="$key" string="true">$text</|DSML|parameter>\n'
            ),
            _to_fullwidth_bars(
                '<|DSML|parameter name="$key" string="false">$json</|DSML|parameter>\n'
            ),
        ),
        lenient_argument_patterns=(
            _to_fullwidth_bars('<|DSML|parameter name="$key">$value</|DSML|parameter>'),
        ),
    )


def _build_json_list_format(delimiter: str, *alternate_delimiters: str) -> ToolCallFormat:
    return ToolCallFormat(
        (delimiter,),
        ("$object",),
        f"{delimiter} [",
        ", ",
        "]",
        alternate_start_delimiters=alternate_delimiters,
        lenient_call_patterns=("$name[ARGS]$arguments", "$name$arguments", "$object</tool_call>"),
    )


_MISTRAL_PATTERNS = (
    "[TOOL_CALLS]$name[ARGS]$arguments",
    "[TOOL_CALLS]$name[CALL_ID]$word[ARGS]$arguments",
)

# In priority order: the first format whose signatures all match is used.
TOOL_CALL_FORMATS = {
    "gpt-oss": ToolCallFormat(
        ("<|channel|>", "functions."),
        (
            "<|channel|>commentary to=functions.$name <|constrain|>json<|message|>$arguments",
            "<|channel|>$word to=functions.$name$any<|message|>$arguments",
            "to=functions.$name<|channel|>$any<|message|>$arguments",
        ),
        separator=None,
        lenient_call_patterns=(
            "<|start|>assistant to=functions.$name$any<|message|>$arguments",
            "<|channel|>$word to=$name$any<|message|>$arguments",
            "to=functions.$name$any<|message|>$arguments",
        ),
    ),
    "gemma-4": ToolCallFormat(
        ("<|tool_call>",),
        ("<|tool_call>call:$name$arguments<tool_call|>",),
        separator="",
        notation=ArgumentNotation("{}", ":", ",", raw_quote='<|"|>'),
        lenient_call_patterns=(
            "<|tool_call>:$name$arguments",
            "<|tool_call>$name$arguments",
            "<|tool_call>call $name$arguments",
            "<|tool_call>$object",
        ),
    ),
    "deepseek-v3.2": _build_dsml_format("function_calls"),
    "deepseek-v4": _build_dsml_format("tool_calls"),
    "deepseek-r1": replace(
        _DEEPSEEK_FORMAT,
        signatures=(*_DEEPSEEK_FORMAT.signatures, "```json"),
        call_patterns=(_to_fullwidth_bars(_DEEPSEEK_R1_PATTERN),),
    ),
    "deepseek-v3.1": _DEEPSEEK_FORMAT,
    "kimi-k2": ToolCallFormat(
        ("<|tool_calls_section_begin|>",),
        (
            "<|tool_call_begin|>functions.$name:$number"
            "<|tool_call_argument_begin|>$arguments<|tool_call_end|>",
        ),
        "<|tool_calls_section_begin|>",
        "",
        "<|tool_calls_section_end|>",
        lenient_call_patterns=(
            "<|tool_call_begin|>functions.$name<|tool_call_argument_begin|>$arguments",
            "<|tool_call_begin|>$name:$number<|tool_call_argument_begin|>$arguments",
            "<|tool_call_begin|>$name<|tool_call_argument_begin|>$arguments",
            "<|tool_call_begin|>functions.$name:$number$arguments",
        ),
    ),
    "glm": ToolCallFormat(
        ("<tool_call>", "<arg_key>"),
        ("<tool_call>$name\n$arguments</tool_call>",),
        argument_patterns=("<arg_key>$key</arg_key>\n<arg_value>$value</arg_value>\n",),
        lenient_call_patterns=("<tool_call>$object",),
    ),
    "qwen-xml": ToolCallFormat(
        ("<tool_call>", "<parameter="),
        ("<tool_call>\n<function=$name>\n$arguments</function>\n</tool_call>",),
        separator="\n\n",
        argument_patterns=("<parameter=$key>\n$value\n</parameter>\n",),
        lenient_call_patterns=(
            "<function=$name>$arguments",
            '<tool_call><function="$name">$arguments',
            '<tool_call><function name="$name">$arguments',
            "<tool_call>$object",
        ),
        lenient_argument_patterns=('<parameter name="$key">$value</parameter>',),
    ),
    "lfm": ToolCallFormat(
        ("<|tool_call_start|>",),
        ("$name$arguments",),
        "<|tool_call_start|>[",
        ", ",
        "]<|tool_call_end|>",
        notation=ArgumentNotation("()", "=", ", "),
    ),
    "mistral": ToolCallFormat(
        ("[TOOL_CALLS]", "[ARGS]"),
        _MISTRAL_PATTERNS,
        separator="",
        lenient_call_patterns=("[TOOL_CALLS]$name$arguments", "[TOOL_CALLS] [$object", "$object"),
    ),
    "mistral-nemo": _build_json_list_format("[TOOL_CALLS]"),
    # Granite 3.1 generates "<tool_call>", although its template specifies "<|tool_call|>".
    "granite-3": _build_json_list_format("<|tool_call|>", "<tool_call> ["),
    "qwen-json": ToolCallFormat(
        ("<tool_call>",),
        ("<tool_call>\n$object\n</tool_call>",),
        lenient_call_patterns=("<tool_call>[$object", "<tool_call>```$word$object```", "$object"),
    ),
    "llama-3": ToolCallFormat(
        ("<|start_header_id|>", '"parameters"'),
        ('{"name": "$name", "parameters": $arguments}', "$object"),
        separator=None,
        is_undelimited=True,
    ),
}

REASONING_FORMATS = [
    ReasoningFormat(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        prefix="",
        suffix="<|start|>assistant",
        content_delimiter="<|channel|>final<|message|>",
        ignored_patterns=(
            *("<|channel|>$header", "<|channel|>final", "<|channel|>$word"),
            *("<|start|>$header", "<|start|>assistant", "<|start|>"),
            *("<|constrain|>$header", "<|constrain|>$word", "to=$header", "<|message|>", "<|end|>"),
        ),
        lenient_start_patterns=(
            "<|channel|>analysis$header<|message|>",
            "<|channel|>analysis$header<|constrain|>$header<|message|>",
        ),
        implicit_end_delimiters=("<|start|>", "<|channel|>"),
        signature="<|channel|>analysis",
    ),
    ReasoningFormat(
        "<|channel>thought", "<channel|>", ignored_patterns=("<|channel>", "<channel|>")
    ),
    ReasoningFormat("[THINK]", "[/THINK]"),
    ReasoningFormat(
        "<think>",
        "</think>",
        ignored_patterns=("<response>", "</response>"),
        signature="<response></response>",
    ),
    ReasoningFormat("<think>", "</think>"),
    ReasoningFormat("<think>", "</think>", signature="<think>"),
]


def detect_tool_call_format(
    template_source: str, special_tokens: Collection[str]
) -> ToolCallFormat:
    """Detect the format from the template, or from `special_tokens` if it renders no calls."""
    for search_target in template_source, special_tokens:
        for candidate in TOOL_CALL_FORMATS.values():
            if all(signature in search_target for signature in candidate.signatures):
                return candidate
    return TOOL_CALL_FORMATS["qwen-json"]


def detect_reasoning_format(template_source: str) -> ReasoningFormat | None:
    for candidate in REASONING_FORMATS:
        if (candidate.signature or candidate.end_delimiter) in template_source:
            return candidate
    return None
