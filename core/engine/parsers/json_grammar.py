"""Grammars for JSON, which llguidance makes from a schema by itself."""

import json
from collections.abc import Sequence

from engine.parsers.lark import either, find_fault, quote
from engine.parsers.schemas import COMBINATORS, Schema, ToolSchema
from engine.plugin.parsers import Tool

# As the templates' `tojson` writes it. With no free whitespace, a model cannot get lost in any.
_LAYOUT = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}


def write_json(node: Schema, is_lenient: bool = False) -> str:
    options = _LAYOUT | {"lenient": is_lenient, "coerce_one_of": is_lenient}
    return f"%json {json.dumps(node | {'x-guidance': options})}"


def find_inexact(constant: object) -> int | None:
    """llguidance keeps numbers as floats, and would enforce a large integer's neighbour."""
    values = [constant]
    while values:
        if isinstance(value := values.pop(), list | dict):
            values += value.values() if isinstance(value, dict) else value
        elif isinstance(value, int) and abs(value) > 2**53:
            return value
    return None


def write_arguments(tool: Tool) -> str:
    """Each `%json` is a document of its own, so references within it stay as they are."""
    schema = ToolSchema.checked_copy(tool)
    if any("$ref" in node and not schema.branches(node) for node in schema.nodes()):
        raise schema.refusal("have a '$ref' that leads to no value. Point it at a schema that allows one.")
    _demand_object(schema)
    _close_objects(schema)
    _drop_unsupported_patterns(schema)
    _drop_inexact_constants(schema)
    arguments = write_json(schema.root, is_lenient=not tool.is_strict)
    if fault := find_fault(arguments):
        fix = "Change that, or set 'strict' to false." if tool.is_strict else "Change that."
        raise schema.refusal(f"cannot be enforced: {fault}. {fix}")
    return arguments


def write_open_call(tools: Sequence[Tool], key: str) -> str:
    """A call as an object with its arguments under this key, all but the last brace."""
    return either(_write_open_call(tool, key) for tool in tools)


def _write_open_call(tool: Tool, key: str) -> str:
    name = json.dumps(tool.name, ensure_ascii=False)
    head = f'{{"name": {name}, "{key}": '
    return f"{quote(head)} {write_arguments(tool)}"


def _demand_object(schema: ToolSchema) -> None:
    """Only where that is needed, as llguidance refuses a recursive `$ref` that has a keyword beside it."""
    objects = [branch for branch in schema.argument_objects() if branch.get("type") == "object"]
    if objects != schema.branches(schema.root):
        schema.root["type"] = "object"


def _close_objects(schema: ToolSchema) -> None:
    nodes = schema.nodes()
    # A schema that is one of several for the same value does not list all of that value's keys.
    joined = schema.walk((node for node in nodes if _joins_schemas(schema, node)), schema.all_parts)
    partial = {id(part) for node in joined for part in schema.all_parts(node)}
    for node in nodes:
        if schema.is_closed(node) and id(node) not in partial:
            required = [key for part in [node, *schema.all_parts(node)] for key in schema.required(part)]
            node["properties"] |= {key: True for key in required if key not in node["properties"]}
            node["additionalProperties"] = False


def _joins_schemas(schema: ToolSchema, node: Schema) -> bool:
    sources = node.keys() & {"properties", "required", *COMBINATORS}
    # Closing the parts of a `oneOf` would also hide from llguidance that they overlap.
    return len(sources) > 1 or len(node.get("allOf", [])) > 1 or ("oneOf" in node and schema.tool.is_strict)


def _drop_unsupported_patterns(schema: ToolSchema) -> None:
    """Even a lenient llguidance refuses lookarounds, which zod writes for every email address."""
    for node in schema.nodes():
        if "pattern" in node and find_fault(write_json({"type": "string", "pattern": node["pattern"]})):
            schema.pass_over("pattern")
            del node["pattern"]


def _drop_inexact_constants(schema: ToolSchema) -> None:
    for node in schema.nodes():
        for keyword in ("const", "enum"):
            if find_inexact(node.get(keyword)):
                schema.pass_over(keyword, "Make its integers beyond 2**53 strings")
                del node[keyword]
