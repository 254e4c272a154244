"""/v1/models."""

from typing import Any

from fastapi import APIRouter

from engine.server.service import TheService

router = APIRouter()


@router.get("/v1/models")
async def list_models(service: TheService) -> dict[str, Any]:
    return {"object": "list", "data": service.catalog.list_cards(service.llm.plan.max_model_len)}


@router.get("/v1/models/{model:path}")
async def get_model(model: str, service: TheService) -> dict[str, Any]:
    service.catalog.find(model := model or "/")
    cards = service.catalog.list_cards(service.llm.plan.max_model_len)
    return next(card for card in cards if card["id"] == model)
