"""A BPE model from a file's list of merges."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import repeat
from operator import itemgetter
from typing import Any

from tokenizers import models

from engine_gguf.tokenizer.entries import quote
from engine_gguf.tokenizer.vocabulary import Vocabulary

logger = logging.getLogger(__name__)


def build_bpe(vocabulary: Vocabulary, merges: list[str], **options: Any) -> models.BPE:
    # Of a repeated merge, llama.cpp keeps the first rank and the library the last.
    merges = list(dict.fromkeys(merges))
    pairs = [(left, right) for left, _, right in map(str.partition, merges, repeat(" "))]
    build: Callable[..., models.BPE] = partial(models.BPE, vocabulary.ids, **options)
    # The library checks merges faster than Python can, but panics at one that is longer than every token.
    if _most_bytes(merges) - len(" ") <= _most_bytes(vocabulary.tokens) and all(map(itemgetter(1), pairs)):
        with suppress(Exception):
            return build(pairs)
    return build(_sound_pairs(vocabulary, pairs))


def _most_bytes(texts: list[str]) -> int:
    return max(map(len, map(str.encode, texts)), default=0)


def _sound_pairs(vocabulary: Vocabulary, pairs: list[tuple[str, str]]) -> list[tuple[str, str]]:
    """Those that join two tokens into a third. llama.cpp loads files with others, too."""
    sound: list[tuple[str, str]] = []
    unsound: list[tuple[str, str]] = []
    for left, right in pairs:
        is_sound = all(text in vocabulary.ids for text in (left, right, left + right))
        (sound if is_sound else unsound).append((left, right))
    if unsound:
        logger.warning(
            "%s has %d merges of tokens that it lacks, such as %s. They are ignored.",
            vocabulary.name,
            len(unsound),
            quote(" ".join(unsound[0])),
        )
    return sound
