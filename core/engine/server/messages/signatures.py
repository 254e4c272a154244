"""Thinking that a client does not want to see travels in its block's signature, and so comes back."""

import base64

_MARK = "thought:"


def write_signature(thought: str) -> str:
    return _MARK + base64.b64encode(thought.encode()).decode()


def read_signature(signature: object) -> str:
    """That of another server holds nothing that this model thought."""
    if not (isinstance(signature, str) and signature.startswith(_MARK)):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_MARK)).decode()
    except ValueError:
        return ""
