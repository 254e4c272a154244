"""Gemma 4: `<|tool_call>call:f{key:<|"|>text<|"|>,other:[1,true]}<tool_call|>`."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from engine.parsers.gemma4_values import QUOTE, GemmaValues, read_arguments
from engine.parsers.lark import Rules, either, quote_name
from engine.plugin.parsers import Tool, ToolCall, ToolParser, template_text

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_OPENER, _CLOSER = "<|tool_call>", "<tool_call|>"
_NAME = re.compile(r"[^\s{<]+(?: +[^\s{<]+)*")
_HEAD = re.compile(rf"{re.escape(_OPENER)}\s*call:\s*({_NAME.pattern})")


class Gemma4Parser(ToolParser):
    names = ("gemma4",)
    openers = (_OPENER,)
    closer = _CLOSER
    inner_markers = (QUOTE,)

    @classmethod
    def suits(cls, tokenizer: PreTrainedTokenizerBase) -> bool:
        return f"{_OPENER}call:" in template_text(tokenizer)

    def parse(self, text: str, tools: Mapping[str, Tool]) -> list[ToolCall]:
        if not (head := _HEAD.match(text)):
            raise ValueError("The call has no name.")
        arguments = text[head.end() :].removesuffix(_CLOSER)
        # Without the closer, a name alone may have been cut off.
        is_bare = text.endswith(_CLOSER) and not arguments.strip()
        return [ToolCall(head[1], {} if is_bare else read_arguments(arguments))]

    def write_grammar(self, tools: Sequence[Tool], is_parallel: bool) -> str:
        rules = Rules()
        named = either(
            f"{quote_name(tool.name, _NAME)} {GemmaValues(tool, rules, self.special_ids).arguments()}"
            for tool in tools
        )
        call = rules.rule(f'{self.literal(_OPENER)} "call:" {named} {self.literal(_CLOSER)}')
        return rules.finish(f"{call}+" if is_parallel else call)
