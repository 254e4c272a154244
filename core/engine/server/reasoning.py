"""Tells a reply's thinking from its answer, however the text is cut into pieces."""

import re
from collections.abc import Collection
from typing import Literal

from transformers import PreTrainedTokenizerBase

_MARKERS = {
    "qwen3": ("<think>", "</think>"),
    "deepseek_r1": ("<think>", "</think>"),
    "gemma4": ("<|channel>thought", "<channel|>"),
}


class ReasoningParser:
    def __init__(self, opener: str, closer: str, special_tokens: Collection[str]) -> None:
        self.opener, self.closer = opener, closer
        # The engine must then leave all special tokens in the text, and the others are dropped here.
        self.hidden = frozenset(special_tokens if closer in special_tokens else ())
        markers = sorted({opener, closer, *self.hidden}, key=len, reverse=True)
        self.pattern = re.compile(f"({'|'.join(map(re.escape, markers))})")
        self._longest = len(markers[0])
        self._beginnings = {marker[:end] for marker in markers for end in range(1, len(marker))}

    def leaves_open(self, text: str) -> bool:
        return text.rfind(self.opener) > text.rfind(self.closer)

    def settled_length(self, text: str) -> int:
        """Up to where no marker can be under way."""
        starts = range(max(len(text) - self._longest, 0), len(text))
        return next((start for start in starts if text[start:] in self._beginnings), len(text))


class ReasoningSplitter:
    """For one completion. Thinking counts only at its start, or where the prompt has opened it."""

    def __init__(self, parser: ReasoningParser, is_thinking: bool, hides_special_tokens: bool) -> None:
        self._parser, self._hidden = parser, parser.hidden if hides_special_tokens else frozenset()
        self._part: Literal["start", "reasoning", "content"] = "reasoning" if is_thinking else "start"
        self._unsettled = self._leading_space = ""
        self._follows_marker = is_thinking

    def feed(self, text: str, is_last: bool) -> dict[str, str]:
        """What is new of the `reasoning` and of the `content`."""
        parser, text = self._parser, self._unsettled + text
        end = len(text) if is_last else parser.settled_length(text)
        self._unsettled, parts = text[end:], {"start": self._leading_space, "reasoning": "", "content": ""}
        for piece in parser.pattern.split(text[:end]):
            if (self._part, piece) == ("start", parser.opener):
                self._part, self._follows_marker, parts["start"] = "reasoning", True, ""
            elif (self._part, piece) == ("reasoning", parser.closer):
                self._part, self._follows_marker = "content", True
            elif piece not in self._hidden:
                if self._part == "start" and piece.strip():
                    self._part = "content"
                piece = piece.lstrip("\n") if self._follows_marker else piece
                self._follows_marker &= not piece
                parts[self._part] += piece
        self._leading_space = parts.pop("start")
        if is_last or self._part == "content":
            parts["content"], self._leading_space = self._leading_space + parts["content"], ""
        return parts


def choose_parser(name: str, tokenizer: PreTrainedTokenizerBase) -> ReasoningParser | None:
    if name == "auto":
        template = str(tokenizer.chat_template)
        name = next((name for name, (_, closer) in _MARKERS.items() if closer in template), "none")
    if name == "none":
        return None
    added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    return ReasoningParser(*_MARKERS[name], special_tokens={*added, *tokenizer.all_special_tokens})
