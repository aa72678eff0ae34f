"""The llama-server routes /tokenize and /detokenize."""

from functools import cache

from fastapi import APIRouter, Response
from pydantic import AliasChoices, Field

from quantlane.server.protocols.formatter import build_json_response
from quantlane.server.request_context import RequestContextDependency
from quantlane.server.validation import BaseRequest, FailFastList
from quantlane.text.chat.messages import Json

router = APIRouter()


class TokenizeRequest(BaseRequest):
    content: str = Field(validation_alias=AliasChoices("content", "prompt"))  # vLLM uses "prompt"
    add_special: bool = Field(
        False, validation_alias=AliasChoices("add_special", "add_special_tokens")
    )
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeRequest(BaseRequest):
    tokens: FailFastList[int]


@router.post("/tokenize")
async def tokenize_text(request_context: RequestContextDependency) -> Response:
    body = await request_context.read_body(TokenizeRequest)
    model = request_context.service.resolve_model(body.model).model

    @cache  # repeated tokens share one dict
    def format_token(token_id: int) -> Json:
        token_bytes = model.tokenizer.token_bytes(token_id, special=True)
        try:
            return {"id": token_id, "piece": token_bytes.decode()}
        except UnicodeDecodeError:
            return {"id": token_id, "piece": list(token_bytes)}

    def build_response() -> Response:
        token_ids = model.tokenizer.encode(body.content, body.add_special, body.parse_special)
        tokens = list(map(format_token, token_ids)) if body.with_pieces else token_ids
        return build_json_response({"tokens": tokens})

    return await request_context.call_tokenizer(build_response)


@router.post("/detokenize")
async def detokenize_ids(request_context: RequestContextDependency) -> Response:
    body = await request_context.read_body(DetokenizeRequest)
    model = request_context.service.resolve_model(body.model).model
    return await request_context.call_tokenizer(
        lambda: build_json_response({"content": model.tokenizer.decode(body.tokens, special=True)})
    )
