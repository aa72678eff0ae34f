"""The JSON types that a tool's schema allows for each value in its arguments."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from quantlane.text.chat.messages import Json
from quantlane.text.parsing.tool_arguments import JSON_TYPE_NAMES

ALL_TYPES = frozenset(JSON_TYPE_NAMES.values())
CONTAINER_TYPES = {"{": "object", "[": "array", "(": "array"}
QUOTES = ('"', "'")
# Some frameworks write Python's type names in schemas.
_TYPES_BY_NAME = (
    {python_type.__name__: {name} for python_type, name in JSON_TYPE_NAMES.items()}
    | {name: {name} for name in ALL_TYPES}
    | {name: {"number", "integer"} for name in ("number", "float")}
)
_STRING_KEYWORDS = {"minLength", "maxLength", "pattern"}
_MAX_SCHEMA_DEPTH = 32  # nested `$ref` and combinators; a deeper subschema allows all types


class ValueSchema:
    """The union of `schemas`, subschemas of `root_schema`. An empty list allows any value."""

    def __init__(self, schemas: list[Any], root_schema: Json) -> None:
        self._schemas = schemas
        self._root_schema = root_schema
        self._types_by_schema_id: dict[int, frozenset[str]] = {}
        self._children: dict[str | int | None, ValueSchema] = {}

    @cached_property
    def types(self) -> frozenset[str]:
        """The allowed JSON types. "number" implies "integer"."""
        return self._compute_union_types(self._schemas, 0) or ALL_TYPES

    @cached_property
    def enum_strings(self) -> set[str]:
        return {
            value
            for subschema in self._subschemas
            for value in _get_constants(subschema)
            if isinstance(value, str)
        }

    @cached_property
    def properties(self) -> dict[str, list[Any]]:
        """The schemas of each declared property, from all alternatives."""
        properties: dict[str, list[Any]] = {}
        for declared_properties in self._get_keyword_values("properties", dict):
            for key, property_schema in declared_properties.items():
                properties.setdefault(key, []).append(property_schema)
        return properties

    def can_start_literal(self, character: str) -> bool:
        """Return whether text that starts with `character` may be a container or quoted."""
        if character in QUOTES:  # if the schema declares a string, quotes are part of the value
            return "string" not in self.types or self.types == ALL_TYPES
        return CONTAINER_TYPES.get(character) in self.types

    def get_property_schema(self, key: str) -> "ValueSchema":
        cache_key = key if key in self.properties else None
        if cache_key not in self._children:
            schemas = self.properties.get(key) or self._get_undeclared_property_schemas()
            self._children[cache_key] = ValueSchema(schemas, self._root_schema)
        return self._children[cache_key]

    def get_item_schema(self, item_index: int) -> "ValueSchema":
        item_index = min(item_index, self._max_tuple_length)
        if item_index not in self._children:
            schemas = [items[item_index] for items in self._tuples if item_index < len(items)]
            schemas = schemas or self._get_keyword_values("items", dict)
            self._children[item_index] = ValueSchema(schemas, self._root_schema)
        return self._children[item_index]

    @cached_property
    def _tuples(self) -> list[list[Any]]:
        prefix_items = self._get_keyword_values("prefixItems", list)
        return prefix_items + self._get_keyword_values("items", list)

    @cached_property
    def _max_tuple_length(self) -> int:
        return max(map(len, self._tuples), default=0)

    @cached_property
    def _subschemas(self) -> list[Json]:
        """The schemas that are reachable through `$ref` and combinators."""
        subschemas_by_id: dict[int, Json] = {}
        stack = list(self._schemas)
        while stack:
            schema = stack.pop()
            if isinstance(schema, dict) and id(schema) not in subschemas_by_id:
                subschemas_by_id[id(schema)] = schema
                stack += [branch for union in self._iter_unions(schema) for branch in union]
        return list(subschemas_by_id.values())

    def _get_keyword_values(self, keyword: str, value_type: type) -> list[Any]:
        values = (subschema.get(keyword) for subschema in self._subschemas)
        return [value for value in values if isinstance(value, value_type)]

    def _get_undeclared_property_schemas(self) -> list[Any]:
        schemas = self._get_keyword_values("additionalProperties", dict)
        for schemas_by_pattern in self._get_keyword_values("patternProperties", dict):
            schemas += schemas_by_pattern.values()
        return schemas

    def _iter_unions(self, schema: Json) -> Iterator[list[Any]]:
        """Yield lists of subschemas. A valid value matches a subschema of every list."""
        if isinstance(reference := schema.get("$ref"), str):
            yield [self._resolve_reference(reference)]
        for keyword in "anyOf", "oneOf":
            if isinstance(schema.get(keyword), list):
                yield schema[keyword]
        if isinstance(schema.get("allOf"), list):
            yield from ([subschema] for subschema in schema["allOf"])

    def _resolve_reference(self, reference: str) -> Any:
        target: Any = self._root_schema if reference.partition("/")[0] == "#" else None
        for key in unquote(reference).split("/")[1:]:
            if isinstance(target, list):
                target = target[int(key)] if key.isdecimal() and int(key) < len(target) else None
            elif isinstance(target, dict):
                target = target.get(key.replace("~1", "/").replace("~0", "~"))
        return target

    def _compute_union_types(self, schemas: list[Any], depth: int) -> frozenset[str]:
        return frozenset[str]().union(*(self._compute_types(schema, depth) for schema in schemas))

    def _compute_types(self, schema: Any, depth: int) -> frozenset[str]:
        if not isinstance(schema, dict) or depth > _MAX_SCHEMA_DEPTH:
            return frozenset() if schema is False else ALL_TYPES
        if id(schema) not in self._types_by_schema_id:
            self._types_by_schema_id[id(schema)] = frozenset()  # a `$ref` cycle adds no type
            json_types = _get_declared_types(schema)
            for union in self._iter_unions(schema):
                json_types &= self._compute_union_types(union, depth + 1)
            if schema.get("nullable") is True:
                json_types |= {"null"}
            self._types_by_schema_id[id(schema)] = json_types
        return self._types_by_schema_id[id(schema)]


def _get_constants(schema: Json) -> list[Any]:
    constants = [schema["const"]] if "const" in schema else schema.get("enum")
    return constants if isinstance(constants, list) else []


def _get_declared_types(schema: Json) -> frozenset[str]:
    """Return the types that `schema` allows, ignoring `$ref` and combinators."""
    if schema.get("not") in ({}, True):
        return frozenset()
    if constants := _get_constants(schema):
        type_names = [JSON_TYPE_NAMES.get(type(constant)) for constant in constants]
    else:
        declared_type = schema.get("type", "string" if schema.keys() & _STRING_KEYWORDS else None)
        type_names = declared_type if isinstance(declared_type, list) else [declared_type]
    return frozenset[str]().union(
        *(_TYPES_BY_NAME.get(str(name).lower(), ALL_TYPES) for name in type_names)
    )
