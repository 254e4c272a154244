"""llguidance's tokenizer and matcher, made alike in the front and in a trial's process."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

# Forced text would be tokenized at every step, by Python, however long it is.
_FRAME = '%llguidance {"no_forcing": true} start: %lark {\n', "\n}"
_LONGEST_ERROR = 300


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
    return LLTokenizer(TokenizerWrapper(_Vocabulary(tokens, special_ids, end_ids[0])), eos_token=end_ids)


def make_matcher(tokenizer: LLTokenizer, lark: str) -> LLMatcher:
    """With its first mask computed, which finds out a grammar that allows nothing."""
    limits = LLParserLimits(verbose_errors=False)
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
    half = _LONGEST_ERROR // 2
    return (cause if len(cause) <= _LONGEST_ERROR else f"{cause[:half]}...{cause[-half:]}").rstrip(".")
