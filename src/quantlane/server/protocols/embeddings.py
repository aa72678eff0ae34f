"""The OpenAI Embeddings API, and the rerank APIs of Jina, Cohere and TEI."""

import base64
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from fastapi import APIRouter, Response
from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from quantlane.api.model import Model
from quantlane.errors import FormatError
from quantlane.server.errors import APIError
from quantlane.server.protocols.formatter import build_json_response
from quantlane.server.registry import ServedModel
from quantlane.server.request_context import RequestContext, RequestContextDependency
from quantlane.server.validation import BaseRequest, FailFastList, InputList
from quantlane.text.chat.messages import Json

MAX_INPUT_COUNT = 2048
MAX_TOTAL_CHARACTERS = 1 << 23  # all inputs are tokenized before the first is computed

router = APIRouter()
Document = Annotated[
    str,
    BeforeValidator(
        lambda document: document.get("text") if isinstance(document, dict) else document
    ),
]
Documents = Annotated[FailFastList[Document], Field(min_length=1, max_length=MAX_INPUT_COUNT)]


class EmbeddingRequest(BaseRequest):
    input: Annotated[InputList, Field(max_length=MAX_INPUT_COUNT)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)
    truncate: bool = False


class RerankRequest(BaseRequest):
    unsupported_fields: ClassVar = {
        "max_tokens_per_doc": (),
        "truncation_direction": ("right", "Right"),
    }

    query: str
    documents: Documents = Field([])
    texts: Documents = Field([])  # selects the response format of TEI (Text Embeddings Inference)
    top_n: int | None = Field(None, ge=1)
    return_documents: bool = Field(
        False, validation_alias=AliasChoices("return_documents", "return_text")
    )
    raw_scores: bool = True
    truncate: bool = False

    @model_validator(mode="after")
    def _require_one_document_list(self) -> Self:
        if bool(self.documents) == bool(self.texts):
            raise APIError(400, "exactly one of documents and texts is required", "documents")
        return self


@router.post("/v1/embeddings")
async def create_embeddings(request_context: RequestContextDependency) -> Response:
    body = await request_context.read_body(EmbeddingRequest)
    served_model = request_context.service.resolve_model(body.model, "embed")

    def build_response() -> Response:
        _validate_total_length(sum(len(text) for text in body.input if isinstance(text, str)))
        _validate_token_id_inputs(body.input, served_model.model)
        compute_embeddings = partial(served_model.model.embed, body.input, truncate=body.truncate)
        vectors, common_fields = _run_pooling(compute_embeddings, served_model, request_context)
        if body.dimensions is not None:
            if body.dimensions > (embedding_dim := vectors.shape[1]):
                message = f"{body.dimensions} exceeds the embedding size of {embedding_dim}"
                raise APIError(400, message, "dimensions")
            vectors = vectors[:, : body.dimensions]
            vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
        encoded_vectors: list[Any] = (
            vectors.tolist()
            if body.encoding_format == "float"
            else [base64.b64encode(vector.astype("<f4").tobytes()).decode() for vector in vectors]
        )
        data = [
            {"object": "embedding", "index": i, "embedding": embedding}
            for i, embedding in enumerate(encoded_vectors)
        ]
        return build_json_response(common_fields | {"data": data})

    return await request_context.call_model(build_response)


@router.post("/rerank")
@router.post("/v1/rerank")
@router.post("/v2/rerank")
async def rerank_documents(request_context: RequestContextDependency) -> Response:
    body = await request_context.read_body(RerankRequest)
    served_model = request_context.service.resolve_model(body.model, "rerank")
    documents = body.documents or body.texts

    def build_response() -> Response:
        _validate_total_length(sum(len(body.query) + len(text) for text in documents))
        compute_scores = partial(
            served_model.model.rerank, body.query, documents, truncate=body.truncate
        )
        scores, common_fields = _run_pooling(compute_scores, served_model, request_context)
        if scores.ndim > 1:
            message = (
                f"{served_model.name} returns {scores.shape[1]} scores per document, expected 1"
            )
            raise APIError(400, message, "model")
        ranked_indices = np.argsort(-scores, kind="stable")[: body.top_n].tolist()
        if not body.raw_scores:
            scores = np.exp(-np.logaddexp(0, -scores))  # a sigmoid that cannot overflow
        score_field = "score" if body.texts else "relevance_score"
        results = []
        for index in ranked_indices:
            result = {"index": index, score_field: float(scores[index])}
            if body.return_documents:
                document = {"text": documents[index]}
                result |= document if body.texts else {"document": document}
            results.append(result)
        return build_json_response(results if body.texts else common_fields | {"results": results})

    return await request_context.call_model(build_response)


def _validate_total_length(character_count: int) -> None:
    if character_count > MAX_TOTAL_CHARACTERS:
        message = (
            f"the inputs have {character_count:,} characters in total, expected at most "
            f"{MAX_TOTAL_CHARACTERS:,}; split them into several requests"
        )
        raise APIError(400, message)


def _validate_token_id_inputs(inputs: list[Any], model: Model) -> None:
    """Reject ids from another tokenizer, which would give meaningless embeddings."""
    try:
        tokenizer = model.tokenizer
    except FormatError:
        return  # token ids are the only input that this model accepts
    prefix_ids = tokenizer.prefix_ids
    suffix_ids = tokenizer.suffix_ids
    for input_index, token_ids in enumerate(inputs):
        if not isinstance(token_ids, list):
            continue
        if prefix_ids or suffix_ids:
            requirement = f"start with {prefix_ids} and end with {suffix_ids}"
            is_framed = (
                token_ids[: len(prefix_ids)] == prefix_ids
                and token_ids[len(token_ids) - len(suffix_ids) :] == suffix_ids
            )
        else:
            requirement = "start or end with a control token"
            control_ids = tokenizer.control_tokens.token_to_id.values()
            is_framed = any(token_id in control_ids for token_id in token_ids[:1] + token_ids[-1:])
        if not is_framed:
            message = (
                f"token ids must come from this model's tokenizer, and {requirement}. Send text "
                "instead: with LangChain's OpenAIEmbeddings, pass check_embedding_ctx_length=False"
            )
            raise APIError(400, message, f"input.{input_index}")


def _run_pooling(
    pooling_method: Callable[..., np.ndarray],
    served_model: ServedModel,
    request_context: RequestContext,
) -> tuple[np.ndarray, Json]:
    """Call `pooling_method`. Return its result and the response fields common to both routes."""
    usage: dict[str, int] = {}

    def record_progress(processed_token_count: int, total_token_count: int) -> None:
        if request_context.is_closed:
            raise ConnectionAbortedError  # stops the worker thread, which cannot be cancelled
        usage.update(prompt_tokens=total_token_count, total_tokens=total_token_count)

    with request_context.service.track_device_errors(served_model.model):
        result = pooling_method(parse_special=False, progress=record_progress)
    return result, {"object": "list", "model": served_model.name, "usage": usage}
