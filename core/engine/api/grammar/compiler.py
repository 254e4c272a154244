"""Compiles constraints for one model's tokens."""

import threading
import time
from collections.abc import Sequence

from llguidance import LLMatcher

from engine.api.grammar.lexicon import Lexicon
from engine.api.grammar.matchers import explain_error, make_matcher
from engine.api.grammar.params import SUBJECT
from engine.api.grammar.vetting import Vetting
from engine.api.text.codec import Codec
from engine.errors import RequestError
from engine.plugin import ReasoningParser

_QUICK_SECONDS = 0.05
_MOST_ORIGINALS, _SECONDS_FOR_ORIGINALS, _COPIES_OF_AN_ORIGINAL = 64, 0.5, 16


class Grammar:
    """A constraint, for the completions of one call.

    Copies of a matcher share its lexer: they wait for each other, fill it up and fail together. So each
    completion gets an original, unless a call has too many to compile for them all.
    """

    def __init__(self, lexicon: Lexicon, larks: Sequence[str]) -> None:
        """The alternatives stay apart, for in one grammar the longer lexeme of one would hide the other's."""
        self.lexicon, self._larks = lexicon, larks
        started_at = time.thread_time()
        self._originals, self._num_taken = [self._compile()], 0
        affordable = _SECONDS_FOR_ORIGINALS / max(time.thread_time() - started_at, 1e-3)
        self._most_originals = min(1 + int(affordable), _MOST_ORIGINALS)

    def take_matchers(self) -> list[LLMatcher]:
        """One for each alternative, to be copied. This may compile."""
        if self._num_taken == _MOST_ORIGINALS * _COPIES_OF_AN_ORIGINAL:
            self._originals, self._num_taken = [], 0
        if (place := self._num_taken % self._most_originals) == len(self._originals):
            self._originals.append(self._compile())
        self._num_taken += 1
        return self._originals[place]

    def _compile(self) -> list[LLMatcher]:
        matchers = [make_matcher(self.lexicon.tokenizer, lark) for lark in self._larks]
        for matcher in filter(LLMatcher.is_error, matchers):
            raise _refusal(explain_error(matcher.get_error()))
        return matchers


class Compiler:
    """For any thread. Only `prepare` holds the GIL for long."""

    def __init__(
        self, codec: Codec, vocab_size: int, eos_ids: frozenset[int], reasoning: ReasoningParser | None
    ) -> None:
        self._model = codec, vocab_size, eos_ids, reasoning
        self._lexicon: Lexicon | None = None
        self._lock, self._vetting = threading.Lock(), Vetting()

    def prepare(self) -> Lexicon:
        """Index the vocabulary, which takes a second or two the first time."""
        with self._lock:
            self._lexicon = self._lexicon or Lexicon(*self._model)
            return self._lexicon

    def is_quick(self, texts: Sequence[str]) -> bool:
        """Whether `compile` is known to return, or to refuse, in a moment."""
        return all(each and each.seconds < _QUICK_SECONDS for each in map(self._vetting.recall, texts))

    def compile(self, texts: Sequence[str]) -> Grammar:
        lexicon = self.prepare()
        verdicts = [self._vetting.judge(lexicon, text) for text in texts]
        for verdict in verdicts:
            if verdict.error:
                raise _refusal(verdict.error)
        return Grammar(lexicon, [verdict.lark for verdict in verdicts])

    def close(self) -> None:
        self._vetting.close()


def _refusal(cause: str) -> RequestError:
    return RequestError(f"{SUBJECT} cannot be used: {cause}. Mend or simplify it.")
