"""The routes of the OpenAI Responses API."""

import hashlib
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response

from quantlane.api.generation import Generation
from quantlane.server.access import get_api_keys
from quantlane.server.errors import APIError
from quantlane.server.protocols.formatter import build_json_response
from quantlane.server.protocols.responses.formatter import ResponsesFormatter
from quantlane.server.protocols.responses.request import ResponsesRequest
from quantlane.server.protocols.responses.store import ResponseStore
from quantlane.server.request_context import RequestContextDependency
from quantlane.server.validation import MAX_TOKENIZE_BODY_BYTES

router = APIRouter()


@router.post("/v1/responses")
async def create_response(request: Request, request_context: RequestContextDependency) -> Response:
    body = await request_context.read_body(ResponsesRequest)
    served_model = request_context.service.resolve_model(body.model, "generate")
    store = _get_store(request)
    scope = _compute_scope(request)
    items = await request_context.call_model(
        partial(store.resolve_items, scope, body.previous_response_id, body.input)
    )
    declared_tools = await request_context.call_model(partial(body.collect_tools, items))

    def start_generation(_: int) -> Generation[Any]:
        has_logprobs = body.top_logprobs or "message.output_text.logprobs" in body.include
        options = body.to_generation_options(served_model, body.text.format)
        options["logprobs"] = body.top_logprobs if has_logprobs else None
        conversation = body.to_conversation(items, declared_tools)
        return conversation.start_generation(served_model.model, body.max_output_tokens, options)

    save_response = partial(store.save_response, scope, items)
    formatter = ResponsesFormatter(served_model, body, declared_tools, save_response)
    return await request_context.generate_response(formatter, start_generation, body.stream)


@router.post("/v1/responses/input_tokens")
async def count_tokens(request: Request, request_context: RequestContextDependency) -> Response:
    body = await request_context.read_body(ResponsesRequest)
    served_model = request_context.service.resolve_model(body.model, "generate")

    def count_prompt_tokens() -> int:
        items = _get_store(request).resolve_items(
            _compute_scope(request), body.previous_response_id, body.input, MAX_TOKENIZE_BODY_BYTES
        )
        conversation = body.to_conversation(items, body.collect_tools(items))
        return len(conversation.encode_prompt(served_model.model))

    # Stored items can make the input much larger than the body.
    token_count = await request_context.call_tokenizer(count_prompt_tokens, is_large=True)
    return build_json_response({"object": "response.input_tokens", "input_tokens": token_count})


@router.get("/v1/responses/{response_id}")
async def get_response(request: Request, response_id: str) -> Response:
    if request.query_params.get("stream") == "true":
        raise APIError(400, "is not supported for a stored response", "stream")
    payload = _get_store(request).get_response(_compute_scope(request), response_id)
    if payload is None:
        raise _create_not_found_error(response_id)
    return Response(payload, media_type="application/json")


@router.delete("/v1/responses/{response_id}")
async def delete_response(request: Request, response_id: str) -> Response:
    if not _get_store(request).delete_response(_compute_scope(request), response_id):
        raise _create_not_found_error(response_id)
    return build_json_response({"id": response_id, "object": "response", "deleted": True})


def _get_store(request: Request) -> ResponseStore:
    store: ResponseStore = request.app.state.response_store
    return store


def _compute_scope(request: Request) -> bytes:
    """Return a digest of the request's API keys, whichever headers contain them."""
    return hashlib.sha256(b"\n".join(sorted(get_api_keys(request)))).digest()


def _create_not_found_error(response_id: str) -> APIError:
    return APIError(404, f"response {response_id[:100]!r} was not found")
