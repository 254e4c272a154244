"""What a model's chat template can express, and conversations rewritten to suit it.

Agents send what no one template takes: instructions in mid-conversation, several calls at once, tools for a
model that was never taught any. A conversation is changed only where the template would fail it.
"""

import re
from collections.abc import Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase

from engine.api.text import chat
from engine.errors import OptionError, RequestError, abridge
from engine.parsers.hermes import HermesParser
from engine.plugin import ToolParser, template_text
from engine.server import rewriting
from engine.server.errors import ApiError
from engine.server.media import leave_out_media
from engine.server.options import ServerOptions
from engine.server.rewriting import Messages
from engine.server.translating import as_call

_USER = {"role": "user", "content": "a"}
_NULLABLE = {"type": "object", "properties": {"a": {"type": ["string", "null"], "description": ""}}}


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

        # Hermes' fail without tools, which would pass for a refusal of whatever is probed.
        self._needs_tools = self._try([_USER], None) is None
        self._takes_system = self._keeps("system", "user")
        self._takes_late_system = self._keeps("user", "assistant", "system", "user")
        self._takes_repeated_roles = self._keeps("user", "user")
        self._takes_assistant_first = self._keeps("assistant", "user")
        self._takes_empty_reply = bool(self._try_plain([_USER, {"role": "assistant", "content": ""}, _USER]))
        takes_calls = bool(self._try_calls())
        self._takes_one_call_only = takes_calls and not self._try_calls(count=2)
        self._refuses_user_after_result = takes_calls and not self._try_calls(after=[_USER])
        self._refuses_type_lists = takes_calls and not self._try_calls(parameters=_NULLABLE)
        # Mistral's older ones write it only into a last message that is the user's.
        with_system = self._try_calls(before=[{"role": "system", "content": "probe0"}])
        self._loses_system_in_calls = "probe0" not in (with_system or "probe0")
        # Gemma 4's writes it after the results, and ends the model's turn there.
        marks = re.findall(r"probe\d", self._try_calls(text="probe0") or "")
        self._misplaces_text_before_calls = marks == ["probe1", "probe0"]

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
        messages = [chat.normalize(leave_out_media(message)) for message in messages]
        messages = rewriting.link_results(messages, self.spell_id)
        if not self._takes_empty_reply:
            messages = rewriting.drop_empty_replies(messages)
        if not self._takes_late_system:
            messages = rewriting.fold_late_system(messages)
        if self._shows_tools:
            messages, tools = self._adapt_calls(messages, tools)
        else:
            messages, tools = rewriting.write_tools_as_text(messages, tools), []
        if not self._takes_system or (tools and self._loses_system_in_calls):
            messages = rewriting.system_as_user(messages)
        if not self._takes_assistant_first:
            messages = rewriting.open_with_user(messages)
        if not self._takes_repeated_roles:
            messages = rewriting.join_repeated_roles(messages)
        return messages, tools

    def _adapt_calls(
        self, messages: Messages, tools: list[dict[str, Any]]
    ) -> tuple[Messages, list[dict[str, Any]]]:
        if self._misplaces_text_before_calls:
            messages = rewriting.text_before_calls_as_thinking(messages)
        if self._takes_one_call_only:
            messages = rewriting.separate_calls(messages)
        if self._refuses_user_after_result:
            messages = rewriting.fold_user_into_results(messages)
        if self._refuses_type_lists:
            tools = list(map(rewriting.type_lists_as_any_of, tools))
        return messages, tools

    def _keeps(self, *roles: str) -> bool:
        """Whether messages of these roles all get into the prompt, and in their order."""
        marks = [f"probe{number}" for number in range(len(roles))]
        messages = [{"role": role, "content": mark} for role, mark in zip(roles, marks, strict=True)]
        return re.findall(r"probe\d", self._try_plain(messages) or "") == marks

    def _try_plain(self, messages: Messages) -> str | None:
        return self._try(messages, _make_tools({}) if self._needs_tools else None)

    def _try_calls(
        self,
        count: int = 1,
        text: str = "",
        before: Sequence[dict[str, Any]] = (),
        after: Sequence[dict[str, Any]] = (),
        parameters: dict[str, Any] | None = None,
    ) -> str | None:
        ids = [self.spell_id(f"call_{number}") for number in range(count)]
        calls = [as_call(id_, "f", {}) for id_ in ids]
        called = {"role": "assistant", "content": text, "tool_calls": calls}
        results = [{"role": "tool", "tool_call_id": id_, "name": "f", "content": "probe1"} for id_ in ids]
        return self._try([*before, _USER, called, *results, *after], _make_tools(parameters or {}))

    def _try(self, messages: Messages, tools: list[dict[str, Any]] | None) -> str | None:
        variables = self._options.default_chat_template_kwargs
        try:
            return chat.render(self._tokenizer, messages, tools=tools, chat_template_kwargs=variables)
        except RequestError:
            return None


def _make_tools(parameters: dict[str, Any]) -> list[dict[str, Any]]:
    return [{"type": "function", "function": {"name": "f", "description": "", "parameters": parameters}}]
