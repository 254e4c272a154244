"""Leads a completion through its thinking, if any, and then through its grammar."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from llguidance import LLMatcher
from llguidance.numpy import fill_next_token_bitmask_par

from engine.api.grammar.compiler import Grammar
from engine.api.grammar.matchers import explain_error
from engine.api.prompts import ThinkingStage
from engine.kernels.layout import Ints
from engine.runtime.messages import Masks


class Guide:
    """Thinking is free, but for the end of the sequence: an answer must follow it."""

    def __init__(self, grammar: Grammar, thinking: ThinkingStage | None) -> None:
        self._grammar, self.lexicon = grammar, grammar.lexicon
        self.is_thinking, self.is_answering = thinking == "open", False
        self.asides = self.lexicon.thinking_opener if thinking == "possible" else None
        """The mask of the tokens that may come next without being part of the answer."""
        self._thought_end, self._num_line_breaks = b"", 0

    @cached_property
    def matchers(self) -> list[LLMatcher]:
        """Of the alternatives that are left. They are copied late, for thousands of completions may wait."""
        return [matcher.deep_copy() for matcher in self._grammar.matchers]

    @property
    def is_complete(self) -> bool:
        return self.is_answering and all(map(LLMatcher.is_stopped, self.matchers))

    @property
    def error(self) -> str | None:
        """llguidance bounds its work on each token, and gives up past that."""
        return explain_error(self.matchers[0].get_error()) if self.matchers[0].is_error() else None

    def advance(self, token_id: int) -> None:
        lexicon, asides, self.asides = self.lexicon, self.asides, None
        if self.is_thinking:
            closer = lexicon.thinking_closer
            self._thought_end = self._thought_end[-len(closer) :] + lexicon.tokens[token_id]
            if closer in self._thought_end:
                self.is_thinking, self.asides = False, lexicon.line_breaks
        elif asides is not None and asides[token_id // 32] >> (token_id % 32) & 1:
            self.is_thinking = asides is lexicon.thinking_opener
            self._num_line_breaks += lexicon.tokens[token_id].count(b"\n")
            # Models leave an empty line after their thinking.
            if self._num_line_breaks == 1:
                self.asides = asides
        else:
            self.is_answering = True
            self.matchers = [each for each in self.matchers if each.consume_token(token_id)] or self.matchers

    def list_allowed(self) -> list[int]:
        (mask,) = _fill_masks([self])
        return list(map(int, np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))))


def build_masks(guides: Sequence[Guide | None]) -> Masks | None:
    """For a step's samples."""
    samples = [sample for sample, guide in enumerate(guides) if guide]
    return pack_masks(_fill_masks(list(filter(None, guides))), samples, len(guides)) if samples else None


def pack_masks(bits: Ints, samples: list[int], num_samples: int) -> Masks:
    """Most samples are in one of a few states, so each different mask is sent once. The others are free."""
    _, firsts, rows = np.unique(bits.sum(1, np.int32), return_index=True, return_inverse=True)
    # Masks that differ may have equal sums.
    others = np.flatnonzero((bits != bits[firsts[rows]]).any(1))
    rows[others] = len(firsts) + np.arange(len(others))
    kept = [*bits[firsts], *bits[others]]
    mask_of = np.full(num_samples, len(kept), np.int32)
    mask_of[samples] = rows
    return Masks(np.stack([*kept, np.full_like(bits[0], -1)]), mask_of)


def _fill_masks(guides: Sequence[Guide]) -> Ints:
    lexicon = guides[0].lexicon
    busy = [(row, guide.matchers) for row, guide in enumerate(guides) if not guide.is_thinking]
    others = [(row, matcher) for row, matchers in busy for matcher in matchers[1:]]
    bits = np.empty((len(guides) + len(others), lexicon.num_words), np.int32)
    tasks = [(matchers[0], row) for row, matchers in busy]
    tasks += [(matcher, spare) for spare, (_, matcher) in enumerate(others, len(guides))]
    if tasks:
        fill_next_token_bitmask_par(lexicon.executor, tasks, bits)
    for spare, (row, _) in enumerate(others, len(guides)):
        bits[row] |= bits[spare]
    for row, guide in enumerate(guides):
        if guide.is_thinking:
            bits[row] = lexicon.all_but_ends
        elif guide.asides is not None:
            bits[row] |= guide.asides
    return bits[: len(guides)]
