"""Streams a generation as deltas of content, reasoning and tool calls."""

from collections.abc import AsyncIterator, Iterator
from dataclasses import replace
from itertools import groupby
from typing import TYPE_CHECKING, Any

from quantlane.api.outputs import Delta, ToolCallDelta
from quantlane.engine.logprobs import slice_logprobs

if TYPE_CHECKING:
    from quantlane.api.generation import Generation


class DeltaStream(Iterator[Delta], AsyncIterator[Delta]):
    """Tokens without visible output, such as a delimiter, join the next delta."""

    def __init__(self, generation: "Generation[Any]") -> None:
        self._generation = generation
        self._parsed_output = generation.parsed_output
        self._emitted_lengths = (0, 0, 0, 0)
        self._emitted_token_count = 0

    def __next__(self) -> Delta:
        self._generation.wait_until(self._has_new_output)
        return self._build_next_delta(StopIteration)

    async def __anext__(self) -> Delta:
        await self._generation.wait_until_async(self._has_new_output)
        return self._build_next_delta(StopAsyncIteration)

    def iter_available(self) -> Iterator[Delta]:
        """Yield the deltas that the engine has already generated, without blocking."""
        while not self._generation.should_wait(self._has_new_output) and self._has_new_output():
            yield self._build_next_delta(StopIteration)

    async def read_available(self) -> list[Delta]:
        """Return the deltas of `iter_available`, without blocking the event loop."""
        deltas: list[Delta] = []
        if self._generation.has_pending_output():
            await self._generation.call_consumer(lambda: deltas.extend(self.iter_available()))
        return deltas

    def close(self) -> None:
        self._generation.close()

    async def aclose(self) -> None:
        self.close()

    def _get_output_lengths(self) -> tuple[int, int, int, int]:
        return (
            len(self._parsed_output.content),
            len(self._parsed_output.reasoning),
            len(self._parsed_output.tool_calls),
            len(self._parsed_output.tool_call_deltas),
        )

    def _has_new_output(self) -> bool:
        generation = self._generation
        if not generation.is_text and generation.get_token_ids(self._emitted_token_count):
            return True
        return self._get_output_lengths() != self._emitted_lengths

    def _build_next_delta(self, stop_exception: type[Exception]) -> Delta:
        parsed_output = self._parsed_output
        token_ids = self._generation.get_token_ids(self._emitted_token_count)
        if not (token_ids or self._has_new_output()):
            raise stop_exception
        content_offset, reasoning_offset, tool_call_offset, fragment_offset = self._emitted_lengths
        self._emitted_lengths = self._get_output_lengths()
        token_offset = self._emitted_token_count
        self._emitted_token_count += len(token_ids)
        return Delta(
            "".join(parsed_output.content[content_offset:]),
            "".join(parsed_output.reasoning[reasoning_offset:]),
            parsed_output.tool_calls[tool_call_offset:],
            token_ids,
            *slice_logprobs(self._generation.request.logprobs, token_offset, len(token_ids)),
            tool_call_deltas=tuple(_merge_deltas(parsed_output.tool_call_deltas[fragment_offset:])),
        )


def _merge_deltas(call_deltas: list[ToolCallDelta]) -> Iterator[ToolCallDelta]:
    """Yield one delta per call, with the concatenation of its argument fragments."""
    for _, group in groupby(call_deltas, lambda call_delta: call_delta.index):
        fragments = list(group)
        yield replace(fragments[0], arguments="".join(fragment.arguments for fragment in fragments))
