"""The sampling, stopping and structured output flags of `quantlane run`."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from quantlane.cli.prompts import read_text
from quantlane.engine.sampling_params import SamplingParams
from quantlane.text.parsing.grammars import build_constraint_grammar


@dataclasses.dataclass
class GenerationFlags:
    stop: Annotated[
        list[str] | None, Option(help="Stop generation at this string. Repeatable.")
    ] = None
    max_tokens: Annotated[
        int | None, Option("--max-tokens", "-n", min=0, help="Maximum tokens to generate.")
    ] = None
    reasoning_budget: Annotated[
        int | None, Option(min=0, help="Maximum reasoning tokens; the response follows them.")
    ] = None
    temperature: Annotated[
        float,
        Option("--temperature", "--temp", min=0, help="The sampling temperature; 0 is greedy."),
    ] = SamplingParams.temperature
    top_k: Annotated[int, Option(min=0, help="Sample from the top k tokens; 0 disables it.")] = (
        SamplingParams.top_k
    )
    top_p: Annotated[float, Option(min=0, max=1, help="Cumulative probability cutoff.")] = (
        SamplingParams.top_p
    )
    min_p: Annotated[
        float, Option(min=0, max=1, help="Minimum probability, relative to the most likely token.")
    ] = SamplingParams.min_p
    seed: Annotated[int | None, Option(min=0, help="The random seed for sampling.")] = None
    repeat_penalty: Annotated[
        float, Option(help="Repetition penalty over the last 64 tokens; 1 disables it.")
    ] = SamplingParams.repeat_penalty
    presence_penalty: Annotated[float, Option(help="Penalty for tokens already generated.")] = (
        SamplingParams.presence_penalty
    )
    frequency_penalty: Annotated[float, Option(help="Penalty per occurrence in the output.")] = (
        SamplingParams.frequency_penalty
    )
    logit_bias: Annotated[
        list[str] | None, Option(metavar="ID=BIAS", help="Add BIAS to a token's logit. Repeatable.")
    ] = None
    json_schema: Annotated[
        str | None,
        Option(
            metavar="SCHEMA",
            help="Constrain the output to a JSON schema, inline or in a file; {} allows any JSON.",
        ),
    ] = None
    regex: Annotated[str | None, Option(help="Constrain the output to this regex.")] = None
    grammar: Annotated[
        Path | None, Option(dir_okay=False, help="Constrain the output to a GBNF or Lark file.")
    ] = None

    def to_chat_options(self) -> dict[str, Any]:
        """Return the options for `Model.chat`, validated before any model is downloaded."""
        options: dict[str, Any] = dataclasses.asdict(self)
        options["logit_bias"] = dict(map(_parse_logit_bias, self.logit_bias or []))
        if self.json_schema is not None:
            options["json_schema"] = _parse_json_schema(self.json_schema)
        options["grammar"] = self.grammar and read_text(str(self.grammar))
        stop = options.pop("stop")
        del options["reasoning_budget"]
        params = SamplingParams.from_keywords(**options)
        build_constraint_grammar(params.json_schema, params.regex, params.grammar)
        if self.reasoning_budget is not None:
            options["reasoning_budget"] = self.reasoning_budget
        return options | {"stop": stop}


def _parse_logit_bias(text: str) -> tuple[int, float]:
    token_id, _, bias = text.partition("=")
    try:
        return int(token_id), float(bias)
    except ValueError:
        raise ValueError(
            f"--logit-bias is {text!r}, expected ID=BIAS, such as 15043=-1.5"
        ) from None


def _parse_json_schema(text: str) -> dict[str, Any]:
    try:
        schema = json.loads(text if text.lstrip().startswith("{") else read_text(text))
    except json.JSONDecodeError as error:
        raise ValueError(f"--json-schema is not valid JSON: {error}") from None
    if not isinstance(schema, dict):
        raise ValueError(
            f'--json-schema must be a JSON object, such as {{"type": "array"}}, got {schema!r:.80}'
        )
    return schema
