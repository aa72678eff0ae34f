"""Reduces a JSON schema to the keywords that a token mask can enforce.

The result accepts at least the values that the schema accepts, apart from the integers next to
the int64 limits. `schema_validation` checks the finished output against the original schema.
"""

import json
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from quantlane.process import lazy_import
from quantlane.text.chat.messages import Json

_UNMASKABLE_KEYWORDS = {
    *("not", "if", "then", "else", "propertyNames", "discriminator", "x-guidance"),
    *("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
    *("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems"),
}
_SCHEMA_MAP_KEYWORDS = {"properties", "patternProperties", "$defs", "definitions"}
_DATA_KEYWORDS = {"const", "enum", "default", "examples", "required", "type"}
_BOUND_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_MAX_BOUND = 2**63 - 1024  # llguidance reads a bound as a float64, and converts it to int64
_MAX_SCHEMA_DEPTH = 100
_LOOKAROUND_PREFIXES = ("(?=", "(?!", "(?<=", "(?<!")
_REGEX_TOKEN_PATTERN = re.compile(r"(?s)\\.|\[(?:\\.|[^\]\\])*+\]?|\(\?<?[=!]|.")


def relax_schema(schema: Any, depth: int = 0) -> Any:
    """Return a copy of `schema`, or of a list of schemas, without the unmaskable constraints."""
    if depth > _MAX_SCHEMA_DEPTH:
        raise ValueError(f"the JSON schema is nested more than {_MAX_SCHEMA_DEPTH} levels deep")
    if isinstance(schema, list):
        return [relax_schema(subschema, depth + 1) for subschema in schema]
    if not isinstance(schema, dict):
        return schema
    if schema.get("not") in ({}, True):
        return False
    relaxed_schema: Json = {}
    for keyword, value in schema.items():
        if keyword in _SCHEMA_MAP_KEYWORDS and isinstance(value, dict):
            relaxed_schema[keyword] = {key: relax_schema(value[key], depth + 1) for key in value}
        elif keyword in _DATA_KEYWORDS:
            relaxed_schema[keyword] = value
        elif keyword not in _UNMASKABLE_KEYWORDS:
            relaxed_schema[keyword] = relax_schema(value, depth + 1)
    _relax_unions(relaxed_schema, schema.get("discriminator"))
    _relax_object_keywords(relaxed_schema, schema.get("propertyNames"))
    _relax_string_keywords(relaxed_schema)
    _relax_bounds(relaxed_schema)
    return relaxed_schema


def _relax_unions(schema: Json, discriminator: Any) -> None:
    if "oneOf" in schema:
        schema.setdefault("anyOf", schema.pop("oneOf"))
    match schema:
        case {"allOf": [{"$ref": reference, **extra_keywords}]} if not extra_keywords:
            del schema["allOf"]
            schema.setdefault("$ref", reference)
    if isinstance(schema.get("$ref"), str):
        schema["$ref"] = re.sub(r"/oneOf(?=/\d)", "/anyOf", schema["$ref"])
    match discriminator, schema.get("required", []):
        case {"propertyName": str(tag)}, list(required_keys) if tag not in required_keys:
            # A tag with a default is optional in each variant, but it selects the variant.
            schema["required"] = [tag, *required_keys]


def _relax_object_keywords(schema: Json, key_schema: Any) -> None:
    if schema.keys().isdisjoint({"properties", "patternProperties"}):
        value_schema = schema.get("additionalProperties", {})
        match key_schema:
            case {"enum": list(keys)}:
                schema["properties"] = {key: value_schema for key in keys if isinstance(key, str)}
                schema["additionalProperties"] = False
            case {"pattern": str(pattern)} if _can_mask({"patternProperties": {pattern: {}}}):
                schema["patternProperties"] = {pattern: value_schema}
                schema["additionalProperties"] = False
    patterns = schema.get("patternProperties")
    if isinstance(patterns, dict) and not _can_mask(
        {"patternProperties": {pattern: {} for pattern in patterns}}
    ):
        del schema["patternProperties"]
        schema.pop("additionalProperties", None)
    if schema.get("properties"):
        schema.pop("minProperties", None)
        schema.pop("maxProperties", None)


def _relax_string_keywords(schema: Json) -> None:
    if isinstance(format_name := schema.get("format"), str):
        if re.fullmatch("uuid[1-8]", format_name):  # pydantic's formats for each UUID version
            schema["format"] = "uuid"
            schema.setdefault("pattern", f"^.{{14}}{format_name[-1]}.{{4}}[89abAB].*$")
        elif not _can_mask({"type": "string", "format": format_name}):
            del schema["format"]
    if isinstance(schema.get("pattern"), str):
        schema["pattern"] = "".join(_iter_tokens_without_lookaround(schema["pattern"]))
        if not _can_mask({"type": "string", "pattern": schema["pattern"]}):
            del schema["pattern"]


def _relax_bounds(schema: Json) -> None:
    for keyword in _BOUND_KEYWORDS:
        bound = schema.get(keyword)
        if isinstance(bound, int | float) and abs(bound) > 2**63:
            del schema[keyword]
        elif isinstance(bound, int | float) and abs(bound) > _MAX_BOUND:
            schema[keyword] = _MAX_BOUND if bound > 0 else -_MAX_BOUND


def _iter_tokens_without_lookaround(pattern: str) -> Iterator[str]:
    lookaround_depth = 0
    for token in _REGEX_TOKEN_PATTERN.findall(pattern):
        if lookaround_depth or token in _LOOKAROUND_PREFIXES:
            lookaround_depth += token.startswith("(") - (token == ")")
        elif token not in (r"\b", r"\B"):
            yield token


def to_full_match_pattern(pattern: str) -> str:
    """Convert a schema's `pattern`, which may match anywhere, to one that matches whole strings."""
    branches: list[list[str]] = [[]]
    group_depth = 0
    for token in _REGEX_TOKEN_PATTERN.findall(pattern):
        group_depth += token.startswith("(") - (token == ")")
        if token == "|" and not group_depth:
            branches.append([])
        else:
            branches[-1].append(token)
    for tokens in branches:
        tokens[:] = tokens[1:] if tokens[:1] == ["^"] else ["(?s:.*)", *tokens]
        tokens[:] = tokens[:-1] if tokens[-1:] == ["$"] else [*tokens, "(?s:.*)"]
    return "|".join(map("".join, branches))


def _can_mask(schema: Json) -> bool:
    return is_valid_rule(f"%json {json.dumps(schema)}")


def is_valid_rule(rule_body: str) -> bool:
    """Return whether llguidance compiles the Lark rule. Results for short rules are cached."""
    is_short = len(rule_body) <= 4096
    return (_validate_rule if is_short else _validate_rule.__wrapped__)(rule_body)


@lru_cache(maxsize=1024)
def _validate_rule(rule_body: str) -> bool:
    return not lazy_import("llguidance").LLMatcher.validate_grammar(f"start: {rule_body}")
