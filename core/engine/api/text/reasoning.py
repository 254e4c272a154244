"""Tells a reply's thinking from its answer, however the text is cut into pieces."""

from collections.abc import Collection, Sequence
from typing import Literal

from transformers import PreTrainedTokenizerBase

from engine.api.prompts import ThinkingStage
from engine.errors import OptionError, abridge
from engine.parsers.markers import MarkerSplitter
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
        markers = parser.opener, parser.closer, parser.call_opener, *hidden
        # The prompt's last line has ended, and a call may begin on the next.
        self._markers = MarkerSplitter(markers, begun="\n" * is_thinking)
        self.part: Literal["start", "reasoning", "answer"] = "reasoning" if is_thinking else "start"
        self.has_thought = self._follows_marker = is_thinking
        self._leading_space = ""

    def feed(self, text: str, is_last: bool) -> tuple[str, str]:
        """What is new of the reasoning, and of the answer."""
        parser, parts = self._parser, {"start": self._leading_space, "reasoning": "", "answer": ""}
        for piece in self._markers.split(text, is_last):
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
