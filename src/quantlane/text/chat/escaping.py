"""Escaping of special tokens in messages, tools and template variables, to prevent their injection.

A template may trim, slice, join or quote a message, so the message cannot be located in the prompt
by searching. Instead, the conversation is rendered again with a sentinel next to each character
that can start or end a special token. A token that contains a sentinel came from the input, not
from the template.
"""

import re
import secrets
from collections.abc import Callable, Collection
from itertools import accumulate
from typing import Any

from quantlane.text.chat.messages import Json
from quantlane.text.parsing.delimiters import detect_reasoning_format, detect_tool_call_format
from quantlane.text.tokenizer.special_tokens import SpecialTokenMatcher, build_alternation_pattern
from quantlane.text.tokenizer.tokenizer import Tokenizer

_TAG_PATTERN = re.compile(r"</?\w+>|\[/?\w+\]")
_BARRED_TOKEN_PATTERN = re.compile(r"<.*[|\uff5c].*>|\uff5c.+\uff5c")


class PromptEscaper:
    """Escapes control tokens, and the user-defined tokens that are delimiters.

    Command R's and DeepSeek's turn delimiters are user-defined tokens. So is ordinary text in other
    vocabularies, such as Gemma's `<table>`, which must keep its token id.
    """

    def __init__(self, tokenizer: Tokenizer, template_source: str) -> None:
        control_tokens = tokenizer.control_tokens.token_to_id
        delimiter_ids = {
            name: token_id
            for name, token_id in tokenizer.special_token_ids.items()
            if name in control_tokens
            or _BARRED_TOKEN_PATTERN.fullmatch(name)
            or (name[0] + name[-1] in ("<>", "[]") and name in template_source)
        }
        self._matcher = SpecialTokenMatcher(delimiter_ids, {})
        # Leave intact the text that the template may search for in a message.
        self._plain_tags = {
            tag
            for tag in _TAG_PATTERN.findall(template_source)
            if not self._matcher.find_token_names(tag)
        }
        call_syntax = repr(detect_tool_call_format(template_source, tokenizer.special_token_ids))
        # The delimiters that `Completion.text` can contain. No such delimiter starts a new turn.
        self._output_delimiters = _get_reasoning_delimiters(template_source) | {
            name for name in delimiter_ids.keys() - control_tokens.keys() if name in call_syntax
        }

    def escape_prompt(
        self, text: str, render: Callable[[Json], str], variables: Json
    ) -> tuple[str, list[int]]:
        """Return the prompt, and the character offsets that a special token must not span.

        `text` is the result of `render(variables)`.
        """
        original_tokens = [match[0] for match in self._matcher.iter_matches(text)]
        sentinel = _generate_sentinel(text + repr(variables))
        marked_variables = self._insert_sentinels(variables, sentinel, set(original_tokens))
        if marked_variables == variables:
            return text, []
        segments = render(marked_variables).split(sentinel)
        stripped_text = "".join(segments)
        sentinel_offsets = set(accumulate(map(len, segments)))
        template_tokens: list[str] = []
        escaped_offsets: list[int] = []
        for match in self._matcher.iter_matches(stripped_text):
            interior_offsets = range(match.start() + 1, match.end())
            if sentinel_offsets.isdisjoint(interior_offsets):
                template_tokens.append(match[0])
            else:
                escaped_offsets.extend(interior_offsets)
        # Sentinels can affect a template, for example through string lengths, so use the original
        # prompt if it contains no injected tokens.
        if template_tokens == original_tokens and not escaped_offsets:
            return text, []
        return stripped_text, escaped_offsets

    def _insert_sentinels(self, variables: Json, sentinel: str, token_names: set[str]) -> Json:
        # Include special tokens in `variables`: with sentinels, a template may keep dropped text.
        token_names = token_names.union(self._matcher.find_token_names(repr(variables)))
        first_characters = {name[0] for name in token_names}
        last_characters = {name[-1] for name in token_names}
        boundary_pattern = build_alternation_pattern(first_characters | last_characters)

        def compile_pattern(preserved_literals: Collection[str]) -> re.Pattern[str]:
            return re.compile(
                f"({build_alternation_pattern(preserved_literals)})|{boundary_pattern}"
            )

        input_pattern = compile_pattern(self._plain_tags)
        output_pattern = compile_pattern(self._plain_tags | self._output_delimiters)

        def add_sentinels(match: re.Match[str]) -> str:
            if preserved_literal := match[1]:
                return preserved_literal
            prefix = sentinel if match[0] in last_characters else ""
            suffix = sentinel if match[0] in first_characters else ""
            return prefix + match[0] + suffix

        def escape_value(value: Any) -> Any:
            if isinstance(value, dict):
                return {escape_value(key): escape_value(item) for key, item in value.items()}
            if isinstance(value, list):
                return [escape_value(item) for item in value]
            return input_pattern.sub(add_sentinels, value) if isinstance(value, str) else value

        escaped_variables: Json = escape_value(variables)
        for message, escaped_message in zip(variables["messages"], escaped_variables["messages"]):
            if message["role"] == "assistant" and isinstance(message["content"], str):
                escaped_message["content"] = output_pattern.sub(add_sentinels, message["content"])
        return escaped_variables


def _get_reasoning_delimiters(template_source: str) -> set[str]:
    if (reasoning := detect_reasoning_format(template_source)) is None:
        return set()
    if not reasoning.content_delimiter:
        return {reasoning.start_delimiter, reasoning.end_delimiter}
    # gpt-oss's end delimiter also ends a turn, so it is preserved only before the final channel.
    transition = reasoning.end_delimiter + reasoning.suffix + reasoning.content_delimiter
    return {reasoning.start_delimiter, transition, reasoning.content_delimiter}


def _generate_sentinel(text: str) -> str:
    """Return a short digit string that is not in `text`. Jinja filters leave digits unchanged.

    Only its first digit is 9, so adjacent digits cannot form an overlapping occurrence.
    """
    sentinel = "9"
    while len(sentinel) < 7 or sentinel in text:
        sentinel += str(secrets.randbelow(9))
    return sentinel
