"""Translates a schema for the forms that are not JSON, or not only, and so cannot leave it to llguidance."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar, NamedTuple

from engine.parsers.json_grammar import write_json
from engine.parsers.lark import Rules, either, excluding, find_fault, quote
from engine.parsers.schemas import COMBINATORS, Schema, ToolSchema
from engine.plugin.parsers import Tool

_NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_STRING_KEYWORDS = ("minLength", "maxLength", "pattern", "format")
_ENFORCED = {
    *_NUMBER_KEYWORDS,
    *_STRING_KEYWORDS,
    *("properties", "required", "additionalProperties"),
    *("items", "prefixItems", "additionalItems", "minItems", "maxItems"),
}
_NEVER_ENFORCED = {
    *("not", "if", "oneOf", "$dynamicRef", "$recursiveRef"),
    *("uniqueItems", "contains", "unevaluatedItems"),
    *("minProperties", "maxProperties", "patternProperties", "propertyNames", "unevaluatedProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
}
# Bounded, so that each is finite as a float.
_INTEGER = r"/-?(0|[1-9][0-9]{0,39})/"
_NUMBER = r"/-?(0|[1-9][0-9]{0,39})(\.[0-9]{1,40})?([eE][+-]?[0-9]{1,2})?/"


class Member(NamedTuple):
    key: str
    node: Schema
    is_required: bool


class ValueGrammar(ABC):
    """Rules for one tool's values, in a notation with JSON's brackets and numbers."""

    comma: ClassVar[str]
    null: ClassVar[str] = '"null"'

    def __init__(self, tool: Tool, rules: Rules) -> None:
        self.schema, self.rules = ToolSchema.checked_copy(tool), rules
        if tool.is_strict:
            _refuse_unenforced(self.schema)

    @abstractmethod
    def string(self, node: Schema) -> str: ...

    @abstractmethod
    def exact_strings(self, texts: list[str]) -> str:
        """Any of these, as one lexeme: llguidance takes only so many alternatives in a rule."""

    @abstractmethod
    def key(self, key: str) -> str:
        """With its colon."""

    @abstractmethod
    def other_key(self, known: list[str]) -> str: ...

    def order(self, keys: Iterable[str]) -> list[str]:
        return list(keys)

    def value(self, node: Schema) -> str:
        return self.rules.deferred((self, id(node)), lambda: self._write_value(node))

    def choices(self, node: Schema) -> list[Schema] | None:
        """What a reference or a union leads to next."""
        if not self.schema.branches(node):
            raise self.schema.refusal("require a value where their schema allows none. Loosen it.")
        if combinator := self.schema.deciding_combinator(node):
            return [part for part in self.schema.parts(node, combinator) if self.schema.branches(part)]
        return None

    def members(self, node: Schema) -> tuple[list[Member], Schema | None]:
        """Those that an object names, and the schema of any others."""
        schema, required = self.schema, dict.fromkeys(self.schema.required(node))
        keys = self.order(node.get("properties", {}) | required)
        named = [Member(key, schema.member(node, key), key in required) for key in keys]
        others = schema.other_members(node)
        return named, None if schema.is_closed(node) or not schema.branches(others) else others

    def can_appear(self, member: Member) -> bool:
        return member.is_required or bool(self.schema.branches(member.node))

    def _constants(self, values: list[Any]) -> str:
        strings = [value for value in values if isinstance(value, str)]
        others = [self.constant(value) for value in values if not isinstance(value, str)]
        return either([self.exact_strings(strings), *others] if strings else others)

    def constant(self, value: Any) -> str:
        if isinstance(value, str):
            return self.exact_strings([value])
        if isinstance(value, list):
            return f'"[" {f" {self.comma} ".join(map(self.constant, value))} "]"'
        if isinstance(value, dict):
            pairs = (f"{self.key(key)} {self.constant(value[key])}" for key in self.order(value))
            return f'"{{" {f" {self.comma} ".join(pairs)} "}}"'
        return self.null if value is None else quote(json.dumps(value))

    def typed(self, node: Schema, type_name: str) -> str:
        match type_name:
            case "string":
                return self.string(node)
            case "object":
                return self._object(node)
            case "array":
                return self._array(node)
            case "boolean":
                return '("true" | "false")'
            case "null":
                return self.null
            case _:
                unbounded = _INTEGER if type_name == "integer" else _NUMBER
                return self.json_scalar(node, type_name, _NUMBER_KEYWORDS) or unbounded

    def json_scalar(self, node: Schema, type_name: str, keywords: Iterable[str]) -> str | None:
        """A rule for as many of these keywords as llguidance can enforce together, if for any."""
        kept: Schema = {}
        for keyword in filter(node.__contains__, keywords):
            if find_fault(write_json({"type": type_name, **kept, keyword: node[keyword]})):
                self.schema.pass_over(keyword)
            else:
                kept[keyword] = node[keyword]
        return self.rules.rule(write_json({"type": type_name, **kept})) if kept else None

    def _write_value(self, node: Schema) -> str:
        if choices := self.choices(node):
            return either(map(self.value, choices))
        if constants := self.schema.constants(node):
            return self._constants(constants)
        return either(self.typed(node, type_name) for type_name in sorted(self.schema.types(node)))

    def _object(self, node: Schema) -> str:
        named, others = self.members(node)
        # From the last member back: what may follow if no member came before it, and if one did.
        first = later = ""
        if others is not None:
            pair = self.rules.rule(f"{self.other_key([member.key for member in named])} {self.value(others)}")
            later = self.rules.rule(f"({self.comma} {pair})*")
            first = self.rules.rule(f"{pair} {later}")
        for member in filter(self.can_appear, reversed(named)):
            pair = f"{self.key(member.key)} {self.value(member.node)}"
            skipped = f" | {first}" if first and not member.is_required else ""
            first = self.rules.rule(f"{pair} {later}{skipped}")
            later = self.rules.rule(f"({self.comma} {pair}){'' if member.is_required else '?'} {later}")
        may_be_empty = first and not any(member.is_required for member in named)
        return f'"{{" {first}{"?" if may_be_empty else ""} "}}"'

    def _array(self, node: Schema) -> str:
        leading, rest = self.schema.items(node)
        least, most = node.get("minItems", 0), node.get("maxItems")
        ends = [at for at, item in enumerate([*leading, rest]) if not self.schema.branches(item)]
        most = min([*ends, *([] if most is None else [most])], default=None)
        if most is not None and most < least:
            raise self.schema.refusal("have a 'minItems' that no array can reach. Lower it.")
        leading = (leading or [rest])[:most]
        later = ""
        if most is None or most > len(leading):
            counts = f"{max(least - len(leading), 0)},{'' if most is None else most - len(leading)}"
            if find_fault(f'"a"{{{counts}}}'):
                self.schema.pass_over("minItems" if most is None else "maxItems")
                counts = "0,"
            later = f"({self.comma} {self.value(rest)}){{{counts}}}"
        for at, item in reversed(list(enumerate(leading))):
            later = self.rules.rule(f"{self.comma if at else ''} {self.value(item)} {later}")
            later += "?" if at >= least else ""
        return f'"[" {later} "]"'


class JsonValues(ValueGrammar):
    """JSON within another form. A `%json` for each value would have to repeat all definitions."""

    comma = '", "'

    def string(self, node: Schema) -> str:
        return self.json_scalar(node, "string", _STRING_KEYWORDS) or self.rules.rule(
            write_json({"type": "string"})
        )

    def exact_strings(self, texts: list[str]) -> str:
        return self.rules.lexeme(either(map(_quote_json, texts)))

    def key(self, key: str) -> str:
        return f'{_quote_json(key)} ": "'

    def other_key(self, known: list[str]) -> str:
        # Only the escapes that are needed, so that a known key has no second spelling.
        any_key = r'/"([^"\\\x00-\x1f]|\\["\\nt])*"/'
        return f'{self.rules.lexeme(excluding(any_key, map(_quote_json, known)))} ": "'


def _quote_json(text: str) -> str:
    return quote(json.dumps(text, ensure_ascii=False))


def _refuse_unenforced(schema: ToolSchema) -> None:
    for node in schema.nodes():
        keywords = {keyword for keyword, value in node.items() if (keyword, value) != ("uniqueItems", False)}
        for keyword in sorted(keywords & _NEVER_ENFORCED):
            schema.pass_over(keyword, "Use 'anyOf'" if keyword == "oneOf" else "Remove it")
        combinator = schema.deciding_combinator(node)
        for keyword in sorted(keywords & set(COMBINATORS) - {combinator}):
            schema.pass_over(keyword, "Merge it with the keywords beside it into one schema")
        if leader := combinator or next(iter(sorted(keywords & {"enum", "const"})), None):
            for keyword in sorted(keywords & _ENFORCED):
                schema.pass_over(keyword, f"Do not put it beside {leader!r}")
        if combinator and "type" in node:
            allowed = schema.types(node) | ({"integer"} if "number" in schema.types(node) else set())
            if any(schema.value_types(branch) - allowed for branch in schema.branches(node)):
                schema.pass_over("type", f"Do not put it beside {combinator!r}")
    objects = schema.argument_objects()
    if len(objects) > 1 or schema.constants(objects[0]):
        schema.pass_over("anyOf" if len(objects) > 1 else "enum", "Move it into a property")
