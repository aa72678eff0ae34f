"""JSON body parsing and limits, and the base schemas of all protocols."""

import json
import re
from collections.abc import Mapping
from itertools import islice
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from quantlane.server.defaults import RequestDefaults
from quantlane.server.errors import APIError
from quantlane.text.chat.messages import Json

MAX_BODY_BYTES = 16 << 20
# For routes where the context length does not limit the text. Tokenization uses about 100 bytes of
# memory per input byte.
MAX_TOKENIZE_BODY_BYTES = 2 << 20
MAX_JSON_DEPTH = 64
MAX_JSON_VALUE_COUNT = 500_000
_TOKENIZE_PATHS = ("/tokenize", "/v1/messages/count_tokens", "/v1/responses/input_tokens")
# Matches through the next comma or opening bracket that precedes a value, or to the end.
_VALUE_START_PATTERN = re.compile(
    r"""
    (?: [^",\[{]++ | "(?:[^"\\]++|\\.)*+"? | [\[{]\s*+[\]}] )*+
    (?P<separator>[,\[{])?
    """,
    re.VERBOSE | re.DOTALL,
)

T = TypeVar("T")
FailFastList = Annotated[list[T], Field(fail_fast=True)]


class BaseSchema(BaseModel):
    """A JSON object in which null fields are treated as omitted and unknown fields are ignored."""

    model_config = ConfigDict(allow_inf_nan=False)
    # Unimplemented fields that would affect the output, mapped to their no-op values.
    unsupported_fields: ClassVar[Mapping[str, tuple[object, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _filter_fields(cls, raw_fields: Any) -> Any:
        if not isinstance(raw_fields, dict):
            raise ValueError(f"must be a JSON object, got {type(raw_fields).__name__}")
        for name, allowed_values in cls.unsupported_fields.items():
            if raw_fields.get(name) not in (None, [], "", *allowed_values):
                raise APIError(400, "is not supported", name, "unsupported_parameter")
        return {name: value for name, value in raw_fields.items() if value is not None}


class BaseRequest(BaseSchema):
    model: str | None = None


def wrap_single_input(value: Any) -> Any:
    """Wrap a single string or a single list of token ids in a list."""
    is_token_id_list = isinstance(value, list) and value and isinstance(value[0], int)
    return [value] if isinstance(value, str) or is_token_id_list else value


InputList = Annotated[list[Any], BeforeValidator(wrap_single_input), Field(min_length=1)]


def validate_body_size(body_bytes: int, path: str) -> None:
    max_bytes = MAX_TOKENIZE_BODY_BYTES if path in _TOKENIZE_PATHS else MAX_BODY_BYTES
    if body_bytes > max_bytes:
        raise APIError(
            413,
            f"the request body exceeds the limit of {max_bytes >> 20} MiB, "
            f"got at least {body_bytes:,} bytes",
        )


def parse_body[Schema: BaseSchema](
    body: bytes, schema_class: type[Schema], defaults: RequestDefaults | None = None
) -> Schema:
    """Parse and validate a JSON body. Content-Type is ignored: curl defaults to a form type."""
    try:
        text = body.decode(json.detect_encoding(body))
        _validate_value_count(text)
        value = from_json(text, allow_inf_nan=False)
    except ValueError as error:
        raise APIError(400, f"the request body is not valid Unicode JSON: {error}") from None
    _validate_depth(value)
    try:
        return schema_class.model_validate(value, context=defaults)
    except ValidationError as validation_error:
        deepest_error = max(validation_error.errors(), key=lambda error: len(error["loc"]))
        raise _convert_validation_error(deepest_error) from None


def _validate_value_count(text: str) -> None:
    """Count the values before parsing, which takes up to 30 times the memory of `text`."""
    if sum(map(text.count, ",[{")) <= MAX_JSON_VALUE_COUNT:
        return
    excess_matches = islice(_VALUE_START_PATTERN.finditer(text), MAX_JSON_VALUE_COUNT, None)
    if any(match["separator"] for match in excess_matches):
        raise APIError(413, f"the request body exceeds {MAX_JSON_VALUE_COUNT:,} JSON values")


def _validate_depth(value: Any) -> None:
    level_values = [value]
    for _ in range(MAX_JSON_DEPTH + 1):
        containers = [
            node.values() if type(node) is dict else node
            for node in level_values
            if type(node) in (dict, list)
        ]
        if not containers:
            return
        level_values = [item for container in containers for item in container]
    raise APIError(400, f"the request body exceeds the JSON nesting depth of {MAX_JSON_DEPTH}")


def _convert_validation_error(error: Mapping[str, Any]) -> APIError:
    message = error["msg"].removeprefix("Value error, ")
    field = ".".join(map(str, error["loc"]))
    error_context: Json = error.get("ctx", {})
    if error["type"] == "union_tag_invalid":
        expected_tags = error_context["expected_tags"]
        message = f"{error_context['tag'][:40]!r} is not supported; use {expected_tags}"
    elif error["type"] == "literal_error" and isinstance(error["input"], str):
        message = f"{error['input'][:40]!r} is not supported; use {error_context['expected']}"
    return APIError(400, message if field else f"the request body {message}", field or None)
