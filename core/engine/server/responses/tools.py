"""The kinds of tool that this API has, each as a plain function, and the way back for a call."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from engine.server.errors import ApiError
from engine.server.translating import as_function, refuse

_TEXT_INPUT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
# Codex offers these unasked, and does without them.
_UNOFFERED = "web_search", "tool_search"


class Origin(NamedTuple):
    name: str
    namespace: str | None
    is_custom: bool
    """It takes one text, rather than JSON."""


def flat_name(name: str, namespace: object) -> str:
    return f"{namespace}__{name}" if namespace else name


def read_custom_input(arguments: Mapping[str, object]) -> str:
    """Nothing holds the model to `input`, or to a string."""
    match [*arguments.values()]:
        case [str(text)]:
            return text
    return json.dumps(arguments, ensure_ascii=False)


class Toolbox:
    def __init__(self, tools: Iterable[object]) -> None:
        self.functions: list[dict[str, Any]] = []
        self.origins: dict[str, Origin] = {}
        self.add(tools)

    def add(self, tools: Iterable[object], namespace: str | None = None) -> None:
        for tool in tools:
            match tool:
                case {"type": "function", "name": str(name), **rest}:
                    about = rest.get("description"), rest.get("parameters"), rest.get("strict")
                    self._add(Origin(name, namespace, is_custom=False), *about)
                case {"type": "custom", "name": str(name), **rest}:
                    self._add(
                        Origin(name, namespace, is_custom=True), _describe_custom(rest), _TEXT_INPUT, None
                    )
                case {"type": "namespace", "name": str(name), "tools": [*members]} if namespace is None:
                    self.add(members, name)
                case _ if _is_unoffered(tool):
                    pass
                case _:
                    raise refuse("A tool", tool, "tools", "This server runs none itself: send functions")

    def translate_choice(self, choice: object) -> object:
        match choice:
            case {"type": "function" | "custom", "name": str(name), **rest}:
                return {"type": "function", "function": {"name": flat_name(name, rest.get("namespace"))}}
            case {"type": "allowed_tools", "mode": mode, "tools": [*tools]}:
                offered = [self.translate_choice(tool) for tool in tools if not _is_unoffered(tool)]
                return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": offered}}
        return choice

    def _add(self, origin: Origin, description: object, parameters: object, strict: object) -> None:
        if self.origins.setdefault(name := flat_name(origin.name, origin.namespace), origin) != origin:
            raise ApiError(f"Two tools would both be called {name!r:.80}. Rename one.", param="tools")
        self.functions.append(as_function(name, description, parameters, strict))


def _is_unoffered(tool: object) -> bool:
    return isinstance(tool, Mapping) and str(tool.get("type")).startswith(_UNOFFERED)


def _describe_custom(tool: Mapping[object, object]) -> str:
    description = str(tool.get("description") or "")
    match tool:
        case {"format": {"type": "grammar", "syntax": str(syntax), "definition": str(definition)}}:
            return f"{description}\n\nThe input follows this {syntax} grammar:\n{definition}".lstrip()
    return description
