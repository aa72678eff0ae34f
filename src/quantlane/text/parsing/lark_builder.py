"""Builds Lark grammars from the patterns in `delimiters.py`."""

import json
import re
from collections.abc import Iterable, Mapping

from quantlane.text.parsing.delimiters import PLACEHOLDER_PATTERN
from quantlane.text.parsing.output_parser import OutputFormat
from quantlane.text.tokenizer.special_tokens import build_alternation_pattern

ANY_TEXT = "/(?s:.*)/"
# Whitespace is bounded, so that a model cannot repeat it forever.
COMPACT_WHITESPACE = r"/ |\n{1,2}/?"
INDENTED_WHITESPACE = r"/[ \t\n]{1,40}/?"
_MAX_COMPILED_LENGTH = 1 << 23  # characters; `$ref` lets a small schema expand without bound


class LarkBuilder:
    """Compiles patterns to Lark expressions, and collects the rules that they reference."""

    def __init__(
        self, output_format: OutputFormat, special_token_ids: Mapping[str, int], whitespace: str
    ) -> None:
        self.whitespace = whitespace
        self.rule_lines: list[str] = []
        self._rule_names = dict[str, str]()
        self._compiled_length = 0  # counts duplicate rules, to bound compilation time too
        alternate_delimiters = output_format.call_format.alternate_start_delimiters
        delimiter_text = "\0".join([*output_format.delimiter_patterns, *alternate_delimiters])
        self.special_token_ids = {
            name: token_id
            for name, token_id in special_token_ids.items()
            if name in delimiter_text and name.strip()
        }
        self.special_token_pattern = re.compile(
            f"({build_alternation_pattern(self.special_token_ids)})"
        )

    def add_rule(self, body: str, name_prefix: str = "part", rule_options: str = "") -> str:
        """Add a rule if it is new, and return its name. An uppercase prefix defines a lexeme.

        In `body`, NUL stands for the rule's own name.
        """
        self.count_length(len(body))
        if body not in self._rule_names:
            rule_name = f"{name_prefix}_{len(self._rule_names)}"
            self._rule_names[body] = rule_name
            self.rule_lines.append(f"{rule_name}{rule_options}: {body.replace('\0', rule_name)}")
        return self._rule_names[body]

    def count_length(self, length: int) -> None:
        """Count `length` characters of compilation work against the limit."""
        self._compiled_length += length
        if self._compiled_length > _MAX_COMPILED_LENGTH:
            raise ValueError(
                f"the schemas expand to a grammar of more than {_MAX_COMPILED_LENGTH:,} "
                "characters; use fewer tools or fewer `$ref` keywords"
            )

    def join_rules(self, start_expression: str) -> str:
        return "\n".join([f"start: {start_expression}", *self.rule_lines])

    def compile_pattern(self, pattern: str, is_flexible: bool = False, **placeholders: str) -> str:
        """Whitespace in `pattern` is optional. If `is_flexible`, it matches `whitespace`."""
        expressions = []
        split_pattern = rf"{self.special_token_pattern.pattern}|(\s{'+' * is_flexible})"
        for segment in PLACEHOLDER_PATTERN.split(pattern):
            if segment.startswith("$"):
                expressions.append(placeholders[segment[1:]])
                continue
            for literal in filter(None, re.split(split_pattern, segment)):
                if literal in self.special_token_ids:
                    expressions.append(f"<[{self.special_token_ids[literal]}]>")
                elif is_flexible and literal.isspace():
                    expressions.append(self.whitespace)
                else:
                    expressions.append(quote_literal(literal) + "?" * literal.isspace())
        return " ".join(expressions)

    def compile_text_until(self, delimiter: str, text_lexeme: str = ANY_TEXT) -> str:
        """Return an expression that matches `text_lexeme`, up to the first `delimiter`."""
        text_prefix, *remaining_segments = self.special_token_pattern.split(delimiter)
        if text_lexeme == ANY_TEXT and not remaining_segments:
            return self.add_rule(f"{ANY_TEXT} {quote_literal(delimiter)}", rule_options="[lazy]")
        # A lexeme cannot contain a special token, so stop at the first one in `delimiter`.
        excluded_text = remaining_segments[0] if remaining_segments else delimiter.strip()
        lexeme = f"({text_lexeme}) & ~({ANY_TEXT} {quote_literal(excluded_text)} {ANY_TEXT})"
        if text_prefix:
            expression = self.add_rule(f"({lexeme}) {quote_literal(text_prefix)}", "TEXT")
        else:
            quantifier = "?" if text_lexeme == ANY_TEXT else ""
            non_empty_operand = " & /(?s:.+)/" if quantifier else ""
            expression = self.add_rule(lexeme + non_empty_operand, "TEXT") + quantifier
        return f"{expression} {self.compile_pattern(''.join(remaining_segments))}"


def join_alternatives(branches: Iterable[str]) -> str:
    return f"({' | '.join(branches)})"


def quote_literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
