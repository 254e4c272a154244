"""The tokenizer, for clients that count or score tokens."""

from functools import partial
from typing import Annotated

from fastapi import APIRouter, Response
from pydantic import Field

from engine.api.text.chores import run_chore
from engine.server.bodies import Body, ChatMessages, Conversation, TokenIds
from engine.server.errors import ApiError, json_response
from engine.server.guards import JsonRoute
from engine.server.service import TheService

router = APIRouter(route_class=JsonRoute)


class TokenizeBody(Conversation):
    prompt: str | None = None
    messages: ChatMessages = Field(default_factory=list)
    return_token_strs: bool | None = None


class DetokenizeBody(Body):
    tokens: Annotated[TokenIds, Field(max_length=2**21)]


@router.post("/tokenize")
async def tokenize(body: TokenizeBody, service: TheService) -> Response:
    service.catalog.find(body.model)
    if (body.prompt is None) == (not body.messages):
        raise ApiError("Send either a prompt or messages.")
    if body.prompt is None:
        token_ids = await service.tokenize_chat(body)
    else:
        token_ids = await service.tokenize(body.prompt, body.add_special_tokens is not False)
    answer = {"count": len(token_ids), "max_model_len": service.llm.plan.max_model_len, "tokens": token_ids}
    name_all = partial(service.codec.tokenizer.convert_ids_to_tokens, token_ids)
    names = await run_chore(len(token_ids), name_all) if body.return_token_strs else None
    return json_response(answer | {"token_strs": names})


@router.post("/detokenize")
async def detokenize(body: DetokenizeBody, service: TheService) -> Response:
    service.catalog.find(body.model)
    if min(body.tokens, default=0) < 0:
        raise ApiError("tokens should be token ids, which start at 0.", param="tokens")
    text = await run_chore(len(body.tokens), partial(service.codec.decode_whole, body.tokens))
    return json_response({"prompt": text})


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
