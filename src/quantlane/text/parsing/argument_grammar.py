"""Lark grammars for the arguments of one tool, in each tool call format."""

import json
import re
from collections.abc import Callable
from typing import Any

from quantlane.process import lazy_import
from quantlane.text.chat.messages import Json
from quantlane.text.parsing.delimiters import ArgumentNotation, ToolCallFormat
from quantlane.text.parsing.grammars import build_json_rule
from quantlane.text.parsing.lark_builder import (
    ANY_TEXT,
    LarkBuilder,
    join_alternatives,
    quote_literal,
)
from quantlane.text.parsing.schema_relaxation import (
    is_valid_rule,
    relax_schema,
    to_full_match_pattern,
)
from quantlane.text.parsing.tool_arguments import expand_schema_variants, get_enum_values

_JSON_NOTATION = ArgumentNotation("{}", ":", ",")
_MAX_NOTATION_DEPTH = 4  # deeper values, as in a recursive schema, use llguidance's JSON grammar
_MAX_TRACKED_PROPERTIES = 64  # the bits of a parametric rule's parameter
_MAX_UNROLLED_ITEMS = 1000
_STRING_KEYWORDS = {"minLength", "maxLength", "pattern", "format"}
_COMPOSITE_KEYWORDS = {"$ref", "anyOf", "allOf", "enum", "const"}
_JSON_ONLY_KEYWORDS = {"patternProperties", "minProperties", "maxProperties", "prefixItems"}
_PYTHON_LITERALS = {"boolean": ['"True"', '"False"'], "null": ['"None"']}
# llguidance's own JSON strings lack "\/" and most "\u" escapes. Surrogates must be paired.
_STRING_CHARACTER = (
    r"""[^QUOTE\\\x00-\x08\x0b-\x1f]|\\[QUOTE"\\\/bfnrt]|\\u(?i:[0-9a-ce-f][0-9a-f]{3}"""
    r"|d[0-7][0-9a-f]{2}|d[89ab][0-9a-f]{2}(?-i:\\u)d[c-f][0-9a-f]{2})"
)
_JSON_STRING = f"/QUOTE({_STRING_CHARACTER})*QUOTE/".replace("QUOTE", '"')
_PYTHON_STRING = f"/QUOTE({_STRING_CHARACTER})*QUOTE/".replace("QUOTE", "'")
_DATE_PATTERN = (
    "[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|[12][0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
)
_HOUR_MINUTE_PATTERN = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME_PATTERN = rf"{_HOUR_MINUTE_PATTERN}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_HOUR_MINUTE_PATTERN})"
_OCTET_PATTERN = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_UNQUOTED_FORMAT_PATTERNS = {
    "date": _DATE_PATTERN,
    "time": _TIME_PATTERN,
    "date-time": f"{_DATE_PATTERN}T{_TIME_PATTERN}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "ipv4": rf"({_OCTET_PATTERN}\.){{3}}{_OCTET_PATTERN}",
    "email": r"[^@\s]+@[^@\s]+",
    "uri": r"[a-zA-Z][a-zA-Z0-9+.-]*:\S*",
}


class ArgumentCompiler:
    """Compiles one tool's schema. Properties may come in any order, as models write them."""

    def __init__(self, builder: LarkBuilder, call_format: ToolCallFormat, schema: Json) -> None:
        self._builder = builder
        self._argument_patterns = call_format.argument_patterns
        self._notation = call_format.notation or _JSON_NOTATION
        self._root_schema = relax_schema(schema) or {}
        self._is_json = self._notation is _JSON_NOTATION
        self._quote = builder.compile_pattern(self._notation.raw_quote)
        self._is_python = not (self._is_json or self._quote)
        self._separator = builder.compile_pattern(f"{self._notation.item_separator} ", True)
        self._value_rules = dict[tuple[str, int], str]()

    def compile_arguments(self) -> str:
        if self._is_json and not self._argument_patterns:
            return self._compile_value(self._root_schema | {"type": "object"}, -1)
        return join_alternatives(
            self._compile_properties(schema, self._compile_tagged_argument, "", r"/[\w.-]+/")
            if self._argument_patterns
            else self._compile_object(schema, 0, self._notation.brackets)
            for schema in self._expand_objects(self._root_schema, 0)
        )

    def _expand_variants(self, schema: Any) -> list[Json]:
        match schema:
            case {"anyOf": [*subschemas]} if False in subschemas:
                schema = schema | {"anyOf": [item for item in subschemas if item is not False]}
        return expand_schema_variants(schema, self._root_schema)

    def _expand_objects(self, schema: Any, depth: int) -> list[Json]:
        """Return the alternatives of an object schema, each with all the properties that apply."""
        if not isinstance(schema, dict) or depth == _MAX_NOTATION_DEPTH:
            return [{}]
        unions = [[subschema] for subschema in _get_list(schema, "allOf")]
        unions.append(_get_list(schema, "anyOf"))
        if "$ref" in schema:
            unions.append(self._expand_variants({"$ref": schema["$ref"]}))
        objects = [schema]
        for union in filter(None, unions):
            branches = [
                item for member in union for item in self._expand_objects(member, depth + 1)
            ]
            objects = [_merge_objects(base, branch) for base in objects for branch in branches]
            self._builder.count_length(len(json.dumps(objects)))
        return objects

    def _compile_properties(
        self,
        schema: Json,
        compile_property: Callable[[str, Any], str],
        separator: str,
        key_lexeme: str,
        format_key: Callable[[str], str] = str,
    ) -> str:
        """Return a rule for the properties. `compile_property` gets a key's Lark expression."""
        add_rule = self._builder.add_rule
        properties = _get_properties(schema)
        required_keys = {key for key in _get_list(schema, "required") if isinstance(key, str)}
        keys = sorted(properties, key=lambda key: key not in required_keys)
        key_literals = {key: quote_literal(format_key(key)) for key in keys}
        rules = [
            add_rule(compile_property(key_literals[key], properties[key]))
            for key in keys
            if key in required_keys or properties[key] is not False
        ]
        repeatable_rules = []
        # Undeclared properties are disallowed, unless the schema allows them or declares none.
        extra_schema = schema.get("additionalProperties", "properties" not in schema)
        if extra_schema is not False or "patternProperties" in schema:
            if keys:
                key_lexeme += f" & ~{join_alternatives(key_literals.values())}"
            extra_schema = {} if "patternProperties" in schema else extra_schema
            extra_property = compile_property(add_rule(key_lexeme, "KEY"), extra_schema)
            repeatable_rules.append(add_rule(extra_property))
        return self._compile_permutation(rules, len(required_keys), repeatable_rules, separator)

    def _compile_permutation(
        self, rules: list[str], required_count: int, repeatable_rules: list[str], separator: str
    ) -> str:
        """Match `rules` in any order, each at most once. The leading ones are required."""
        add_rule = self._builder.add_rule
        if not 0 < len(rules) <= _MAX_TRACKED_PROPERTIES:
            # Without a bit for each rule, required rules keep their order, and others may repeat.
            required_rules = rules[:required_count]
            optional_rules = [*rules[required_count:], *repeatable_rules]
            if not optional_rules:
                return add_rule(f" {separator} ".join(required_rules) or '""')
            optional_rule = add_rule(join_alternatives(optional_rules))
            items = [f"({optional_rule} {separator})* {rule}" for rule in required_rules]
            head = f" {separator} ".join(items) or optional_rule
            return add_rule(f"({head} ({separator} {optional_rule})*){'' if items else '?'}")
        # The parameter of the tail rule is the bit set of the rules that have been matched.
        tail_branches = [f'"" %if is_ones([0:{required_count}])' if required_count else '""']
        tail_branches += [f"{separator} {rule} \0::_" for rule in repeatable_rules]
        tail_branches += [
            f"{separator} {rule} \0::set_bit({bit_index}) %if bit_clear({bit_index})"
            for bit_index, rule in enumerate(rules)
        ]
        tail_rule = add_rule(" | ".join(tail_branches), rule_options="::_")
        branches = [f"{rule} {tail_rule}::{1 << i:#x}" for i, rule in enumerate(rules)]
        branches += [f"{rule} {tail_rule}::0x0" for rule in repeatable_rules]
        return add_rule(" | ".join(branches if required_count else [*branches, '""']))

    def _compile_tagged_argument(self, key_expression: str, schema: Any) -> str:
        builder = self._builder
        variants = self._expand_variants(schema)
        # With a single pattern, nothing marks a value as text or as JSON.
        is_ambiguous = len(self._argument_patterns) == 1
        text_lexemes = []
        text_literals = []
        json_expressions = []
        for variant in variants:
            if (enum_values := _get_literal_values(variant)) is not None:
                text_literals += [quote_literal(v) for v in enum_values if isinstance(v, str)]
                json_expressions += [
                    quote_literal(json.dumps(v)) for v in enum_values if not isinstance(v, str)
                ]
                continue
            json_type = variant.get("type")
            if json_type in ("string", None):
                text_lexemes.append(_build_text_lexeme(variant))
            if json_type != "string":
                json_expressions.append(self._compile_value(variant, 0))
                json_expressions += _PYTHON_LITERALS.get(str(json_type), []) * is_ambiguous
        branches = []
        prefix, suffix = re.split(r"\$value|\$text|\$json", self._argument_patterns[0])
        end_delimiter = suffix.split()[0]
        padding, _, trailer = suffix.partition(end_delimiter)
        if ANY_TEXT in text_lexemes:
            branches.append((prefix, builder.compile_text_until(end_delimiter), trailer))
            json_expressions *= not is_ambiguous
        elif text_lexemes:
            if is_ambiguous and any(variant.get("type") == "null" for variant in variants):
                text_literals.append('"null"')  # the longest match would hide a separate lexeme
            lexeme = join_alternatives([*text_lexemes, *text_literals])
            # The newlines around a constrained value are required, so that they are not counted.
            expression = builder.compile_text_until(padding + end_delimiter, lexeme)
            expression = r'"\n" ' * prefix.endswith("\n") + expression
            branches.append((prefix.removesuffix("\n"), expression, trailer))
        elif text_literals:
            branches.append((prefix, join_alternatives(text_literals), suffix))
        if json_expressions or not branches:
            prefix, suffix = re.split(r"\$value|\$text|\$json", self._argument_patterns[-1])
            expression = join_alternatives(json_expressions or [self._compile_any_value()])
            branches.append((prefix, expression, suffix))
        return join_alternatives(
            f"{builder.compile_pattern(prefix, key=key_expression)} {expression} "
            f"{builder.compile_pattern(suffix)}"
            for prefix, expression, suffix in branches
        )

    def _compile_object(self, schema: Json, depth: int, brackets: str = "{}") -> str:
        # In Python's notation, only the call has keyword arguments; a nested object is a dict.
        has_bare_keys = bool(self._quote) or brackets != "{}"
        key_separator = self._notation.key_separator if has_bare_keys else ":"
        key_separator = self._builder.compile_pattern(f"{key_separator} ", True)

        def format_key(key: str) -> str:
            is_bare = has_bare_keys and re.fullmatch(r"[\w.-]+", key)
            return key if is_bare else json.dumps(key, ensure_ascii=False)

        def compile_property(key_expression: str, value_schema: Any) -> str:
            return f"{key_expression} {key_separator} {self._compile_value(value_schema, depth)}"

        key_lexeme = r"/[\w.-]+/" if has_bare_keys else _JSON_STRING
        properties_rule = self._compile_properties(
            schema, compile_property, self._separator, key_lexeme, format_key
        )
        return self._enclose_expression(properties_rule, brackets)

    def _compile_value(self, schema: Any, depth: int) -> str:
        cache_key = (json.dumps(schema), depth)
        self._builder.count_length(len(cache_key[0]))
        if cache_key not in self._value_rules:
            variants = self._expand_variants(schema)
            branches = [self._compile_variant(variant, depth) for variant in variants]
            self._value_rules[cache_key] = self._builder.add_rule(join_alternatives(branches))
        return self._value_rules[cache_key]

    def _compile_variant(self, schema: Json, depth: int) -> str:
        """Compile a value in the notation where that can enforce `schema`, otherwise as JSON."""
        json_type = schema.get("type")
        if enum_values := _get_literal_values(schema):
            return join_alternatives(map(self._compile_literal, enum_values))
        if not schema:
            return self._compile_any_value()
        if depth < _MAX_NOTATION_DEPTH and schema.keys().isdisjoint(_COMPOSITE_KEYWORDS):
            if json_type == "string" and self._quote:
                text = self._builder.compile_text_until(
                    self._notation.raw_quote, _build_text_lexeme(schema)
                )
                return f"{self._quote} {text}"
            if json_type == "string" and schema.keys().isdisjoint(_STRING_KEYWORDS):
                return self._compile_string()
            if schema.keys().isdisjoint(_JSON_ONLY_KEYWORDS):
                if json_type == "object":
                    return self._compile_object(schema, depth + 1)
                if json_type == "array" and (expression := self._compile_array(schema, depth + 1)):
                    return expression
        python_literals = _PYTHON_LITERALS.get(str(json_type), []) if self._is_python else []
        return join_alternatives([self._compile_json(schema), *python_literals])

    def _compile_array(self, schema: Json, depth: int) -> str | None:
        min_count = schema.get("minItems", 0)
        max_count = schema.get("maxItems", _MAX_UNROLLED_ITEMS)
        item_schema = schema.get("items", {})
        has_counts = type(min_count) is type(max_count) is int and 0 <= min_count <= max_count
        if not (has_counts and 0 < max_count <= _MAX_UNROLLED_ITEMS and type(item_schema) is dict):
            return None
        item_rule = self._compile_value(item_schema, depth)
        upper_bound = max_count - 1 if "maxItems" in schema else ""
        tail = f"({self._separator} {item_rule}){{{max(min_count - 1, 0)},{upper_bound}}}"
        items = f"({item_rule} {tail if max_count > 1 else ''}){'' if min_count else '?'}"
        return self._enclose_expression(items, "[]")

    def _compile_literal(self, value: Any) -> str:
        if isinstance(value, str) and self._quote:
            return f"{self._quote} {quote_literal(value)} {self._quote}"
        texts = [json.dumps(value), json.dumps(value, ensure_ascii=False)]
        if self._is_python and json.dumps(value).isascii() and "\\" not in repr(value):
            texts.append(repr(value))
        return join_alternatives(map(quote_literal, dict.fromkeys(texts)))

    def _compile_string(self) -> str:
        if self._quote:
            return f"{self._quote} {self._builder.compile_text_until(self._notation.raw_quote)}"
        return join_alternatives([_JSON_STRING, *[_PYTHON_STRING] * self._is_python])

    def _compile_any_value(self) -> str:
        scalar_schema = {"type": ["number", "boolean", "null"]}
        branches = [self._compile_string(), self._compile_json(scalar_schema)]
        if self._is_python:
            branches += [*_PYTHON_LITERALS["boolean"], *_PYTHON_LITERALS["null"]]
        key_expression = r"/[\w.-]+/" if self._quote else self._compile_string()
        for item, brackets in ("\0", "[]"), (f'{key_expression} ":" " "? \0', "{}"):
            branches.append(
                self._enclose_expression(f"({item} ({self._separator} {item})*)?", brackets)
            )
        return self._builder.add_rule(" | ".join(branches))

    def _enclose_expression(self, expression: str, brackets: str) -> str:
        whitespace = self._builder.whitespace
        return f" {whitespace} {expression} {whitespace} ".join(map(quote_literal, brackets))

    def _compile_json(self, schema: Json) -> str:
        """Compile a subschema with llguidance, embedding the root so that each `$ref` resolves."""
        json_type = schema.get("type")
        if '"$ref"' in json.dumps(schema):
            subschema, root_schema = (
                {key: value for key, value in source_schema.items() if key != "$id"}
                for source_schema in (schema, self._root_schema)
            )
            schema_json = json.dumps(subschema | {"$defs": {"root": root_schema}})
            schema = json.loads(schema_json.replace('"$ref": "#', '"$ref": "#/$defs/root'))
        # A schema that is malformed or too large keeps only its type. `ToolConfig` has already
        # refused it if the tool is strict or forced.
        for candidate in schema, {"type": json_type}:
            try:
                rule_body = build_json_rule(candidate)
            except ValueError:
                continue
            self._builder.count_length(len(rule_body))
            if is_valid_rule(rule_body):
                return self._builder.add_rule(rule_body)
        return self._compile_any_value()


def _build_text_lexeme(schema: Json) -> str:
    """Return a lexeme for the unquoted strings that `schema` accepts."""
    patterns = []
    if schema.keys() & {"minLength", "maxLength"}:
        patterns.append(f"(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})")
    if isinstance(schema.get("pattern"), str):
        patterns.append(to_full_match_pattern(schema["pattern"]))
    if str(schema.get("format")) in _UNQUOTED_FORMAT_PATTERNS:
        patterns.append(_UNQUOTED_FORMAT_PATTERNS[schema["format"]])
    lexemes = [f"/{lazy_import('llguidance').regex_to_lark(p, 'dw')}/" for p in patterns]
    valid_lexemes = list(filter(is_valid_rule, lexemes))
    return f"({' & '.join(valid_lexemes)})" if valid_lexemes else ANY_TEXT


def _get_literal_values(schema: Json) -> list[Any] | None:
    return get_enum_values({key: schema[key] for key in schema.keys() & {"enum", "const"}})


def _get_list(schema: Json, keyword: str) -> list[Any]:
    value = schema.get(keyword)
    return value if isinstance(value, list) else []


def _get_properties(schema: Json) -> Json:
    """Return the declared properties, plus a schema for each undeclared required key."""
    properties = schema.get("properties")
    properties = dict(properties) if isinstance(properties, dict) else {}
    for key in _get_list(schema, "required"):
        if isinstance(key, str):
            properties.setdefault(key, schema.get("additionalProperties") or {})
    return properties


def _merge_objects(base: Json, branch: Json) -> Json:
    merged_schema = branch | base
    merged_schema["required"] = _get_list(base, "required") + _get_list(branch, "required")
    if "properties" in merged_schema:
        properties = _get_properties(base)
        for key, schema in _get_properties(branch).items():
            base_schema = properties.get(key)
            can_merge = isinstance(base_schema, dict) and isinstance(schema, dict)
            properties[key] = properties[key] | schema if can_merge else schema
        merged_schema["properties"] = properties
    return merged_schema
