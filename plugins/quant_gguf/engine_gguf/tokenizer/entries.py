"""The tokenizer's entries in a file's metadata, with their types checked."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from engine.plugin import CheckpointError, UnsupportedError

T = TypeVar("T")

PREFIX = "tokenizer.ggml."
_TEMPLATE = "tokenizer.chat_template"
# A template's name becomes a file's name when the tokenizer is saved.
_NAMED_TEMPLATE = re.compile(re.escape(_TEMPLATE) + r"\.([\w-]{1,64})")
_WAY_OUT = "Name another tokenizer with tokenizer=, or pass skip_tokenizer_init=True and use token ids."


def quote(value: object) -> str:
    """A value from the file, made safe and short enough for a message."""
    return f"{value[:60] if isinstance(value, str | list) else value!r:.60}"


@dataclass(frozen=True)
class Entries:
    metadata: Mapping[str, Any]
    name: str
    lenient: bool = False
    """Whether a malformed entry counts as absent."""

    def value(self, key: str, kind: type[T], prefix: str = PREFIX) -> T | None:
        value = self.metadata.get(prefix + key)
        if value is None or type(value) is kind:
            return value
        self.reject(f"{prefix}{key} should be of type {kind.__name__}, not {quote(value)}")
        return None

    def flag(self, key: str, default: bool) -> bool:
        value = self.value(key, bool)
        return default if value is None else value

    def array(self, key: str, *kinds: type, length: int | None = None) -> list[Any] | None:
        """Values past the `length` are dropped, as llama.cpp drops them."""
        if (values := self.value(key, list)) is None:
            return None
        if not set(map(type, values)).issubset(kinds):
            odd = next(value for value in values if type(value) not in kinds)
            self.reject(f"{PREFIX}{key} should hold values of type {kinds[0].__name__}, not {quote(odd)}")
        elif length and len(values) < length:
            self.reject(f"{PREFIX}{key} has {len(values)} values for {length} tokens")
        else:
            return values[:length]
        return None

    def chat_templates(self) -> str | dict[str, str] | None:
        """In transformers' form: one template, or all by name."""
        default = self.value(_TEMPLATE, str, prefix="") or None
        named = {
            match[1]: template
            for match in map(_NAMED_TEMPLATE.fullmatch, self.metadata)
            if match and (template := self.value(match[0], str, prefix=""))
        }
        if not named:
            return default
        return {**named, "default": default} if default else named

    def reject(self, cause: str) -> None:
        if not self.lenient:
            raise self.malformed(cause)

    def malformed(self, cause: str) -> CheckpointError:
        return CheckpointError(f"The tokenizer in {self.name} is malformed: {cause}. {_WAY_OUT}")

    def unsupported(self, what: str) -> UnsupportedError:
        return UnsupportedError(f"{self.name} has {what}. {_WAY_OUT}")
