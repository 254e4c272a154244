"""A replica's speculation: gets a step's drafts from the proposer, and tells that how they fared."""

import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from engine.api.request import Choice
from engine.api.stepping.draft_cache import DraftCache
from engine.api.stepping.drafting import Describe, Drafting
from engine.parallel.worker import Worker
from engine.plugin import Outcome, Plan, Proposal, Speculation, Verdict
from engine.scheduling.scheduler import Schedule, Scheduler

_NO_DRAFT = Verdict(0, 0, False)


@dataclass(slots=True)
class _Round:
    """Of a step."""

    schedule: Schedule[Choice]
    tracks: list[Any]
    """Empty unless all its sequences are decoding."""
    started_at: float
    is_undelayed: bool
    drafting: Drafting | None = None
    drawn: dict[Choice, int] = field(default_factory=dict)
    """The position up to which the draft model has computed each sequence."""


class Speculator:
    def __init__(self, speculation: Speculation, draft_plan: Plan | None) -> None:
        self._feature, self._proposer = speculation.feature, speculation.open_proposer()
        self._draft_plan = draft_plan

    def start_afresh(self, worker: Worker, plan: Plan, scheduler: Scheduler[Choice], overlaps: bool) -> None:
        self._worker, self._plan, self._scheduler, self._overlaps = worker, plan, scheduler, overlaps
        self.draft_cache = DraftCache(self._draft_plan) if self._draft_plan else None
        self._tracks: dict[Choice, object] = {}
        self._rounds: deque[_Round] = deque()
        self._ended_at, self._is_queue_stuck = 0.0, False
        self._barred: set[Choice] = set()

    @property
    def is_drafting(self) -> bool:
        """Whether the worker still owes the drafts of the step that was last begun."""
        drafting = self._rounds[-1].drafting
        return drafting is not None and not drafting.is_done

    def needs_tokens(self, in_flight: Schedule[Choice]) -> bool:
        """Whether the next step has to wait for this one's results."""
        if in_flight.drafts:
            return True
        will_admit = self._scheduler.waiting and not self._is_queue_stuck
        if will_admit or len(in_flight.sampled) < len(in_flight.sequences):
            return False
        return any(self._propose(self._tracks_of([each for each in in_flight.sampled if not each.finished])))

    def begin(self, schedule: Schedule[Choice], describe: Describe) -> None:
        """Every step is begun, completed and ended, in order."""
        is_overlapped, is_decoding = bool(self._rounds), len(schedule.token_ids) == len(schedule.sampled)
        tracks = self._tracks_of(schedule.sampled) if is_decoding else []
        round_ = _Round(schedule, tracks, time.perf_counter(), is_overlapped or not self._overlaps)
        self._rounds.append(round_)
        self._is_queue_stuck = is_decoding and bool(self._scheduler.waiting)
        if not is_overlapped and (lengths := self._make_room(schedule, self._propose(tracks))):
            flag = {self._feature: True}
            round_.drafting = Drafting(
                lengths,
                self._worker,
                self.draft_cache,
                lambda choices: {} if self.draft_cache else {**describe(choices), **flag},
            )

    def complete(self) -> None:
        """Put what the worker has drawn into the schedule."""
        if (round_ := self._rounds[-1]).drafting:
            round_.schedule.drafts |= {each: draft for each, draft in round_.drafting.read().items() if draft}
            lengths = round_.drafting.lengths
            round_.drawn = {each: len(each.token_ids) + length - 1 for each, length in lengths.items()}

    def end(self, verdicts: Mapping[Choice, Verdict], redone: set[Choice]) -> None:
        """Those to be `redone` get no draft in the next step."""
        self._barred = redone
        round_, earlier_end, self._ended_at = self._rounds.popleft(), self._ended_at, time.perf_counter()
        if self.draft_cache:
            for choice, end in round_.drawn.items():
                self.draft_cache.record(choice, min(end, len(choice.token_ids) - 1))
        if round_.tracks:
            schedule, drafting = round_.schedule, round_.drafting
            outcome = Outcome(
                [verdicts.get(choice, _NO_DRAFT) for choice in schedule.sampled] if verdicts else (),
                self._ended_at - max(round_.started_at, earlier_end),
                drafting.seconds if drafting else 0,
                has_caught_up=drafting is not None and drafting.has_caught_up,
                is_plain=round_.is_undelayed and not (schedule.drafts or drafting),
            )
            self._proposer.observe(round_.tracks, outcome)

    def forget(self, choice: Choice) -> None:
        self._tracks.pop(choice, None)
        self._is_queue_stuck = False
        if self.draft_cache:
            self.draft_cache.release(choice)

    def _tracks_of(self, choices: Sequence[Choice]) -> list[Any]:
        tracks, longest = self._tracks, (self._draft_plan or self._plan).max_model_len
        for choice in [choice for choice in choices if choice not in tracks]:
            # The token after a draft needs room too.
            tracks[choice] = self._proposer.track(choice.token_ids, min(choice.max_len - 1, longest))
        return [tracks[choice] for choice in choices]

    def _propose(self, tracks: list[Any]) -> Sequence[Proposal]:
        room = self._plan.max_num_samples - len(tracks)
        return self._proposer.propose(tracks, room) if tracks and room else ()

    def _make_room(self, schedule: Schedule[Choice], proposals: Sequence[Proposal]) -> dict[Choice, int]:
        """Drafts go into the schedule. Returns the lengths of those that the worker is to draw."""
        plan, drawing, lengths = self._plan, self._draft_plan or self._plan, dict[Choice, int]()
        room = plan.max_num_samples - len(schedule.sampled)
        for choice, proposal in zip(schedule.sampled, proposals, strict=False):
            if isinstance(proposal, list):
                draft = list(takewhile(range(choice.recipe.vocab_size).__contains__, proposal))
                wanted = len(draft)
            else:
                draft, wanted = None, proposal if len(lengths) < drawing.max_num_seqs else 0
            wanted = min(wanted, room, plan.max_draft_tokens, drawing.max_model_len - len(choice.token_ids))
            if wanted <= 0 or choice in self._barred:
                continue
            length = self._scheduler.make_room_for_draft(choice, wanted)
            room -= length
            if length and draft:
                schedule.drafts[choice] = draft[:length]
            elif length:
                lengths[choice] = length
        return lengths
