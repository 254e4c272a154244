"""/v1/responses."""

from fastapi import APIRouter, Response

from engine.server.guards import JsonRoute
from engine.server.responses.reply import ResponsesReply
from engine.server.responses.request import ResponsesBody
from engine.server.service import TheService

router = APIRouter(route_class=JsonRoute)


@router.post("/v1/responses")
async def create_response(body: ResponsesBody, service: TheService) -> Response:
    return ResponsesReply(service, body)
