"""Validation of finished output against a JSON schema, in bounded time and without I/O."""

import json
import time
from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import cached_property, partial
from typing import Any

from quantlane.errors import GrammarError
from quantlane.process import lazy_import
from quantlane.text.chat.messages import Json

_TIMEOUT_SECONDS = 5.0  # a pattern or a chain of `$ref` can take exponential time
_CHECKED_FORMATS = ["date", "email", "ipv4", "ipv6", "uuid"]  # these need no optional package


class SchemaValidator:
    """Uses jsonschema, with timeouts for patterns and decimal arithmetic for `multipleOf`."""

    def __init__(self, schema: Json) -> None:
        self._has_tuple_items = False
        self._keywords = set[str]()
        self._dialect_schema = {"$schema": str(schema.get("$schema"))}
        self._schema = json.loads(json.dumps(schema), object_hook=self._scan_subschema)
        self._deadline = 0.0
        if {"patternProperties", "unevaluatedProperties"} <= self._keywords:
            # jsonschema would match these patterns without a timeout.
            raise ValueError(
                "a JSON schema cannot have both patternProperties and unevaluatedProperties; "
                "use additionalProperties"
            )

    def validate(self, value: Any, subject: str) -> None:
        """Raise `GrammarError` unless `value` is valid. `subject` names it in the message."""
        validator = self._validator
        self._deadline = time.monotonic() + _TIMEOUT_SECONDS
        try:
            violation = next(validator.iter_errors(value), None)
        except Exception as error:  # jsonschema raises arbitrary types for a malformed schema
            raise GrammarError(
                f"{subject} cannot be validated against its schema: {error!r:.200}"
            ) from None
        if violation:
            raise GrammarError(
                f"{subject} violates the schema's {violation.validator} at "
                f"{violation.json_path}: {violation.message:.300}"
            )

    def _scan_subschema(self, subschema: Json) -> Json:
        self._keywords.update(subschema)
        self._has_tuple_items |= isinstance(subschema.get("items"), list)
        if isinstance(subschema.get("$schema"), str):
            del subschema["$schema"]  # it would select a validator class without the overrides
        return subschema

    @cached_property
    def _validator(self) -> Any:
        jsonschema = lazy_import("jsonschema")
        base_class = jsonschema.validators.validator_for(
            self._dialect_schema,
            jsonschema.Draft201909Validator
            if self._has_tuple_items
            else jsonschema.Draft202012Validator,
        )
        keyword_functions = base_class.VALIDATORS | {
            "pattern": self._check_pattern,
            "patternProperties": self._check_pattern_properties,
            "additionalProperties": self._check_additional_properties,
            "multipleOf": _check_multiple_of,
        }
        validator_class = jsonschema.validators.extend(
            base_class,
            {
                keyword: partial(self._call_before_deadline, function)
                for keyword, function in keyword_functions.items()
            },
        )
        return validator_class(
            self._schema,
            format_checker=jsonschema.FormatChecker(_CHECKED_FORMATS),
            registry=lazy_import("referencing").Registry(),  # never retrieves a remote `$ref`
        )

    def _get_remaining_seconds(self) -> float:
        if (remaining_seconds := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError(f"validation exceeded {_TIMEOUT_SECONDS} seconds")
        return remaining_seconds

    def _call_before_deadline(self, function: Callable[..., Any], *args: Any) -> Any:
        self._get_remaining_seconds()
        return function(*args)

    def _has_match(self, pattern: str, text: str) -> bool:
        regex = lazy_import("regex")
        timeout_seconds = self._get_remaining_seconds()
        return bool(regex.search(pattern, text, timeout=timeout_seconds, concurrent=True))

    def _check_pattern(self, _: Any, pattern: str, value: Any, schema: Json) -> Iterator[Any]:
        if isinstance(value, str) and not self._has_match(pattern, value):
            yield lazy_import("jsonschema").ValidationError(f"{value!r} does not match {pattern!r}")

    def _check_pattern_properties(
        self, validator: Any, subschemas: Json, value: Any, schema: Json
    ) -> Iterator[Any]:
        for key in value if isinstance(value, dict) else ():
            for pattern, subschema in subschemas.items():
                if self._has_match(pattern, key):
                    yield from validator.descend(value[key], subschema, path=key)

    def _check_additional_properties(
        self, validator: Any, subschema: Any, value: Any, schema: Json
    ) -> Iterator[Any]:
        patterns = schema.get("patternProperties", ())
        for key in value if isinstance(value, dict) else ():
            is_declared = key in schema.get("properties", ())
            if not (is_declared or any(self._has_match(pattern, key) for pattern in patterns)):
                yield from validator.descend(value[key], subschema, path=key)


def _check_multiple_of(validator: Any, divisor: float, value: Any, schema: Json) -> Iterator[Any]:
    """In binary floating point, 0.07 is not a multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(divisor)):
        yield lazy_import("jsonschema").ValidationError(f"{value} is not a multiple of {divisor}")
