"""The backend for SentencePiece, which GGUF calls `llama`.

SentencePiece joins the two neighbours that make the token with the best score, the leftmost among equals.
The backend's BPE has a fixed rank for each pair instead. For most vocabularies, ranks can say the same.
"""

import logging
from collections import Counter, defaultdict

from tokenizers import Regex, Tokenizer, decoders, models, normalizers

from engine_gguf.tokenizer.decoding import dropping, respelling
from engine_gguf.tokenizer.score_merger import FINISHED, SPACE, ScoreMerger
from engine_gguf.tokenizer.vocabulary import SentencePiece, Vocabulary

logger = logging.getLogger(__name__)


def build_sentence_piece(
    vocabulary: Vocabulary, model: SentencePiece
) -> tuple[Tokenizer, ScoreMerger | None]:
    """The backend, and the merger that must prepare its input if ranks cannot stand for the scores."""
    scores = dict(zip(vocabulary.tokens, model.scores, strict=True))
    for token in vocabulary.whole:
        # The text left to merge has no whole token in it, unless its spaces turn into one's.
        if SPACE not in token:
            del scores[token]
    splits = _find_splits(scores)
    merger = None
    if not _ranks_suffice(scores, splits):
        merger = ScoreMerger(scores, model.adds_space)
        if len({scores[token] for token in splits}) == 1:
            logger.warning(
                "All tokens in %s have the same score, so text may split otherwise than in the model's "
                "training. Name its original tokenizer with tokenizer=.",
                vocabulary.name,
            )

    # Among equal scores, earlier tokens come first. Runs of a character grow before new ones start.
    ranked = sorted(splits, key=lambda token: (-len(token) if _is_run(token) else 0, vocabulary.ids[token]))
    ranked.sort(key=scores.__getitem__, reverse=True)
    unknown = vocabulary.roles.unknown
    bpe = models.BPE(
        vocabulary.ids,
        [pair for token in ranked for pair in splits[token]],
        unk_token=None if unknown is None else vocabulary.tokens[unknown],
        byte_fallback=True,
        ignore_merges=merger is not None,
    )
    backend = Tokenizer(bpe)
    backend.normalizer = _normalizer(model.adds_space, has_merger=merger is not None)
    backend.decoder = _decoder(vocabulary, model.adds_space)
    return backend, merger


def _find_splits(scores: dict[str, float]) -> dict[str, list[tuple[str, str]]]:
    """For each token that two others make, every such pair."""
    splits = defaultdict(list)
    longer = list(scores)
    for cut in sorted(set(map(len, scores))):
        longer = [token for token in longer if len(token) > cut]
        for token in longer:
            if (right := token[cut:]) in scores and (left := token[:cut]) in scores:
                splits[token].append((left, right))
    return splits


def _ranks_suffice(scores: dict[str, float], splits: dict[str, list[tuple[str, str]]]) -> bool:
    # The backend turns a character without a token into bytes at once, before it can join another.
    if not all(character in scores for character in set("".join(scores))):
        return False
    # Pairs that make one token never compete: however it is reached, it comes from the same pair.
    counts = Counter(map(scores.__getitem__, splits))
    ties = defaultdict(set)
    for token in splits:
        if counts[scores[token]] > 1:
            ties[scores[token]].add(token)
    # Where all the runs of one character tie, as Llama 2's spaces do, the longest is also the leftmost.
    return all(tied == _runs_of(min(tied)[0], splits) for tied in ties.values())


def _runs_of(character: str, splits: dict[str, list[tuple[str, str]]]) -> set[str]:
    return {token for token in splits if not token.strip(character)}


def _is_run(token: str) -> bool:
    return not token.strip(token[0])


def _normalizer(adds_space: bool, has_merger: bool) -> normalizers.Normalizer:
    steps: list[normalizers.Normalizer] = [normalizers.Prepend(SPACE)] if adds_space else []
    if has_merger:
        steps.append(normalizers.Replace(Regex(rf"\A{SPACE if adds_space else ''}{FINISHED}"), ""))
    return normalizers.Sequence([*steps, normalizers.Replace(" ", SPACE)])


def _decoder(vocabulary: Vocabulary, adds_space: bool) -> decoders.Decoder:
    verbatim = [token for token, is_control in vocabulary.whole.items() if is_control and SPACE in token]
    steps = [
        *dropping(vocabulary.unused),
        decoders.Replace(SPACE, " "),
        *(respelling(token.replace(SPACE, " "), token) for token in verbatim),
        decoders.ByteFallback(),
        decoders.Fuse(),
    ]
    return decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if adds_space else steps)
