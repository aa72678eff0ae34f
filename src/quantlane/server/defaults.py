"""Server-wide defaults for request fields."""

from pydantic import BaseModel, ConfigDict, Field, field_validator

from quantlane.engine.sampling_params import MAX_REPEAT_PENALTY
from quantlane.text.chat.messages import Json
from quantlane.text.chat.reasoning import ReasoningEffort

RESERVED_VARIABLE_NAMES = frozenset({"chat_template", "messages", "tools"})


class RequestDefaults(BaseModel):
    """Values for the fields that a request omits. None selects the built-in default."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    temperature: float | None = Field(None, ge=0)
    top_k: int | None = Field(None, ge=0)
    top_p: float | None = Field(None, ge=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    repeat_penalty: float | None = Field(None, ge=1 / MAX_REPEAT_PENALTY, le=MAX_REPEAT_PENALTY)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    reasoning_effort: ReasoningEffort | None = None
    reasoning_budget: int | None = Field(None, ge=0)
    chat_template_kwargs: Json = Field({})

    @field_validator("chat_template_kwargs")
    @classmethod
    def _reject_reserved_names(cls, variables: Json) -> Json:
        if reserved_names := RESERVED_VARIABLE_NAMES & variables.keys():
            raise ValueError(f"{min(reserved_names)!r} is a reserved template variable")
        return variables
