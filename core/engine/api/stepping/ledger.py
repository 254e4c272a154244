"""The requests that are open, whichever replica has them, and which of them have news."""

from collections.abc import Iterable
from typing import TypeAlias

from engine.api.outputs import FinishReason
from engine.api.request import Choice, News, Request
from engine.api.stepping.meter import Meter
from engine.errors import EngineError

Deliveries: TypeAlias = list[tuple[Request, News]]


class Ledger:
    def __init__(self) -> None:
        self.meter = Meter()
        self.requests: dict[Request, None] = {}
        """In order of arrival."""
        self._with_news: dict[Request, None] = {}
        self._blamed_faults: list[object] = []
        self.explained_faults: list[object] = []
        """As in `Request.faults`: those that were a request's doing."""

    def blame(self, culprit: Request) -> None:
        self._blamed_faults += culprit.faults

    def open(self, requests: Iterable[Request]) -> None:
        self.requests.update(dict.fromkeys(requests))

    def end(self, choice: Choice, reason: FinishReason, stop_reason: str | None = None) -> None:
        choice.end(reason, stop_reason)
        self.note_news(choice)

    def note_news(self, choice: Choice) -> None:
        """It has a new token, or has just ended."""
        if choice.finish_reason:
            self.meter.note_finished(choice)
            # Until another request comes through, it may be the workers that fail whatever they are given.
            while self._blamed_faults and choice.finish_reason in ("stop", "length"):
                self.explained_faults.append(self._blamed_faults.pop())
        if choice.request.may_report:
            self._with_news[choice.request] = None

    def take_news(self, takes_all: bool) -> Deliveries:
        """Or else only first and last outputs. The others wait, and grow."""
        due = [
            each for each in self._with_news if takes_all or not (each.has_reported and each.num_unfinished)
        ]
        deliveries: Deliveries = [(request, request.take_output()) for request in due]
        for request in due:
            del self._with_news[request]
            if not request.num_unfinished:
                del self.requests[request]
                # Its caller may hold on to it. Long prompts and adapters should not wait for the collector.
                request.choices, request.tickets = [], {}
        return deliveries

    def fail_all(self, error: EngineError) -> Deliveries:
        deliveries: Deliveries = [(request, error) for request in self.requests]
        self.meter.note_failed(self.requests)
        self.requests, self._with_news = {}, {}
        return deliveries
