"""Any other form that a tokenizer describes in its `response_template`, which transformers reads."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from engine.errors import OptionError
from engine.parsers.json_calls import make_call
from engine.parsers.patterns import literal_end, literal_start, split_alternatives
from engine.plugin.parsers import Tool, ToolCall, ToolParser

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# transformers closes an open call silently when the text ends. This is left over only after a whole one.
_END = "\0"


class ResponseTemplateParser(ToolParser):
    names = ("response_template",)

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__(tokenizer)
        if not self.suits(tokenizer):
            raise OptionError(
                "The tool call parser 'response_template' needs a tokenizer whose response_template has "
                "tool_calls that begin with a fixed text. Choose another parser."
            )
        field = _calls_field(tokenizer)
        self.openers = _find_openers(field)
        closers = {literal_end(tokens) for tokens in split_alternatives(_delimiter(field, "close"))}
        self.closer = (closers.pop() or None) if len(closers) == 1 else None
        described = repr(field).replace("\\", "")
        self.inner_markers = tuple(token for token in self.special_ids if token in described)
        self._tokenizer, self._template = tokenizer, _template_for_one_call(field)

    @classmethod
    def suits(cls, tokenizer: PreTrainedTokenizerBase) -> bool:
        return all(_find_openers(_calls_field(tokenizer)))

    def parse(self, text: str, tools: Mapping[str, Tool]) -> list[ToolCall]:
        described: list[Any] = [
            {"name": tool.name, "parameters": dict(tool.parameters)} for tool in tools.values()
        ]
        try:
            message = self._tokenizer.parse_response(text + _END, self._template, prefix="", tools=described)
            if message["rest"] != [_END]:
                raise ValueError("The call is cut off, or has text beside it.")
            calls = message["tool_calls"]
            functions = [
                call.get("function", call) for call in (calls if isinstance(calls, list) else [calls])
            ]
            return [make_call(function["name"], function.get("arguments", {})) for function in functions]
        except (AttributeError, KeyError, RecursionError, TypeError) as error:
            raise ValueError("The call does not have the template's shape.") from error


def _calls_field(tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
    match getattr(tokenizer, "response_template", None):
        case {"fields": {"tool_calls": dict() as field}}:
            return field
        case _:
            return {}


def _delimiter(field: dict[str, Any], side: str) -> str:
    """As a pattern, in whichever way the template gives it."""
    literals = field.get(side, [])
    escaped = map(re.escape, [literals] if isinstance(literals, str) else literals)
    return str(field.get(f"{side}_pattern", "|".join(escaped)))


def _find_openers(field: dict[str, Any]) -> tuple[str, ...]:
    return tuple(map(literal_start, split_alternatives(_delimiter(field, "open"))))


def _template_for_one_call(field: dict[str, Any]) -> dict[str, Any]:
    """Only a closer at the very end counts in it, so that one inside a value does no harm."""
    # JSON shows by itself whether it is whole.
    may_stay_open = field.get("content") == "json" and not field.get("content_args", {}).get("allow_non_json")
    closer = rf"(?:(?:{_delimiter(field, 'close')})\s*){'?' if may_stay_open else ''}(?={_END}\Z)"
    call = {key: value for key, value in field.items() if key != "close"} | {
        "close_pattern": closer,
        "repeats": False,
    }
    return {"start_anchor": _END, "fields": {"tool_calls": call, "rest": {"repeats": True}}}
