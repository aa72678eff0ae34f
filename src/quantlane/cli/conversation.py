"""The conversation history, and streaming of responses to standard output."""

import sys
from contextlib import closing, suppress
from typing import Any

from quantlane.api.model import Model
from quantlane.api.outputs import Usage
from quantlane.cli.progress_indicator import ProgressIndicator
from quantlane.cli.terminal import print_diagnostic, write_model_output
from quantlane.errors import ContextFullError

Message = dict[str, str]


class Conversation:
    def __init__(
        self, model: Model, system_prompt: str | None, is_raw: bool, options: dict[str, Any]
    ) -> None:
        self.model = model
        self._is_raw = is_raw
        self._options = options
        self._system_messages = (
            [] if system_prompt is None else [{"role": "system", "content": system_prompt}]
        )
        self._history: list[Message] = []  # alternating user and assistant messages

    def clear(self) -> None:
        self._history = []

    def stream_response(self, text: str) -> None:
        """Stream the response to `text`, and append the turn to the history.

        An interrupted response is stored as far as it was printed. If nothing was printed, the
        history is unchanged.
        """
        user_message = {"role": "user", "content": text}
        history = self._truncate_history(user_message)
        text_chunks = []
        try:
            with ProgressIndicator("Processing the prompt", self.model.device) as indicator:
                options: dict[str, Any] = self._options | {"progress": indicator.update}
                if self._is_raw:
                    generation = self.model.generate(text, **options)
                else:
                    messages = [*self._system_messages, *history, user_message]
                    generation = self.model.chat(messages, **options)
                if dropped_turn_count := (len(self._history) - len(history)) // 2:
                    turns = "turn" if dropped_turn_count == 1 else f"{dropped_turn_count} turns"
                    print_diagnostic(f"the context is full: dropped the oldest {turns}", "note")
                with closing(generation):
                    for text_chunk in indicator.close_on_first_output(generation):
                        text_chunks.append(text_chunk)
                        write_model_output(text_chunk)
        finally:
            if text_chunks and not self._is_raw:
                assistant_message = {"role": "assistant", "content": "".join(text_chunks)}
                self._history = [*history, user_message, assistant_message]
            if text_chunks and not text_chunks[-1].endswith("\n"):
                write_model_output("\n")
        if generation.result().finish_reason == "length":
            max_tokens = self._options["max_tokens"]
            print_diagnostic(f"the response was truncated by --max-tokens {max_tokens}", "note")
        _print_throughput(
            generation.usage, includes_compilation=indicator.compiled_kernel_count > 0
        )

    def _truncate_history(self, user_message: Message) -> list[Message]:
        """Return the most recent turns that fit in the context along with the response.

        The response is reserved a quarter of the context length, or `max_tokens` if that is less.
        """
        context_length = self.model.context
        history = self._history
        reserved_token_count = min(
            context_length // 4, self._options["max_tokens"] or context_length
        )
        while history:
            messages = [*self._system_messages, *history, user_message]
            with suppress(ContextFullError):
                prompt_ids = self.model.template.encode_prompt(
                    messages, context_length=context_length
                )
                if len(prompt_ids) + reserved_token_count <= context_length:
                    break
            history = history[2:]
        return history


def _print_throughput(usage: Usage, includes_compilation: bool) -> None:
    line = f"prompt: {usage.computed_prompt_tokens} tokens, {usage.prompt_speed:.1f} tokens/s; "
    line += f"generation: {usage.generated_tokens} tokens, {usage.generation_speed:.1f} tokens/s"
    if usage.drafted_tokens:
        line += f", {usage.accepted_tokens} of {usage.drafted_tokens} draft tokens accepted"
    print(f"{line} (includes compilation)" if includes_compilation else line, file=sys.stderr)
