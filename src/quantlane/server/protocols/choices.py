"""The choices and usage fields shared by the Chat Completions and Completions APIs."""

from collections.abc import Sequence
from itertools import batched
from typing import ClassVar

from pydantic import Field

from quantlane.api.outputs import Completion
from quantlane.server.metrics import count_cached_tokens
from quantlane.server.protocols.formatter import Events, ResponseFormatter, generate_id
from quantlane.server.protocols.sampling import ResponseFormat, SamplingRequest
from quantlane.server.registry import ServedModel
from quantlane.server.validation import BaseSchema
from quantlane.text.chat.messages import Json


class StreamOptions(BaseSchema):
    include_usage: bool = False


class ChoicesRequest(SamplingRequest):
    n: int = Field(1, ge=1)
    response_format: ResponseFormat | None = None
    stream_options: StreamOptions = StreamOptions()


class ChoicesFormatter(ResponseFormatter):
    stream_terminator = b"data: [DONE]\n\n"
    id_prefix: ClassVar[str]
    response_object_type: ClassVar[str]
    chunk_object_type: ClassVar[str]

    def __init__(self, served_model: ServedModel, body: ChoicesRequest) -> None:
        super().__init__(served_model)
        self._choice_count = body.n
        self._include_usage = body.stream_options.include_usage
        self._common_fields = {
            "id": generate_id(self.id_prefix),
            "created": self.created_timestamp,
            "model": served_model.name,
        }
        self._common_chunk_fields = self._common_fields | {"object": self.chunk_object_type}
        self._common_chunk_fields |= {"usage": None} if self._include_usage else {}

    def format_chunk(self, choice: Json) -> Json:
        return self._common_chunk_fields | {"choices": [choice]}

    def format_stream_end(self, completions: Sequence[Completion]) -> Events:
        if self._include_usage:
            usage = self._format_usage(completions)
            yield self._common_chunk_fields | {"choices": [], "usage": usage}

    def build_response(self, choices: list[Json], completions: Sequence[Completion]) -> Json:
        response_fields = {
            "object": self.response_object_type,
            "choices": choices,
            "usage": self._format_usage(completions),
        }
        return self._common_fields | response_fields

    def _format_usage(self, completions: Sequence[Completion]) -> Json:
        """Return the usage fields, counting each prompt once for its `n` choices.

        Only the first choice to run prefills the prompt, so the cached count is the minimum.
        """
        usages = [completion.usage for completion in completions]
        usages_by_prompt = list(batched(usages, self._choice_count))
        prompt_token_count = sum(
            prompt_usages[0].prompt_tokens for prompt_usages in usages_by_prompt
        )
        cached_token_count = sum(
            min(map(count_cached_tokens, prompt_usages)) for prompt_usages in usages_by_prompt
        )
        generated_token_count = sum(usage.generated_tokens for usage in usages)
        return {
            "prompt_tokens": prompt_token_count,
            "completion_tokens": generated_token_count,
            "total_tokens": prompt_token_count + generated_token_count,
            "prompt_tokens_details": {"cached_tokens": cached_token_count},
        }
