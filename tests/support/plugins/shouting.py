"""The parsers of a made-up family, which calls as in `CALL f {"a": 1}!` and thinks in double brackets."""

import json

from engine.plugin import PluginInfo, ReasoningParser, ToolCall, ToolParser, hookimpl, template_text


class ShoutingParser(ToolParser):
    names = ("shouting",)
    openers = ("CALL ",)
    closer = "!"

    @classmethod
    def suits(cls, tokenizer):
        return "CALL " in template_text(tokenizer)

    def parse(self, text, tools):
        name, arguments = text.removeprefix("CALL ").removesuffix("!").split(" ", 1)
        return [ToolCall(name, json.loads(arguments))]


@hookimpl
def engine_plugin_info():
    return PluginInfo(api_version=1)


@hookimpl
def engine_tool_parsers():
    return [ShoutingParser]


@hookimpl
def engine_reasoning_parsers():
    return [ReasoningParser("brackets", "[[", "]]")]
