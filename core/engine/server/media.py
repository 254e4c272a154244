"""A note in place of a tool's result that is not text.

A model's own action, such as reading a file, would otherwise end its conversation for good.
"""

from typing import Any

LEFT_OUT = "[The {kind} here has been left out, because this model takes text only.]"
_CHAT_KINDS = {"image_url": "image", "file": "file", "input_audio": "audio"}


def leave_out_media(message: dict[str, Any]) -> dict[str, Any]:
    """For a message as chat completions take it."""
    if message.get("role") != "tool" or not isinstance(parts := message.get("content"), list):
        return message
    return message | {"content": list(map(_as_note, parts))}


def _as_note(part: object) -> object:
    match part:
        case {"type": str(kind)} if kind in _CHAT_KINDS:
            return LEFT_OUT.format(kind=_CHAT_KINDS[kind])
    return part
