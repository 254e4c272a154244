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
        self._submitted: dict[RequestHandler[Any, Any], dict[Ticket, Request]] = {
            handler: {} for handler in handlers
        }
        self._passed: deque[Request] = deque()

    def enter(self, request: Request) -> None:
        """Hand it to the handlers that have yet to see it, until one holds it back."""
        for handler, ticket in request.tickets.items():
            if ticket not in self._submitted[handler]:
                self._submitted[handler][ticket] = request
                if not handler.submit(ticket):
                    return
        self._passed.append(request)

    def take_passed(self) -> Iterator[tuple[Request, EngineError | None]]:
        """The requests that may be scheduled, and those that have failed."""
        for handler, requests in self._submitted.items():
            for ticket, error in list(handler.take_ready()) if requests else ():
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
        for handler, requests in self._submitted.items():
            if requests and any(tickets := [choice.request.tickets.get(handler) for choice in choices]):
                data[handler.feature] = handler.describe(tickets)
        return data

    def withdraw(self, request: Request) -> None:
        """It may enter again."""
        for handler, ticket in request.tickets.items():
            if self._submitted[handler].pop(ticket, None):
                handler.release(ticket)

    def leave(self, request: Request) -> None:
        self.withdraw(request)
        # Its caller may hold on to it, but not to what its tickets keep in memory.
        request.tickets = {}

    def reset(self) -> None:
        self._passed.clear()
        for handler, requests in self._submitted.items():
            requests.clear()
            handler.reset()
