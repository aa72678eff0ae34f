"""The patterns that tell where a tool call begins in otherwise unconstrained output."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from quantlane.text.parsing.delimiters import PLACEHOLDER_PATTERN
from quantlane.text.parsing.output_parser import OutputFormat

SECTION_START = b"\xff"  # not valid in UTF-8; marks the start of the output, or of a later section
_PLACEHOLDER_REGEXES = {
    "$name": r'[^"]{1,128}',
    "$field": "(?:arguments|parameters)",
    "$word": r"\w{1,32}",
    "$number": r"\d{1,4}",
    "$any": r"[ \w]{0,32}",
}


@dataclass(frozen=True)
class CallTrigger:
    """Patterns are searched in the most recent bytes of output, special tokens included."""

    start_pattern: re.Pattern[bytes]  # group "reasoning", or else a group for a call's start
    reasoning_end: bytes
    starts_in_reasoning: bool
    # Matches a loosely written call that the parser accepts, and that the grammar would misread.
    release_pattern: re.Pattern[bytes]
    special_token_ids: Mapping[str, int]  # the tokens that the grammar matches by id


def build_call_trigger(
    output_format: OutputFormat, call_patterns: list[str], special_token_ids: Mapping[str, int]
) -> CallTrigger:
    """Return the trigger for `call_patterns`, which include their start delimiters."""
    reasoning_format = output_format.reasoning_format
    call_format = output_format.call_format
    reasoning_start = reasoning_format.start_delimiter if reasoning_format else ""
    # Undelimited text is a call only at the start of a section.
    section_prefix = _to_regex(reasoning_format.suffix) if reasoning_format else ""
    anchor = rf"\xff(?:{section_prefix})?[\s;]*+"
    delimited_regexes = []
    anchored_regexes = []
    for pattern in call_patterns:
        if call_format.is_undelimited:
            anchored_regexes.append(_to_regex(pattern.partition("$arguments")[0]))
            continue
        opening = re.split(r'\$name|"name"', pattern)[0]
        if not opening.startswith(("<", "[")):
            anchored_regexes.append(_to_regex(opening))
            continue
        # Prose can mention a tag. It begins a call if it is a token, ends a line, or is followed
        # by the call's syntax; a tag that includes the tool's name must start a line.
        is_name_in_tag = re.fullmatch(r"<\w+=", opening)
        line_anchor = r"(?<=[\n\xff])" if is_name_in_tag else ""
        delimited_regexes.append(line_anchor + _to_regex(opening))
        if len(opening.split()) > 1:
            delimited_regexes.append(re.escape(opening.split()[0]) + "\n")
        delimited_regexes += [
            re.escape(name)
            for name in special_token_ids
            if opening.startswith(name) and name not in reasoning_start
        ]
    reasoning_regex = re.escape(reasoning_start) or "(?!)"
    if not output_format.ignored_patterns:
        reasoning_regex = rf"\xff\s*+{reasoning_regex}"
    start_regex = (
        f"(?P<reasoning>{reasoning_regex})|(?P<call>{'|'.join(delimited_regexes) or '(?!)'})"
        f"|{anchor}(?P<anchored_call>{'|'.join(anchored_regexes) or '(?!)'})"
    )
    return CallTrigger(
        re.compile(start_regex.encode()),
        reasoning_format.end_delimiter.encode() if reasoning_format else b"",
        output_format.starts_in_reasoning,
        re.compile(_build_release_regex(output_format).encode()),
        special_token_ids,
    )


def _build_release_regex(output_format: OutputFormat) -> str:
    """Match the next argument or the call's end, on a new line after an unclosed value."""
    call_format = output_format.call_format
    if not (call_format.argument_patterns and "$value\n" in call_format.argument_patterns[0]):
        return "(?!)"
    argument_start = call_format.argument_patterns[0].partition("$")[0]
    call_end = call_format.call_patterns[0].partition("$arguments")[2].split()[0]
    return rf"[^>\s]\s*\n(?:{re.escape(argument_start)}|{re.escape(call_end)})"


def _to_regex(pattern: str) -> str:
    return "".join(
        _PLACEHOLDER_REGEXES.get(segment) or r"\s*+".join(map(re.escape, re.split(r"\s+", segment)))
        for segment in PLACEHOLDER_PATTERN.split(pattern.strip())
    )
