"""The forms that a constraint comes in, and each of them as a grammar."""

import json
from dataclasses import KW_ONLY, dataclass, fields
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from engine.api.grammar.schema import check_constants, close_objects
from engine.api.prompts import check_text
from engine.errors import RequestError, first_line, suggest
from engine.parsers.lark import quote
from engine.parsers.schemas import Schema

MAX_GRAMMAR_CHARACTERS = 2**20
SUBJECT = "The schema or grammar"
"""Of errors. It may have come under any of several names, or with a tool."""
_KINDS = "json", "regex", "choice", "grammar", "json_object"
# Enough to indent. A model that is allowed any amount may never write anything else.
_WHITESPACE = r" |\n( {0,40}|\t{0,10})"
_FLEXIBLE = "whitespace_flexible"
OLDER_SPELLINGS = {
    "guided_json": "json",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
    # llama.cpp's.
    "json_schema": "json",
    "grammar": "grammar",
}
"""Keys with which requests to other servers give a constraint, each with its field here."""


def _as_schema(value: object) -> object:
    if isinstance(value, type) and issubclass(value, BaseModel):
        return value.model_json_schema()
    if not isinstance(value, str):
        return value
    _check_size(value)
    try:
        return json.loads(value.removeprefix("\ufeff"))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the schema is not JSON: {first_line(error)}") from None


@dataclass
class StructuredOutputsParams:
    """Give one of the first five."""

    __pydantic_config__ = ConfigDict(revalidate_instances="always", use_attribute_docstrings=True)

    json: Annotated[dict[str, Any] | str | None, BeforeValidator(_as_schema)] = None
    """A JSON schema: as a dict, as text, or as a pydantic class."""
    regex: str | None = None
    """What the whole answer matches. It has no look-around and no back-references."""
    choice: Annotated[list[str], Field(min_length=1, fail_fast=True)] | None = None
    """The answer is one of these."""
    grammar: str | None = None
    """In GBNF, or in llguidance's Lark."""
    json_object: bool | None = None
    """Any JSON object."""
    disable_any_whitespace: bool = False
    """JSON has no whitespace between its parts."""
    disable_additional_properties: bool = False
    """An object that lists its properties gets no others, unless its schema allows them outright."""
    whitespace_pattern: str | None = None
    """A regex for the whitespace in JSON. Unset, a space, or a line break with its indent."""
    _: KW_ONLY
    alternative_grammar: str | None = None
    """A grammar that the answer may follow instead, such as that of a tool call."""

    def __post_init__(self) -> None:
        if sum(getattr(self, kind) not in (None, False) for kind in _KINDS) != 1:
            raise RequestError(f"Exactly one of {', '.join(_KINDS)} should be set")


def refuse_unknown_keys(value: object) -> object:
    """Where a dict stands for the parameters."""
    known = [field.name for field in fields(StructuredOutputsParams)]
    for name, given in value.items() if isinstance(value, dict) else ():
        if name not in known and given is not None:
            hint = suggest(str(name), known) or f" Use one of {', '.join(_KINDS)}."
            raise ValueError(f"{name!r:.60} is not supported.{hint}")
    return value


def write_grammars(params: StructuredOutputsParams) -> tuple[str, ...]:
    """The answer follows any one. They are in Lark, unless they were given in GBNF."""
    texts = [_write_grammar(params), *filter(None, [params.alternative_grammar])]
    for text in texts:
        _check_size(text)
    return tuple(check_text(text, SUBJECT).removeprefix("\ufeff").replace("\r\n", "\n") for text in texts)


def _write_grammar(params: StructuredOutputsParams) -> str:
    if params.grammar is not None:
        return params.grammar
    if params.regex is not None:
        from llguidance import regex_to_lark

        # As in JavaScript and JSON schemas, \d and \w keep to ASCII.
        pattern = regex_to_lark(check_text(params.regex, SUBJECT), "dw")
        return f"start: /{pattern}/" if pattern else 'start: ""'
    if params.choice is not None:
        # As a terminal, thousands of them cost no more than a few.
        return "start: CHOICE\nCHOICE: " + " | ".join(map(quote, params.choice))
    return f"start: %json {_dump(_complete_schema(params))}"


def _complete_schema(params: StructuredOutputsParams) -> Schema:
    if not isinstance(given := {"type": "object"} if params.json_object else params.json, dict):
        raise RequestError("A JSON schema should be an object.")
    _check_size(text := _dump(given))
    check_constants(schema := json.loads(text))
    if params.disable_additional_properties:
        close_objects(schema)
    own = schema["x-guidance"] if isinstance(schema.get("x-guidance"), dict) else {}
    options: dict[str, Any] = {"whitespace_pattern": params.whitespace_pattern or _WHITESPACE}
    if params.disable_any_whitespace or params.whitespace_pattern == "" or own.get(_FLEXIBLE) is False:
        options = {_FLEXIBLE: False}
    return {**schema, "x-guidance": options | own}


def _dump(value: object) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"The schema is not JSON: {first_line(error)}.") from None


def _check_size(text: str) -> None:
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        raise RequestError(
            f"{SUBJECT} has {len(text):,} characters, "
            f"and the limit is {MAX_GRAMMAR_CHARACTERS:,}. Simplify it."
        )
