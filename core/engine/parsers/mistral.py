"""Mistral: `[TOOL_CALLS][{"name": "f", "arguments": {...}}]`, or later `[TOOL_CALLS]f[ARGS]{...}`."""

from __future__ import annotations

import hashlib
import re
import string
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from engine.parsers.json_calls import call_from_object, make_call, split_json
from engine.parsers.json_grammar import write_arguments, write_open_call
from engine.parsers.lark import Rules, either, quote_name
from engine.plugin.parsers import Tool, ToolCall, ToolParser, template_text

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_OPENER, _CALL_ID, _ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_NAME = re.compile(r"[^\s\[{]+(?: +[^\s\[{]+)*")
_HEAD = re.compile(rf"\s*({_NAME.pattern})\s*(?:\[CALL_ID\][^\[]*)?\[ARGS\]")
_ID_LENGTH = 9
_ID = re.compile(f"[a-zA-Z0-9]{{{_ID_LENGTH}}}")
_ID_LETTERS = string.ascii_letters + string.digits


class MistralParser(ToolParser):
    names = ("mistral",)
    openers = (_OPENER,)
    inner_markers = (_CALL_ID, _ARGS)

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__(tokenizer)
        self._template = template_text(tokenizer)

    @classmethod
    def suits(cls, tokenizer: PreTrainedTokenizerBase) -> bool:
        return _OPENER in template_text(tokenizer)

    def parse(self, text: str, tools: Mapping[str, Tool]) -> list[ToolCall | str]:
        text = text.removeprefix(_OPENER)
        if head := _HEAD.match(text):
            arguments, prose = split_json(text[head.end() :])
            return [make_call(head[1], arguments), prose]
        calls, prose = split_json(text)
        return [*map(call_from_object, calls if isinstance(calls, list) else [calls]), prose]

    def write_grammar(self, tools: Sequence[Tool], is_parallel: bool) -> str:
        rules, opener = Rules(), self.literal(_OPENER)
        if _ARGS in self._template:
            call = rules.rule(f"{opener} {either(map(self._write_named_call, tools))}")
            return rules.finish(f"{call}+" if is_parallel else call)
        # The templates write an id, which the models often leave out.
        call = rules.rule(f'{write_open_call(tools, "arguments")} /, "id": "{_ID.pattern}"/? "}}"')
        bracket = '" ["' if f"{_OPENER} [" in self._template else '"["'
        more = f'(", " {call})*' if is_parallel else ""
        return rules.finish(f'{opener} {bracket} {call} {more} "]"')

    def spell_id(self, call_id: str) -> str:
        if _ID.fullmatch(call_id):
            return call_id
        digest = hashlib.sha256(call_id.encode(errors="surrogatepass")).digest()
        return "".join(_ID_LETTERS[byte % len(_ID_LETTERS)] for byte in digest[:_ID_LENGTH])

    def _write_named_call(self, tool: Tool) -> str:
        call_id = f"({self.literal(_CALL_ID)} /{_ID.pattern}/)?" if _CALL_ID in self._template else ""
        return f"{quote_name(tool.name, _NAME)} {call_id} {self.literal(_ARGS)} {write_arguments(tool)}"
