"""Adaptation of tool schemas to templates that render only a subset of JSON Schema.

The tools are rendered with a numbered marker in place of each name and value. Whatever the template
omits is appended, as JSON, to the tool's description.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from quantlane.text.chat.capabilities import MINIMAL_PROBE_VARIABLES, RenderFunction
from quantlane.text.chat.coverage import MARKER_PATTERN, format_marker
from quantlane.text.chat.messages import (
    Json,
    join_paragraphs,
    normalize_tools,
    serialize_value,
    unwrap_function,
)

# A template may omit these keywords: they are annotations, or implied by the others.
_UNCHECKED_KEYWORDS = {"$schema", "$id", "$ref", "title", "required", "strict"}
# Gemma 4 omits parameters with these names.
_RESERVED_NAMES = {"description", "type", "properties", "required", "nullable"}
_SIMPLE_TYPES = ("string", "number", "integer", "boolean", "array", "object")


def adapt_tools(variables: Json, render: RenderFunction) -> Json:
    """Return `variables` with tools that the template renders completely."""
    if not variables.get("tools"):
        return variables
    tools = normalize_tools(variables["tools"])
    functions = [unwrap_function(tool) for tool in tools]

    def render_tools(tools: list[Json]) -> str | None:
        return render(variables | MINIMAL_PROBE_VARIABLES | {"tools": tools})

    # A marker's location is a tool index, a parameter name (None for the root), and a keyword.
    locations: dict[str, tuple[int, str | None, str]] = {}

    def create_marker(tool_index: int, name: str | None, keyword: str) -> str:
        marker = format_marker(len(locations))
        locations[marker] = (tool_index, name, keyword)
        return marker

    schemas = {
        tool_index: function["parameters"]
        for tool_index, function in enumerate(functions)
        if isinstance(function.get("parameters"), dict)
        and isinstance(function["parameters"].get("properties", {}), dict)
    }
    for schema in schemas.values():
        properties = schema.get("properties", {})
        properties |= {name: {} for name in properties if properties[name] is True}
    probe_tools = [
        {"name": "probe_function", "parameters": _mark_root(schema, partial(create_marker, index))}
        for index, schema in schemas.items()
    ]
    probe_text = render_tools(probe_tools) if schemas else ""
    if probe_text is not None and "probe_function" not in probe_text:
        return variables  # `inline_tools` renders complete schemas
    rendered_markers = set(MARKER_PATTERN.findall(probe_text or ""))
    if probe_text is not None and locations.keys() <= rendered_markers:
        return variables | {"tools": tools}
    omitted_schemas: dict[int, Json] = {tool_index: {} for tool_index in schemas}
    for marker, (tool_index, name, keyword) in locations.items():
        if marker in rendered_markers:
            continue
        schema = schemas[tool_index]
        omitted_schema = omitted_schemas[tool_index]
        if name is not None:
            schema = schema["properties"][name]
            omitted_schema = omitted_schema.setdefault("properties", {}).setdefault(name, {})
        if isinstance(schema, dict):
            omitted_schema |= {
                key: schema[key] for key in ("type", "$ref", keyword) if key in schema
            }
    is_rejected = render_tools(tools) is None
    for tool_index, schema in schemas.items():
        function = functions[tool_index]
        omitted_schema = omitted_schemas[tool_index]
        if is_rejected:
            function["parameters"], omitted_schema = _simplify_schema(schema)
        if omitted_schema:
            function["description"] = join_paragraphs(
                function.get("description"),
                f"JSON schema of the parameters: {serialize_value(omitted_schema)}",
            )
    return variables | {"tools": tools}


def _mark_root(schema: Json, create_marker: Callable[[str | None, str], str]) -> Json:
    """Return the probe schema. `create_marker` takes a parameter name and a keyword."""

    def mark_keywords(subschema: Json, name: str | None) -> Json:
        return {
            keyword: _mark_value(value, keyword, partial(create_marker, name, keyword))
            for keyword, value in subschema.items()
        }

    probe_schema = mark_keywords({key: schema[key] for key in schema if key != "properties"}, None)
    probe_schema["properties"] = {}
    for name, subschema in schema.get("properties", {}).items():
        if isinstance(subschema, dict):
            may_be_omitted = name in _RESERVED_NAMES or "type" not in subschema
            defaults = {"description": "probe"} if may_be_omitted else {}
            subschema = mark_keywords(defaults | subschema, name)
        probe_schema["properties"][name] = subschema
    return probe_schema


def _mark_value(value: Any, keyword: str, create_marker: Callable[[], str]) -> Any:
    """Replace the strings and numbers in the value of `keyword` with markers of the same type."""
    if keyword in _UNCHECKED_KEYWORDS or isinstance(value, bool | None) or value == "":
        return value
    if isinstance(value, dict):
        if keyword not in ("properties", "$defs", "definitions"):
            return {key: _mark_value(item, key, create_marker) for key, item in value.items()}
        schemas = {name: _mark_value(item, "", create_marker) for name, item in value.items()}
        return schemas | {create_marker(): {"type": "string"}}
    if isinstance(value, list):
        items = [_mark_value(item, keyword, create_marker) for item in value]
        if keyword in ("anyOf", "oneOf", "allOf", "prefixItems"):
            items.append({"type": "string", "enum": [create_marker()]})
        return [*items, create_marker()] if keyword == "type" else items
    if keyword == "type":
        return value
    return create_marker() if isinstance(value, str) else int(create_marker())


def _simplify_schema(schema: Json) -> tuple[Json, Json]:
    """Split `schema` into parameters with only a type and a description, and the remainder."""
    properties: dict[str, Json] = {}
    remainder = {
        keyword: value
        for keyword, value in schema.items()
        if keyword not in ("type", "properties", "required", "$schema", "title")
    }
    for name, subschema in schema.get("properties", {}).items():
        keywords = dict(subschema) if isinstance(subschema, dict) else {}
        description = serialize_value(keywords.pop("description", None) or "")
        properties[name] = {"type": _get_simple_type(keywords), "description": description}
        if keywords != {"type": properties[name]["type"]}:
            remainder.setdefault("properties", {})[name] = keywords
        if properties[name]["type"] == "object":
            properties[name]["additionalProperties"] = True  # Command R+ requires this keyword
    required_names = schema.get("required") or []
    declared_names = [name for name in required_names if str(name) in properties]
    if declared_names != required_names:
        remainder["required"] = required_names
    return {"type": "object", "properties": properties, "required": declared_names}, remainder


def _get_simple_type(schema: Json) -> str:
    """Return the first type other than null that `schema` or one of its variants declares."""
    variants = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")
    for variant in [schema, *(variants if isinstance(variants, list) else [])]:
        if isinstance(variant, dict):
            types = variant.get("type", "object" if "$ref" in variant else None)
            for type_name in types if isinstance(types, list) else [types]:
                if type_name in _SIMPLE_TYPES:
                    return str(type_name)
    return "string"
