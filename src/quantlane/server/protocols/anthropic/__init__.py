"""The routes of the Anthropic Messages API."""

from typing import Any

from fastapi import APIRouter, Response

from quantlane.api.generation import Generation
from quantlane.server.protocols.anthropic.formatter import MessagesFormatter
from quantlane.server.protocols.anthropic.request import CountTokensRequest, MessagesRequest
from quantlane.server.protocols.formatter import build_json_response
from quantlane.server.request_context import RequestContextDependency

router = APIRouter()


@router.post("/v1/messages/count_tokens")
async def count_tokens(request_context: RequestContextDependency) -> Response:
    body = await request_context.read_body(CountTokensRequest)
    served_model = request_context.service.resolve_model(body.model, "generate")
    prompt_ids = await request_context.call_tokenizer(
        lambda: body.to_conversation().encode_prompt(served_model.model)
    )
    return build_json_response({"input_tokens": len(prompt_ids)})


@router.post("/v1/messages")
async def create_message(request_context: RequestContextDependency) -> Response:
    body = await request_context.read_body(MessagesRequest)
    served_model = request_context.service.resolve_model(body.model, "generate")
    formatter = MessagesFormatter(served_model, body)

    def start_generation(_: int) -> Generation[Any]:
        options = body.to_generation_options(served_model, body.output_config.format)
        conversation = body.to_conversation()
        generation = conversation.start_generation(served_model.model, body.max_tokens, options)
        formatter.usage = generation.usage
        return generation

    return await request_context.generate_response(formatter, start_generation, body.stream)
