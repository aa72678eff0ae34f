"""Structured output. The weights are random, so only the constraint can make the output valid."""

import json
import re
from typing import Literal

import jsonschema
import pydantic
import pytest
from tiny_models import get_tiny_model

import quantlane as ql
from quantlane.engine import structured_output

SCHEMA = {
    "type": "object",
    "properties": {
        "naïve <think> name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 0, "maximum": 150},
        "tags": {"type": "array", "items": {"enum": ["<s>", "猫", None]}, "maxItems": 3},
    },
    "required": ["naïve <think> name", "age", "tags"],
    "additionalProperties": False,
}
HIGH_TEMPERATURE_OPTIONS = {"temperature": 1.5, "top_k": 0, "top_p": 1, "min_p": 0}


class Pet(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat", "dog"]
    is_fed: bool


class Cat(pydantic.BaseModel, extra="forbid"):
    species: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel, extra="forbid"):
    species: Literal["dog"] = "dog"


class Record(pydantic.BaseModel, extra="forbid"):
    pet: Cat | Dog = pydantic.Field(discriminator="species")
    identifier: pydantic.UUID4
    size: int = pydantic.Field(ge=-(2**63), le=2**63 - 1)
    labels: set[Literal["a", "b"]] = pydantic.Field(max_length=1)


def make_wide_schema(property_count):
    properties = {f"p{index}": {"type": "boolean"} for index in range(property_count)}
    return {"type": "object", "properties": properties, "additionalProperties": False}


def load_tiny_model(family="qwen3", device="cpu", **options):
    return ql.load_model(get_tiny_model(family).to_gguf(), device, 256, **options)


def sample_texts(model, sample_count=8, **options):
    generations = [
        model.generate("The", seed=seed, **HIGH_TEMPERATURE_OPTIONS, **options)
        for seed in range(sample_count)
    ]
    for generation in generations:
        next(generation, None)
    assert {generation.result().finish_reason for generation in generations} == {"stop"}
    return [generation.result().text for generation in generations]


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3"])
def test_json_schema_is_enforced_for_every_tokenizer_type(family):
    texts = sample_texts(load_tiny_model(family), json_schema=SCHEMA)
    for text in texts:
        jsonschema.validate(json.loads(text), SCHEMA)
    assert len(set(texts)) == len(texts)


@pytest.mark.many_kernels
@pytest.mark.parametrize("draft", [None, "ngram"])
def test_batched_requests_have_independent_grammars(draft, device):
    model = load_tiny_model("qwen35", device, draft=draft, precision="exact")
    unconstrained_text = model.generate("The", 20).result().text
    pattern = r"(ab/ \d,){12}é"
    options = [{"json_schema": Pet}, {"max_tokens": 20}, {"regex": pattern, "repeat_penalty": 1.1}]
    generations = [model.generate("The", **request_options) for request_options in options]
    list(zip(*generations))
    pet, unconstrained_completion, digits = (generation.result() for generation in generations)
    assert Pet.model_validate_json(pet.text) and re.fullmatch(pattern, digits.text)
    assert unconstrained_completion.text == unconstrained_text
    assert bool(digits.usage.accepted_tokens) == bool(draft)


@pytest.mark.parametrize(
    "grammar",
    [
        'root ::= "(" item ("+" item){0,2} ")"\nitem ::= [a-c] | "42"',
        '\ufeff# Notepad\r\nroot ::= "(" item ("+" item){0,2} ")"\r\nitem ::= [a-c] | "42"\r\n',
        'start: "(" ITEM ("+" ITEM){0,2} ")"\nITEM: /[a-c]/ | "42"',
    ],
    ids=["GBNF", "CRLF", "Lark"],
)
def test_output_matches_grammar(grammar):
    texts = sample_texts(load_tiny_model(), grammar=grammar)
    assert all(re.fullmatch(r"\(([a-c]|42)(\+([a-c]|42)){0,2}\)", text) for text in texts)
    assert len(set(texts)) > 1


def test_grammar_overrides_logit_bias_and_ends_generation():
    model = load_tiny_model()
    [token_id] = model.tokenizer.encode("a", False)
    assert list(model.generate_ids([9], regex="a", logit_bias={token_id: -float("inf")})) == [
        token_id
    ]
    assert model.generate("The", regex="").result().text == ""
    assert model.generate("The", 2, json_schema=SCHEMA).result().finish_reason == "length"


@pytest.mark.parametrize(
    ("invalid_options", "message"),
    [
        ({"json_schema": {"not": {}}}, "unsatisfiable"),
        ({"json_schema": make_wide_schema(5000)}, "5,000 optional properties"),
        ({"grammar": "root ::= <missing>"}, "not a special token"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "(?i)unsatisfiable"),
        ({"json_schema": {"$ref": "#/$defs/missing"}}, "missing"),
        ({"json_schema": "{}"}, "a dict or a pydantic class"),
        ({"regex": "(?<=a)b"}, "look-around"),
        ({"regex": "a", "grammar": 'start: "a"'}, "only one"),
        ({"grammar": "root ::= undefined"}, "undefined"),
        ({"grammar": "start: undefined"}, "undefined"),
        ({"grammar": ""}, "GBNF"),
        ({"regex": "a+", "stop": "aa"}, "truncate structured output"),
    ],
)
def test_unsupported_constraint_raises_before_generation(invalid_options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        load_tiny_model().generate("The", **invalid_options)


def test_grammar_failure_during_generation_raises_grammar_error(monkeypatch):
    monkeypatch.setattr(structured_output, "_MAX_ROW_ITEMS", 2000)
    grammar = "start: " + " | ".join(
        f'"a" "{alternative_index}"' for alternative_index in range(2500)
    )
    with pytest.raises(ql.GrammarError, match="grammar failed"):
        sample_texts(load_tiny_model(), grammar=grammar)


def test_pydantic_schema_is_enforced():
    for text in sample_texts(load_tiny_model(), 4, json_schema=Record):
        Record.model_validate_json(text)


def test_schema_with_520_optional_properties_is_enforced():
    for text in sample_texts(load_tiny_model(), 2, json_schema=make_wide_schema(520)):
        jsonschema.validate(json.loads(text), make_wide_schema(520))


def test_unmaskable_keyword_is_validated_after_generation():
    model = load_tiny_model()
    schema = {"type": "array", "items": {"const": 1}, "uniqueItems": True}
    valid_schema = schema | {"minItems": 1, "maxItems": 1}
    assert model.generate("The", json_schema=valid_schema).result().text == "[1]"
    invalid_schema = schema | {"minItems": 2, "maxItems": 2}
    with pytest.raises(ql.GrammarError, match=r"uniqueItems at \$"):
        list(model.generate("The", json_schema=invalid_schema))
    with pytest.raises(ql.GrammarError, match="uniqueItems"):
        model.generate_ids([9], json_schema=invalid_schema).result()
    assert model.generate("The", 1, json_schema=invalid_schema).result().finish_reason == "length"


def test_stop_does_not_truncate_json():
    model = load_tiny_model()
    expected = model.generate("The", json_schema=Pet).result()
    options = {"stop": ["kind", "}"], "stop_ids": expected.token_ids[:1]}
    assert model.generate("The", json_schema=Pet, **options).result().text == expected.text


def test_gbnf_escapes_and_token_references():
    model = load_tiny_model()
    grammar = r'root ::= "\[" [0-1\-&&]{6} "\-." # <[1]> "'
    texts = sample_texts(model, grammar=grammar)
    assert all(re.fullmatch(r"\[[01&-]{6}-\.", text) for text in texts)
    assert set("".join(text[1:7] for text in texts)) == set("01-&")
    grammar = "root ::= item{2} !<[257]>\nitem ::= <[257]>"
    token_ids = list(model.generate_ids([9], grammar=grammar, logit_bias={257: 99, 70: 50}))
    assert token_ids == [257, 257, 70]
