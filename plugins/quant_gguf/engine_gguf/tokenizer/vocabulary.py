"""Reads and checks everything that a tokenizer is built from."""

import logging
from dataclasses import dataclass

from engine_gguf.tokenizer.entries import PREFIX, Entries, quote
from engine_gguf.tokenizer.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer
from engine_gguf.tokenizer.roles import Roles, TokenType, find_roles

logger = logging.getLogger(__name__)

_PHI3_NAMES = ("phi-3", "phi3", "phi 3")  # llama.cpp misses the last, which its own converter writes
_PHI3_UNSTRIPPED = ("<unk>", "<s>", "<|endoftext|>")


@dataclass(frozen=True)
class SentencePiece:
    scores: list[float]
    adds_space: bool


@dataclass(frozen=True)
class ByteLevel:
    merges: list[str]
    pre_tokenizer: PreTokenizer


@dataclass(frozen=True)
class CharacterLevel:
    merges: list[str]


@dataclass(frozen=True)
class Vocabulary:
    name: str
    model: SentencePiece | ByteLevel | CharacterLevel
    tokens: list[str]
    ids: dict[str, int]
    roles: Roles
    adds_bos: bool
    adds_eos: bool
    whole: dict[str, bool]
    """The tokens that are matched before any merging, and whether each is a control token."""
    stripping: frozenset[str]
    """Those of them that swallow the whitespace that follows."""
    unused: list[str]
    """Fillers, which decode to nothing."""


def read_vocabulary(entries: Entries) -> Vocabulary:
    kind = entries.value("model", str)
    if kind in (None, "no_vocab", "none"):
        raise entries.unsupported("no vocabulary")
    if kind not in ("llama", "gpt2", "gemma4"):
        raise entries.unsupported(
            f"the tokenizer model {quote(kind)}, but only 'llama' (SentencePiece), 'gpt2' and 'gemma4' "
            "are supported"
        )
    if not (texts := entries.array("tokens", str)):
        raise entries.malformed(f"{PREFIX}tokens is missing or empty")
    model = _read_model(entries, kind, len(texts))
    tokens, ids = _index(entries, texts)
    roles = find_roles(entries, tokens)
    whole, unused = _sort_by_type(entries, tokens, roles)
    usually_adds_bos = not isinstance(model, ByteLevel) or model.pre_tokenizer.adds_bos
    # Some of Gemma 4's files deny it, and llama.cpp overrules them.
    wants_bos = entries.flag("add_bos_token", usually_adds_bos) or kind == "gemma4"
    model_name = (entries.value("general.name", str, prefix="") or "").lower()
    is_phi3 = any(name in model_name for name in _PHI3_NAMES)
    return Vocabulary(
        name=entries.name,
        model=model,
        tokens=tokens,
        ids=ids,
        roles=roles,
        adds_bos=_adds(entries, "bos", roles.bos, wants_bos),
        adds_eos=_adds(entries, "eos", roles.eos, entries.flag("add_eos_token", False)),
        whole=whole,
        stripping=frozenset(whole).difference(_PHI3_UNSTRIPPED) if is_phi3 else frozenset(),
        unused=unused,
    )


def _read_model(entries: Entries, kind: str, size: int) -> SentencePiece | ByteLevel | CharacterLevel:
    if kind == "llama":
        return _read_sentence_piece(entries, size)
    # For SentencePiece, llama.cpp goes by add_space_prefix alone.
    if (scheme := entries.value("metaspace.prepend_scheme", str)) not in (None, "never"):
        raise entries.unsupported(f"the prepend_scheme {quote(scheme)} with BPE, which is not supported")
    return _read_byte_level(entries) if kind == "gpt2" else CharacterLevel(_read_merges(entries))


def _read_sentence_piece(entries: Entries, size: int) -> SentencePiece:
    scores = entries.array("scores", float, int, length=size) or [0.0] * size
    if any(score != score for score in scores):
        raise entries.malformed(f"{PREFIX}scores holds NaN")
    return SentencePiece(scores, entries.flag("add_space_prefix", True))


def _read_byte_level(entries: Entries) -> ByteLevel:
    if not (name := entries.value("pre", str)):
        logger.warning(
            "%s names no pre-tokenizer, so text may split otherwise than in the model's training. "
            "Convert the model again, or name its original tokenizer with tokenizer=.",
            entries.name,
        )
    if (pre_tokenizer := PRE_TOKENIZERS.get(name or "default")) is None:
        raise entries.unsupported(f"the pre-tokenizer {quote(name)}, which is not supported")
    return ByteLevel(_read_merges(entries), pre_tokenizer)


def _read_merges(entries: Entries) -> list[str]:
    if (merges := entries.array("merges", str)) is None:
        raise entries.malformed(f"{PREFIX}merges is missing")
    return merges


def _index(entries: Entries, texts: list[str]) -> tuple[list[str], dict[str, int]]:
    """The tokens, with a distinct text each, and their ids."""
    # llama.cpp reads tokens as C strings.
    if "\0" in "".join(texts):
        texts = [text.partition("\0")[0] for text in texts]
    tokens = [text or f"[EMPTY_{id_}]" for id_, text in enumerate(texts)]
    ids = dict(zip(tokens, range(len(tokens)), strict=True))
    if len(ids) == len(tokens):
        return tokens, ids
    ids = {}
    for id_, token in enumerate(tokens):
        # Tokens that differed in bytes that are not UTF-8 read alike by now.
        if token in ids and "\N{REPLACEMENT CHARACTER}" in token:
            token = tokens[id_] = f"[INVALID_{id_}]"
        if ids.setdefault(token, id_) != id_:
            raise entries.malformed(f"tokens {ids[token]} and {id_} are both {quote(token)}")
    return tokens, ids


def _sort_by_type(entries: Entries, tokens: list[str], roles: Roles) -> tuple[dict[str, bool], list[str]]:
    types = entries.array("token_type", int, length=len(tokens)) or []
    normal = int(TokenType.NORMAL)
    unusual = {id_: type_ for id_, type_ in enumerate(types) if type_ != normal} | roles.retyped
    whole, unused = {}, []
    for id_, type_ in sorted(unusual.items()):
        if type_ in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED):
            whole[tokens[id_]] = type_ != TokenType.USER_DEFINED
        elif type_ not in (TokenType.NORMAL, TokenType.BYTE):
            unused.append(tokens[id_])
    return whole, unused


def _adds(entries: Entries, role: str, id_: int | None, wanted: bool) -> bool:
    if wanted and id_ is None:
        logger.warning(
            "%s has no %s%s_token_id, so prompts go without that token.", entries.name, PREFIX, role
        )
    return wanted and id_ is not None
