"""The flags of `quantlane serve` that set defaults for request fields."""

import dataclasses
import json
from typing import Annotated, Any

from typer import Option


@dataclasses.dataclass
class RequestDefaultFlags:
    temperature: Annotated[
        float | None, Option("--temperature", "--temp", help="Default sampling temperature.")
    ] = None
    top_k: Annotated[int | None, Option(help="Default top-k; 0 disables it.")] = None
    top_p: Annotated[float | None, Option(help="Default top-p.")] = None
    min_p: Annotated[float | None, Option(help="Default min-p.")] = None
    repeat_penalty: Annotated[float | None, Option(help="Default repetition penalty.")] = None
    presence_penalty: Annotated[float | None, Option(help="Default presence penalty.")] = None
    frequency_penalty: Annotated[float | None, Option(help="Default frequency penalty.")] = None
    reasoning_effort: Annotated[
        str | None,
        Option(
            metavar="LEVEL", help="Default effort: none, minimal, low, medium, high, xhigh or max."
        ),
    ] = None
    reasoning_budget: Annotated[int | None, Option(help="Default maximum reasoning tokens.")] = None
    chat_template_kwargs: Annotated[
        str | None, Option(metavar="JSON", help="Default chat template variables, as an object.")
    ] = None

    def to_defaults(self) -> dict[str, Any]:
        """Return the validated `defaults` of `create_app`. An error names the invalid flag."""
        from pydantic import ValidationError

        from quantlane.server.defaults import RequestDefaults

        defaults = dataclasses.asdict(self)
        try:
            defaults["chat_template_kwargs"] = json.loads(self.chat_template_kwargs or "{}")
            RequestDefaults.model_validate(defaults)
        except json.JSONDecodeError as error:
            raise ValueError(f"--chat-template-kwargs is not valid JSON: {error}") from None
        except ValidationError as error:
            details = error.errors()[0]
            flag_name = str(details["loc"][0]).replace("_", "-")
            reason = details["msg"].removeprefix("Value error, ")
            raise ValueError(f"--{flag_name} is {details['input']!r:.80}: {reason}") from None
        return defaults
