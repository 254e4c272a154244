"""The tokenizer, for clients that count or score tokens."""

import asyncio
from typing import Annotated, Any

from fastapi import APIRouter, Response
from pydantic import Field

from engine.server.bodies import Body, Conversation, TokenIds
from engine.server.errors import ApiError, json_response
from engine.server.guards import JsonRoute
from engine.server.service import TheService

router = APIRouter(route_class=JsonRoute)


class TokenizeBody(Conversation):
    prompt: str | None = None
    messages: Annotated[list[dict[str, Any]], Field(fail_fast=True, default_factory=list)]
    return_token_strs: bool | None = None


class DetokenizeBody(Body):
    tokens: TokenIds


@router.post("/tokenize")
async def tokenize(body: TokenizeBody, service: TheService) -> Response:
    service.catalog.find(body.model)
    if (body.prompt is None) == (not body.messages):
        raise ApiError("Send either a prompt or messages.")
    rendered = await service.render(body) if body.messages else None

    def answer() -> Response:
        if rendered:
            token_ids = rendered["prompt_token_ids"]
        else:
            adds_special = body.add_special_tokens is not False
            (token_ids,) = service.codec.encode([body.prompt or ""], add_special_tokens=adds_special)
        names = service.codec.tokenizer.convert_ids_to_tokens(token_ids) if body.return_token_strs else None
        limit = service.llm.plan.max_model_len
        return json_response(
            {"count": len(token_ids), "max_model_len": limit, "tokens": token_ids, "token_strs": names}
        )

    return await asyncio.to_thread(answer)


@router.post("/detokenize")
async def detokenize(body: DetokenizeBody, service: TheService) -> Response:
    service.catalog.find(body.model)

    def answer() -> Response:
        if body.tokens and not 0 <= min(body.tokens) <= max(body.tokens) < 2**32:
            raise ApiError("tokens should be token ids, which start at 0.", param="tokens")
        return json_response({"prompt": service.codec.decode_whole(body.tokens)})

    return await asyncio.to_thread(answer)


@router.get("/tokenizer_info")
async def describe_tokenizer(service: TheService) -> Response:
    tokenizer = service.codec.tokenizer
    return json_response(
        {
            "tokenizer_class": type(tokenizer).__name__,
            "chat_template": tokenizer.chat_template,
            "model_max_length": service.llm.plan.max_model_len,
            **{
                name: getattr(tokenizer, name)
                for name in ("bos_token", "eos_token", "pad_token", "unk_token")
            },
        }
    )
