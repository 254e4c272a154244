"""Finds the request that keeps killing workers, by letting each suspect run alone for a moment."""

from collections import deque
from collections.abc import Collection

from engine.api.request import Request

_FAULTS_TO_SUSPECT = 2
# Two steps are in flight at a fault. Past them, a suspect has done alone all that it was doing then.
_TRIAL_TOKENS = 4


class Quarantine:
    """While there are suspects, one at a time is on trial, and no other request runs."""

    def __init__(self) -> None:
        self._suspects: deque[Request] = deque()
        self._goals: list[int] = []
        self.on_trial: Request | None = None

    @property
    def is_on(self) -> bool:
        return bool(self.on_trial or self._suspects)

    def blame(self, in_flight: Collection[Request]) -> Request | None:
        """Take note of a fault. Returns the culprit, if there is no doubt."""
        accused, self.on_trial = self.on_trial, None
        if accused is None:
            for request in in_flight:
                request.num_faults += 1
            self._suspects += [request for request in in_flight if request.num_faults >= _FAULTS_TO_SUSPECT]
        elif accused in in_flight:
            return accused
        else:
            self._suspects.appendleft(accused)
        return None

    def has_verdict(self) -> bool:
        """Whether it is time for `next_trial`."""
        return self.on_trial is None or all(
            choice.finished or len(choice.token_ids) >= goal
            for choice, goal in zip(self.on_trial.choices, self._goals, strict=False)
        )

    def next_trial(self) -> Request | None:
        self.on_trial = None
        while self._suspects and not self.on_trial:
            if (suspect := self._suspects.popleft()).num_unfinished:
                self.on_trial = suspect
                self._goals = [len(choice.token_ids) + _TRIAL_TOKENS for choice in suspect.choices]
        return self.on_trial
