"""Has the worker draw drafts, in steps that follow each other without a word from the front."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from itertools import takewhile
from typing import TypeAlias

import numpy as np

from engine.api.request import Choice
from engine.api.stepping.draft_cache import DraftCache
from engine.api.stepping.steps import build_step, list_edits, list_knobs
from engine.parallel.worker import Worker
from engine.runtime.messages import FAILED_TOKEN, NO_SAMPLING, Sampling, Step
from engine.scheduling.scheduler import Schedule
from engine.scheduling.sequence import Sequence as Tokens

Describe: TypeAlias = Callable[[Sequence[Choice]], Mapping[str, object]]


class Drafting:
    """A draft is drawn with the noise that its verification will have, so that like models agree.

    It keeps to the penalties and bans of its first token, and knows of no grammar.
    """

    def __init__(
        self, lengths: Mapping[Choice, int], worker: Worker, cache: DraftCache | None, describe: Describe
    ) -> None:
        """With a `cache`, the draft model draws. Otherwise the engine's own does, in described steps."""
        catching_up: list[Step] = []
        # The longest first, so that those that go on keep their places.
        choices = sorted(lengths, key=lengths.__getitem__, reverse=True)
        holders = {
            choice: holder
            for choice in choices
            if (holder := cache.prepare(choice, lengths[choice], lengths, catching_up) if cache else choice)
        }
        self.lengths = {choice: lengths[choice] for choice in holders}
        self.has_caught_up = bool(catching_up)
        steps = [(step, NO_SAMPLING) for step in catching_up] + list(self._list_steps(holders, describe))
        self._drawn = worker.draft(steps)

    @property
    def is_done(self) -> bool:
        return self._drawn.value is not None

    @property
    def seconds(self) -> float:
        return self._drawn.value.seconds if self._drawn.value else 0

    def read(self) -> dict[Choice, list[int]]:
        assert self._drawn.value
        drawn = list(filter(None, self._drawn.value.token_ids))
        return {
            choice: list(takewhile(FAILED_TOKEN.__ne__, [step[place] for step in drawn[:length]]))
            for place, (choice, length) in enumerate(self.lengths.items())
        }

    def _list_steps(
        self, holders: dict[Choice, Tokens], describe: Describe
    ) -> Iterator[tuple[Step, Sampling]]:
        all_choices = list(holders)
        edits_of_first = cache(lambda count: list_edits(all_choices[:count], {}))
        for depth in range(max(self.lengths.values(), default=0)):
            choices = [choice for choice in all_choices if self.lengths[choice] > depth]
            schedule: Schedule[Tokens] = Schedule([holders[choice] for choice in choices])
            for place, (choice, holder) in enumerate(zip(choices, schedule.sequences, strict=True)):
                num_known = len(choice.token_ids)
                unread = (
                    [~place] if depth else choice.token_ids[min(holder.num_scheduled_tokens, num_known - 1) :]
                )
                schedule.token_ids += unread
                schedule.starts.append(num_known + depth - len(unread))
                schedule.lengths.append(len(unread))
                schedule.known_lengths.append(num_known)
            step = build_step(schedule, describe(choices))
            rows = step.lengths.cumsum(dtype=np.int32) - 1
            yield step, Sampling(rows, list_knobs(choices, depth), edits=edits_of_first(len(choices)))
