"""Reads a file of prompts: text with one on each line, JSON Lines, or a JSON array."""

import codecs
import io
import json
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from engine.api.grammar.params import OLDER_SPELLINGS
from engine.api.prompts import PROMPT_KEYS
from engine.api.sampling_params import REFUSED_PARAMETERS, SamplingParams
from engine.errors import OptionError, suggest
from engine.plugin.options import user_path

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet")
_STARTS_LIKE_JSON = re.compile(r'\s*(\{\s*"|\[\s*["{])')
_CHAT_KEYS = {"messages", "tools", "chat_template_kwargs", "add_generation_prompt", "continue_final_message"}
_SAMPLING_KEYS = {*SamplingParams.model_fields, *REFUSED_PARAMETERS} - {"output_kind"}
_KNOWN_KEYS = {*PROMPT_KEYS, *_CHAT_KEYS, *_SAMPLING_KEYS}
_OTHER_SPELLINGS = {"max_new_tokens": "max_tokens", "max_completion_tokens": "max_tokens"}
# Keys of our other fronts. Copied to the result as the user's own, they would seem to have been obeyed.
_REFUSED_KEYS = {
    "lora_request": "Give --lora, which serves all lines",
    **dict.fromkeys(("response_format", *OLDER_SPELLINGS), "Give its constraint as structured_outputs"),
}
# Near enough to a known key to be a slip of the fingers, rather than a column of the user's own.
_SLIP_CLOSENESS = 0.9


@dataclass
class Entry:
    """One prompt, or what is wrong with its line."""

    line: int
    prompt: dict[str, Any] = field(default_factory=dict)
    chat: dict[str, Any] = field(default_factory=dict)
    sampling: dict[str, Any] = field(default_factory=dict)
    extra: dict[str, Any] = field(default_factory=dict)
    """Other keys, such as an id, which are copied to the result."""
    plugin_arguments: dict[str, Any] = field(default_factory=dict)
    error: str | None = None

    @property
    def candidates(self) -> dict[str, Any]:
        """Those of the other keys that a plugin might read."""
        named = {key.strip().lower(): value for key, value in self.extra.items() if value is not None}
        return {name: value for name, value in named.items() if name not in _REFUSED_KEYS}


def read_entries(name: str) -> list[Entry]:
    """From a file, or with "-" from standard input. Blank lines are skipped."""
    try:
        data = sys.stdin.buffer.read() if name == "-" else user_path(name).read_bytes()
    except OSError as error:
        raise OptionError(
            f"The prompts file {name} cannot be read: {error.strerror}. Check the path."
        ) from None
    if not (entries := parse_entries(data, Path(name).suffix.lower())):
        raise OptionError(f"The prompts file {name} holds no prompts. Put one on each line.")
    return entries


def parse_entries(data: bytes, suffix: str) -> list[Entry]:
    if suffix in _TABLE_SUFFIXES:
        raise OptionError(
            f"A {suffix} table is not a prompts file. Save its prompts as .txt or as JSON Lines."
        )
    text = _decode(data)
    # Unlike splitlines, this leaves Unicode's line separators inside a prompt alone.
    numbered = enumerate(io.StringIO(text, newline=None), start=1)
    lines = [(number, line.removesuffix("\n").lstrip("\ufeff")) for number, line in numbered]
    lines = [(number, line) for number, line in lines if line.strip()]
    if suffix == ".txt" or not lines or not (suffix in _JSON_SUFFIXES or _STARTS_LIKE_JSON.match(text)):
        return [Entry(number, {"prompt": line}) for number, line in lines]

    if isinstance(whole := _try_json(text), list | dict):
        items = whole if isinstance(whole, list) else [whole]
        return [_from_json(number, item) for number, item in enumerate(items, start=1)]
    first_line = lines[0][1].strip()
    if first_line.startswith(("[", "{")) and first_line.endswith(("[", "{", ",")) and first_line[-2:] != "},":
        raise OptionError(
            f"The prompts file is not valid JSON: {whole}. Mend it, or name it .txt if it is text."
        )
    return [_from_json(number, _try_json(line)) for number, line in lines]


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace")
    if b"\0" in data[:2]:
        return data.decode("utf-16-le" if data[0] else "utf-16-be", "replace")
    # Bad bytes become surrogates, which fail their own line at admission and no other.
    return data.decode("utf-8-sig", "surrogateescape")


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
        name = _OTHER_SPELLINGS.get(key.strip().lower(), key.strip().lower())
        if name == "sampling_params" and isinstance(value, dict):
            entry.sampling |= value
        elif name in _REFUSED_KEYS and value:  # as in the server, an empty one is absent
            entry.error = f"A line cannot have {key!r}. {_REFUSED_KEYS[name]}."
        elif name not in _KNOWN_KEYS:
            entry.extra[key] = value
            if hint := suggest(name, _KNOWN_KEYS, _SLIP_CLOSENESS):
                entry.error = f"Unknown key {key!r}.{hint}"
        elif value is not None or name == "max_tokens":
            part = (
                entry.prompt if name in PROMPT_KEYS else entry.chat if name in _CHAT_KEYS else entry.sampling
            )
            part[name] = value
    if bool(entry.prompt.keys() & {"prompt", "prompt_token_ids"}) == ("messages" in entry.chat):
        entry.error = entry.error or "The line needs either 'prompt', 'prompt_token_ids' or 'messages'."
    return entry
