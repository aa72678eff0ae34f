"""Translates `chat`'s tool options into template inputs, an output parser and a grammar."""

from dataclasses import replace

from quantlane.api.output_constraint import OutputConstraint
from quantlane.engine.sampling_params import SamplingParams
from quantlane.engine.structured_output import validate_grammar
from quantlane.errors import prefix_errors
from quantlane.text import ChatTemplate, Tokenizer
from quantlane.text.chat.messages import Json, Tools, normalize_tools, unwrap_function
from quantlane.text.parsing.delimiters import detect_reasoning_format, detect_tool_call_format
from quantlane.text.parsing.grammars import build_constraint_grammar
from quantlane.text.parsing.output_grammar import build_lazy_call_grammar, build_output_grammar
from quantlane.text.parsing.output_parser import OutputFormat
from quantlane.text.parsing.schema_validation import SchemaValidator

_PROMPT_SUFFIX_TOKEN_COUNT = 24  # enough to hold any reasoning delimiter


class ToolConfig:
    """The validated `tools`, `tool_choice` and `parallel_tool_calls` of one request."""

    def __init__(self, tools: Tools | None, tool_choice: str, is_parallel: bool) -> None:
        if not isinstance(tool_choice, str):
            raise TypeError(
                'tool_choice must be "auto", "none", "required" or a tool\'s name, '
                f"got {type(tool_choice).__name__}"
            )
        parsed_tools = normalize_tools(tools) if tools else []
        self.schemas = {
            function["name"]: _get_parameter_schema(function)
            for function in map(unwrap_function, parsed_tools)
        }
        self._strict_names = {
            function["name"]
            for function in map(unwrap_function, parsed_tools)
            if function.get("strict")
        }
        self.template_tools = parsed_tools
        self.is_required = tool_choice not in ("auto", "none")
        self.is_parallel = bool(is_parallel)
        if tool_choice == "none":
            self.template_tools = []
            self.schemas = {}
        elif self.is_required and not parsed_tools:
            raise ValueError(f"tool_choice is {tool_choice!r}, but no tools are given")
        elif tool_choice not in ("auto", "required"):
            if tool_choice not in self.schemas:
                raise ValueError(
                    f'tool_choice is {tool_choice!r}; choose "auto", "none", "required" or one '
                    f"of the tools: {', '.join(self.schemas)}"
                )
            self.schemas = {tool_choice: self.schemas[tool_choice]}
            self.is_parallel = False

    def build_output_format(
        self, template: ChatTemplate, tokenizer: Tokenizer, prompt_ids: list[int]
    ) -> OutputFormat:
        template_source = template.select_source(self.template_tools)
        return OutputFormat(
            detect_reasoning_format(template_source),
            detect_tool_call_format(template_source, tokenizer.special_token_ids),
            self.schemas,
            tokenizer.decode(prompt_ids[-_PROMPT_SUFFIX_TOKEN_COUNT:], special=True),
            self.is_parallel,
        )

    def build_constraint(
        self, output_format: OutputFormat, tokenizer: Tokenizer, params: SamplingParams
    ) -> OutputConstraint:
        """Return one constraint that covers reasoning, content and tool calls."""
        special_token_ids = tokenizer.special_token_ids
        constraint = replace(
            OutputConstraint.from_params(params, special_token_ids),
            call_validators=self._build_call_validators(),
        )
        if self.is_required:
            grammar = build_output_grammar(output_format, special_token_ids, None)
            return replace(
                constraint, grammar=grammar, content_validator=None, should_ignore_stop=True
            )
        if constraint.grammar and (output_format.reasoning_format or self.schemas):
            grammar = build_output_grammar(output_format, special_token_ids, constraint.grammar)
            return replace(constraint, grammar=grammar)
        if self.schemas:
            grammar, trigger = build_lazy_call_grammar(output_format, special_token_ids)
            return replace(constraint, grammar=grammar, trigger=trigger)
        return constraint

    def _build_call_validators(self) -> dict[str, SchemaValidator]:
        """Return a validator for each strict or forced tool, whose schema must compile."""
        validators = {}
        for name, schema in self.schemas.items():
            if self.is_required or name in self._strict_names:
                with prefix_errors(f"the parameters of tool {name!r}", ValueError):
                    validate_grammar(str(build_constraint_grammar(schema)))
                    validators[name] = SchemaValidator(schema)
        return validators


def _get_parameter_schema(function: Json) -> Json:
    schema = function.get("parameters") or {"type": "object", "properties": {}}
    if not function["name"].strip():
        raise ValueError(f"a tool's name cannot be empty, got {function['name']!r:.80}")
    if not (
        isinstance(schema, dict)
        and isinstance(schema.get("properties", {}), dict)
        and isinstance(schema.get("required", []), list)
    ):
        raise TypeError(
            f"the parameters of the tool {function['name']!r} must be a JSON schema like "
            '{"type": "object", "properties": {"city": {"type": "string"}}}'
            f", got {schema!r:.80}"
        )
    return schema
