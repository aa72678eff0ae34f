"""`Generation`, the consumer's side of a request.

Detokenization runs in the consumer's thread. For an asyncio consumer, tool call parsing and stop
string matching run in a worker thread.
"""

import time
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from typing import Any, Literal

from quantlane.api.deltas import DeltaStream
from quantlane.api.output_constraint import NO_CONSTRAINT, OutputConstraint
from quantlane.api.outputs import Completion
from quantlane.engine.logprobs import slice_logprobs
from quantlane.engine.loop import Engine
from quantlane.engine.request import Request
from quantlane.errors import ContextFullError
from quantlane.process import lazy_import
from quantlane.text import TextStream
from quantlane.text.parsing.output_parser import ParsingTextStream
from quantlane.text.parsing.parsed_output import ParsedOutput

ProgressCallback = Callable[[int, int], object]  # (done, total)


class Generation[T](Iterator[T], AsyncIterator[T]):
    """Yields text fragments or token ids as they are generated. Dropping it cancels the request.

    The request starts at the first read, and pauses at `MAX_UNCONSUMED_TOKENS` unread tokens.
    """

    def __init__(
        self,
        engine: Engine,
        request: Request,
        detokenizer: TextStream | Callable[[list[int]], str],
        progress: ProgressCallback | None = None,
        overflow_message: str | None = None,
        constraint: OutputConstraint = NO_CONSTRAINT,
    ) -> None:
        """Yield text if `detokenizer` is a `TextStream`; otherwise only `result` detokenizes.

        `overflow_message` is given if the context, and not `max_tokens`, limits the output.
        """
        self.usage = request.usage
        self.request = request
        self.is_text = isinstance(detokenizer, TextStream)
        self._engine = engine
        self._detokenizer = detokenizer
        self._progress_callback = progress
        self._overflow_message = overflow_message
        self._constraint = constraint
        self._validated_call_count = 0
        self._outputs: list[Any] = []
        if isinstance(detokenizer, ParsingTextStream):
            self.parsed_output = detokenizer.parsed_output
        else:
            self.parsed_output = ParsedOutput(content=self._outputs if self.is_text else [])
        self._yielded_count = 0
        self._reported_progress_count = 0
        self._first_token_time = 0.0
        self._finish_reason: Literal["stop", "length"] | None = None
        self._stop_reason: str | int | None = None
        self._error: Exception | None = None
        request.consumer_ref = weakref.ref(self)

    def __next__(self) -> T:
        self.wait_until(self._has_unread_output)
        return self._pop_output(StopIteration)

    async def __anext__(self) -> T:
        await self.wait_until_async(self._has_unread_output)
        return self._pop_output(StopAsyncIteration)

    def deltas(self) -> DeltaStream:
        """Stream the output as content, reasoning and tool calls, for `for` or `async for`."""
        return DeltaStream(self)

    def result(self) -> Completion:
        """Run to the end, and return the whole output, including the part already read."""
        with suppress(ContextFullError):
            for _ in self:
                pass
        if self._error:
            raise self._error
        token_ids = self.get_token_ids()
        parsed_output = self.parsed_output
        content = self._get_content()
        text = "".join(self._outputs) if self.is_text else content
        finish_reason = self._finish_reason or "stop"
        prompt_scores = self.request.prompt_scores
        prompt_logprobs = prompt_scores.logprobs if prompt_scores else None
        return Completion(
            text,
            token_ids,
            "tool_calls" if parsed_output.tool_calls and finish_reason == "stop" else finish_reason,
            self.usage,
            content,
            "".join(parsed_output.reasoning),
            parsed_output.tool_calls,
            *slice_logprobs(self.request.logprobs, 0, len(token_ids)),
            *slice_logprobs(prompt_logprobs, 0, self.usage.prompt_tokens),
            stop_reason=self._stop_reason,
        )

    def close(self) -> None:
        """Cancel the request. Its pages stay in the prefix cache."""
        self.request.is_closed = True
        self._overflow_message = None

    async def aclose(self) -> None:
        self.close()

    @property
    def is_finished(self) -> bool:
        return self.request.is_closed

    def get_token_ids(self, start_index: int = 0) -> list[int]:
        """Return the output tokens consumed so far, without a stop token."""
        request = self.request
        prompt_length = self.usage.prompt_tokens
        end_position = prompt_length + request.consumed_token_count
        token_ids = request.tokens[prompt_length + start_index : end_position].tolist()
        return token_ids[:-1] if token_ids and token_ids[-1] in request.stop_ids else token_ids

    def wait_until(self, is_ready: Callable[[], bool]) -> None:
        """Consume tokens until `is_ready()`, or until the request is finished."""
        try:
            while self.should_wait(is_ready):
                self._engine.run_until(self.has_pending_output, [self.request])
        except BaseException:
            self.close()
            raise

    async def wait_until_async(self, is_ready: Callable[[], bool]) -> None:
        try:
            while not is_ready() and not self.is_finished:
                if not self.has_pending_output():
                    await self._engine.run_until_async(self.has_pending_output, self.request)
                await self.call_consumer(lambda: self.should_wait(is_ready))
        except BaseException:
            self.close()
            raise

    async def call_consumer(self, consume_outputs: Callable[[], object]) -> None:
        """Call `consume_outputs`, in a worker thread if it could block the event loop."""
        is_expensive = isinstance(self._detokenizer, TextStream) and self._detokenizer.is_expensive
        if not (is_expensive or self._constraint.has_validators):
            consume_outputs()
            return
        while self._has_pending_progress() and not self.is_finished:
            self.process_next_output()  # the progress callback expects the event loop's thread
        if self._error:
            raise self._error
        await lazy_import("asyncio").to_thread(consume_outputs)

    def should_wait(self, is_ready: Callable[[], bool]) -> bool:
        """Consume pending outputs until `is_ready()`. Return True if more outputs are needed."""
        while not is_ready() and not self.is_finished:
            if not self.has_pending_output():
                return True
            self.process_next_output()
            if self._error:
                raise self._error
        return False

    def has_pending_output(self) -> bool:
        """Whether `process_next_output` has work. The engine's thread calls this too."""
        request = self.request
        has_token = request.consumed_token_count < request.generated_token_count
        return has_token or request.is_finished or self._has_pending_progress()

    def process_next_output(self) -> None:
        """Consume one progress event, token or end of request. An error ends only this request."""
        request = self.request
        # Read `is_finished` before the token count, since the last token may arrive in between.
        is_request_finished = request.is_finished
        try:
            if self._progress_callback and self._has_pending_progress():
                self._reported_progress_count += 1
                self._progress_callback(*request.progress_events[self._reported_progress_count - 1])
            elif request.consumed_token_count < request.generated_token_count:
                self._consume_token()
            elif request.error:
                raise request.error
            elif is_request_finished:
                self._mark_finished("length")
        except Exception as error:
            self._error = error
            self.close()

    def _has_pending_progress(self) -> bool:
        event_count = len(self.request.progress_events)
        return self._progress_callback is not None and self._reported_progress_count < event_count

    def _has_unread_output(self) -> bool:
        return self._yielded_count < len(self._outputs)

    def _pop_output(self, stop_exception: type[Exception]) -> T:
        if self._has_unread_output():
            self._yielded_count += 1
            output: T = self._outputs[self._yielded_count - 1]
            return output
        overflow_message = self._overflow_message
        self._overflow_message = None
        if overflow_message and self._finish_reason == "length":
            raise ContextFullError(overflow_message)
        raise stop_exception

    def _consume_token(self) -> None:
        request = self.request
        usage = self.usage
        current_time = time.perf_counter()
        token_id = request.tokens[usage.prompt_tokens + request.consumed_token_count]
        usage.generated_tokens = request.consumed_token_count = request.consumed_token_count + 1
        self._first_token_time = self._first_token_time or current_time
        usage.generation_seconds = current_time - self._first_token_time
        if token_id in request.stop_ids:
            self._stop_reason = token_id if token_id in request.params.stop_ids else None
            self._mark_finished("stop")
        elif not isinstance(self._detokenizer, TextStream):
            self._outputs.append(token_id)
        else:
            self._outputs += filter(None, [self._detokenizer.push(token_id)])
            self._validate_new_calls()
            usage.reasoning_tokens = self._detokenizer.reasoning_token_count
            if self._detokenizer.is_stopped:
                self._stop_reason = self._detokenizer.matched_stop_string
                self._mark_finished("stop")

    def _mark_finished(self, finish_reason: Literal["stop", "length"]) -> None:
        if isinstance(self._detokenizer, TextStream):
            self._detokenizer.is_truncated = finish_reason == "length"
            self._outputs += filter(None, [self._detokenizer.finish()])
        self._validate_new_calls()
        has_content = finish_reason == "stop" and not self.parsed_output.tool_calls
        if self._constraint.content_validator and has_content:
            self._constraint.validate_content(self._get_content())
        self._finish_reason = finish_reason
        self.request.is_closed = True

    def _get_content(self) -> str:
        if isinstance(self._detokenizer, TextStream):
            return "".join(self.parsed_output.content)
        return self._detokenizer(self.get_token_ids())

    def _validate_new_calls(self) -> None:
        for call in self.parsed_output.tool_calls[self._validated_call_count :]:
            self._constraint.validate_call(call)
            self._validated_call_count += 1
