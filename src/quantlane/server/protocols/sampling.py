"""Sampling request fields: OpenAI's, and the llama-server extensions."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, BeforeValidator, Field
from pydantic_core import to_json

from quantlane.engine.sampling_params import SamplingParams
from quantlane.server.defaults import RESERVED_VARIABLE_NAMES, RequestDefaults
from quantlane.server.errors import APIError
from quantlane.server.registry import ServedModel
from quantlane.server.validation import BaseRequest, BaseSchema, FailFastList, wrap_single_input
from quantlane.text.chat.messages import Json

MAX_STOP_STRING_COUNT = 64
MAX_STOP_LENGTH = 256
MAX_GRAMMAR_LENGTH = 1 << 18  # characters of a grammar, or bytes of a JSON schema
_BANNED_TOKEN_BIAS = -1e4
_UNLIMITED_BUDGET = -1
_REASONING_BUDGET_ALIASES = AliasChoices(
    "reasoning_budget",
    "reasoning_budget_tokens",  # llama-server
    "thinking_budget_tokens",  # llama-server
    "thinking_token_budget",  # vLLM
)
_SAMPLING_DEFAULTS = {  # field: (GGUF metadata key, llama-server's default)
    "temperature": ("general.sampling.temp", 0.8),
    "top_k": ("general.sampling.top_k", SamplingParams.top_k),
    "top_p": ("general.sampling.top_p", SamplingParams.top_p),
    "min_p": ("general.sampling.min_p", SamplingParams.min_p),
}

# llama-server and vLLM accept -1 for "no limit" and for "random seed".
MinusOneAsNone = BeforeValidator(lambda value: None if value == -1 else value)
MaxTokens = Annotated[Annotated[int, Field(ge=0)] | None, MinusOneAsNone]
TopLogprobCount = Annotated[int, Field(ge=0, le=20)]
StopStrings = Annotated[
    FailFastList[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]],
    BeforeValidator(wrap_single_input),
    Field(max_length=MAX_STOP_STRING_COUNT),
]


class ResponseFormat(BaseSchema):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Json = Field({})  # Chat Completions nests the schema in this field
    inline_schema: Json | None = Field(None, alias="schema")

    def resolve_schema(self) -> Any:
        schema = self.json_schema.get("schema", self.inline_schema)
        if self.type == "json_schema" and not isinstance(schema, dict):
            raise APIError(
                400,
                "format type json_schema requires a schema that is a JSON object, "
                f"got {type(schema).__name__}",
            )
        if self.type == "text":
            return None
        return {"type": "object"} if schema is None else schema


class SamplingRequest(BaseRequest):
    unsupported_fields: ClassVar = {
        **dict.fromkeys(["chat_template", "lora", "moderation", "samplers", "bad_words"], ()),
        **dict.fromkeys(["guided_json", "guided_regex", "guided_choice", "guided_grammar"], ()),
        **dict.fromkeys(["structured_outputs", "allowed_token_ids", "truncate_prompt_tokens"], ()),
        **dict.fromkeys(["mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range"], (0,)),
        **dict.fromkeys(["min_tokens", "use_beam_search", "include_stop_str_in_output"], (0,)),
        **dict.fromkeys(["typical_p", "best_of"], (1,)),
    }

    stream: bool = False
    temperature: float | None = Field(None, ge=0)
    top_k: int | None = Field(None, ge=-1)
    top_p: float | None = Field(None, ge=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    seed: Annotated[Annotated[int, Field(ge=-(2**63), lt=2**64)] | None, MinusOneAsNone] = None
    stop: StopStrings = Field([], validation_alias=AliasChoices("stop", "stop_sequences"))
    stop_token_ids: FailFastList[int] = Field([])
    ignore_eos: bool = False
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field({})
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    repeat_penalty: float = Field(
        1, gt=0, validation_alias=AliasChoices("repeat_penalty", "repetition_penalty")
    )
    grammar: str = Field("", max_length=MAX_GRAMMAR_LENGTH)
    json_schema: Json | None = None
    _defaults: RequestDefaults

    def model_post_init(self, context: RequestDefaults | None) -> None:
        """Store the server's defaults, which `parse_body` passes as the validation context."""
        self._defaults = context or RequestDefaults.model_validate({})

    def to_generation_options(
        self,
        served_model: ServedModel,
        response_format: ResponseFormat | None = None,
        choice_index: int = 0,
    ) -> dict[str, Any]:
        """Return the generation options for `Model`, with a distinct seed per `choice_index`."""
        sampling_fields = {
            *_SAMPLING_DEFAULTS,
            "presence_penalty",
            "frequency_penalty",
            "repeat_penalty",
        }
        options = _get_sampling_defaults(served_model)
        options |= self._defaults.model_dump(include=sampling_fields, exclude_none=True)
        options |= self.model_dump(include=sampling_fields, exclude_unset=True)
        options["top_k"] = max(options["top_k"], 0)
        banned_token_ids = served_model.model.tokenizer.end_ids if self.ignore_eos else ()
        logit_bias = self.logit_bias | dict.fromkeys(banned_token_ids, _BANNED_TOKEN_BIAS)
        schema = response_format and response_format.resolve_schema()
        schema = self.json_schema if schema is None else schema
        if (schema_bytes := len(to_json(schema))) > MAX_GRAMMAR_LENGTH:
            message = (
                f"the JSON schema has {schema_bytes:,} bytes, expected at most "
                f"{MAX_GRAMMAR_LENGTH:,}"
            )
            raise APIError(400, message)
        optional_fields = {
            "seed": None if self.seed is None else (self.seed + (choice_index << 32)) % 2**64,
            "stop": list(filter(None, self.stop)) or None,
            "stop_ids": self.stop_token_ids or None,
            "logit_bias": logit_bias or None,
            "json_schema": schema,
            "grammar": self.grammar or None,
            "adapter": served_model.adapter,
            "partial_page_reuse": False,  # cache hits must not reveal another client's prompt
        }
        return options | {
            name: value for name, value in optional_fields.items() if value is not None
        }


class ConversationRequest(SamplingRequest):
    chat_template_kwargs: Json = Field({})
    reasoning_budget: int | None = Field(
        None, ge=_UNLIMITED_BUDGET, validation_alias=_REASONING_BUDGET_ALIASES
    )

    def get_reasoning_budget(self) -> int | None:
        """Return the budget in the protocol's own field, or None if the request omits it."""
        return None

    def to_generation_options(
        self,
        served_model: ServedModel,
        response_format: ResponseFormat | None = None,
        choice_index: int = 0,
    ) -> dict[str, Any]:
        options = super().to_generation_options(served_model, response_format, choice_index)
        budgets = (
            self.get_reasoning_budget(),
            self.reasoning_budget,
            self._defaults.reasoning_budget,
        )
        reasoning_budget = next((budget for budget in budgets if budget is not None), None)
        if reasoning_budget not in (None, _UNLIMITED_BUDGET):
            options["reasoning_budget"] = reasoning_budget
        return options

    def build_template_variables(
        self, reasoning_effort: str | None = None, enable_thinking: bool | None = None
    ) -> Json:
        """Return the chat template variables of the request, merged over the server's defaults."""
        for name in RESERVED_VARIABLE_NAMES & self.chat_template_kwargs.keys():
            raise APIError(400, "is a reserved template variable", f"chat_template_kwargs.{name}")
        variables = _build_variables(reasoning_effort, enable_thinking, self.chat_template_kwargs)
        default_variables = _build_variables(
            self._defaults.reasoning_effort, None, self._defaults.chat_template_kwargs
        )
        if _get_thinking_mode(variables) not in (None, _get_thinking_mode(default_variables)):
            # The default of one variable must not contradict the request's value of the other.
            default_variables.pop("enable_thinking", None)
            default_variables.pop("reasoning_effort", None)
        return default_variables | variables


def _build_variables(
    reasoning_effort: str | None, enable_thinking: bool | None, template_kwargs: Json
) -> Json:
    """Set both `enable_thinking` and `reasoning_effort`, since a template may read either."""
    variables: Json = {}
    if reasoning_effort is not None:
        variables["enable_thinking"] = reasoning_effort != "none"
        variables["reasoning_effort"] = reasoning_effort
    if enable_thinking is not None:
        variables["enable_thinking"] = enable_thinking
    return variables | template_kwargs


def _get_thinking_mode(variables: Json) -> bool | None:
    """Return whether `variables` enable reasoning, or None if they do not specify it."""
    if "enable_thinking" in variables:
        return bool(variables["enable_thinking"])
    if "reasoning_effort" in variables:
        return bool(variables["reasoning_effort"] != "none")
    return None


def _get_sampling_defaults(served_model: ServedModel) -> dict[str, Any]:
    """Return the sampling defaults from the GGUF metadata, falling back to llama-server's."""
    return {
        name: served_model.model.metadata.get(metadata_key, default)
        for name, (metadata_key, default) in _SAMPLING_DEFAULTS.items()
    }
