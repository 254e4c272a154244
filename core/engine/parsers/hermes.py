"""Qwen2.5, Qwen3 and Hermes: `<tool_call>{"name": "f", "arguments": {...}}</tool_call>`."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from engine.parsers.json_calls import call_from_object, read_json
from engine.parsers.json_grammar import write_open_call
from engine.parsers.lark import Rules
from engine.plugin.parsers import Tool, ToolCall, ToolParser, template_text

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_OPENER, _CLOSER = "<tool_call>", "</tool_call>"
# Other forms have the same tags. Between these and the name stand only whitespace and Jinja's quoting.
_TAUGHT = re.compile(r"""<tool_call>(?:\\n|[\s"'{}~+-])*\{\\?["'](?:name|arguments)\\?["']""")


class HermesParser(ToolParser):
    names = ("hermes",)
    openers = (_OPENER,)
    closer = _CLOSER

    @classmethod
    def suits(cls, tokenizer: PreTrainedTokenizerBase) -> bool:
        return _TAUGHT.search(template_text(tokenizer)) is not None

    def parse(self, text: str, tools: Mapping[str, Tool]) -> list[ToolCall]:
        return [call_from_object(read_json(text.removeprefix(_OPENER).removesuffix(_CLOSER)))]

    def write_grammar(self, tools: Sequence[Tool], is_parallel: bool) -> str:
        rules = Rules()
        body = write_open_call(tools, "arguments")
        call = rules.rule(rf'{self.literal(_OPENER)} "\n" {body} "}}\n" {self.literal(_CLOSER)}')
        return rules.finish(rf'{call} ("\n" {call})*' if is_parallel else call)
