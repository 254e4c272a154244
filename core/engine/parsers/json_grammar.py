"""Grammars for the forms whose arguments are JSON."""

import json
from collections.abc import Sequence

from engine.parsers.lark import find_fault, quote
from engine.parsers.schemas import ToolSchema
from engine.plugin.parsers import Tool


def write_arguments(tool: Tool) -> str:
    schema = ToolSchema.checked_copy(tool)
    options = {
        "item_separator": ", ",
        "key_separator": ": ",
        "whitespace_flexible": False,
        "lenient": not tool.is_strict,
        "coerce_one_of": not tool.is_strict,
    }
    arguments = f"%json {json.dumps(schema.root | {'type': 'object', 'x-guidance': options})}"
    if fault := find_fault(f"start: {arguments}"):
        raise schema.refusal(f"cannot be enforced: {fault}")
    return arguments


def write_named_arguments(tools: Sequence[Tool], key: str) -> str:
    """A call's object, up to the end of its arguments."""
    heads = (f'{{"name": {json.dumps(tool.name, ensure_ascii=False)}, "{key}": ' for tool in tools)
    return " | ".join(
        f"{quote(head)} {write_arguments(tool)}" for head, tool in zip(heads, tools, strict=True)
    )
