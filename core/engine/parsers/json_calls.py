"""Reads JSON as models write it, and calls that are JSON objects."""

import json
from typing import Any

from engine.plugin.parsers import ToolCall

# Models write newlines and tabs in strings as they are.
_DECODER = json.JSONDecoder(strict=False)
_SPACE = " \t\r\n"


def read_json_at(text: str, start: int) -> tuple[Any, int]:
    """The value that begins there, and where it ends."""
    try:
        return _DECODER.raw_decode(text, start)
    except RecursionError:
        raise ValueError("The JSON is nested too deeply.") from None


def split_json(text: str) -> tuple[Any, str]:
    """The value that a text begins with, and the rest of it."""
    value, end = read_json_at(text := text.lstrip(_SPACE), 0)
    return value, text[end:]


def read_json(text: str) -> Any:
    value, rest = split_json(text)
    if rest.strip(_SPACE):
        raise ValueError("Text follows the JSON.")
    return value


def make_call(name: Any, arguments: Any) -> ToolCall:
    """Models that have seen OpenAI's API may write the arguments as JSON in a string."""
    return ToolCall(name, read_json(arguments) if isinstance(arguments, str) else arguments)


def call_from_object(call: Any) -> ToolCall:
    if not isinstance(call, dict):
        raise ValueError("A call must be an object.")
    key = "parameters" if "parameters" in call else "arguments"
    # Any other key is likely a misplaced argument, without which the call would do something else.
    if call.keys() - {"name", key, "id", "type"}:
        raise ValueError("The call has unknown keys.")
    return make_call(call.get("name"), call.get(key, {}))
