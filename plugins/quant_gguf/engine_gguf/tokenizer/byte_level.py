"""The backend for byte-level BPE, which GGUF calls `gpt2`."""

import logging
from itertools import repeat

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from engine_gguf.tokenizer.decoding import dropping, literal, respelling
from engine_gguf.tokenizer.entries import quote
from engine_gguf.tokenizer.vocabulary import ByteLevel, Vocabulary

logger = logging.getLogger(__name__)

_ALPHABET = frozenset(pre_tokenizers.ByteLevel.alphabet())
# These bytes, which stand for themselves in the alphabet, occur in no UTF-8 text.
_NEVER_IN_TEXT = frozenset(map(chr, [0xC0, 0xC1, *range(0xF5, 0x100)]))


def build_byte_level(vocabulary: Vocabulary, model: ByteLevel) -> Tokenizer:
    pairs = _pairs(vocabulary, model.merges)
    backend = Tokenizer(
        models.BPE(vocabulary.ids, pairs, ignore_merges=model.pre_tokenizer.takes_whole_words)
    )
    to_alphabet = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in model.pre_tokenizer.patterns]
    steps.append(to_alphabet)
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


def _pairs(vocabulary: Vocabulary, merges: list[str]) -> list[tuple[str, str]]:
    """The merges that join two tokens into a third. Any other makes the library fail, or panic."""
    # Of a repeated merge, llama.cpp keeps the first rank and the library the last.
    merges = list(dict.fromkeys(merges))
    ids = vocabulary.ids
    pairs = [
        (left, right)
        for left, _, right in map(str.partition, merges, repeat(" "))
        if left + right in ids and left in ids and right in ids
    ]
    if len(pairs) < len(merges):
        kept = set(map(" ".join, pairs))
        logger.warning(
            "%s has %d merges of tokens that it lacks, such as %s. They are ignored.",
            vocabulary.name,
            len(merges) - len(pairs),
            quote(next(merge for merge in merges if merge not in kept)),
        )
    return pairs
