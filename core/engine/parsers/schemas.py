"""Finds its way through a tool's JSON schema, which is a client's and may be anything."""

import json
from collections.abc import Callable, Iterable
from typing import Any
from urllib.parse import unquote

from engine.errors import RequestError
from engine.plugin.parsers import MAX_DEPTH, Tool, check_json

Schema = dict[str, Any]

COMBINATORS = ("$ref", "anyOf", "oneOf", "allOf")

_TYPES = {
    str: "string",
    float: "number",
    int: "integer",
    bool: "boolean",
    type(None): "null",
    list: "array",
    dict: "object",
}
_SHAPING = {"properties", "items", "enum", "const"}
_OPENING = {"additionalProperties", "patternProperties", "unevaluatedProperties"}
_NESTING = {*COMBINATORS, *_OPENING, "properties", "required", "items", "prefixItems"}
_KINDS: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(["$ref", "pattern", "format"], (str,)),
    **dict.fromkeys(["anyOf", "oneOf", "allOf", "enum", "required", "prefixItems"], (list,)),
    **dict.fromkeys(["properties", "patternProperties"], (dict,)),
    **dict.fromkeys(["minLength", "maxLength", "minItems", "maxItems"], (int,)),
    **dict.fromkeys(["minimum", "maximum", "multipleOf"], (int, float)),
    "type": (str, list),
}
_LEVEL_LENGTH = 3
_LONGEST_PATH = 1500
"""In rules. llguidance follows them by recursion, and overflowing its stack ends the process."""
_ANYTHING: Schema = {}
_NOTHING: Schema = {"enum": []}


def type_of(value: Any) -> str:
    return "integer" if isinstance(value, float) and value.is_integer() else _TYPES[type(value)]


def has_type(value: Any, types: frozenset[str]) -> bool:
    return type_of(value) in types or (type_of(value) == "integer" and "number" in types)


def look_up(root: Schema, reference: str) -> Any:
    """What a `$ref` points to within its own schema, or None."""
    base, *steps = unquote(reference).split("/")
    target: Any = root if base == "#" else None
    for step in steps:
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        key = step.replace("~1", "/").replace("~0", "~")
        target = target.get(key) if isinstance(target, dict) else None
    return target


class ToolSchema:
    """Each part is checked as it is read, and a malformed one raises `RequestError`."""

    def __init__(self, tool: Tool) -> None:
        self.tool = tool
        self.root: Schema = dict(tool.parameters) or {"type": "object", "properties": {}}
        # Any number of references may lead to one long enum or union.
        self._constants: dict[int, list[Any]] = {}
        self._value_types: dict[int, frozenset[str]] = {}
        self._branches: dict[int, list[Schema]] = {}

    @classmethod
    def checked_copy(cls, tool: Tool) -> "ToolSchema":
        """One that has been checked throughout, and can be edited."""
        schema = cls(tool)
        try:
            check_json({tool.name: schema.root})
        except ValueError as error:
            raise schema.refusal(f"are not valid JSON: {error}") from None
        schema.root = json.loads(json.dumps(schema.root))
        nodes = schema.nodes()
        for node in nodes:
            for keyword in node.keys() & _KINDS:
                schema.get(node, keyword)
        documents = [schema.root, *(target for node in nodes for target in schema.parts(node, "$ref"))]
        if sum(map(schema._path_length, {id(node): node for node in documents}.values())) > _LONGEST_PATH:
            raise schema.refusal("have too many properties or definitions to be enforced. Split the tool.")
        return schema

    def refusal(self, reason: str) -> RequestError:
        return RequestError(f"The parameters of the tool {self.tool.name!r} {reason}")

    def pass_over(self, keyword: str, fix: str = "Remove it") -> None:
        """For a keyword that a grammar cannot enforce."""
        if self.tool.is_strict:
            raise self.refusal(
                f"use {keyword!r} in a way that cannot be enforced for this model. "
                f"{fix}, or set 'strict' to false."
            )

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
        implied = "object" if "properties" in node else "array" if "items" in node else [*_TYPES.values()]
        declared = self.get(node, "type", implied)
        names = [declared] if isinstance(declared, str) else declared
        if not all(name in _TYPES.values() for name in names):
            raise self._bad_value(node, "type")
        return frozenset(names)

    def parts(self, node: Schema, combinator: str) -> list[Schema]:
        if combinator != "$ref":
            return [self.as_node(part) for part in self.get(node, combinator, [])]
        return [self._resolve(self.get(node, "$ref"))] if "$ref" in node else []

    def all_parts(self, node: Schema) -> list[Schema]:
        return [part for combinator in COMBINATORS for part in self.parts(node, combinator)]

    def constants(self, node: Schema) -> list[Any] | None:
        """Its only values, if it lists them."""
        if "const" not in node and "enum" not in node:
            return None
        if id(node) not in self._constants:
            types, listed = self.types(node), self.get(node, "enum", [node.get("const")])
            values = (value for value in listed if node.get("const", value) == value)
            self._constants[id(node)] = [value for value in values if has_type(value, types)]
        return self._constants[id(node)]

    def value_types(self, node: Schema) -> frozenset[str]:
        if (constants := self.constants(node)) is None:
            return self.types(node)
        if id(node) not in self._value_types:
            self._value_types[id(node)] = frozenset(map(type_of, constants))
        return self._value_types[id(node)]

    def deciding_combinator(self, node: Schema) -> str | None:
        """The keyword whose parts say what its values are, unless it says more of them itself."""
        combinator = next((keyword for keyword in COMBINATORS if keyword in node), None)
        if combinator is None or node.keys() & _SHAPING:
            return None
        parts = self.parts(node, combinator)
        if combinator == "allOf" and len(parts) != 1:
            return None
        only_narrow = any(part.keys().isdisjoint({"type", *_SHAPING, *COMBINATORS}) for part in parts)
        return None if "type" in node and only_narrow else combinator

    def branches(self, node: Schema) -> list[Schema]:
        """The plain schemas that a value may choose from, behind all references and unions."""
        if id(node) not in self._branches:
            self._branches[id(node)] = self._find_branches(node)
        return self._branches[id(node)]

    def argument_objects(self) -> list[Schema]:
        objects = [branch for branch in self.branches(self.root) if "object" in self.value_types(branch)]
        if not objects:
            raise self.refusal("allow no object, which arguments always are. Set their 'type' to 'object'.")
        return objects

    def is_closed(self, node: Schema) -> bool:
        """Whether it lists all of its keys. JSON Schema would allow more, but no tool expects them."""
        if "properties" not in node or node.keys() & _OPENING:
            return False
        return all(part.keys().isdisjoint({"properties", *COMBINATORS}) for part in self.all_parts(node))

    def member(self, node: Schema, key: str) -> Schema:
        properties = self.get(node, "properties", {})
        return self.as_node(properties[key]) if key in properties else self.other_members(node)

    def other_members(self, node: Schema) -> Schema:
        return self.as_node("patternProperties" in node or node.get("additionalProperties", True))

    def items(self, node: Schema) -> tuple[list[Schema], Schema]:
        """The schemas of an array's first items, and of the rest."""
        first, rest = self.get(node, "prefixItems", []), node.get("items", True)
        if isinstance(rest, list):  # Drafts before 2020.
            first, rest = rest, node.get("additionalItems", True)
        return [self.as_node(item) for item in first], self.as_node(rest)

    def walk(self, starts: Iterable[Schema], step: Callable[[Schema], list[Schema]]) -> list[Schema]:
        """These, and all that can be reached from them, once each."""
        found: dict[int, Schema] = {}
        pending = list(starts)
        while pending:
            if id(node := pending.pop()) not in found:
                found[id(node)] = node
                pending += step(node)
        return list(found.values())

    def nodes(self) -> list[Schema]:
        return self.walk([self.root], self._children)

    def _find_branches(self, node: Schema) -> list[Schema]:
        found, level, seen = [], [node], {id(node)}
        for _ in range(MAX_DEPTH):
            parts: dict[int, Schema] = {}
            for member in level:
                if combinator := self.deciding_combinator(member):
                    parts |= {id(part): part for part in self.parts(member, combinator)}
                elif self.value_types(member):
                    found.append(member)
            if not (level := [part for key, part in parts.items() if key not in seen]):
                return found
            seen.update(parts)
        raise self.refusal(f"chain more than {MAX_DEPTH} references and unions. Flatten them.")

    def _children(self, node: Schema) -> list[Schema]:
        members = [
            *self.get(node, "properties", {}).values(),
            *self.get(node, "patternProperties", {}).values(),
            node.get("additionalProperties", True),
        ]
        first, rest = self.items(node)
        return [*map(self.as_node, members), *first, rest, *self.all_parts(node)]

    def _path_length(self, node: Schema) -> int:
        """A bound on the rules that lead from this to a reference or a leaf."""
        if node.keys().isdisjoint(_NESTING):
            return 0
        inner = self._children({keyword: node[keyword] for keyword in node.keys() - {"$ref"}})
        keys = {*self.get(node, "properties", {}), *self.required(node)}
        return (
            _LEVEL_LENGTH
            + len(keys)
            + len(self.items(node)[0])
            + max(map(self._path_length, inner), default=0)
        )

    def _resolve(self, reference: str) -> Schema:
        if (target := look_up(self.root, reference)) is None:
            raise self.refusal(f"have a '$ref' to {reference!r}, which is not in them. Define it in '$defs'.")
        return self.as_node(target)

    def _bad_value(self, node: Schema, keyword: str) -> RequestError:
        return self.refusal(f"have {node[keyword]!r:.40} for {keyword!r}, which JSON Schema does not allow.")
