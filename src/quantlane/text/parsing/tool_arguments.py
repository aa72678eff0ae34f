"""JSON and schema helpers for tool call arguments, shared by the parser and the grammars."""

import json
from typing import Any

from quantlane.text.chat.messages import Json

ANNOTATION_KEYWORDS = {
    "title",
    "description",
    "default",
    "examples",
    "deprecated",
    "readOnly",
    "writeOnly",
    "$comment",
    "$schema",
    "$id",
}
JSON_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    type(None): "null",
    list: "array",
    dict: "object",
}
_MAX_EXPANSION_DEPTH = 8


def parse_json(text: str) -> Any:
    try:
        value = json.loads(text, strict=False)
        # Rejects NaN and unpaired surrogates.
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except RecursionError:
        raise ValueError("the JSON value exceeds the recursion limit") from None
    return value


def expand_schema_variants(schema: Any, root_schema: Json) -> list[Json]:
    """Return the alternatives of `schema`, expanding `$ref`, `anyOf` and lists of types."""
    expanded_references = set[str]()  # a repeated `$ref` would only add duplicate variants

    def expand_schema(schema: Any, depth: int) -> list[Json]:
        if not isinstance(schema, dict):
            return [{}]
        schema = {key: value for key, value in schema.items() if key not in ANNOTATION_KEYWORDS}
        if depth > _MAX_EXPANSION_DEPTH:
            return [schema]
        subschemas: list[Any] = []
        match schema:
            case {"$ref": str(reference), **extra_keywords} if (
                not extra_keywords and reference.startswith("#")
            ):
                if reference in expanded_references:
                    return []
                expanded_references.add(reference)
                target: Any = root_schema
                for key in reference.split("/")[1:]:
                    target = target.get(key) if isinstance(target, dict) else None
                subschemas = [target] if target else []
            case {"anyOf": list(any_of_schemas), **extra_keywords} if not extra_keywords:
                subschemas = any_of_schemas
            case {"type": list(json_types)} if "enum" not in schema and all(
                json_type in JSON_TYPE_NAMES.values() for json_type in json_types
            ):
                subschemas = [
                    schema | {"type": json_type} for json_type in dict.fromkeys(json_types)
                ]
        if not subschemas:
            return [schema]
        return [
            variant for subschema in subschemas for variant in expand_schema(subschema, depth + 1)
        ]

    return expand_schema(schema, 0) or [schema]


def get_enum_values(schema: Json) -> list[Any] | None:
    enum_values = [schema["const"]] if "const" in schema else schema.get("enum")
    if isinstance(enum_values, list) and schema.keys() <= {"type", "enum", "const"}:
        return enum_values
    return None
