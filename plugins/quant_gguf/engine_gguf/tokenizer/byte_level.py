"""The backend for byte-level BPE, which GGUF calls `gpt2`."""

import logging
from contextlib import suppress
from functools import partial
from itertools import repeat
from operator import itemgetter

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from engine_gguf.tokenizer.decoding import dropping, literal, respelling
from engine_gguf.tokenizer.entries import quote
from engine_gguf.tokenizer.vocabulary import ByteLevel, Vocabulary

logger = logging.getLogger(__name__)

_ALPHABET = frozenset(pre_tokenizers.ByteLevel.alphabet())
# These bytes, which stand for themselves in the alphabet, occur in no UTF-8 text.
_NEVER_IN_TEXT = frozenset(map(chr, [0xC0, 0xC1, *range(0xF5, 0x100)]))


def build_byte_level(vocabulary: Vocabulary, model: ByteLevel) -> Tokenizer:
    backend = Tokenizer(_build_model(vocabulary, model))
    to_alphabet = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in model.pre_tokenizer.patterns]
    steps = [*cuts, to_alphabet]
    if missing := sorted(byte for byte in _ALPHABET - _NEVER_IN_TEXT if byte not in vocabulary.ids):
        # A byte without a token is lost either way, but its neighbours must not merge across it.
        steps.append(pre_tokenizers.Split(Regex(f"[{literal(''.join(missing))}]"), "removed"))
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)

    # Whole tokens are plain text, but the decoder would take one such as "ü" for a byte.
    mistakable = [token for token in vocabulary.whole if not token.isascii() and _ALPHABET.issuperset(token)]
    # Each becomes longer, so in this order none is respelled twice.
    mistakable.sort(key=len, reverse=True)
    respellings = [respelling(token, to_alphabet.pre_tokenize_str(token)[0][0]) for token in mistakable]
    backend.decoder = decoders.Sequence([*dropping(vocabulary.unused), *respellings, decoders.ByteLevel()])
    return backend


def _build_model(vocabulary: Vocabulary, model: ByteLevel) -> models.BPE:
    # Of a repeated merge, llama.cpp keeps the first rank and the library the last.
    merges = list(dict.fromkeys(model.merges))
    pairs = [(left, right) for left, _, right in map(str.partition, merges, repeat(" "))]
    build = partial(models.BPE, vocabulary.ids, ignore_merges=model.pre_tokenizer.takes_whole_words)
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
