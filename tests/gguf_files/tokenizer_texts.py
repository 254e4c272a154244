"""Seeded random texts, made of what tokenizers disagree about."""

import random
import string
import unicodedata

_WORDS = (
    "Hello world the I don camelCase HTTPServer ÉCOLE naïve Straße über ǅ İstanbul привет МИР Ελλάδα שלום "
    "مرحبا 你好世界 こんにちは カタカナ 한국어 ㄅㄆ 𠀀 𐐀𐐨 ª ʰ"
)
_MARKED_WORDS = "नमस्ते ภาษาไทย e\u0301 \u0301 A\u0308B ✌\ufe0f"
MARKS = "".join(each for each in _MARKED_WORDS if unicodedata.category(each).startswith("M"))
_SIGNS = "... -- == // /* */ () {} <> ▁ ▁▁ … — “ ” ¿ € ± © 。 、 । 🦙 👨\u200d👩"
_INVISIBLE = "\u200c \u200b \ufeff \ufffd \uffff"
_SPACES = [" ", " ", " ", "\t", "\n", "\r", "\r\n", "\v", "\f", "\x85", "\xa0", "\u2003", "\u2028", "\u3000"]
_CONTRACTIONS = "'s 'S 't 're 'RE 'Ve 'm 'll 'lL 'd 'x '' '\u017f \u2019s"


def random_texts(seed, count, special=(), without=""):
    rng = random.Random(seed)
    words = f"{_WORDS} {_MARKED_WORDS}".split()
    makers = [
        lambda: rng.choice(words),
        lambda: " " + rng.choice(words),
        lambda: rng.choice(_SPACES),
        lambda: rng.choice(_SPACES) * rng.choice([2, 3, 4, 17, 40]),
        lambda: "".join(rng.choices(string.digits, k=rng.randint(1, 8))),
        lambda: "".join(rng.choices("123٣५²½Ⅷ\uff11", k=rng.randint(1, 5))),
        lambda: rng.choice(_CONTRACTIONS.split()),
        lambda: rng.choice(string.punctuation),
        lambda: rng.choice(f"{_SIGNS} {_INVISIBLE}".split()),
        lambda: "".join(rng.choices(string.ascii_letters, k=rng.randint(1, 5))),
        lambda: chr(rng.randint(1, 0x2FF)),
    ]
    if special:
        makers += [lambda: rng.choice(special), lambda: rng.choice(special)[rng.randint(0, 2) :]]
    removal = dict.fromkeys(map(ord, without))
    texts = ("".join(rng.choice(makers)() for _ in range(rng.randint(0, 12))) for _ in range(count))
    return [text.translate(removal) for text in texts]


def strings_of(parts, seed, count):
    rng = random.Random(seed)
    return ["".join(rng.choices(parts, k=rng.randint(0, 24))) for _ in range(count)]
