"""The backend for what GGUF calls `gemma4`: SentencePiece's tokens, joined by a list of merges."""

from tokenizers import Regex, Tokenizer, normalizers, pre_tokenizers

from engine_gguf.tokenizer.merges import build_bpe
from engine_gguf.tokenizer.score_merger import SPACE
from engine_gguf.tokenizer.sentence_piece import build_decoder
from engine_gguf.tokenizer.vocabulary import CharacterLevel, Vocabulary


def build_character_level(vocabulary: Vocabulary, model: CharacterLevel) -> Tokenizer:
    backend = Tokenizer(build_bpe(vocabulary, model.merges, byte_fallback=True))
    backend.normalizer = normalizers.Replace(" ", SPACE)
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n+"), "isolated")
    backend.decoder = build_decoder(vocabulary, adds_space=False)
    return backend
