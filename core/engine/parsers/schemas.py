"""Finds its way through a tool's JSON schema, which is a client's and may be anything."""

import copy
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from engine.errors import RequestError
from engine.plugin.parsers import Tool, check_json

Schema = dict[str, Any]

TYPES = frozenset({"string", "number", "integer", "boolean", "null", "array", "object"})
COMBINATORS = ("$ref", "anyOf", "oneOf", "allOf")

_KINDS: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(["$ref", "pattern", "format"], (str,)),
    **dict.fromkeys(["anyOf", "oneOf", "allOf", "enum", "required", "prefixItems"], (list,)),
    **dict.fromkeys(["properties", "patternProperties"], (dict,)),
    **dict.fromkeys(["minLength", "maxLength", "minItems", "maxItems"], (int,)),
    **dict.fromkeys(["minimum", "maximum", "multipleOf"], (int, float)),
    "type": (str, list),
}
_ANYTHING: Schema = {}
_NOTHING: Schema = {"enum": []}


class ToolSchema:
    """Each part is checked as it is read, and a malformed one raises `RequestError`."""

    def __init__(self, tool: Tool) -> None:
        self.tool = tool
        self.root: Schema = dict(tool.parameters) or {"type": "object", "properties": {}}

    @classmethod
    def checked_copy(cls, tool: Tool) -> "ToolSchema":
        """One that can be edited, and written as JSON."""
        schema = cls(tool)
        try:
            check_json({tool.name: schema.root})
        except ValueError as error:
            raise schema.refusal(f"are not valid JSON: {error}") from None
        schema.root = copy.deepcopy(schema.root)
        return schema

    def refusal(self, reason: str) -> RequestError:
        return RequestError(f"The parameters of the tool {self.tool.name!r} {reason}")

    def as_node(self, value: Any) -> Schema:
        if isinstance(value, bool):
            return _ANYTHING if value else _NOTHING
        if not isinstance(value, dict):
            raise self.refusal(f"have {value!r:.40} in place of a schema. Write an object there.")
        return value

    def get(self, node: Schema, keyword: str, default: Any = None) -> Any:
        if keyword not in node:
            return default
        value = node[keyword]
        if type(value) not in _KINDS[keyword] or (_KINDS[keyword] == (int,) and value < 0):
            raise self._bad_value(node, keyword)
        return value

    def required(self, node: Schema) -> list[str]:
        names: list[str] = self.get(node, "required", [])
        if not all(isinstance(name, str) for name in names):
            raise self._bad_value(node, "required")
        return names

    def types(self, node: Schema) -> frozenset[str]:
        """Those that it declares, or else those that its other keywords speak of."""
        implied = "object" if "properties" in node else "array" if "items" in node else list(TYPES)
        declared = self.get(node, "type", implied)
        names = [declared] if isinstance(declared, str) else declared
        if not all(isinstance(name, str) and name in TYPES for name in names):
            raise self._bad_value(node, "type")
        return frozenset(names)

    def parts(self, node: Schema, combinator: str) -> list[Schema]:
        if combinator != "$ref":
            return [self.as_node(part) for part in self.get(node, combinator, [])]
        return [self._resolve(self.get(node, "$ref"))] if "$ref" in node else []

    def children(self, node: Schema) -> Iterator[Schema]:
        """The schemas of its members and items."""
        items = node.get("items", True)
        yield from map(self.as_node, self.get(node, "properties", {}).values())
        yield from map(self.as_node, self.get(node, "patternProperties", {}).values())
        yield from map(self.as_node, self.get(node, "prefixItems", []))
        yield from map(self.as_node, items if isinstance(items, list) else [items])
        yield self.as_node(node.get("additionalProperties", True))

    def _resolve(self, reference: str) -> Schema:
        base, *steps = unquote(reference).split("/")
        target: Any = self.root if base == "#" else None
        for step in steps:
            if isinstance(target, list):
                target = {str(index): item for index, item in enumerate(target)}
            key = step.replace("~1", "/").replace("~0", "~")
            target = target.get(key) if isinstance(target, dict) else None
        if target is None:
            raise self.refusal(f"have a '$ref' to {reference!r}, which is not in them. Define it in '$defs'.")
        return self.as_node(target)

    def _bad_value(self, node: Schema, keyword: str) -> RequestError:
        return self.refusal(f"have {node[keyword]!r:.40} for {keyword!r}, which JSON Schema does not allow.")
