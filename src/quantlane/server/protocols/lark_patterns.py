"""Conversion of a non-recursive Lark grammar to a regular expression, for a schema's `pattern`."""

import json
import re
from collections.abc import Iterator

MAX_PATTERN_LENGTH = 1 << 14  # inlining rules can double the length at each level
_MAX_RULE_DEPTH = 64
_STRING = r'"(?:[^"\\\n]|\\.)*+"'
_DEFINITION_PATTERN = re.compile(r"[ \t]*+[?!]?(\w++)(?:\.\d++)?[ \t]*+:(.*)")
_TOKEN_PATTERN = re.compile(
    rf"""
    (?P<ignored> \s++ | (?://|\#).* | ->\s*+\w++ )
    | (?P<range> "[^\W_]"\.\."[^\W_]" )
    | (?P<string> {_STRING} ) (?P<string_flags> i\b )?
    | / (?P<regex> (?:[^/\\\n]|\\.)++ ) / (?P<regex_flags> [is]*+ ) (?!\w)
    | (?P<operator> [()\[\]|] | [?*+] (?![?*+]) | \{{\d++(?:,\d*+)?\}} )
    | ~\s*+ (?P<repetition> \d++(?:\.\.\d++)? )
    | (?P<name> \w++ )
    | .
    """,
    re.VERBOSE,
)
_OPERATORS = {"(": "(?:", "[": "(?:(?:", "]": ")?)"}
_COMMON_TERMINALS = {  # from Lark's `common` module
    "CR": r"/\r/",
    "LF": r"/\n/",
    "NEWLINE": r"/(?:\r?\n)+/",
    "WS": r"/[ \t\f\r\n]+/",
    "WS_INLINE": r"/[ \t]+/",
    "DIGIT": "/[0-9]/",
    "INT": "/[0-9]+/",
    "SIGNED_INT": "/[+-]?[0-9]+/",
    "LETTER": "/[A-Za-z]/",
    "WORD": "/[A-Za-z]+/",
    "CNAME": "/[A-Za-z_][A-Za-z0-9_]*/",
}


def convert_lark_to_regex(grammar: str) -> str | None:
    """Return an equivalent regex, or None for recursion, excess length or unsupported syntax."""
    try:
        return _RuleInliner(_parse_definitions(grammar)).expand_rule("start", 0)
    except ValueError:
        return None


def _parse_definitions(grammar: str) -> dict[str, list[str]]:
    """Return the lines of each rule and terminal, by name."""
    definitions = {name: [body] for name, body in _COMMON_TERMINALS.items()}
    body_lines: list[str] = []
    for line in map(str.strip, grammar.split("\n")):
        if definition_match := _DEFINITION_PATTERN.fullmatch(line):
            body_lines = [definition_match[2]]
            definitions[definition_match[1]] = body_lines
        elif line.startswith("|"):
            body_lines.append(line)
        elif line and not line.startswith(("//", "#", "%import common")):
            raise ValueError(f"unsupported statement {line!r:.80}")
    return definitions


class _RuleInliner:
    def __init__(self, definitions: dict[str, list[str]]) -> None:
        self._definitions = definitions
        self._patterns: dict[str, str] = {}

    def expand_rule(self, name: str, depth: int) -> str:
        if name not in self._patterns:
            if name not in self._definitions or depth > _MAX_RULE_DEPTH:
                raise ValueError(f"rule {name!r:.80} is undefined or recursive")
            # Removing the definition makes a recursive reference fail at once.
            body = "\n".join(self._definitions.pop(name))
            pattern = ""
            for fragment in self._iter_fragments(body, depth):
                pattern += fragment
                if len(pattern) > MAX_PATTERN_LENGTH:
                    raise ValueError(f"the pattern exceeds {MAX_PATTERN_LENGTH:,} characters")
            self._patterns[name] = f"(?:{pattern})"
        return self._patterns[name]

    def _iter_fragments(self, body: str, depth: int) -> Iterator[str]:
        for token in _TOKEN_PATTERN.finditer(body):
            if token["range"]:
                yield f"[{token['range'][1]}-{token['range'][-2]}]"
            elif token["string"]:
                text = json.loads(token["string"], strict=False)
                literal = re.sub(r"[\\.^$*+?()\[\]{}|]", r"\\\g<0>", text)
                yield f"(?{token['string_flags'] or ''}:{literal})"
            elif token["regex"]:
                yield f"(?{token['regex_flags']}:{token['regex']})"
            elif token["operator"]:
                yield _OPERATORS.get(token["operator"], token["operator"])
            elif token["repetition"]:
                yield "{" + token["repetition"].replace("..", ",") + "}"
            elif token["name"]:
                yield self.expand_rule(token["name"], depth + 1)
            elif not token["ignored"]:
                raise ValueError(f"unsupported character {token[0]!r}")
