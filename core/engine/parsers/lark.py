"""The writing of llguidance's Lark, whatever the form."""

import json
import re
from collections.abc import Callable, Hashable, Iterable

from engine.errors import RequestError

ANY_TEXT = "/(?s:.*)/"


class Rules:
    """A grammar under way. Nothing is written twice, so it grows no faster than its schemas."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._names: dict[Hashable, str] = {}
        self._unwritten: list[tuple[str, Callable[[], str]]] = []

    def rule(self, body: str) -> str:
        return self._define("rule_", body)

    def lexeme(self, body: str) -> str:
        """Only these take `&` and `~`. The lexer reads on for as long as any fits, and never goes back."""
        return self._define("LEXEME_", body)

    def deferred(self, key: Hashable, write: Callable[[], str]) -> str:
        """A rule that is named now and written later, and so may refer to itself."""
        if key not in self._names:
            self._names[key] = f"rule_{len(self._names)}"
            self._unwritten.append((self._names[key], write))
        return self._names[key]

    def finish(self, start: str) -> str:
        while self._unwritten:
            name, write = self._unwritten.pop()
            self._lines.append(f"{name}: {write()}")
        return "\n".join([f"start: {start}", *self._lines])

    def _define(self, prefix: str, body: str) -> str:
        if (key := (prefix, body)) not in self._names:
            self._names[key] = f"{prefix}{len(self._names)}"
            self._lines.append(f"{self._names[key]}: {body}")
        return self._names[key]


def quote(text: str) -> str:
    """Exactly this text in ordinary tokens, even if it spells a special one."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def quote_name(name: str, readable: re.Pattern[str]) -> str:
    """For forms that write a tool's name or a key bare, with no way to escape what would end it."""
    if not readable.fullmatch(name):
        raise RequestError(f"This model's tool calls cannot spell the name {name!r}. Choose a plainer one.")
    return quote(name)


def either(alternatives: Iterable[str]) -> str:
    return f"({' | '.join(alternatives)})"


def excluding(lexeme: str, others: Iterable[str]) -> str:
    return f"({lexeme} & ~{either(others)})" if (others := list(others)) else lexeme


def find_fault(body: str) -> str:
    """Why llguidance refuses a rule with this body, or nothing."""
    from llguidance import LLMatcher

    is_refused, messages = LLMatcher.validate_grammar_with_warnings(f"start: {body}")
    return re.sub(r"^at \d+\(\d+\): ", "", messages[0].splitlines()[0]) if is_refused else ""
