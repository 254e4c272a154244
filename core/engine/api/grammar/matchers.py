"""llguidance's tokenizer and matcher, made alike in the front and in the process that vets grammars."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

# Forced text would be tokenized at every step, by Python, however long it is.
_FRAME = '%llguidance {"no_forcing": true} start: %lark {\n', "\n}"
# Groups of tokens that are let in whole where they fit. Near its maxLength, a string takes only short ones.
_IN_A_STRING = r'[^"\\\x00-\x1F\x7F]'
_SLICES = [r"[ \t\r\n]+", *(f"{_IN_A_STRING}{{1,{most}}}" for most in (2, 4, 6, 8, 10, 14, 30, ""))]
_LONGEST_ERROR = 300
# An object's optional properties take four each.
_MOST_ITEMS_IN_A_ROW = 10_000
_ADVICE_FOR_PROGRAMMERS = re.compile("; (consider making|either increase limits).*")


@dataclass
class _Vocabulary:
    tokens: Sequence[bytes]
    special_token_ids: Sequence[int]
    eos_token_id: int
    bos_token_id: None = None

    def __call__(self, text: str) -> NoReturn:
        raise NotImplementedError("Without forcing, llguidance tokenizes nothing.")


def make_tokenizer(tokens: Sequence[bytes], special_ids: Sequence[int], end_ids: list[int]) -> LLTokenizer:
    """From each token's bytes, so that any tokenizer will do. A token without bytes is never allowed."""
    vocabulary = TokenizerWrapper(_Vocabulary(tokens, special_ids, end_ids[0]))
    return LLTokenizer(vocabulary, eos_token=end_ids, slices=_SLICES)


def make_matcher(tokenizer: LLTokenizer, lark: str) -> LLMatcher:
    """With its first mask computed, which finds out a grammar that allows nothing."""
    limits = LLParserLimits(max_items_in_row=_MOST_ITEMS_IN_A_ROW, verbose_errors=False)
    matcher = LLMatcher(tokenizer, lark.join(_FRAME), log_level=0, limits=limits)
    matcher.compute_bitmask()
    return matcher


def explain_error(message: str) -> str:
    """Without the lines of the grammar that llguidance quotes."""
    if message.startswith("NoExtension"):
        return "no text can complete it"
    lines = [line.strip() for line in message.splitlines()]
    # A regex's own error comes after the regex.
    cause = lines[0] + next((f" {line}" for line in lines if line.startswith("error: ")), "")
    cause = _ADVICE_FOR_PROGRAMMERS.sub("", cause)
    half = _LONGEST_ERROR // 2
    return (cause if len(cause) <= _LONGEST_ERROR else f"{cause[:half]}...{cause[-half:]}").rstrip(".")
