"""/v1/messages."""

from fastapi import APIRouter, Response

from engine.server.guards import JsonRoute
from engine.server.messages.reply import MessagesReply
from engine.server.messages.request import MessagesBody, translate
from engine.server.service import TheService

router = APIRouter(route_class=JsonRoute)


@router.post("/v1/messages")
async def create_message(body: MessagesBody, service: TheService) -> Response:
    return MessagesReply(service, body)


@router.post("/v1/messages/count_tokens")
async def count_tokens(body: MessagesBody, service: TheService) -> dict[str, int]:
    service.catalog.find(body.model)
    token_ids = await service.tokenize_chat(translate(body, service.options.default_chat_template_kwargs))
    return {"input_tokens": len(token_ids)}
