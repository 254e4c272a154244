"""Schemas whose instances are short whatever the model, and which use many kinds of keyword."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field


def closed(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


class _Closed(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Cat(_Closed):
    kind: Literal["cat"]
    lives: Annotated[int, Field(ge=1, le=9)]


class Dog(_Closed):
    kind: Literal["dog"]
    name: Annotated[str, Field(max_length=8)] | None = None


class Owner(_Closed):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]


SCHEMAS = {
    "person": closed(
        name={"type": "string", "minLength": 1, "maxLength": 12},
        age={"type": "integer", "minimum": -5, "maximum": 120},
    ),
    "list": {
        "type": "array",
        "items": {"enum": ["red", 'a "quote"', "日本", 1.5, None, True]},
        "minItems": 1,
        "maxItems": 3,
    },
    "formats": closed(
        day={"type": "string", "format": "date"}, code={"type": "string", "pattern": r"^[A-Z]{2}\d$"}
    ),
    "union": Owner.model_json_schema(),
    "tuple": {
        "type": "array",
        "prefixItems": [{"type": "boolean"}, closed(**{"é\n": {"const": "😀"}})],
        "items": False,
        "minItems": 2,
    },
}
