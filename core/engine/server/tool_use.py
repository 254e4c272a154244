"""What a request's tools and its `tool_choice` mean for generating, and for reading what is generated."""

from typing import Any

from engine.api.grammar.params import StructuredOutputsParams
from engine.api.sampling_params import SamplingParams
from engine.api.text.codec import Codec
from engine.errors import abridge
from engine.parsers.reader import CallReader
from engine.plugin import Tool
from engine.server.bodies import ChatBody
from engine.server.dialect import Dialect
from engine.server.errors import ApiError


class ToolUse:
    def __init__(self, body: ChatBody, dialect: Dialect) -> None:
        functions = [tool.function for tool in body.tools or ()]
        tools = {each.name: Tool(each.name, each.parameters or {}, bool(each.strict)) for each in functions}
        self._mode, names = _read_choice(body.tool_choice)
        if unknown := [name for name in names or () if name not in tools]:
            known = abridge([f"{name!r:.80}" for name in tools]) or "none"
            raise _bad_choice(f"names {unknown[0]!r:.80}, but the request's tools are {known}")
        self._tools = tools if names is None else {name: tools[name] for name in names}
        if self._mode in ("required", "function") and not self._tools:
            raise _bad_choice('forces a call, but there are no tools. Send some, or choose "auto"')
        self.is_parallel = body.parallel_tool_calls is not False and self._mode != "function"
        self.may_call, self._parser = bool(self._tools) and self._mode != "none", dialect.parser
        if self.may_call:
            dialect.check_calls(is_forced=self._mode != "auto")

    def shape(self, params: SamplingParams, codec: Codec) -> None:
        """Set the parameters that let the model call what it may, and make it call what it must."""
        if not (parser := self._parser):
            return
        if not self.may_call:
            # The tools stay in the prompt, which a cached conversation needs.
            openers = (id_ for opener in parser.openers for id_ in codec.added_ids_starting(opener))
            params.logit_bias = (params.logit_bias or {}) | dict.fromkeys(openers, -1e9)
            return
        markers = *parser.openers, *parser.first_openers, parser.closer or "", *parser.inner_markers
        params.keep_special_tokens += [*parser.openers, *codec.special_tokens_in("".join(markers))]
        if self._mode != "auto":
            params.structured_outputs = StructuredOutputsParams(grammar=self._write_calls())
        elif answer := params.structured_outputs:
            answer.alternative_grammar = self._write_calls()

    def make_reader(self) -> CallReader | None:
        return CallReader(self._parser, self._tools) if self._parser and self.may_call else None

    def _write_calls(self) -> str:
        assert self._parser
        if (grammar := self._parser.write_grammar([*self._tools.values()], self.is_parallel)) is None:
            parser = f"the tool parser {self._parser.names[0]!r} has none"
            raise _bad_choice(f'needs a grammar for calls, but {parser}. Choose "auto", without a format')
        return grammar


def _read_choice(choice: str | dict[str, Any] | None) -> tuple[str, list[str] | None]:
    """The mode, and the names that it is limited to."""
    match choice or "auto":
        case "auto" | "none" | "required" as mode:
            return mode, None
        case {"type": "function", "function": {"name": str(name)}}:
            return "function", [name]
        case {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*tools]},
        }:
            return mode, list(map(_name_of, tools))
    raise _bad_choice('should be "auto", "none", "required", or a function by its name')


def _name_of(tool: object) -> str:
    match tool:
        case {"function": {"name": str(name)}}:
            return name
    raise _bad_choice("should list each allowed tool as a function with a name")


def _bad_choice(problem: str) -> ApiError:
    return ApiError(f"tool_choice {problem}.", param="tool_choice")
