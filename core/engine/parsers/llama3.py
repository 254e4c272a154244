"""Llama 3.1 to 3.3: `{"name": "f", "parameters": {...}}`, as the whole answer or after `<|python_tag|>`."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from engine.parsers.json_calls import call_from_object, read_json_at
from engine.parsers.json_grammar import write_open_call
from engine.parsers.lark import Rules
from engine.plugin.parsers import Tool, ToolCall, ToolParser, template_text

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_TAG = "<|python_tag|>"
_TO_NEXT_CALL = re.compile(r"[\s;]*(?=\{)")
_SEMICOLONS = re.compile(r"\A[\s;]*;")


class Llama3Parser(ToolParser):
    names = ("llama3_json",)
    openers = (_TAG,)
    first_openers = ("{",)

    @classmethod
    def suits(cls, tokenizer: PreTrainedTokenizerBase) -> bool:
        return '{"name": function name, "parameters":' in template_text(tokenizer)

    def parse(self, text: str, tools: Mapping[str, Tool]) -> list[ToolCall | str]:
        is_bare = not text.startswith(_TAG)
        text, at = text.removeprefix(_TAG), 0
        calls: list[ToolCall] = []
        while gap := _TO_NEXT_CALL.match(text, at):
            call, at = read_json_at(text, gap.end())
            if is_bare and not call.keys() & {"parameters", "arguments"}:
                raise ValueError("A name alone may as well be an answer in JSON.")
            calls.append(call_from_object(call))
        if not calls:
            raise ValueError("A call must be an object.")
        return [*calls, _SEMICOLONS.sub("", text[at:])]

    def write_grammar(self, tools: Sequence[Tool], is_parallel: bool) -> str:
        rules = Rules()
        call = rules.rule(f'{write_open_call(tools, "parameters")} "}}"')
        more = f'("; " {call})*' if is_parallel else ""
        return rules.finish(f"({self.literal(_TAG)})? {call} {more}")
