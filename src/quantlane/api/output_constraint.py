"""What a request's output must match: a grammar during decoding, and schemas afterwards."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from quantlane.engine.sampling_params import SamplingParams
from quantlane.errors import GrammarError
from quantlane.text.chat.messages import ToolCall
from quantlane.text.parsing.call_trigger import CallTrigger
from quantlane.text.parsing.grammars import build_constraint_grammar, to_json_schema
from quantlane.text.parsing.schema_validation import SchemaValidator
from quantlane.text.parsing.tool_arguments import parse_json


@dataclass(frozen=True)
class OutputConstraint:
    grammar: str | None = None
    trigger: CallTrigger | None = None  # if set, `grammar` applies only inside tool calls
    content_validator: SchemaValidator | None = None
    call_validators: Mapping[str, SchemaValidator] = field(default_factory=dict)  # by tool name
    # True for JSON and forced calls, which a stop string or stop token could only truncate.
    should_ignore_stop: bool = False

    @classmethod
    def from_params(cls, params: SamplingParams, special_token_ids: Mapping[str, int]) -> Self:
        grammar = build_constraint_grammar(
            params.json_schema, params.regex, params.grammar, special_token_ids
        )
        if params.json_schema is None:
            return cls(grammar)
        validator = SchemaValidator(to_json_schema(params.json_schema))
        return cls(grammar, content_validator=validator, should_ignore_stop=True)

    @property
    def has_validators(self) -> bool:
        return bool(self.content_validator or self.call_validators)

    def validate_call(self, call: ToolCall) -> None:
        if validator := self.call_validators.get(call.name):
            validator.validate(call.arguments, f"the call of tool {call.name!r}")

    def validate_content(self, content: str) -> None:
        if self.content_validator:
            try:
                value = parse_json(content)
            except ValueError as error:
                raise GrammarError(f"the output is not valid JSON: {error}") from None
            self.content_validator.validate(value, "the output")


NO_CONSTRAINT = OutputConstraint()
