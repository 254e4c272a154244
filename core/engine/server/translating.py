"""What the translations of other APIs' requests into a chat completion's have in common."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from engine.server.bodies import ChatBody, Generation
from engine.server.errors import ApiError, explain_invalid

# A model's own action, such as reading a file, would otherwise end its conversation for good.
LEFT_OUT = "[The {kind} here has been left out, because this model takes text only.]"


def as_chat_body(body: Generation, **fields: Any) -> ChatBody:
    """With the fields that all APIs share, such as the sampling parameters."""
    extra = body.model_extra or {}
    for name in ("logprobs", "top_logprobs", "prompt_logprobs", "logprob_token_ids"):
        if extra.get(name):
            raise ApiError(f"This API has no place for {name}. Use /v1/chat/completions.", param=name)
    if extra.get("n") not in (None, 1):
        raise ApiError("This API has no place for several choices. Use /v1/chat/completions.", param="n")
    shared = {name: getattr(body, name) for name in Generation.model_fields}
    given = {name: value for name, value in fields.items() if value is not None}
    try:
        return ChatBody.model_validate({**extra, **shared, **given})
    except ValidationError as error:
        raise explain_invalid(error.errors()[0]["loc"], error.errors()[0]["msg"]) from None


def as_function(name: object, description: object, parameters: object, strict: object) -> dict[str, Any]:
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": function}


def as_call(call_id: str, name: str, arguments: object) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def refuse(what: str, value: object, param: str, fix: str) -> ApiError:
    """For an item of a list that matches none of the forms that are known."""
    kind = value.get("type") if isinstance(value, Mapping) else type(value).__name__
    return ApiError(f"{what} of type {kind!r:.60} is not supported, or lacks a field. {fix}.", param=param)
