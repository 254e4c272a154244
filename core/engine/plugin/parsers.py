"""How a family of models writes its thinking and its calls of tools."""

from __future__ import annotations

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

MAX_DEPTH = 100
"""Of arrays and objects in one another. Far deeper ones overflow the stack of whoever reads them."""


@dataclass(frozen=True)
class ReasoningParser:
    """Thinking that stands between two markers, at a reply's start. It suits a template with its closer."""

    name: str
    opener: str
    closer: str
    call_opener: str | None = None
    """Ends the thinking too, and stays in the answer: models forget the closer before a call."""


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Mapping[str, Any]
    """The JSON schema of its arguments, as the client sent it."""
    is_strict: bool = False
    """A grammar must enforce all of the schema or refuse it, rather than pass over what it cannot."""


@dataclass(frozen=True)
class ToolCall:
    """Making one that no client could be sent raises `ValueError`, so parsers need not check."""

    name: str
    arguments: dict[str, Any]

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not isinstance(self.arguments, dict):
            raise ValueError("A call needs a string for its name and an object for its arguments.")
        check_json(self.arguments)


class ToolParser(ABC):
    """Reads whole calls. The engine finds them in a stream, and gives back as text what this turns down.

    An instance serves all requests, on several threads.
    """

    names: ClassVar[tuple[str, ...]]
    """For --tool-call-parser."""
    openers: tuple[str, ...]
    """Each begins a call, wherever it stands."""
    first_openers: tuple[str, ...] = ()
    """These begin one only at the start of the answer."""
    closer: str | None = None
    """Without one, calls run to the next opener or to the end of the reply."""
    inner_markers: tuple[str, ...] = ()
    """Any other tokens that `parse` must see, even if they are special."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.special_ids = find_special_tokens(tokenizer)

    @classmethod
    @abstractmethod
    def suits(cls, tokenizer: PreTrainedTokenizerBase) -> bool:
        """Whether its chat template teaches this form."""

    @abstractmethod
    def parse(self, text: str, tools: Mapping[str, Tool]) -> Sequence[ToolCall | str]:
        """The calls in a text that runs from an opener to a closer, or else to the end of the reply.

        A form without a closer may give what follows its calls as a string, which is text of the answer.
        A `ValueError` says that it is malformed, or that this closer stands inside a value.
        """

    def write_grammar(self, tools: Sequence[Tool], is_parallel: bool) -> str | None:
        """One call of any of these tools, or one or more, in llguidance's Lark. `parse` must take them all.

        Without a grammar, a request that forces a call is refused.
        """
        return None

    def spell_id(self, call_id: str) -> str:
        """A call's id in the form that the template demands. One that has that form stays as it is."""
        return call_id

    def literal(self, text: str) -> str:
        """Lark for exactly this text, in which special tokens stand for themselves."""
        present = sorted((token for token in self.special_ids if token in text), key=len, reverse=True)
        pieces = re.split(f"({'|'.join(map(re.escape, present))})", text) if present else [text]
        return " ".join(
            f"<[{self.special_ids[piece]}]>" if piece in present else json.dumps(piece, ensure_ascii=False)
            for piece in pieces
            if piece
        )


def check_json(value: dict[str, Any]) -> None:
    """Raises `ValueError` for NaN, infinities, lone surrogates and nesting beyond `MAX_DEPTH`."""
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        groups = (part.values() if isinstance(part, dict) else part for part in level)
        level = [part for group in groups for part in group if isinstance(part, dict | list)]
        if not level:
            json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
            return
    raise ValueError(f"It is nested more than {MAX_DEPTH} levels deep.")


def find_special_tokens(tokenizer: PreTrainedTokenizerBase) -> dict[str, int]:
    """The ids of the tokens that `skip_special_tokens` leaves out, by their text."""
    added = {token.content: id_ for id_, token in tokenizer.added_tokens_decoder.items() if token.special}
    return added | dict(zip(tokenizer.all_special_tokens, tokenizer.all_special_ids, strict=True))


def template_text(tokenizer: PreTrainedTokenizerBase) -> str:
    """All of its chat templates, for a parser to look for its markers in."""
    templates = tokenizer.chat_template or ""
    return "\n".join(templates.values()) if isinstance(templates, Mapping) else str(templates)
