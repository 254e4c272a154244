"""Finds the request that keeps killing workers, by letting each suspect run alone for a moment."""

from collections import deque
from collections.abc import Collection

from engine.api.request import Choice, Request

_FAULTS_TO_SUSPECT = 2
# The first trial is short, because a full batch of innocents may have to go through it. A fault that comes
# only now and then while decoding gets past it, so each further one is longer.
_FIRST_TRIAL_TOKENS, _TRIAL_GROWTH = 4, 16


class Quarantine:
    """While there are suspects, one at a time is on trial, and no other request runs."""

    def __init__(self) -> None:
        self._suspects: deque[Request] = deque()
        self._goals: dict[Choice, int] = {}
        self.on_trial: Request | None = None

    @property
    def is_on(self) -> bool:
        return bool(self.on_trial or self._suspects)

    def suspects(self, request: Request) -> bool:
        return request is self.on_trial or request in self._suspects

    def blame(self, in_flight: Collection[Request], replica: object) -> Request | None:
        """Take note of a fault. Returns the culprit, if there is no doubt."""
        accused, self.on_trial, self._goals = self.on_trial, None, {}
        for request in in_flight:
            request.faults.append(replica)
        if accused is None:
            self._suspects += [request for request in in_flight if len(request.faults) >= _FAULTS_TO_SUSPECT]
        elif accused in in_flight:
            return accused
        else:
            self._suspects.appendleft(accused)
        return None

    def list_cleared(self) -> list[Choice]:
        """The completions on trial that have got far enough, and should make room for the others."""
        return [
            choice for choice, goal in self._goals.items() if choice.finished or len(choice.token_ids) >= goal
        ]

    def has_verdict(self) -> bool:
        """Whether it is time for `next_trial`."""
        return len(self.list_cleared()) == len(self._goals)

    def next_trial(self) -> Request | None:
        self.on_trial, self._goals = None, {}
        while self._suspects and not self.on_trial:
            if (suspect := self._suspects.popleft()).num_unfinished:
                length = _FIRST_TRIAL_TOKENS * _TRIAL_GROWTH ** (len(suspect.faults) - _FAULTS_TO_SUSPECT)
                self.on_trial = suspect
                self._goals = {choice: len(choice.token_ids) + length for choice in suspect.choices}
        return self.on_trial
