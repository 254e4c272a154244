"""Which tokens start a text, end generation or count as control tokens, as llama.cpp decides."""

from dataclasses import dataclass
from enum import IntEnum

from engine_gguf.tokenizer.entries import PREFIX, Entries


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    BYTE = 6


_END_TEXTS = (
    "<|eot_id|> <|eom_id|> <|eot|> <|im_end|> <|ifm|im_end|> <|end|> <|endoftext|> <|end_of_text|> </s> "
    "<eos> <end_of_turn> <end_of_utterance> <turn|> <|tool_response> <|return|> <|call|> <|calls|> <|flush|> "
    "<EOT> _<EOT> [EOT] [EOS] [e~[ <\uff5cend▁of▁sentence\uff5c>"
)
# Markers for filling in the middle: the keys that may give each one's id, and its spellings otherwise.
_INFILL = {
    ("fim_pre", "prefix"): "<|fim_prefix|> <fim-prefix> <fim_prefix> <\uff5cfim▁begin\uff5c> <PRE> ▁<PRE> "
    "<|code_prefix|> <|prefix|> <|plamo:fim_prefix|>",
    ("fim_suf", "suffix"): "<|fim_suffix|> <fim-suffix> <fim_suffix> <\uff5cfim▁hole\uff5c> <SUF> ▁<SUF> "
    "<|code_suffix|> <|suffix|> <|plamo:fim_suffix|>",
    ("fim_mid", "middle"): "<|fim_middle|> <fim-middle> <fim_middle> <\uff5cfim▁end\uff5c> <MID> ▁<MID> "
    "<|code_middle|> <|middle|> <|plamo:fim_middle|>",
    ("fim_pad",): "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
    ("fim_rep",): "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    ("fim_sep",): "<|file_sep|> <|plamo:file_separator|>",
}
_INFILL_ENDS = ("fim_pad", "fim_rep", "fim_sep")
# A client parses these out of the output, so they must show in it.
_CHANNEL_TEXTS = ("<|channel|>", "<|message|>", "<|start|>", "<|constrain|>")
# In a vocabulary with one of these, "</s>" is an HTML tag.
_HTML_SIGNS = ("<|tool_response>", "<|plamo:eos|>", '<rfl:parameter name="')
_KNOWN_TEXTS = frozenset([*" ".join([_END_TEXTS, *_INFILL.values()]).split(), *_CHANNEL_TEXTS, *_HTML_SIGNS])
_SENTENCE_PIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
# Falcon's BOS and EOS, from the time when it was the only byte-level vocabulary.
_BYTE_LEVEL_ID = 11


@dataclass(frozen=True)
class Roles:
    bos: int | None
    eos: int | None
    unknown: int | None
    padding: int | None
    ends: list[int]
    retyped: dict[int, TokenType]
    """The types that a token's text implies, whatever the file says."""


def find_roles(entries: Entries, tokens: list[str]) -> Roles:
    def given(role: str) -> int | None:
        return _read_id(entries, role, len(tokens))

    found = {token: id_ for id_, token in enumerate(tokens) if token in _KNOWN_TEXTS}
    spelled_ends = [found[text] for text in _END_TEXTS.split() if text in found]
    retyped = dict.fromkeys(spelled_ends, TokenType.CONTROL)
    eos = given("eos")
    ends = [given("eot"), given("eom"), *spelled_ends]
    for keys, texts in _INFILL.items():
        marker = next((id_ for id_ in map(given, keys) if id_ is not None), None)
        if marker is None and (spelled := [found[text] for text in texts.split() if text in found]):
            marker = spelled[0]
            retyped[marker] = TokenType.CONTROL
        if keys[0] in _INFILL_ENDS:
            ends.append(marker)

    demoted = {found[text]: type_ for text, type_ in _false_ends(set(found)).items() if text in found}
    retyped |= demoted | {found[text]: TokenType.USER_DEFINED for text in _CHANNEL_TEXTS if text in found}
    ends = [eos, *(id_ for id_ in ends if id_ not in demoted)]
    unique_ends = [id_ for id_ in dict.fromkeys(ends) if id_ is not None]
    return Roles(given("bos"), eos, given("unknown"), given("padding"), unique_ends, retyped)


def _false_ends(texts: set[str]) -> dict[str, TokenType]:
    """The usual end tokens that mean something else in this vocabulary, with their types."""
    types = {}
    if texts & {"<|call|>", "<|calls|>"} and texts & {"<|return|>", "<|flush|>"}:
        types["<|end|>"] = TokenType.USER_DEFINED
    if texts.intersection(_HTML_SIGNS):
        types["</s>"] = TokenType.NORMAL
    return types


def _read_id(entries: Entries, role: str, size: int) -> int | None:
    key = f"{role}_token_id"
    if (id_ := entries.value(key, int)) is not None:
        if 0 <= id_ < size:
            return id_
        # Converters have written -1 for the lesser roles, to mean "none".
        if role in ("bos", "eos"):
            entries.reject(f"{PREFIX}{key} is {id_}, but there are {size} tokens")
    default = _default_id(entries, role)
    return default if default is not None and default < size else None


def _default_id(entries: Entries, role: str) -> int | None:
    model = entries.value("model", str)
    if model == "llama":
        return _SENTENCE_PIECE_IDS.get(role)
    if model == "gpt2" and role in ("bos", "eos"):
        # In most vocabularies that id is a comma, which must neither end the output nor vanish from it.
        types = entries.value("token_type", list) or []
        if len(types) > _BYTE_LEVEL_ID and types[_BYTE_LEVEL_ID] == TokenType.CONTROL:
            return _BYTE_LEVEL_ID
    return None
