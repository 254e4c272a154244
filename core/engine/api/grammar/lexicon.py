"""A model's tokens, as grammars see them."""

import os
from collections.abc import Iterable

import numpy as np
from llguidance import LLExecutor

from engine.api.grammar.matchers import make_tokenizer
from engine.api.text.codec import Codec
from engine.errors import RequestError
from engine.kernels.layout import Ints
from engine.plugin import ReasoningParser

# A step's masks take some milliseconds in all, so more would spend their time waking.
_MOST_THREADS = 12


class Lexicon:
    def __init__(
        self, codec: Codec, vocab_size: int, eos_ids: frozenset[int], reasoning: ReasoningParser | None
    ) -> None:
        if not eos_ids:
            raise RequestError(
                "Structured output needs an end-of-sequence token, and the model names none. "
                "Give it an eos_token_id in hf_overrides."
            )
        self.tokens = list(map(codec.token_bytes, range(vocab_size)))
        self.end_ids = sorted(eos_ids)
        self.byte_ids = [id_ for id_, piece in enumerate(self.tokens) if len(piece) == 1]
        self.special_ids = sorted(id_ for id_ in codec.special_ids | eos_ids if id_ < vocab_size)
        self.tokenizer = make_tokenizer(self.tokens, self.special_ids, self.end_ids)
        self.executor = LLExecutor(min(os.cpu_count() or 1, _MOST_THREADS))

        self.num_words = -(-vocab_size // 32)
        self.all_but_ends = ~self._mask_of(eos_ids)
        self.line_breaks = self._mask_of(
            id_ for id_, piece in enumerate(self.tokens) if piece in (b"\n", b"\n\n")
        )
        self.thinking_closer = reasoning.closer.encode() if reasoning else b""
        call_opener = (reasoning and reasoning.call_opener) or ""
        self.call_opener = call_opener.encode()
        self.call_opener_ids = codec.added_ids_starting(call_opener.lstrip())
        # A mere piece of the opener, such as "<", could as well begin the answer.
        openers = codec.added_ids_starting(reasoning.opener) if reasoning else []
        self.thinking_opener = self._mask_of(id_ for id_ in openers if id_ < vocab_size)

    def _mask_of(self, token_ids: Iterable[int]) -> Ints:
        bits = np.zeros(32 * self.num_words, bool)
        bits[list(token_ids)] = True
        return np.packbits(bits, bitorder="little").view(np.int32)
