"""Conversion of llama.cpp's GBNF to Lark, including syntax that llguidance's converter lacks."""

import re
from collections.abc import Mapping

from quantlane.process import lazy_import

_ELEMENT_PATTERN = re.compile(
    r"""(?sx) \#[^\r\n]*+
    | (?P<characters> "(?:\\.|[^"\\])*+"? | \[(?:\\.|[^\]\\])*+\]? )
    | (?P<negation>!?) (?P<token><[^<>\s]++>)
    | (?P<wildcard>\.)"""
)
# Escapes that the converter or Lark rejects, and the set operators of Rust's character classes.
_HEX_ESCAPED_CHARACTERS = (r"\-", r"\[", r"\]", "&", "~")
_TOKEN_RULE_PREFIX = "gbnf_token_reference_"


def convert_gbnf_to_lark(grammar: str, special_token_ids: Mapping[str, int] | None) -> str:
    """Return a Lark `grammar` unchanged. Without `special_token_ids`, only check the syntax."""
    converter = lazy_import("llguidance.gbnf_to_lark")
    if converter.is_lark_syntax(grammar):
        return grammar
    rule_names = dict[str, str]()  # by Lark token expression

    def rewrite_element(match: re.Match[str]) -> str:
        if match["characters"]:
            return re.sub(r"(?s)\\.|[&~]", _escape_character, match[0])
        if match["wildcard"]:
            return r"[\x00-\U0010FFFF]"  # includes newlines
        if not (token := match["token"]):
            return match[0]
        if special_token_ids is not None and not token.startswith("<["):
            if token not in special_token_ids:
                raise ValueError(f"{token} is not a special token of this model")
            token = f"<[{special_token_ids[token]}]>"
        token = token.replace("<[", "<[^") if match["negation"] else token
        return f" {rule_names.setdefault(token, f'{_TOKEN_RULE_PREFIX}{len(rule_names)}')} "

    try:
        rewritten_grammar = _ELEMENT_PATTERN.sub(rewrite_element, grammar)
        # The converter never makes a recursive rule a lexeme, which could not contain a token.
        token_rules = "".join(f"\n{name} ::= {name}" for name in rule_names.values())
        lark_grammar = converter.gbnf_to_lark(rewritten_grammar + token_rules)
    except Exception as error:  # the converter raises plain `Exception`
        raise ValueError(
            f"the grammar has no Lark rule `start`, and is not valid GBNF: {error}"
        ) from None
    rules = {f"{name}: {name}": f"{name}: {token}" for token, name in rule_names.items()}
    return "\n".join(rules.get(line, line) for line in lark_grammar.split("\n"))


def _escape_character(match: re.Match[str]) -> str:
    return f"\\x{ord(match[0][-1]):02x}" if match[0] in _HEX_ESCAPED_CHARACTERS else match[0]
