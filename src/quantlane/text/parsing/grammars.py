"""Conversion of structured output constraints to llguidance's dialect of Lark."""

import json
from collections.abc import Mapping
from typing import Any

from quantlane.process import lazy_import
from quantlane.text.chat.messages import Json
from quantlane.text.parsing.gbnf import convert_gbnf_to_lark
from quantlane.text.parsing.schema_relaxation import relax_schema

# With flexible whitespace, a constrained model could generate spaces indefinitely.
_JSON_WHITESPACE_OPTIONS = {
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
}
_MAX_OPTIONAL_PROPERTIES = 1000  # per object; llguidance's grammar grows quadratically


def build_constraint_grammar(
    json_schema: Any = None,
    regex: str | None = None,
    grammar: str | None = None,
    special_token_ids: Mapping[str, int] | None = None,
) -> str | None:
    """Return a Lark grammar with a `start` rule for the constraint, or None if none is set."""
    if sum(constraint is not None for constraint in (json_schema, regex, grammar)) > 1:
        constraints = {"json_schema": json_schema, "regex": regex, "grammar": grammar}
        names = [name for name, constraint in constraints.items() if constraint is not None]
        raise ValueError(f"only one of json_schema, regex and grammar can be set, got {names}")
    for parameter_name, value in ("regex", regex), ("grammar", grammar):
        if not isinstance(value, str | None):
            raise TypeError(f"{parameter_name} must be a str, not {type(value).__name__}")
    if json_schema is not None:
        return f"start: {build_json_rule(relax_schema(to_json_schema(json_schema)))}"
    if regex == "":
        return 'start: ""'
    if regex is not None:
        return f"start: /{lazy_import('llguidance').regex_to_lark(regex, '')}/"
    if grammar is None:
        return None
    return convert_gbnf_to_lark(grammar.removeprefix("\ufeff"), special_token_ids)


def to_json_schema(schema: Any) -> Json:
    """Convert a mapping or a pydantic class to a dict."""
    if hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    if not isinstance(schema, Mapping):
        raise TypeError(
            f"json_schema must be a dict or a pydantic class, not {type(schema).__name__}"
        )
    return dict(schema)


def build_json_rule(relaxed_schema: Json | bool) -> str:
    """Return the body of a Lark rule for a result of `relax_schema`."""
    if isinstance(relaxed_schema, bool):
        raise ValueError("the JSON schema is unsatisfiable")
    schema_json = json.dumps(
        relaxed_schema | {"x-guidance": _JSON_WHITESPACE_OPTIONS}, allow_nan=False
    )
    json.loads(schema_json, object_hook=_validate_property_count)
    return f"%json {schema_json}"


def _validate_property_count(schema: Json) -> Json:
    match schema.get("properties"), schema.get("required", []):
        case dict(properties), list(required_keys):
            if (optional_count := len(properties) - len(required_keys)) > _MAX_OPTIONAL_PROPERTIES:
                raise ValueError(
                    f"an object in the JSON schema has {optional_count:,} optional properties, "
                    f"expected at most {_MAX_OPTIONAL_PROPERTIES:,}"
                )
    return schema
