"""The OpenAI Completions API, for raw text or token id prompts."""

import codecs
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any, ClassVar

from fastapi import APIRouter, Response
from pydantic import AliasChoices, Field

from quantlane.api.generation import Generation
from quantlane.api.outputs import Completion
from quantlane.server.protocols.choices import ChoicesFormatter, ChoicesRequest
from quantlane.server.protocols.formatter import (
    Events,
    GenerationOutput,
    clamp_logprob,
    format_token_text,
)
from quantlane.server.protocols.sampling import MaxTokens, TopLogprobCount
from quantlane.server.registry import ServedModel
from quantlane.server.request_context import RequestContextDependency
from quantlane.server.validation import InputList
from quantlane.text.chat.messages import Json

router = APIRouter()


class CompletionRequest(ChoicesRequest):
    unsupported_fields: ClassVar = {**ChoicesRequest.unsupported_fields, "suffix": ()}

    prompt: InputList
    max_tokens: MaxTokens = Field(16, validation_alias=AliasChoices("n_predict", "max_tokens"))
    logprobs: TopLogprobCount | None = None
    echo: bool = False


@router.post("/v1/completions")
async def create_completion(request_context: RequestContextDependency) -> Response:
    body = await request_context.read_body(CompletionRequest)
    served_model = request_context.service.resolve_model(body.model, "generate")
    formatter = CompletionFormatter(served_model, body)
    return await request_context.generate_response(
        formatter, formatter.start_generation, body.stream, len(body.prompt) * body.n
    )


class CompletionFormatter(ChoicesFormatter):
    id_prefix = "cmpl-"
    response_object_type = "text_completion"
    chunk_object_type = "text_completion"

    def __init__(self, served_model: ServedModel, body: CompletionRequest) -> None:
        super().__init__(served_model, body)
        self._body = body
        self._tokenizer = served_model.model.tokenizer
        self._has_prompt_logprobs = body.echo and body.logprobs is not None
        # (text, token ids) per choice; empty unless `echo` is set.
        self._echoed_prompts: list[tuple[str, list[int]]] = []
        self._offset_trackers: dict[int, _TextOffsetTracker] = {}

    def start_generation(self, choice_index: int) -> Generation[Any]:
        body = self._body
        model = self.served_model.model
        prompt = body.prompt[choice_index // body.n]
        options = body.to_generation_options(
            self.served_model, body.response_format, choice_index % body.n
        )
        options |= {"logprobs": body.logprobs, "prompt_logprobs": self._has_prompt_logprobs}
        if isinstance(prompt, str):
            prompt_ids = self._tokenizer.encode_prompt(prompt, model.context)
        else:
            prompt_ids = prompt
        if self._has_prompt_logprobs and body.max_tokens == 1:
            # Evaluation harnesses drop the last token, so it must be returned even if it is EOS.
            options.pop("stop", None)
            generation: Generation[Any] = model.generate_ids(prompt_ids, 1, **options)
        else:
            generation = model.generate(prompt_ids, body.max_tokens, **options)
        if body.echo and not isinstance(prompt, str):
            prompt = self._tokenizer.decode(prompt_ids, special=True)
        self._echoed_prompts.append((prompt, prompt_ids) if body.echo else ("", []))
        prompt_length = len(prompt) if isinstance(prompt, str) else 0
        self._offset_trackers[choice_index] = _TextOffsetTracker(prompt_length)
        return generation

    def format_response(self, completions: Sequence[Completion]) -> Json:
        choices = [
            self._format_final_choice(choice_index, completion)
            for choice_index, completion in enumerate(completions)
        ]
        return self.build_response(choices, completions)

    def format_start(self) -> Events:
        for choice_index, (text, _) in enumerate(self._echoed_prompts):
            if text and not self._has_prompt_logprobs:
                yield self.format_chunk(_format_choice(choice_index, text))

    def format_delta(self, choice_index: int, output: GenerationOutput) -> Events:
        # Prompt logprobs must come first but are only available at the end, so nothing is streamed.
        if not self._has_prompt_logprobs:
            logprobs = self._format_output_logprobs(choice_index, output)
            yield self.format_chunk(_format_choice(choice_index, output.content, logprobs))

    def format_finish(self, choice_index: int, completion: Completion) -> Events:
        if self._has_prompt_logprobs:
            choice = self._format_final_choice(choice_index, completion)
        else:
            choice = _format_choice(choice_index, "", None, completion.finish_reason)
        yield self.format_chunk(choice)

    def _format_final_choice(self, choice_index: int, completion: Completion) -> Json:
        prompt_text, prompt_ids = self._echoed_prompts[choice_index]
        logprobs = self._format_output_logprobs(choice_index, completion)
        if logprobs is not None and self._has_prompt_logprobs:
            offset_tracker = _TextOffsetTracker(0)
            text_offsets = offset_tracker.compute_start_offsets(
                map(self._get_token_bytes, prompt_ids)
            )
            # The tokenizer may have prepended BOS or a space, which `prompt_text` does not contain.
            prefix_length = offset_tracker.end_offset - len(prompt_text)
            text_offsets = [max(offset - prefix_length, 0) for offset in text_offsets]
            prompt_logprobs = completion.prompt_logprobs or ()
            prompt_top_logprobs = completion.prompt_top_logprobs or ()
            prompt_fields = self._format_logprobs(
                prompt_ids, [None, *prompt_logprobs], [None, *prompt_top_logprobs], text_offsets
            )
            logprobs = {name: prompt_fields[name] + logprobs[name] for name in logprobs}
        return _format_choice(
            choice_index, prompt_text + completion.text, logprobs, completion.finish_reason
        )

    def _format_output_logprobs(self, choice_index: int, output: GenerationOutput) -> Json | None:
        if self._body.logprobs is None:
            return None
        text_offsets = self._offset_trackers[choice_index].compute_start_offsets(
            map(self._tokenizer.token_bytes, output.token_ids)
        )
        return self._format_logprobs(
            output.token_ids, output.logprobs, output.top_logprobs, text_offsets
        )

    def _format_logprobs(
        self, token_ids: list[int], logprobs: Any, top_logprobs: Any, text_offsets: list[int]
    ) -> Json:
        """Return the `logprobs` object of a choice.

        Each `top_logprobs` entry includes the token itself, and is None for the first prompt token.
        """
        return {
            "tokens": [
                format_token_text(self._get_token_bytes(token_id)) for token_id in token_ids
            ],
            "token_logprobs": [logprob and clamp_logprob(logprob) for logprob in logprobs],
            "top_logprobs": [
                None
                if candidate_logprobs is None
                else self._format_top_logprobs(candidate_logprobs | {token_id: logprob})
                for token_id, logprob, candidate_logprobs in zip(token_ids, logprobs, top_logprobs)
            ],
            "text_offset": text_offsets,
        }

    def _format_top_logprobs(self, top_logprobs: dict[int, float]) -> Json:
        return {
            format_token_text(self._get_token_bytes(token_id)): clamp_logprob(logprob)
            for token_id, logprob in top_logprobs.items()
        }

    def _get_token_bytes(self, token_id: int) -> bytes:
        return self._tokenizer.token_bytes(token_id, special=True)


class _TextOffsetTracker:
    """Tracks the character offsets of tokens, which may split multi-byte UTF-8 characters."""

    def __init__(self, start_offset: int) -> None:
        self.end_offset = start_offset
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def compute_start_offsets(self, token_bytes: Iterable[bytes]) -> list[int]:
        lengths = (len(self._decoder.decode(data)) for data in token_bytes)
        *start_offsets, self.end_offset = accumulate(lengths, initial=self.end_offset)
        return start_offsets


def _format_choice(
    choice_index: int, text: str, logprobs: Json | None = None, finish_reason: str | None = None
) -> Json:
    return {
        "index": choice_index,
        "text": text,
        "logprobs": logprobs,
        "finish_reason": finish_reason,
    }
