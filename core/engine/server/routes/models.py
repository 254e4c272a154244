"""The list of models, and the routes that change its adapters."""

from http import HTTPStatus
from typing import Annotated, Any

from fastapi import APIRouter
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel, Field

from engine.server.errors import ApiError
from engine.server.guards import JsonRoute
from engine.server.service import TheService

router, adapter_router = (
    APIRouter(),
    APIRouter(route_class=JsonRoute, default_response_class=PlainTextResponse),
)


class UnloadBody(BaseModel):
    lora_name: Annotated[str, Field(min_length=1, max_length=256)]


class LoadBody(UnloadBody):
    lora_path: Annotated[str, Field(min_length=1, max_length=4096)]
    load_inplace: bool = False


@router.get("/v1/models")
async def list_models(service: TheService) -> dict[str, Any]:
    return {"object": "list", "data": service.catalog.list_cards(service.llm.plan.max_model_len)}


@router.get("/v1/models/{model:path}")
async def get_model(model: str, service: TheService) -> dict[str, Any]:
    service.catalog.find(model := model or "/")
    cards = service.catalog.list_cards(service.llm.plan.max_model_len)
    return next(card for card in cards if card["id"] == model)


@adapter_router.post("/v1/load_lora_adapter")
async def load_adapter(body: LoadBody, service: TheService) -> str:
    """Requests under way keep the adapter that they began with. So does the name, if the new one is bad."""
    catalog = service.catalog
    catalog.check_free(body.lora_name, body.load_inplace)
    await service.llm.add_lora(adapter := catalog.propose(body.lora_name, body.lora_path))
    # Another client may have taken the name meanwhile.
    catalog.check_free(body.lora_name, body.load_inplace)
    catalog.adapters[body.lora_name] = adapter
    return f"Success: {body.lora_name!r} is loaded."


@adapter_router.post("/v1/unload_lora_adapter")
async def unload_adapter(body: UnloadBody, service: TheService) -> str:
    if service.catalog.adapters.pop(body.lora_name, None) is None:
        raise ApiError(f"No adapter is named {body.lora_name!r}.", HTTPStatus.NOT_FOUND, "lora_name")
    return f"Success: {body.lora_name!r} is unloaded."
