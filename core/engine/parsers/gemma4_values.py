"""Gemma 4's notation: JSON with bare keys, and with strings that stand unescaped between two markers."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from engine.parsers.json_calls import read_json_at
from engine.parsers.lark import ANY_TEXT, Rules, either, excluding, quote
from engine.parsers.raw_strings import write_raw_string
from engine.parsers.schemas import Schema
from engine.parsers.value_grammar import ValueGrammar
from engine.plugin.parsers import MAX_DEPTH, Tool

QUOTE = '<|"|>'

_KEY_WORD = r'[^\s\x1c-\x1f:,{}<"]+'
_BARE_KEY = re.compile(f"{_KEY_WORD}(?: +{_KEY_WORD})*")
_SCALAR = re.compile(r"[\w.+-]+")
_SPACE = re.compile(r"\s*")


def read_arguments(text: str) -> dict[str, Any]:
    reader = _Reader(text)
    reader.expect("{")
    arguments = reader.members(depth=1)
    if text[reader.at :].strip():
        raise ValueError("Text follows the arguments.")
    return arguments


class _Reader:
    def __init__(self, text: str) -> None:
        self.text, self.at = text, 0

    def expect(self, mark: str) -> None:
        if not self._skips(mark):
            raise ValueError(f"{mark!r} is missing.")

    def members(self, depth: int) -> dict[str, Any]:
        members = {}
        for _ in self._until("}"):
            if (key := self._string()) is None:
                key = self._take(_BARE_KEY)
            self.expect(":")
            members[key] = self._value(depth)
        return members

    def _value(self, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise ValueError("The arguments are nested too deeply.")
        if self._skips("{"):
            return self.members(depth + 1)
        if self._skips("["):
            return [self._value(depth + 1) for _ in self._until("]")]
        if (string := self._string()) is not None:
            return string
        return None if (word := self._take(_SCALAR)) == "None" else json.loads(word)

    def _string(self) -> str | None:
        if self._skips(QUOTE):
            start, end = self.at, self.text.index(QUOTE, self.at)
            self.at = end + len(QUOTE)
            return self.text[start:end]
        if self.text.startswith('"', self.at):  # The models fall back into JSON now and then.
            string, self.at = read_json_at(self.text, self.at)
            return str(string)
        return None

    def _until(self, bracket: str) -> Iterator[None]:
        """Stops before each item, for the caller to read it."""
        if not self._skips(bracket):
            yield
            while not self._skips(bracket):
                self.expect(",")
                yield

    def _skips(self, mark: str) -> bool:
        self._take(_SPACE)
        if is_there := self.text.startswith(mark, self.at):
            self.at += len(mark)
        return is_there

    def _take(self, pattern: re.Pattern[str]) -> str:
        if not (found := pattern.match(self.text, self.at)):
            raise ValueError("A key or a value is missing.")
        self.at = found.end()
        return found[0]


class GemmaValues(ValueGrammar):
    comma = '","'
    null = '("null" | "None")'  # The template writes Python's.

    def __init__(self, tool: Tool, rules: Rules, special_ids: Mapping[str, int]) -> None:
        super().__init__(tool, rules)
        self._quote_id = special_ids.get(QUOTE)

    def arguments(self) -> str:
        return either(self.typed(node, "object") for node in self.schema.argument_objects())

    def string(self, node: Schema) -> str:
        # Ordinary tokens can spell the marker too, and a parser sees no difference.
        with_quote = f"{ANY_TEXT} {quote(QUOTE)} {ANY_TEXT}"
        return self._quoted(write_raw_string(self.schema, node, QUOTE, with_quote))

    def exact_strings(self, texts: list[str]) -> str:
        if any(QUOTE in text for text in texts):
            raise self.schema.refusal(f"have {QUOTE} in a string, which this model cannot write. Remove it.")
        return self._quoted(either(map(quote, texts)))

    def key(self, key: str) -> str:
        return f'{quote(key) if _BARE_KEY.fullmatch(key) else self.exact_strings([key])} ":"'

    def other_key(self, known: list[str]) -> str:
        return f'{self.rules.lexeme(excluding(f"/{_BARE_KEY.pattern}/", map(quote, known)))} ":"'

    def order(self, keys: Iterable[str]) -> list[str]:
        """As the template's `dictsort`."""
        return sorted(keys, key=str.lower)

    def _quoted(self, text: str) -> str:
        if self._quote_id is None:
            return self.rules.lexeme(f"{quote(QUOTE)} {text} {quote(QUOTE)}")
        return f"<[{self._quote_id}]> {self.rules.lexeme(text)} <[{self._quote_id}]>"
