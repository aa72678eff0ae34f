"""Output grammars accept what published templates render, and only valid tool calls."""

import json
from functools import cache

import jsonschema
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
from text.test_output_parser import (
    GPT_OSS_TEMPLATE,
    LFM_TEMPLATE,
    QWEN_TEMPLATE,
    QWEN_XML_TEMPLATE,
    parse_chunks,
)

from quantlane import QuantlaneError
from quantlane.engine.structured_output import GrammarCompiler
from quantlane.text.parsing.grammars import build_constraint_grammar
from quantlane.text.parsing.output_grammar import build_output_grammar
from quantlane.text.tokenizer.vocabulary import CONTROL, USER_DEFINED

GEMMA_TEMPLATE = "google-gemma-4-31B-it"
THINKING_VARIABLES = {"enable_thinking": True}
# The tool call header that gpt-oss generates, which differs from what its template renders.
GPT_OSS_CALL_HEADER = "<|channel|>commentary to=functions.get_weather <|constrain|>"
ONE_TEMPLATE_PER_FORMAT = {format: name for name, format in TEMPLATES.items()}.values()
NODE_SCHEMA = {
    "type": "object",
    "properties": {"next": {"$ref": "#/$defs/node"}, "v": {"enum": ["a", 1]}},
}
COMPLEX_TOOL = make_tool(
    "hard",
    ["day", "node", "two words"],
    day={"type": "string", "format": "date"},
    code={"type": "string", "pattern": "^[0-9]{2}$"},
    maybe={"anyOf": [STRING_SCHEMA, {"type": "null"}], "default": None},
    node={"$ref": "#/$defs/node"},
    again={"$ref": "#/properties/code"},
    some={"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": 2},
    **{"two words": {"const": "12"}},
)
COMPLEX_TOOL["function"]["parameters"]["$defs"] = {
    "node": NODE_SCHEMA | {"additionalProperties": False}
}


@cache
def get_compiler(token_type):
    tokenizer = get_chat_template(token_type)._tokenizer
    return GrammarCompiler(tokenizer, tokenizer.vocabulary_size)


class GrammarChecker:
    def __init__(self, output_format, content_grammar=None, token_type=CONTROL):
        self.tokenizer = get_chat_template(token_type)._tokenizer
        self.token_ids = []
        is_dsml = "DSML" in output_format.call_format.start_delimiter
        self.closing_tag_ids = self.tokenizer.encode("/" if is_dsml else "/parameter>", False)
        grammar = build_output_grammar(
            output_format, self.tokenizer.special_token_ids, content_grammar
        )
        self.matcher = get_compiler(token_type).compile_grammar(grammar)

    def get_allowed_ids(self):
        masks = self.matcher.compute_masks(self.token_ids, [])
        return np.flatnonzero(np.unpackbits(masks.view(np.uint8), bitorder="little"))

    def accepts(self, text):
        self.token_ids = self.tokenizer.encode(text, False)
        try:
            return not self.tokenizer.end_ids.isdisjoint(self.get_allowed_ids())
        except QuantlaneError:
            return False

    def sample_text(self, rng):
        """Sample a random valid output, favoring delimiter tokens so that sampling terminates."""
        token_ids = range(self.tokenizer.vocabulary_size)
        texts = [self.tokenizer.decode([i], special=True) for i in token_ids]
        weights = np.array(
            [60 if text in '"}])' or text.startswith(("<", "[")) else 1 for text in texts]
        )
        weights[["DSML" in text for text in texts]] = 6000  # follows "</" in a closing tag
        while True:
            allowed_ids = self.get_allowed_ids()
            token_id = rng.choice(allowed_ids, p=weights[allowed_ids] / weights[allowed_ids].sum())
            if token_id in self.tokenizer.end_ids:
                return self.tokenizer.decode(self.token_ids, special=True)
            self.token_ids.append(int(token_id))
            # In free text, complete "<" to the closing XML tag with probability 0.7.
            if texts[token_id] == "<" and len(allowed_ids) > 200:
                self.token_ids += self.closing_tag_ids * (rng.random() < 0.7)


@pytest.mark.parametrize("token_type", [CONTROL, USER_DEFINED], ids=["control", "user-defined"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_required_call_grammar_accepts_template_output(name, token_type):
    variables = THINKING_VARIABLES if "R1" not in name else {}
    output_format = make_output_format(name, token_type=token_type, **variables)
    first_call, *remaining_calls = get_example_calls(name)
    # LFM's template does not escape quotes.
    first_call = first_call[0], first_call[1] | {"city": "Zürich 🦙 {a, b}"}

    def accepts_calls(calls, content=""):
        text = render_output(name, calls, content, "A <b> c", **variables)
        text = text.replace(" to=functions.get_weather<|channel|>commentary ", GPT_OSS_CALL_HEADER)
        text = text.replace("[CALL_ID]abcdefgh0", "").replace("[CALL_ID]abcdefgh1", "")
        text = text.replace(', "id": "abcdefgh0"', "").replace(', "id": "abcdefgh1"', "")
        return GrammarChecker(output_format, token_type=token_type).accepts(
            text.replace("'", '"').rstrip("\n")
        )

    assert accepts_calls([first_call, *remaining_calls])
    assert not accepts_calls([], "No")
    for invalid_arguments in {"days": 10}, {"unit": "inch"}, {"other": 1}:
        assert not accepts_calls([(first_call[0], first_call[1] | invalid_arguments)])
    assert not accepts_calls([(first_call[0], {"days": 1})])


@pytest.mark.parametrize("name", ONE_TEMPLATE_PER_FORMAT)
def test_sampled_output_parses_as_one_valid_call(name):
    output_format = make_output_format(name, [*TOOLS, COMPLEX_TOOL], "hard", **THINKING_VARIABLES)
    rng = np.random.default_rng(0)
    for _ in range(4):
        text = GrammarChecker(output_format).sample_text(rng)
        content, _, [(tool_name, arguments)] = parse_chunks(output_format, [text])
        assert (content, tool_name) == ("", "hard"), text
        jsonschema.validate(arguments, COMPLEX_TOOL["function"]["parameters"])


@pytest.mark.parametrize("token_type", [CONTROL, USER_DEFINED], ids=["control", "user-defined"])
@pytest.mark.parametrize(
    "name, variables, reasoning, content_prefix",
    [
        (QWEN_TEMPLATE, THINKING_VARIABLES, "<think>\nA {b\n</think>\n\n", ""),
        ("Qwen3.5-4B", THINKING_VARIABLES, "A {b\n</think>\n\n", None),
        ("GLM-4.6", THINKING_VARIABLES, "\n<think>A {b</think>\n", ""),
        (GEMMA_TEMPLATE, THINKING_VARIABLES, "<|channel>thought\nA {b<channel|>", ""),
        (
            GPT_OSS_TEMPLATE,
            {},
            "<|channel|>analysis<|message|>A {b<|end|><|start|>assistant"
            "<|channel|>final<|message|>",
            "<|channel|>final<|message|>",
        ),
    ],
)
@pytest.mark.parametrize(
    "constraint",
    [{"json_schema": {"enum": [12]}}, {"regex": "[0-9]{2}"}, {"grammar": 'root ::= "1" [0-9]'}],
)
def test_reasoning_is_unconstrained(
    name, variables, reasoning, content_prefix, constraint, token_type
):
    output_format = make_output_format(name, None, token_type=token_type, **variables)
    content_grammar = build_constraint_grammar(**constraint)
    assert GrammarChecker(output_format, content_grammar, token_type).accepts(f"{reasoning}12")
    assert parse_chunks(output_format, [f"{reasoning}12"]) == ("12", "A {b", [])
    assert not GrammarChecker(output_format, content_grammar, token_type).accepts(f"{reasoning}1x")
    assert GrammarChecker(output_format, content_grammar, token_type).accepts(
        f"{content_prefix or ''}12"
    ) == (content_prefix is not None)


def test_reasoning_closed_by_template_cannot_reopen():
    output_format = make_output_format(QWEN_TEMPLATE, None, enable_thinking=False)
    assert not GrammarChecker(output_format, 'start: "1"').accepts("<think></think>1")


def test_grammar_accepts_tool_call_or_schema_content():
    output_format = make_output_format(QWEN_TEMPLATE)
    content_grammar = build_constraint_grammar({"type": "object"})
    assert GrammarChecker(output_format, content_grammar).accepts(
        render_output(QWEN_TEMPLATE, get_example_calls(QWEN_TEMPLATE)[1:])
    )
    assert GrammarChecker(output_format, content_grammar).accepts(
        json.dumps({"a": 1})
    ) and not GrammarChecker(output_format, content_grammar).accepts("No")


@pytest.mark.parametrize("name", [QWEN_XML_TEMPLATE, LFM_TEMPLATE])
def test_union_of_parameter_objects_is_enforced(name):
    properties = {key: {"type": "integer"} for key in "ab"}
    schema = {"properties": properties, "oneOf": [{"required": ["a"]}, {"required": ["b"]}]}
    output_format = make_output_format(name, [{"name": "f", "parameters": schema}])
    for arguments in {"a": 1}, {"b": 1}, {}:
        text = render_output(name, [("f", arguments)]).strip()
        assert GrammarChecker(output_format).accepts(text) == bool(arguments)
