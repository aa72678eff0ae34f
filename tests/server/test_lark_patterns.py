"""Conversion of Lark grammars to regular expressions, compared with llguidance's Lark parser."""

import itertools
import re

import llguidance
import pytest

from quantlane.server.protocols.lark_patterns import convert_lark_to_regex

ALPHABET = "aB1.\n"
GRAMMARS = [
    'start: "a" | "B."',
    'start: line+ "."?\nline: "a" /(.*)/ LF -> alias // comment\n%import common.LF',
    '?start: ["b"i] ("0".."9")~1..2\n    | DOT{2,3}\n\nDOT: "."',
    'start: (WORD "\\n")* /1.1/s\n%import common.WORD',
]


@pytest.mark.parametrize("grammar", GRAMMARS)
def test_regex_accepts_same_strings_as_grammar(grammar):
    pattern = re.compile(convert_lark_to_regex(grammar))
    matcher = llguidance.LLMatcher(llguidance.LLTokenizer("byte"), grammar, log_level=0)
    accepted_count = 0
    for length in range(5):
        for text in map("".join, itertools.product(ALPHABET, repeat=length)):
            text_matcher = matcher.deep_copy()
            is_accepted = (
                text_matcher.consume_tokens(list(text.encode())) and text_matcher.is_accepting()
            )
            assert bool(pattern.fullmatch(text)) == is_accepted, text
            accepted_count += is_accepted
    assert accepted_count > 1


@pytest.mark.parametrize(
    "grammar",
    [
        'start: "(" start? ")"',
        'start: "a"+\n%ignore " "',
        "start: undefined",
        "start: r0\n" + "".join(f"r{i}: r{i + 1} r{i + 1}\n" for i in range(40)) + 'r40: "a"',
    ],
    ids=["recursive", "ignore", "undefined", "exponential"],
)
def test_unsupported_grammar_has_no_regex(grammar):
    assert convert_lark_to_regex(grammar) is None
