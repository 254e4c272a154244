"""The base of all option declarations, and the value types that they share."""

import json
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ByteSize, ConfigDict, Field, TypeAdapter, ValidationError

__all__ = ["AnyCase", "Bytes", "JsonObject", "Text", "Tokens", "decode_json", "explain", "user_path"]

_SHOWN_CHARACTERS = 60


class Options(BaseModel):
    """Subclass this to declare options: each field becomes a keyword of `LLM` and a command-line flag.

    The docstring under a field is its help. `json_schema_extra={"flag": "-q"}` adds a short flag.
    """

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )

    @classmethod
    def respell(cls, values: Mapping[str, object]) -> Mapping[str, object]:
        """All of an engine's options, unchecked, with other ways to ask for this plugin in its own terms."""
        return values


def explain(error: ValidationError, secret: Collection[str] = (), *, depth: int = 1) -> str:
    """Each bad value by name, with what is wrong with it. A name goes this deep into nested values."""
    problems = {}
    for problem in error.errors():
        reason = reword(problem["msg"])
        if problem["loc"]:
            value = repr(problem["input"])
            shown = value if len(value) <= _SHOWN_CHARACTERS else value[:_SHOWN_CHARACTERS] + "..."
            name = ".".join(map(str, problem["loc"][:depth]))
            reason = f"{name}: {reason}" + ("" if name in secret else f" (got {shown})")
        problems[problem["loc"][:depth]] = reason
    return "; ".join(problems.values()) + "."


def reword(message: str) -> str:
    """One of pydantic's messages, so that it can follow the name of its field."""
    return message.removeprefix("Value error, ").replace("Input should", "should")


def user_path(text: str) -> Path:
    """With `~` expanded. Unlike Path's own method, this leaves an unknown user's `~name` as it is."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


def _path_as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _lower(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


def decode_json(value: object) -> object:
    return json.loads(value) if isinstance(value, str) else value


def _count_bytes(value: object) -> object:
    try:
        return int(TypeAdapter(ByteSize).validate_python(value))
    except ValidationError:
        raise ValueError("should be a number of bytes, or a size such as 512MiB or 4GB") from None


def _count_tokens(value: object) -> object:
    if isinstance(value, str) and (match := re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM])", value)):
        return int(float(match[1]) * {"k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20}[match[2]])
    return value


AnyCase = BeforeValidator(_lower)
FromJson = BeforeValidator(decode_json)
Text = Annotated[str, BeforeValidator(_path_as_text), Field(min_length=1)]
JsonObject = Annotated[dict[str, Any], FromJson]
Bytes = Annotated[int, Field(gt=0), BeforeValidator(_count_bytes)]
Tokens = Annotated[int, Field(gt=0, lt=2**31), BeforeValidator(_count_tokens)]
