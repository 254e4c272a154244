"""Takes each request past the plugins that have a ticket for it, on its way to the scheduler."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from engine.api.request import Choice, Request
from engine.errors import EngineError
from engine.plugin import RequestHandler, Ticket


class Gates:
    """All requests pass the handlers in one order, so that no two can each hold what the other waits for."""

    def __init__(self, handlers: Sequence[RequestHandler[Any, Any]]) -> None:
        self._handlers = {handler.feature: handler for handler in handlers}
        self._submitted: dict[str, dict[Ticket, Request]] = {feature: {} for feature in self._handlers}
        self._passed: deque[Request] = deque()

    def enter(self, request: Request) -> None:
        """Hand it to the handlers that have yet to see it, until one holds it back."""
        for feature, ticket in request.tickets.items():
            if ticket not in self._submitted[feature]:
                self._submitted[feature][ticket] = request
                if not self._handlers[feature].submit(ticket):
                    return
        self._passed.append(request)

    def take_passed(self) -> Iterator[tuple[Request, EngineError | None]]:
        """The requests that may be scheduled, and those that have failed."""
        for feature, requests in self._submitted.items():
            for ticket, error in list(self._handlers[feature].take_ready()) if requests else ():
                if error:
                    yield requests[ticket], error
                else:
                    self.enter(requests[ticket])
        while self._passed:
            if (request := self._passed.popleft()).num_unfinished:
                yield request, None

    def describe(self, choices: Sequence[Choice]) -> dict[str, object]:
        """What each feature's handler in the worker should know of a step."""
        data = {}
        for feature, requests in self._submitted.items():
            if requests and any(tickets := [choice.request.tickets.get(feature) for choice in choices]):
                data[feature] = self._handlers[feature].describe(tickets)
        return data

    def withdraw(self, request: Request) -> None:
        """It may enter again."""
        for feature, ticket in request.tickets.items():
            if self._submitted[feature].pop(ticket, None):
                self._handlers[feature].release(ticket)

    def reset(self) -> None:
        self._passed.clear()
        for feature, requests in self._submitted.items():
            requests.clear()
            self._handlers[feature].reset()
