"""Small vocabularies, as the metadata that a GGUF file would hold."""

import random
from itertools import pairwise

from tokenizers import pre_tokenizers

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
_TO_ALPHABET = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
ALPHABET = sorted(pre_tokenizers.ByteLevel.alphabet())


def entries(**values):
    return {f"tokenizer.ggml.{key}": value for key, value in values.items() if value is not None}


def in_alphabet(text):
    return "".join(word for word, _ in _TO_ALPHABET.pre_tokenize_str(text))


def sentence_piece(scores, typed=None, characters="▁abc", **more):
    """<unk>, <s>, </s>, the bytes, the characters, the scored tokens and then the typed ones."""
    types = {"<unk>": UNKNOWN, "<s>": CONTROL, "</s>": CONTROL}
    types |= {f"<0x{byte:02X}>": BYTE for byte in range(256)}
    types |= dict.fromkeys([*characters, *scores], NORMAL) | (typed or {})
    values = {
        "model": "llama",
        "tokens": list(types),
        "token_type": list(types.values()),
        "scores": [float(scores.get(token, -1000)) for token in types],
    }
    return entries(**values | more)


def byte_level(joins=(), typed=None, alphabet=ALPHABET, **more):
    """<|bos|>, <|eos|>, the bytes, what the joins make and then the typed tokens."""
    types = {"<|bos|>": CONTROL, "<|eos|>": CONTROL}
    types |= dict.fromkeys([*alphabet, *(join.replace(" ", "") for join in joins)], NORMAL) | (typed or {})
    values = {
        "model": "gpt2",
        "pre": "qwen2",
        "tokens": list(types),
        "token_type": list(types.values()),
        "merges": list(joins),
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    return entries(**values | more)


def revealing(texts, pre):
    """Any two bytes that meet in the texts merge, so a cut in the wrong place shows in the ids."""
    joins = sorted({f"{left} {right}" for text in texts for left, right in pairwise(in_alphabet(text))})
    random.Random(0).shuffle(joins)
    # No merges lead to these, so they show whether words are looked up whole.
    return byte_level(joins, dict.fromkeys(["Hello", "Ġworld", "123"], NORMAL), pre=pre)


def random_sentence_piece(seed, num_scores):
    """Overlapping tokens over a few letters. The fewer scores there are, the more of them tie."""
    rng = random.Random(seed)
    tokens = list("▁abc")
    while len(tokens) < 40:
        if len(token := rng.choice(tokens) + rng.choice(tokens)) < 7 and token not in tokens:
            tokens.append(token)
    scores = {token: -rng.randrange(num_scores) for token in tokens}
    return sentence_piece(scores, add_space_prefix=rng.random() < 0.5)
