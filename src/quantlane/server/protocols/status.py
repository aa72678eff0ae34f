"""The health, metrics and model list routes."""

from datetime import UTC, datetime

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from quantlane.server.errors import APIError
from quantlane.server.protocols.formatter import build_json_response
from quantlane.server.registry import ModelService, ServedModel
from quantlane.text.chat.messages import Json

router = APIRouter()


@router.api_route("/health", methods=["GET", "HEAD"])
async def get_health(request: Request) -> Response:
    service: ModelService = request.app.state.service
    if service.failed_models:
        raise APIError(503, "a device failed or was lost: see the server log")
    return build_json_response({"status": "ok"})


@router.get("/metrics")
async def get_metrics(request: Request) -> Response:
    service: ModelService = request.app.state.service
    payload = await service.run_in_thread(lambda: generate_latest(service.metrics.registry))
    return Response(payload, media_type=CONTENT_TYPE_LATEST)


@router.get("/v1/models")
async def list_models(request: Request) -> Response:
    service: ModelService = request.app.state.service
    model_entries = [
        _format_model_info(served_model, service.created_timestamp)
        for served_model in service.served_models.values()
    ]
    pagination_fields = {
        "has_more": False,
        "first_id": model_entries[0]["id"],
        "last_id": model_entries[-1]["id"],
    }
    return build_json_response({"object": "list", "data": model_entries} | pagination_fields)


@router.get("/v1/models/{name:path}")
async def get_model(request: Request, name: str) -> Response:
    service: ModelService = request.app.state.service
    return build_json_response(
        _format_model_info(service.resolve_model(name), service.created_timestamp)
    )


def _format_model_info(served_model: ServedModel, created_timestamp: int) -> Json:
    """Return a model entry with both OpenAI and Anthropic fields, since the route is shared."""
    openai_fields = {
        "id": served_model.name,
        "object": "model",
        "created": created_timestamp,
        "owned_by": "quantlane",
    }
    return openai_fields | {
        "type": "model",
        "display_name": served_model.name,
        "created_at": datetime.fromtimestamp(created_timestamp, UTC),
        "lifecycle": "active",
        "max_input_tokens": served_model.model.context,
    }
