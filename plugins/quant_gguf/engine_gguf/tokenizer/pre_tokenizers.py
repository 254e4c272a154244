"""How each value of `tokenizer.ggml.pre` cuts text into the words that byte-level BPE merges within.

The patterns are in Oniguruma's syntax and match what llama.cpp matches, also where it approximates a
model's original pattern. Their time is linear in the text's length.
"""

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]
    """Each in turn cuts every piece so far into its matches and the text between them."""
    takes_whole_words: bool = False
    """Whether a word that is in the vocabulary skips the merges."""
    adds_bos: bool = False
    """Unless the file says."""


_CASED_LETTERS = (
    "A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373"
    "\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481"
    "\u048a-\u052f\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf"
    "\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d"
    "\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc"
    "\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc\u2102\u2107\u210a-\u2113\u2115"
    "\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f\u2145-\u2149\u214e\u2183"
    "\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b\ua722-\ua76f"
    "\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a"
    "\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2"
    "\U00010cc0-\U00010cf2\U000118a0-\U000118df\U0001e900-\U0001e943"
)
_CONTRACTION = "'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"
# Only a number's first group looks ahead to its end.
_THOUSANDS = r"(?<!\p{N})\p{N}{1,3}(?=(?>(?:\p{N}{3})*)(?!\p{N}))|\p{N}{3}"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s+(?!\S)|\s+"
_LINES = rf"\s*[\r\n]+|{_SPACES}"
_GPT2 = rf"'(?:[stmd]|[rv]e|ll)| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|{_SPACES}"
_BLOOM = r" ?[^(\s|.,!?…" "\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
_HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u30ff]+"
_DEEPSEEK_SCRIPTS = "[\u0800-\u9fa5\uac00-\ud7ff&&\\S]+"
_DEEPSEEK_SIGNS = "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3001\u3002]+"
_DEEPSEEK3_WORDS = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+"


def _gpt4(digits: str, word: str = r"\p{L}+", signs: str = _SIGNS + r"[\r\n]*") -> str:
    return "|".join([_CONTRACTION, _LEAD + word, digits, signs, _LINES])


def _by_case(digits: str, suffix: str = "") -> str:
    """Words end where capitals resume. llama.cpp knows the case of ASCII letters only."""
    upper, lower = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
    words = [f"{_LEAD}{upper}*{lower}+{suffix}", f"{_LEAD}{upper}+{lower}*{suffix}"]
    return "|".join([*words, digits, _SIGNS + r"[\r\n/]*", _LINES])


_LLAMA3 = _gpt4(_THREE_DIGITS)
_QWEN2 = _gpt4(_DIGIT)
_GPT4O = _by_case(_THREE_DIGITS, suffix=f"(?:{_CONTRACTION})?")

_FAMILIES = {
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano": PreTokenizer(
        (_LLAMA3,), takes_whole_words=True, adds_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": PreTokenizer((_LLAMA3,)),
    "glm4 glm5": PreTokenizer((_LLAMA3,), takes_whole_words=True),
    "qwen2 deepseek-r1-qwen megrez kormo f2llmv2 domyn-edge stablelm2 hunyuan solar-open grok-2 "
    "bailingmoe bailingmoe2 llada-moe": PreTokenizer((_QWEN2,)),
    "qwen35": PreTokenizer((_gpt4(_DIGIT, r"[\p{L}\p{M}]+", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"),)),
    "seed-coder": PreTokenizer((_gpt4(_DIGIT, signs=_SIGNS),)),
    "ufakzeka": PreTokenizer((_QWEN2.removeprefix(_CONTRACTION + "|"),)),
    "laguna": PreTokenizer((r"\n+", _QWEN2)),
    "minicpm5": PreTokenizer((_THREE_DIGITS, _LLAMA3), takes_whole_words=True),
    "k2-horizon": PreTokenizer(("'\u017f|" + _gpt4(_THREE_DIGITS, "[\\p{L}\\p{M}\u200c\u200d]+"),)),
    "tekken pixtral": PreTokenizer((_by_case(_DIGIT),), takes_whole_words=True, adds_bos=True),
    "tekken-num3": PreTokenizer((_by_case(_THOUSANDS),), takes_whole_words=True, adds_bos=True),
    "gpt-4o llama4 kanana2 talkie minimax-m2": PreTokenizer((_GPT4O,)),
    "inkling2 granite-embed-multi-97m": PreTokenizer((_GPT4O,), takes_whole_words=True),
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling gigachat a.x-4.0 mellum exaone4": PreTokenizer(
        (_GPT2,)
    ),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": PreTokenizer((_DIGIT, _GPT2)),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "bloom poro-chat gpt3-finnish": PreTokenizer((_BLOOM,)),
    "viking": PreTokenizer((_BLOOM, _DIGIT)),
    "deepseek-llm": PreTokenizer(
        (
            r"[\r\n]",
            rf"\s?[{_CASED_LETTERS}]+",
            _DEEPSEEK_SIGNS,
            r"(?<!\s)\s+\z",
            _DEEPSEEK_SCRIPTS,
            r"\p{N}+",
        )
    ),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_SCRIPTS, _DIGIT)),
    "deepseek-v3 hunyuan-dense joyai-llm hy_v4": PreTokenizer(
        (_THREE_DIGITS, _HAN_AND_KANA, rf"{_DEEPSEEK3_WORDS}[\r\n]*|{_LINES}")
    ),
    "spark2_5": PreTokenizer((_THREE_DIGITS, _HAN_AND_KANA, rf"{_DEEPSEEK3_WORDS}|[\r\n]|{_SPACES}", _DIGIT)),
}
PRE_TOKENIZERS = {name: family for names, family in _FAMILIES.items() for name in names.split()}
