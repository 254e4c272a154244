"""The values of Qwen's XML form. A string stands bare, so only the schema tells "1" from 1."""

import re
from dataclasses import dataclass
from typing import Any

from engine.errors import RequestError
from engine.parsers.json_calls import read_json
from engine.parsers.lark import Rules, either, excluding, quote, quote_name
from engine.parsers.raw_strings import write_raw_string
from engine.parsers.schemas import Schema, ToolSchema, has_type
from engine.parsers.value_grammar import JsonValues
from engine.plugin.parsers import Tool, ToolParser, check_json

PARAMETER, PARAMETER_END = "<parameter=", "</parameter>"
NAME = re.compile(r"[^<>\n]+")

# The templates write these as Python does.
_WORDS = {"True": True, "False": False, "None": None}
_LINE_END = r"[ \t\r]*(\n(?s:.*))?"
_NUMBER = rf"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?{_LINE_END}"
_LOOKS = {
    "integer": _NUMBER,
    "number": _NUMBER,
    "boolean": rf"([Tt]rue|[Ff]alse){_LINE_END}",
    "null": rf"(null|None){_LINE_END}",
    "array": r"\[(?s:.*)",
    "object": r"\{(?s:.*)",
}
"""Texts that begin as a value of each type does."""
_ENDS_EARLY = re.compile(
    r"(?s:.*\n)?<\/parameter>(?s:.*)|(?s:.*)<\/parameter>\n[\s\x1c-\x1f]*<(parameter=|\/function>)(?s:.*)"
)
"""Strings of which a parser would read only a part."""


@dataclass(frozen=True)
class Reading:
    """What a parameter's text can mean."""

    types: frozenset[str]
    listed_strings: frozenset[str] = frozenset()

    @classmethod
    def of(cls, schema: ToolSchema, key: str | None) -> "Reading":
        """For this key, or with None for any that the schema does not name."""
        try:
            objects = schema.argument_objects()
            nodes = (
                schema.other_members(node) if key is None else schema.member(node, key) for node in objects
            )
            branches = [branch for node in nodes for branch in schema.branches(node)]
            types = {name for branch in branches for name in schema.value_types(branch)}
            constants = [value for branch in branches for value in schema.constants(branch) or ()]
        except RequestError:  # Only a grammar needs a sound schema.
            return cls(frozenset({"string"}))
        if any(branch.get("nullable") for branch in branches):  # OpenAPI's, which transformers writes too.
            types.add("null")
        return cls(frozenset(types), frozenset(value for value in constants if isinstance(value, str)))

    def read(self, text: str) -> Any:
        """What fits no type is passed on all the same, as it is in JSON, for the tool to complain of."""
        if text in self.listed_strings or self.types <= {"string"}:
            return text
        try:
            word = text.strip(" \t\r\n")
            value = _WORDS[word] if word in _WORDS else read_json(word)
            if "string" not in self.types:
                return value
            check_json({"value": value})
        except ValueError:
            return text
        return value if has_type(value, self.types - {"string"}) else text


class XmlParameters:
    """Rules for one tool's parameters. They allow no string that would be read as something else."""

    def __init__(self, tool: Tool, rules: Rules, parser: ToolParser) -> None:
        self._json, self._rules, self._parser = JsonValues(tool, rules), rules, parser
        self._schema = self._json.schema

    def arguments(self) -> str:
        return either(map(self._parameters, self._schema.argument_objects()))

    def _parameters(self, node: Schema) -> str:
        named, others = self._json.members(node)
        parameters = [
            self._parameter(quote_name(member.key, NAME), member.node, member.key)
            + ("" if member.is_required else "?")
            for member in filter(self._json.can_appear, named)
        ]
        if others is not None:
            key = excluding(f"/{NAME.pattern}/", (quote(member.key) for member in named))
            parameters.append(self._parameter(self._rules.lexeme(key), others, None) + "*")
        return " ".join(parameters) or '""'

    def _parameter(self, written_key: str, node: Schema, key: str | None) -> str:
        value = self._value(node, Reading.of(self._schema, key).types)
        return self._rules.rule(rf'{self._parser.literal(PARAMETER)} {written_key} ">\n" {value} "\n"')

    def _value(self, node: Schema, types: frozenset[str]) -> str:
        """With its end tag. The types are all that this parameter's text is tried as."""
        return self._rules.deferred((self, id(node), types), lambda: self._write_value(node, types))

    def _write_value(self, node: Schema, types: frozenset[str]) -> str:
        if choices := self._json.choices(node):
            return either(self._value(choice, types) for choice in choices)
        if constants := self._schema.constants(node):
            return self._constants(constants)
        return either(self._typed(node, type_name, types) for type_name in sorted(self._schema.types(node)))

    def _constants(self, values: list[Any]) -> str:
        strings = [value for value in values if isinstance(value, str)]
        if any(map(_ENDS_EARLY.fullmatch, strings)):
            raise self._schema.refusal(
                f"have {PARAMETER_END} in a string, which this model cannot write. Remove it."
            )
        others = [self._json.constant(value) for value in values if not isinstance(value, str)]
        others += [
            quote(word) for word, meaning in _WORDS.items() if any(value is meaning for value in values)
        ]
        listed = [self._ended_string(either(map(quote, strings)))] if strings else []
        return either([*listed, *map(self._ended, others)])

    def _typed(self, node: Schema, type_name: str, types: frozenset[str]) -> str:
        if type_name == "null":
            return self._constants([None])
        if type_name == "boolean":
            return self._constants([True, False])
        if type_name != "string":
            return self._ended(self._json.typed(node, type_name))
        misread = [rf"/[ \t\r\n]*{_LOOKS[name]}/" for name in sorted(types - {"string"})]
        string = write_raw_string(self._schema, node, PARAMETER_END, f"/{_ENDS_EARLY.pattern}/")
        return self._ended_string(excluding(string, misread))

    def _ended(self, value: str) -> str:
        end = self._parser.literal(f"\n{PARAMETER_END}")
        return f"{value} {end}"

    def _ended_string(self, string: str) -> str:
        """An end tag in ordinary tokens joins the lexeme, which would otherwise take it for more text."""
        line = rf'{string} "\n"'
        if PARAMETER_END in self._parser.special_ids:
            return f"{self._rules.lexeme(line)} {self._parser.literal(PARAMETER_END)}"
        return self._rules.lexeme(f"{line} {quote(PARAMETER_END)}")
