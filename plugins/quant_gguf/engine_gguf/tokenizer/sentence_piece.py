"""The backend for SentencePiece, which GGUF calls `llama`.

SentencePiece joins the two neighbours that make the token with the best score, the leftmost among equals.
The backend's BPE has a fixed rank for each pair instead. For most vocabularies, ranks can say the same.
"""

import logging

import numpy as np
from numpy.typing import NDArray
from tokenizers import Regex, Tokenizer, decoders, models, normalizers

from engine_gguf.tokenizer.decoding import dropping, respelling
from engine_gguf.tokenizer.score_merger import FINISHED, SPACE, ScoreMerger
from engine_gguf.tokenizer.splits import find_splits
from engine_gguf.tokenizer.vocabulary import SentencePiece, Vocabulary

logger = logging.getLogger(__name__)


def build_sentence_piece(
    vocabulary: Vocabulary, model: SentencePiece
) -> tuple[Tokenizer, ScoreMerger | None]:
    """The backend, and the merger that must prepare its input if ranks cannot stand for the scores."""
    # The text left to merge has no whole token in it, unless its spaces turn into one's.
    is_mergeable = np.ones(len(vocabulary.tokens), bool)
    is_mergeable[[vocabulary.ids[token] for token in vocabulary.whole if SPACE not in token]] = False
    texts = np.array(vocabulary.tokens, object)[is_mergeable]
    scores = np.array(model.scores, np.float64)[is_mergeable]
    tokens = texts.tolist()
    splits = find_splits(tokens)
    made = np.flatnonzero(np.bincount(splits.made))

    runs = _tied_runs(texts[made], scores[made])
    merger = None
    if runs is None or _joins_tokenless_character(tokens, vocabulary.ids):
        merger = ScoreMerger(dict(zip(tokens, scores.tolist(), strict=True)), model.adds_space)
    if runs is None and scores[made].min() == scores[made].max():
        logger.warning(
            "All tokens in %s have the same score, so text may split otherwise than in the model's training. "
            "Name its original tokenizer with tokenizer=.",
            vocabulary.name,
        )

    # Among equal scores, longer runs come first, and otherwise earlier tokens.
    tie_breakers = np.arange(len(tokens))
    if runs is not None:
        tie_breakers[made[runs]] = [-len(run) for run in texts[made[runs]]]
    # Pairs that make one token never compete: however it is reached, it comes from the same pair.
    order = np.lexsort((tie_breakers[splits.made], -scores[splits.made]))
    unknown = vocabulary.roles.unknown
    bpe = models.BPE(
        vocabulary.ids,
        list(zip(texts[splits.left[order]], texts[splits.right[order]], strict=True)),
        unk_token=None if unknown is None else vocabulary.tokens[unknown],
        byte_fallback=True,
        ignore_merges=merger is not None,
    )
    backend = Tokenizer(bpe)
    backend.normalizer = _normalizer(model.adds_space, has_merger=merger is not None)
    backend.decoder = build_decoder(vocabulary, model.adds_space)
    return backend, merger


def _tied_runs(texts: NDArray[np.object_], scores: NDArray[np.float64]) -> NDArray[np.bool_] | None:
    """Which tokens tie, or None unless each tie is among all the runs of one character.

    Llama 2's spaces tie in that way. The longest run on offer is then also the leftmost.
    """
    values, counts = np.unique(scores, return_counts=True)
    ties = values[counts > 1]
    for score in ties:
        tied = texts[scores == score].tolist()
        character = tied[0][0]
        if tied != [text for text in texts if not text.strip(character)]:
            return None
    return np.isin(scores, ties)


def _joins_tokenless_character(tokens: list[str], ids: dict[str, int]) -> bool:
    """The backend turns a character without a token into bytes at once, before it can join anything."""
    # No space is left in the text by the time it is merged.
    tokenless = {character for character in set("".join(tokens)) if character not in ids} - {" "}
    return bool(tokenless) and any(
        character in tokenless and (rest in ids or rest in tokenless)
        for token in tokens
        for character, rest in ((token[0], token[1:]), (token[-1], token[:-1]))
    )


def _normalizer(adds_space: bool, has_merger: bool) -> normalizers.Normalizer:
    steps: list[normalizers.Normalizer] = [normalizers.Prepend(SPACE)] if adds_space else []
    if has_merger:
        steps.append(normalizers.Replace(Regex(rf"\A{SPACE if adds_space else ''}{FINISHED}"), ""))
    return normalizers.Sequence([*steps, normalizers.Replace(" ", SPACE)])


def build_decoder(vocabulary: Vocabulary, adds_space: bool) -> decoders.Decoder:
    verbatim = [token for token, is_control in vocabulary.whole.items() if is_control and SPACE in token]
    steps = [
        *dropping(vocabulary.unused),
        decoders.Replace(SPACE, " "),
        *(respelling(token.replace(SPACE, " "), token) for token in verbatim),
        decoders.ByteFallback(),
        decoders.Fuse(),
    ]
    return decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if adds_space else steps)
