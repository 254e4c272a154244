"""The front's side: what each sequence could be offered, and how much of that it gets."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from engine.plugin import Outcome, Proposal, Proposer
from engine_speculate.ngrams import Match, NgramIndex
from engine_speculate.odds import Odds
from engine_speculate.options import SpeculativeConfig
from engine_speculate.pacer import Pacer

# Of each sequence, a draft model reads so many in the step that draws its first token.
_FEW_TOKENS = 8
# Of what it has read. Steps without drafts leave it behind, and stopping there would waste that reading.
_SMALL_REST = 1 / 4


@dataclass(eq=False, slots=True)
class Track:
    token_ids: Sequence[int]
    max_len: int
    index: NgramIndex | None
    match: Match | None = None
    drafted_at: int = 0
    """Its length after its last draft. A draft model has read about that far."""
    odds: dict[int, Odds] = field(default_factory=dict)
    """By kind of draft."""

    @property
    def kind(self) -> int:
        """A longer match is likelier to go on."""
        return self.match.length if self.match else 0

    @property
    def is_read(self) -> bool:
        return len(self.token_ids) - self.drafted_at <= max(_FEW_TOKENS, _SMALL_REST * self.drafted_at)

    def look_ahead(self) -> int:
        """How long a draft it could have now."""
        if self.index:
            self.match = self.index.find()
        return 0 if self.index and not self.match else self.max_len - len(self.token_ids)

    def propose(self, length: int) -> Proposal:
        return self.index.follow(self.match, length) if self.index and self.match else length


class PacedProposer(Proposer[Track]):
    def __init__(self, config: SpeculativeConfig) -> None:
        self._config, self._pacer = config, Pacer() if config.adaptive else None
        self._common_odds: defaultdict[int, Odds] = defaultdict(Odds)

    def track(self, token_ids: Sequence[int], max_len: int) -> Track:
        is_ngram = self._config.method == "ngram"
        return Track(
            token_ids, max_len, NgramIndex(token_ids, self._config.match_lengths) if is_ngram else None
        )

    def propose(self, tracks: Sequence[Track], room: int) -> Sequence[Proposal]:
        config, pacer, started_at = self._config, self._pacer, time.perf_counter()
        if len(tracks) > (config.disable_by_batch_size or len(tracks)):
            return ()
        if pacer and not pacer.allows_drafts(len(tracks)):
            return ()
        lengths = [max(min(track.look_ahead(), config.num_speculative_tokens), 0) for track in tracks]
        if pacer and config.model and not pacer.allows_catching_up(len(tracks)):
            lengths = [length * track.is_read for track, length in zip(tracks, lengths, strict=True)]
        if pacer and any(lengths):
            chosen = pacer.choose([self._odds_of(track).chance for track in tracks], lengths, room)
            lengths = [chosen[place] for place in range(len(tracks))]
        elif any(lengths):
            share = max(room // sum(map(bool, lengths)), 1)
            lengths = [min(length, share) for length in lengths]
        proposals = list(map(Track.propose, tracks, lengths)) if any(lengths) else []
        if pacer and not proposals:
            pacer.note_vain_search(time.perf_counter() - started_at)
        return proposals

    def observe(self, tracks: Sequence[Track], outcome: Outcome) -> None:
        if self._pacer:
            self._pacer.learn(len(tracks), outcome)
            for track, verdict in zip(tracks, outcome.verdicts, strict=False):
                self._odds_of(track).learn(verdict)
                if verdict.num_drafted:
                    track.drafted_at = len(track.token_ids)

    def _odds_of(self, track: Track) -> Odds:
        if track.kind not in track.odds:
            track.odds[track.kind] = Odds(self._common_odds[track.kind])
        return track.odds[track.kind]
