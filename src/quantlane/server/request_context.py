"""The state of one HTTP request. Closed by the middleware on completion, error or disconnect."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Annotated, Any

from fastapi import Depends, Request, Response
from fastapi.responses import StreamingResponse

from quantlane.api.generation import Generation
from quantlane.api.model import Model
from quantlane.api.outputs import Completion
from quantlane.errors import ContextFullError, FormatError
from quantlane.server.errors import CONTEXT_ERROR_CODE, APIError, create_context_error, to_api_error
from quantlane.server.protocols.formatter import (
    GenerationOutput,
    ResponseFormatter,
    build_json_response,
    encode_sse_events,
)
from quantlane.server.registry import ModelService
from quantlane.server.validation import BaseSchema, parse_body

SCOPE_KEY = "quantlane.request_context"  # the key of the RequestContext in the ASGI scope
MAX_COMPLETIONS_PER_REQUEST = 128
_MAX_INLINE_PARSE_BYTES = 1 << 14  # smaller bodies parse faster than a thread handoff
_MAX_INLINE_FORMAT_TOKENS = 32
_LARGE_TOKENIZATION_BYTES = 1 << 16
_PING_INTERVAL_SECONDS = 3.0  # below the default read timeout of httpx, which is 5 seconds
_STREAMING_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}

GenerationFactory = Callable[[int], Generation[Any]]  # creates the generation with a given index
IndexedOutputs = tuple[int, list[GenerationOutput]]  # a generation's index and its new outputs


class RequestContext:
    def __init__(self, service: ModelService) -> None:
        self.service = service
        self.start_time = time.perf_counter()
        self.body = b""
        self.generations: list[Generation[Any]] = []
        self._model_name = ""
        self._body_bytes = 0
        self._queue_slot_count = 0
        self._max_running_count = 1
        self.is_closed = False
        self._consumer_tasks: list[asyncio.Task[None]] = []

    def reserve_queue_slots(self, slot_count: int) -> None:
        """Set this request's total queue slots to `slot_count`, or raise a 429 error."""
        service = self.service
        if service.queue_size - self._queue_slot_count + slot_count > service.max_queue_size:
            raise service.create_queue_full_error()
        service.queue_size += slot_count - self._queue_slot_count
        self._queue_slot_count = slot_count

    def close(self) -> None:
        self.is_closed = True
        self.service.queue_size -= self._queue_slot_count
        for consumer_task in self._consumer_tasks:
            consumer_task.cancel()
        for generation in self.generations:
            generation.close()
            self.service.metrics.record_usage(self._model_name, generation.usage)

    async def read_body[Schema: BaseSchema](self, schema_class: type[Schema]) -> Schema:
        body = self.body
        self.body = b""
        self._body_bytes = len(body)
        parse_request = partial(parse_body, body, schema_class, self.service.defaults)
        if len(body) <= _MAX_INLINE_PARSE_BYTES:
            return parse_request()
        return await self.service.run_in_thread(parse_request)

    async def call_model[T](self, function: Callable[[], T]) -> T:
        """Run `function` in a worker thread, and convert argument errors to status 400."""
        try:
            return await self.service.run_in_thread(function)
        except ContextFullError as error:
            raise create_context_error(error) from None
        except (ValueError, TypeError, FormatError) as error:
            raise APIError(400, str(error)) from None

    async def call_tokenizer[T](self, function: Callable[[], T], is_large: bool = False) -> T:
        """Like `call_model`, but serialize the calls for large bodies, to bound their memory."""
        is_large = is_large or self._body_bytes > _LARGE_TOKENIZATION_BYTES

        def call_with_lock() -> T:
            with self.service.large_tokenization_lock if is_large else nullcontext():
                if self.is_closed:
                    raise ConnectionAbortedError
                return function()

        return await self.call_model(call_with_lock)

    async def generate_response(
        self,
        formatter: ResponseFormatter,
        start_generation: GenerationFactory,
        stream: bool,
        completion_count: int = 1,
    ) -> Response:
        """Start all generations first, so that validation errors precede the HTTP status."""
        if completion_count > MAX_COMPLETIONS_PER_REQUEST:
            message = (
                f"{completion_count} completions requested, "
                f"expected at most {MAX_COMPLETIONS_PER_REQUEST}"
            )
            raise APIError(400, message, "n")
        # Limit one request to `max_slots_per_request` queue slots and half of `max_batch`.
        slot_count = min(completion_count, self.service.max_slots_per_request)
        self.reserve_queue_slots(slot_count)
        self._max_running_count = min(slot_count, formatter.served_model.model.max_batch // 2) or 1
        self._model_name = formatter.served_model.name
        try:
            for generation_index in range(completion_count):
                generation = await self.call_model(partial(start_generation, generation_index))
                self.generations.append(generation)
        except APIError as error:
            if not (
                stream and formatter.streams_context_errors and error.code == CONTEXT_ERROR_CODE
            ):
                raise
            events = [*formatter.format_start(), *formatter.format_error(error)]
            return Response(encode_sse_events(events), 200, _STREAMING_HEADERS, "text/event-stream")
        if stream:
            return StreamingResponse(
                self._stream_events(formatter), 200, _STREAMING_HEADERS, "text/event-stream"
            )
        async for _ in self._iter_outputs(formatter.served_model.model):
            pass
        return await self.service.run_in_thread(
            lambda: build_json_response(formatter.format_response(self._get_completions()))
        )

    def _get_completions(self) -> Sequence[Completion]:
        return [generation.result() for generation in self.generations]

    async def _stream_events(self, formatter: ResponseFormatter) -> AsyncIterator[bytes]:
        def encode_outputs(generation_index: int, outputs: list[GenerationOutput]) -> bytes:
            return b"".join(
                encode_sse_events(formatter.format_events(generation_index, output))
                for output in outputs
            )

        def encode_stream_end() -> bytes:
            return encode_sse_events(formatter.format_stream_end(self._get_completions()))

        output_iterator = self._iter_outputs(formatter.served_model.model)
        output_future = asyncio.ensure_future(anext(output_iterator, None))
        try:
            yield encode_sse_events(formatter.format_start())
            ping_deadline = time.monotonic() + _PING_INTERVAL_SECONDS
            while True:
                await asyncio.wait([output_future], timeout=ping_deadline - time.monotonic())
                data = b""
                if output_future.done():
                    if (indexed_outputs := output_future.result()) is None:
                        break
                    if any(map(_is_large_output, indexed_outputs[1])):
                        data = await asyncio.to_thread(encode_outputs, *indexed_outputs)
                    else:
                        data = encode_outputs(*indexed_outputs)
                    output_future = asyncio.ensure_future(anext(output_iterator, None))
                # Outputs can produce no event, as hidden reasoning does, so only a write counts.
                if data or time.monotonic() >= ping_deadline:
                    yield data or formatter.format_ping()
                    ping_deadline = time.monotonic() + _PING_INTERVAL_SECONDS
            yield await asyncio.to_thread(encode_stream_end) + formatter.stream_terminator
        except Exception as error:
            yield encode_sse_events(formatter.format_error(to_api_error(error)))
        finally:
            output_future.cancel()

    async def _iter_outputs(self, model: Model) -> AsyncIterator[IndexedOutputs]:
        """Iterate over each generation's deltas and then its `Completion`, in arrival order."""
        is_single = len(self.generations) == 1
        outputs = self._iter_generation_outputs(0) if is_single else self._iter_merged_outputs()
        uses_device = self.generations[0].request.max_tokens > 0
        with self.service.track_device_errors(model) if uses_device else nullcontext():
            async for indexed_outputs in outputs:
                yield indexed_outputs

    async def _iter_generation_outputs(
        self, generation_index: int
    ) -> AsyncIterator[IndexedOutputs]:
        deltas = self.generations[generation_index].deltas()
        is_first_delta = True
        async for delta in deltas:
            if is_first_delta:
                is_first_delta = False
                first_token_seconds = time.perf_counter() - self.start_time
                self.service.metrics.record_first_token(self._model_name, first_token_seconds)
            # Batch all available deltas, so that a slow client receives them in one write.
            yield generation_index, [delta, *await deltas.read_available()]
        yield generation_index, [await asyncio.to_thread(self.generations[generation_index].result)]

    async def _iter_merged_outputs(self) -> AsyncIterator[IndexedOutputs]:
        unfinished_count = len(self.generations)
        output_queue: asyncio.Queue[IndexedOutputs | Exception] = asyncio.Queue(unfinished_count)
        running_semaphore = asyncio.Semaphore(self._max_running_count)

        async def enqueue_outputs(generation_index: int) -> None:
            try:
                async with running_semaphore:  # a generation starts at its first read
                    async for indexed_outputs in self._iter_generation_outputs(generation_index):
                        await output_queue.put(indexed_outputs)
            except Exception as error:
                await output_queue.put(error)

        self._consumer_tasks = [
            asyncio.create_task(enqueue_outputs(generation_index))
            for generation_index in range(unfinished_count)
        ]
        while unfinished_count:
            if isinstance(indexed_outputs := await output_queue.get(), Exception):
                raise indexed_outputs
            unfinished_count -= isinstance(indexed_outputs[1][-1], Completion)
            yield indexed_outputs


def _is_large_output(output: GenerationOutput) -> bool:
    return isinstance(output, Completion) or len(output.token_ids) > _MAX_INLINE_FORMAT_TOKENS


async def _get_request_context(request: Request) -> RequestContext:
    request_context: RequestContext = request.scope[SCOPE_KEY]
    return request_context


RequestContextDependency = Annotated[RequestContext, Depends(_get_request_context)]
