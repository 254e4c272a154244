"""Tells a reply's thinking from its answer, however the text is cut into pieces."""

import re
from collections.abc import Collection, Sequence
from functools import cache
from typing import Literal

from transformers import PreTrainedTokenizerBase

from engine.api.prompts import ThinkingStage
from engine.errors import OptionError, abridge
from engine.plugin import ReasoningParser
from engine.plugin.parsers import template_text

CUE_CHARACTERS = 100
"""How much of a prompt's end tells whether it has opened the thinking."""


def choose_parser(
    name: str, parsers: Sequence[ReasoningParser], tokenizer: PreTrainedTokenizerBase | None
) -> ReasoningParser | None:
    if name == "auto":
        template = template_text(tokenizer) if tokenizer else ""
        return next((parser for parser in parsers if parser.closer in template), None)
    named = next((parser for parser in parsers if parser.name.lower() == name), None)
    if not named and name != "none":
        known = abridge(["auto", "none", *(parser.name for parser in parsers)], limit=20)
        raise OptionError(f"There is no reasoning_parser {name!r}. Choose one of {known}.")
    return named


def is_opened(parser: ReasoningParser, prompt: str) -> bool:
    return prompt[-CUE_CHARACTERS:].rstrip().endswith(parser.opener)


def find_stage(parser: ReasoningParser, prompt: str, begun: str) -> ThinkingStage | None:
    """Only the template's cue and what is `begun` of the reply count: anyone may write a marker earlier."""
    if is_opened(parser, prompt) or begun.rfind(parser.opener) > begun.rfind(parser.closer):
        return "open"
    return None if begun.strip() or prompt[-CUE_CHARACTERS:].rstrip().endswith(parser.closer) else "possible"


class ReasoningSplitter:
    """For one completion. Thinking counts only at its start, or where the prompt has opened it."""

    def __init__(self, parser: ReasoningParser, is_thinking: bool, hidden: Collection[str] = ()) -> None:
        """The `hidden` tokens are in the text only as parts of markers, and are dropped anywhere else."""
        self._parser, self._hidden = parser, hidden
        self._markers = _find_markers(frozenset({parser.opener, parser.closer, *hidden}), parser.call_opener)
        self.part: Literal["start", "reasoning", "answer"] = "reasoning" if is_thinking else "start"
        self.has_thought = self._follows_marker = is_thinking
        # The prompt's last line has ended, and a call may begin on the next.
        self._unsettled, self._leading_space = "\n" * is_thinking, ""

    def feed(self, text: str, is_last: bool) -> tuple[str, str]:
        """What is new of the reasoning, and of the answer."""
        parser, text = self._parser, self._unsettled + text
        end = len(text) if is_last else self._markers.settled_length(text)
        self._unsettled, parts = text[end:], {"start": self._leading_space, "reasoning": "", "answer": ""}
        for piece in self._markers.pattern.split(text[:end]):
            if (self.part, piece) == ("start", parser.opener):
                self.part, parts["start"] = "reasoning", ""
                self.has_thought = self._follows_marker = True
            elif (self.part, piece) == ("reasoning", parser.closer):
                self.part, self._follows_marker = "answer", True
            elif piece not in self._hidden:
                if piece == parser.call_opener or (self.part == "start" and piece.strip()):
                    self._follows_marker |= self.part == "reasoning"
                    self.part = "answer"
                piece = piece.lstrip("\n") if self._follows_marker else piece
                self._follows_marker &= not piece
                parts[self.part] += piece
        self._leading_space = parts["start"]
        if is_last or self.part == "answer":
            parts["answer"], self._leading_space = self._leading_space + parts["answer"], ""
        return parts["reasoning"], parts["answer"]


class _Markers:
    def __init__(self, markers: Collection[str]) -> None:
        self.pattern = re.compile(f"({'|'.join(map(re.escape, sorted(markers, key=len, reverse=True)))})")
        beginnings = {marker[:end] for marker in markers for end in range(1, len(marker))}
        self._unfinished = re.compile(rf"({'|'.join(map(re.escape, beginnings))}|)\Z")
        self._longest = max(map(len, markers))

    def settled_length(self, text: str) -> int:
        """Up to where no marker can be under way."""
        match = self._unfinished.search(text, max(len(text) - self._longest, 0))
        assert match
        return match.start()


@cache
def _find_markers(markers: frozenset[str], call_opener: str | None) -> _Markers:
    return _Markers(markers | {call_opener} if call_opener else markers)
