"""What the translations of other APIs' requests into a chat completion's have in common."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field, ValidationError

from engine.plugin.options import reword
from engine.server.bodies import ChatBody, Function, Generation, Objects, one_of
from engine.server.errors import ApiError, explain_invalid

TextOrObjects = Annotated[
    str | Objects, Field(union_mode="left_to_right"), one_of("a string, or a list of objects")
]


def as_chat_body(body: Generation, **fields: Any) -> ChatBody:
    """With the fields that all APIs share, such as the sampling parameters."""
    shared = {name: getattr(body, name) for name in Generation.model_fields}
    given = {name: value for name, value in fields.items() if value is not None}
    try:
        return ChatBody.model_validate({**(body.model_extra or {}), **shared, **given})
    except ValidationError as error:
        raise explain_invalid(error.errors()[0]["loc"], error.errors()[0]["msg"]) from None


def as_function(
    name: object, description: object, parameters: object, strict: object, schema_key: str = "parameters"
) -> dict[str, Any]:
    """Checked here, so that an error names the field as the client has it."""
    given = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    try:
        return {"type": "function", "function": Function.model_validate(given)}
    except ValidationError as error:
        problem = error.errors()[0]
        key = schema_key if problem["loc"][0] == "parameters" else problem["loc"][0]
        raise ApiError(f"{key} of the tool {name!r:.80}: {reword(problem['msg'])}.", param="tools") from None


def as_format(form: Mapping[str, Any] | None, place: str) -> dict[str, Any] | None:
    match form or None:
        case None:
            return None
        case {"type": "text" | "json_object" as kind}:
            return {"type": kind}
        case {"type": "json_schema", "schema": dict(schema)}:
            return {"type": "json_schema", "json_schema": {"schema": schema}}
    raise ApiError(
        f'{place} should have the type "json_schema" and an object as its schema, or the type "json_object".',
        param=place.partition(".")[0],
    )


def as_call(call_id: str, name: str, arguments: object) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def refuse(what: str, value: object, param: str, fix: str) -> ApiError:
    """For an item of a list that matches none of the forms that are known."""
    kind = value.get("type") if isinstance(value, Mapping) else type(value).__name__
    return ApiError(f"{what} of type {kind!r:.60} is not supported, or lacks a field. {fix}.", param=param)
