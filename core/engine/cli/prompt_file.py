"""Reads a file of prompts: text with one on each line, JSON Lines, or a JSON array."""

import codecs
import io
import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from engine.api.prompts import PROMPT_KEYS
from engine.api.sampling_params import SamplingParams
from engine.errors import OptionError, suggest

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_SAMPLING_KEYS = SamplingParams.model_fields.keys() - {"output_kind"}
_KNOWN_KEYS = {*PROMPT_KEYS, "messages", *_SAMPLING_KEYS}


@dataclass
class Entry:
    """One prompt, or what is wrong with its line."""

    line: int
    prompt: dict[str, Any] = field(default_factory=dict)
    messages: Any = None
    sampling: dict[str, Any] = field(default_factory=dict)
    extra: dict[str, Any] = field(default_factory=dict)
    """Other keys, such as an id, which are copied to the result."""
    error: str | None = None


def read_entries(name: str) -> list[Entry]:
    """From a file, or with "-" from standard input. Blank lines are skipped."""
    try:
        data = sys.stdin.buffer.read() if name == "-" else Path(name).expanduser().read_bytes()
    except OSError as error:
        raise OptionError(
            f"The prompts file {name} cannot be read: {error.strerror}. Check the path."
        ) from None
    entries = list(parse_entries(data, Path(name).suffix.lower()))
    if not entries:
        raise OptionError(f"The prompts file {name} holds no prompts. Put one on each line.")
    return entries


def parse_entries(data: bytes, suffix: str) -> Iterator[Entry]:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16", "replace")
    else:
        # Bad bytes become surrogates, which fail their own line at admission and no other.
        text = data.decode("utf-8-sig", "surrogateescape")
    # Unlike splitlines, this leaves Unicode's line separators inside a prompt alone.
    numbered = enumerate(io.StringIO(text, newline=None), start=1)
    lines = [(number, line.removesuffix("\n").lstrip("\ufeff")) for number, line in numbered]
    lines = [(number, line) for number, line in lines if line.strip()]

    if suffix in _JSON_SUFFIXES and isinstance(whole := _try_json(text), list | dict):
        items = whole if isinstance(whole, list) else [whole]
        yield from (_from_json(number, item) for number, item in enumerate(items, start=1))
    elif suffix in _JSON_SUFFIXES or (
        suffix != ".txt" and lines and isinstance(_try_json(lines[0][1]), dict)
    ):
        yield from (_from_json(number, _try_json(line)) for number, line in lines)
    else:
        yield from (Entry(number, {"prompt": line}) for number, line in lines)


def _try_json(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        return error


def _from_json(number: int, item: object) -> Entry:
    if isinstance(item, Exception):
        return Entry(number, error=f"The line is not valid JSON: {item}.")
    if isinstance(item, str):
        return Entry(number, {"prompt": item})
    if not isinstance(item, dict):
        return Entry(number, error="The line should be a JSON object, or a string.")
    entry = Entry(number)
    for key, value in item.items():
        name = key.strip().lower()
        if name not in _KNOWN_KEYS:
            entry.extra[key] = value
            if hint := suggest(name, _KNOWN_KEYS, closeness=0.87):
                entry.error = f"Unknown key {key!r}.{hint}"
        elif value is None and name != "max_tokens":
            continue
        elif name in PROMPT_KEYS:
            entry.prompt[name] = value
        elif name == "messages":
            entry.messages = value
        else:
            entry.sampling[name] = value
    if bool(entry.prompt.keys() - {"cache_salt"}) == (entry.messages is not None):
        entry.error = entry.error or "The line needs either 'prompt', 'prompt_token_ids' or 'messages'."
    return entry
