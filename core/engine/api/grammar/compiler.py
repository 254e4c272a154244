"""Compiles constraints for one model's tokens, and keeps the latest."""

import threading
from collections import OrderedDict
from dataclasses import dataclass

from llguidance import LLMatcher

from engine.api.codec import Codec
from engine.api.grammar.lexicon import Lexicon
from engine.api.grammar.matchers import explain_error, make_matcher
from engine.api.grammar.params import SUBJECT, StructuredOutputsParams, write_grammars
from engine.api.grammar.trials import Rejected, Trials
from engine.errors import RequestError
from engine.plugin import ReasoningParser

_NUM_KEPT = 64


@dataclass(frozen=True)
class Grammar:
    matchers: list[LLMatcher]
    """Of the alternatives, at their start. In one grammar, the longer lexeme of one would hide the other's."""
    lexicon: Lexicon


class Compiler:
    """For any thread. Only `prepare` holds the GIL for long."""

    def __init__(
        self, codec: Codec, vocab_size: int, eos_ids: frozenset[int], reasoning: ReasoningParser | None
    ) -> None:
        self._model = codec, vocab_size, eos_ids, reasoning
        self._tools: tuple[Lexicon, Trials] | None = None
        self._preparing, self._keeping = threading.Lock(), threading.Lock()
        self._kept: OrderedDict[str, LLMatcher | str] = OrderedDict()
        """By text. What was rejected has its reason."""

    def prepare(self) -> tuple[Lexicon, Trials]:
        """Index the vocabulary, which takes a second or two the first time."""
        with self._preparing:
            if self._tools is None:
                lexicon = Lexicon(*self._model)
                self._tools = lexicon, Trials(lexicon.tokens, lexicon.special_ids, lexicon.end_ids)
            return self._tools

    def knows(self, params: StructuredOutputsParams) -> bool:
        """Whether `compile` would return at once."""
        return all(self._look_up(text) is not None for text in write_grammars(params))

    def compile(self, params: StructuredOutputsParams) -> Grammar:
        return Grammar(list(map(self._get, write_grammars(params))), self.prepare()[0])

    def close(self) -> None:
        if self._tools:
            self._tools[1].close()

    def _get(self, text: str) -> LLMatcher:
        if (result := self._look_up(text)) is None:
            result = self._compile(text)
            with self._keeping:
                self._kept[text] = result
                if len(self._kept) > _NUM_KEPT:
                    self._kept.popitem(last=False)
        if isinstance(result, str):
            raise RequestError(f"{SUBJECT} cannot be used: {result}. Mend or simplify it.")
        return result

    def _look_up(self, text: str) -> LLMatcher | str | None:
        with self._keeping:
            if (result := self._kept.get(text)) is not None:
                self._kept.move_to_end(text)
            return result

    def _compile(self, text: str) -> LLMatcher | str:
        lexicon, trials = self.prepare()
        try:
            matcher = make_matcher(lexicon.tokenizer, trials.pass_as_lark(text))
        except Rejected as reason:
            return str(reason)
        return explain_error(matcher.get_error()) if matcher.is_error() else matcher
