"""Puts a vocabulary's backend, special tokens and chat templates together."""

from tokenizers import AddedToken, processors

from engine_gguf.tokenizer.byte_level import build_byte_level
from engine_gguf.tokenizer.character_level import build_character_level
from engine_gguf.tokenizer.gguf_tokenizer import GGUFTokenizer
from engine_gguf.tokenizer.sentence_piece import build_sentence_piece
from engine_gguf.tokenizer.vocabulary import CharacterLevel, SentencePiece, Vocabulary
from engine_gguf.tokenizer.whole_tokens import WholeTokens


def assemble(vocabulary: Vocabulary, chat_templates: str | dict[str, str] | None) -> GGUFTokenizer:
    if isinstance(vocabulary.model, SentencePiece):
        backend, merger = build_sentence_piece(vocabulary, vocabulary.model)
    elif isinstance(vocabulary.model, CharacterLevel):
        backend, merger = build_character_level(vocabulary, vocabulary.model), None
    else:
        backend, merger = build_byte_level(vocabulary, vocabulary.model), None
    backend.add_tokens(
        [
            AddedToken(token, special=is_control, normalized=False, rstrip=token in vocabulary.stripping)
            for token, is_control in vocabulary.whole.items()
        ]
    )
    whole_tokens = WholeTokens(vocabulary.whole, vocabulary.stripping)
    tokenizer = GGUFTokenizer.around(backend, whole_tokens, merger, clean_up_tokenization_spaces=False)
    tokenizer.chat_template = chat_templates
    # Given to the constructor, these would all be matched whole, whatever their types.
    for attribute, token in _named_tokens(vocabulary).items():
        setattr(tokenizer, attribute, token)
    tokenizer._add_bos_token, tokenizer._add_eos_token = vocabulary.adds_bos, vocabulary.adds_eos
    backend.post_processor = _post_processor(vocabulary)
    return tokenizer


def _named_tokens(vocabulary: Vocabulary) -> dict[str, str]:
    roles = vocabulary.roles
    ids = {
        "bos_token": roles.bos,
        "eos_token": roles.eos,
        "unk_token": roles.unknown,
        "pad_token": roles.padding,
    }
    tokens = {name: vocabulary.tokens[id_] for name, id_ in ids.items() if id_ is not None}
    # Named tokens vanish from the output, and some files pad with an ordinary one such as "!".
    return {
        name: token
        for name, token in tokens.items()
        if name in ("bos_token", "eos_token") or vocabulary.whole.get(token)
    }


def _post_processor(vocabulary: Vocabulary) -> processors.PostProcessor:
    """Unlike transformers' own, this takes tokens that have a space or a colon in them."""
    bos = ["bos"] if vocabulary.adds_bos else []
    eos = ["eos"] if vocabulary.adds_eos else []
    ids = {"bos": vocabulary.roles.bos, "eos": vocabulary.roles.eos}
    single = [*bos, "$A", *eos]
    return processors.TemplateProcessing(
        single=single,
        pair=[*single, *(f"{piece}:1" for piece in [*bos, "$B", *eos])],
        special_tokens=[
            {"id": role, "ids": [id_], "tokens": [vocabulary.tokens[id_]]}
            for role, id_ in ids.items()
            if id_ is not None
        ],
    )
