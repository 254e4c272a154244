"""The backend for byte-level BPE, which GGUF calls `gpt2`."""

from tokenizers import Regex, Tokenizer, decoders, pre_tokenizers

from engine_gguf.tokenizer.decoding import dropping, literal, respelling
from engine_gguf.tokenizer.merges import build_bpe
from engine_gguf.tokenizer.vocabulary import ByteLevel, Vocabulary

_ALPHABET = frozenset(pre_tokenizers.ByteLevel.alphabet())
# These bytes, which stand for themselves in the alphabet, occur in no UTF-8 text.
_NEVER_IN_TEXT = frozenset(map(chr, [0xC0, 0xC1, *range(0xF5, 0x100)]))


def build_byte_level(vocabulary: Vocabulary, model: ByteLevel) -> Tokenizer:
    backend = Tokenizer(
        build_bpe(vocabulary, model.merges, ignore_merges=model.pre_tokenizer.takes_whole_words)
    )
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
