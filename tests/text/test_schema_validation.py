"""Validation of finished output against the schema keywords that a mask cannot enforce."""

import pytest

from quantlane import GrammarError
from quantlane.text.parsing import schema_validation
from quantlane.text.parsing.schema_validation import SchemaValidator


@pytest.mark.parametrize(
    "schema, valid_value, invalid_value",
    [
        ({"pattern": r"^(?!\.)\p{L}*\.?$"}, "é.", "."),
        ({"multipleOf": 0.01}, 0.07, 0.075),
        ({"maximum": 2**64 - 1}, 2**64 - 1, 2**64),
        ({"items": [{"type": "integer"}], "additionalItems": False}, [1], [1, 2]),
        ({"patternProperties": {"^a": {"const": 1}}}, {"a": 1}, {"a": 2}),
        ({"patternProperties": {"^a": {}}, "additionalProperties": False}, {"a": 1}, {"b": 1}),
        ({"format": "date"}, "2024-02-29", "2023-02-29"),
    ],
)
def test_invalid_value_raises_grammar_error(schema, valid_value, invalid_value):
    validator = SchemaValidator(schema)
    validator.validate(valid_value, "the output")
    with pytest.raises(GrammarError, match="the output violates"):
        validator.validate(invalid_value, "the output")


def test_external_reference_is_not_retrieved(tmp_path):
    path = tmp_path / "schema.json"
    path.write_text("{}")
    with pytest.raises(GrammarError, match="cannot be validated"):
        SchemaValidator({"$ref": path.as_uri()}).validate(1, "the output")


def test_validation_timeout_raises_grammar_error(monkeypatch):
    monkeypatch.setattr(schema_validation, "_TIMEOUT_SECONDS", 0)
    with pytest.raises(GrammarError, match="validation exceeded"):
        SchemaValidator({"pattern": "a"}).validate("a", "the output")
