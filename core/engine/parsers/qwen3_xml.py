"""Qwen3-Coder, and Qwen3.5 on: `<tool_call><function=f><parameter=k>v</parameter></function></tool_call>`."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from engine.parsers.lark import Rules, either, quote_name
from engine.parsers.qwen3_xml_values import NAME, PARAMETER, PARAMETER_END, Reading, XmlParameters
from engine.parsers.schemas import ToolSchema
from engine.plugin.parsers import Tool, ToolCall, ToolParser, template_text

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_OPENER, _CLOSER = "<tool_call>", "</tool_call>"
_FUNCTION, _FUNCTION_END = "<function=", "</function>"
_HEAD = re.compile(rf"\s*{_FUNCTION}({NAME.pattern})>")
_KEY = re.compile(rf"\s*{PARAMETER}({NAME.pattern})>(\n?)")
_TAIL = re.compile(rf"\s*{_FUNCTION_END}\s*")
# Nothing is escaped, so a value ends only where the next tag follows.
_NEXT_TAG = rf"(?=\s*(?:{PARAMETER}|{_FUNCTION_END}))"
_INLINE_END = re.compile(rf"{PARAMETER_END}{_NEXT_TAG}")
_BLOCK_END = re.compile(rf"(?:\n{PARAMETER_END}|{PARAMETER_END}(?=\n)){_NEXT_TAG}")


class Qwen3XmlParser(ToolParser):
    names = ("qwen3_xml", "qwen3_coder")
    openers = (_OPENER, _FUNCTION)  # Qwen3-Coder often forgets the first.
    closer = _CLOSER
    inner_markers = (_FUNCTION_END, PARAMETER, PARAMETER_END)

    @classmethod
    def suits(cls, tokenizer: PreTrainedTokenizerBase) -> bool:
        template = template_text(tokenizer)
        return all(marker in template for marker in (_OPENER, _FUNCTION, PARAMETER))

    def parse(self, text: str, tools: Mapping[str, Tool]) -> list[ToolCall]:
        text, at = text.removeprefix(_OPENER).removesuffix(_CLOSER), 0
        calls: list[ToolCall] = []
        while not calls or at < len(text):
            name, values, at = _read_function(text, at)
            schema = ToolSchema(tools.get(name) or Tool(name, {}))
            calls.append(ToolCall(name, {key: Reading.of(schema, key).read(values[key]) for key in values}))
        return calls

    def write_grammar(self, tools: Sequence[Tool], is_parallel: bool) -> str:
        rules = Rules()
        named = either(
            rf'{quote_name(tool.name, NAME)} ">\n" {XmlParameters(tool, rules, self).arguments()}'
            for tool in tools
        )
        head, tail = self.literal(f"{_OPENER}\n{_FUNCTION}"), self.literal(f"{_FUNCTION_END}\n{_CLOSER}")
        call = rules.rule(f"{head} {named} {tail}")
        return rules.finish(rf'{call} ("\n" {call})*' if is_parallel else call)


def _read_function(text: str, at: int) -> tuple[str, dict[str, str], int]:
    """Its name, its values as they are written, and where it ends."""
    if not (head := _HEAD.match(text, at)):
        raise ValueError("The call has no name.")
    values, at = {}, head.end()
    while key := _KEY.match(text, at):
        # From the opening newline on, which an empty value may share with its end.
        if not (end := (_BLOCK_END if key[2] else _INLINE_END).search(text, key.start(2))):
            raise ValueError("A parameter has no end.")
        values[key[1]], at = text[key.end() : end.start()], end.end()
    if not (tail := _TAIL.match(text, at)):
        raise ValueError("The function has no end.")
    return head[1], values, tail.end()
