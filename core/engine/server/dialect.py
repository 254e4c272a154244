"""What a model's chat template can express, and conversations rewritten to suit it.

Agents send what no one template takes: instructions in mid-conversation, several calls at once, tools for a
model that was never taught any. A conversation is changed only where the template would fail it.
"""

import re
from collections.abc import Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase

from engine.api import chat
from engine.errors import OptionError, RequestError, abridge
from engine.parsers.hermes import HermesParser
from engine.plugin import ToolParser
from engine.plugin.parsers import template_text
from engine.server import rewriting
from engine.server.errors import ApiError
from engine.server.options import ServerOptions
from engine.server.rewriting import Messages

_PROBE_TOOLS = [{"type": "function", "function": {"name": "f", "description": "", "parameters": {}}}]


def find_parsers(name: str, parsers: Sequence[type[ToolParser]]) -> Sequence[type[ToolParser]]:
    """Those that --tool-call-parser leaves to choose from."""
    named = [parser for parser in parsers if name == "auto" or name in map(str.lower, parser.names)]
    if not named and name != "none":
        known = abridge(["auto", "none", *(each for parser in parsers for each in parser.names)], limit=20)
        raise OptionError(f"There is no --tool-call-parser {name!r}. Choose one of {known}.")
    return named


class Dialect:
    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, parsers: Sequence[type[ToolParser]], options: ServerOptions
    ) -> None:
        self._tokenizer, self._options = tokenizer, options
        self._shows_tools = re.search(r"\btools\b", template_text(tokenizer)) is not None
        if options.tool_call_parser == "auto":
            parsers = (
                [each for each in parsers if each.suits(tokenizer)] if self._shows_tools else [HermesParser]
            )
        self.parser = parsers[0](tokenizer) if parsers else None

        self._takes_system = self._keeps("system", "user")
        self._takes_late_system = self._keeps("user", "assistant", "system", "user")
        self._takes_repeated_roles = self._keeps("user", "user")
        self._takes_one_call_only = bool(self._try_calls(1)) and not self._try_calls(2)
        # Mistral's older ones write it only into a last message that is the user's.
        self._loses_system_in_calls = "probe" not in (self._try_calls(1, system="probe") or "probe")

    def check_calls(self, is_forced: bool) -> None:
        if self.parser is None:
            problem = "No parser reads this model's tool calls. Start the server with --tool-call-parser"
        elif not (self._shows_tools or isinstance(self.parser, HermesParser)):
            problem = "The chat template shows no tools. Give another, or start without --tool-call-parser"
        elif not (is_forced or self._options.enable_auto_tool_choice):
            problem = "The server has --no-enable-auto-tool-choice. Force a call"
        else:
            return
        raise ApiError(f'{problem}, or send tool_choice "none".', param="tools")

    def spell_id(self, call_id: str) -> str:
        return self.parser.spell_id(call_id) if self.parser else call_id

    def adapt(self, messages: Messages, tools: list[dict[str, Any]]) -> tuple[Messages, list[dict[str, Any]]]:
        messages = rewriting.link_results(list(map(chat.normalize, messages)), self.spell_id)
        if not self._takes_late_system:
            messages = rewriting.fold_late_system(messages)
        if not self._shows_tools:
            messages, tools = rewriting.write_tools_as_text(messages, tools), []
        elif self._takes_one_call_only:
            messages = rewriting.separate_calls(messages)
        if not self._takes_system or (tools and self._loses_system_in_calls):
            messages = rewriting.system_as_user(messages)
        if not self._takes_repeated_roles:
            messages = rewriting.join_repeated_roles(messages)
        return messages, tools

    def _keeps(self, *roles: str) -> bool:
        """Whether messages of these roles all get into the prompt, and in their order."""
        marks = [f"probe{number}" for number in range(len(roles))]
        messages = [{"role": role, "content": mark} for role, mark in zip(roles, marks, strict=True)]
        return re.findall(r"probe\d", self._try(messages) or "") == marks

    def _try_calls(self, count: int, system: str = "") -> str | None:
        ids = [self.spell_id(f"call_{number}") for number in range(count)]
        calls = [{"id": id_, "type": "function", "function": {"name": "f", "arguments": {}}} for id_ in ids]
        results = [{"role": "tool", "tool_call_id": id_, "name": "f", "content": "1"} for id_ in ids]
        asked: Messages = [{"role": "user", "content": "a"}, {"role": "assistant", "tool_calls": calls}]
        opening = [{"role": "system", "content": system}] if system else []
        return self._try([*opening, *asked, *results], _PROBE_TOOLS)

    def _try(self, messages: Messages, tools: list[dict[str, Any]] | None = None) -> str | None:
        variables = self._options.default_chat_template_kwargs
        try:
            return chat.render(self._tokenizer, messages, tools=tools, chat_template_kwargs=variables)
        except RequestError:
            return None
