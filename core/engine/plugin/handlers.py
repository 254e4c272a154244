"""How a feature takes part in serving: a `RequestHandler` in the front, and a `StepHandler` in the worker."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, TypeVar

from engine.errors import EngineError

if TYPE_CHECKING:
    from torch import Tensor

    from engine.kernels.layout import Ints


@dataclass(eq=False)
class Ticket:
    """A handler's record of one request. Subclass it."""

    salt: bytes
    """Whatever the feature adds to the KV cache's content. Only equal salts share prefixes."""


TicketT = TypeVar("TicketT", bound=Ticket)
DataT = TypeVar("DataT")


class RequestHandler(ABC, Generic[TicketT, DataT]):
    """Holds requests back from the scheduler until it has what they need, and tells the worker about them.

    `admit` and `may_block` run on the callers' threads, several at once. The rest runs on whichever thread is
    stepping. As it stands here, that rest holds nothing back and tells nothing.

    Each replica has a handler of its own. Only the first one admits, and its tickets may go to any.
    """

    feature: str
    argument: str
    """The keyword of `generate` that it reads."""

    @abstractmethod
    def admit(self, value: object) -> TicketT | None:
        """A new ticket, or None if the request is not its concern. A `RequestError` refuses the request.

        The value is None where the caller gave none. A ticket may never be submitted, so it holds nothing.
        """

    def may_block(self, value: object) -> bool:
        """Whether admitting this value could take long, and should be kept off an event loop."""
        return value is not None

    def submit(self, ticket: TicketT) -> bool:
        """Whether it may run at once, to its end. If not, `take_ready` reports it later."""
        return True

    def take_ready(self) -> Iterable[tuple[TicketT, EngineError | None]]:
        """Before each step: the tickets held back that may now run, or that have failed."""
        return ()

    def describe(self, tickets: Sequence[TicketT | None]) -> DataT | None:
        """Plain data for the worker, given each sequence's ticket. Not called if none has one."""
        return None

    def release(self, ticket: TicketT) -> None:
        """Its request has ended or been set aside, ready or not. Its steps have been sent to the worker."""

    def reset(self) -> None:
        """Forget every ticket, and whatever the worker has been told: a step has broken off.

        After this or `release`, a ticket may be submitted again, and its steps may go to a new worker.
        """


@dataclass(frozen=True, slots=True)
class StepRows:
    lengths: Ints
    """The rows of each sequence. They lie end to end, and any padding follows."""
    num_rows: int
    read_token_ids: Callable[[], Tensor]
    """Of all rows, on the device."""


class StepHandler(ABC, Generic[DataT]):
    """Runs eagerly before every forward, and fills the buffers of fixed address that its wrappers read.

    A graph repeats what the wrappers did when it was captured, so each different thing that they can do is a
    *variant*, with graphs of its own.
    """

    feature: str
    num_variants = 1

    @abstractmethod
    def prepare(self, data: DataT | None, rows: StepRows) -> int:
        """Take what the feature's `RequestHandler` said of this step, if anything, and return the variant."""

    @abstractmethod
    def rehearse(self, variant: int, rows: StepRows) -> None:
        """Prepare a made-up step, in which the wrappers do all that they can in this variant."""

    def close(self) -> None:
        """Let go of the device's memory."""
