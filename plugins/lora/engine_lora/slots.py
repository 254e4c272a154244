"""Decides which adapters hold the device's slots, and which requests must wait for one."""

import itertools
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

U = TypeVar("U", bound=Hashable)


@dataclass
class _Slot(Generic[U]):
    number: int
    users: dict[U, int] = field(default_factory=dict)
    """With their arrivals, oldest first."""


class Grant(NamedTuple, Generic[U]):
    users: list[U]
    slot: int
    is_new: bool
    """The slot has yet to be filled."""


class Slots(Generic[U]):
    """A user holds its adapter's slot to its end. An idle slot goes to the adapter that has waited longest.

    While one waits, later users may still join a slot that it could not have had anyway: one with a user
    that came before it. Those run out, and so nothing starves.
    """

    def __init__(self, count: int) -> None:
        self._empty = list(reversed(range(count)))
        # Least recently used first.
        self._held: OrderedDict[Hashable, _Slot[U]] = OrderedDict()
        self._waiting: dict[Hashable, OrderedDict[U, int]] = {}
        self._arrivals = itertools.count()
        self._has_changed = False

    def request(self, adapter: Hashable, user: U) -> None:
        self._waiting.setdefault(adapter, OrderedDict())[user] = next(self._arrivals)
        self._has_changed = True

    def release(self, adapter: Hashable, user: U) -> None:
        """Whether it waits or runs."""
        if (queue := self._waiting.get(adapter)) and user in queue:
            del queue[user]
            if not queue:
                del self._waiting[adapter]
        elif (slot := self._held.get(adapter)) and slot.users.pop(user, None) is not None:
            self._held.move_to_end(adapter)
        self._has_changed = True

    def vacate(self, adapter: Hashable) -> None:
        """Take back a new grant whose slot could not be filled."""
        self._empty.append(self._held.pop(adapter).number)

    def grant(self) -> Iterator[Grant[U]]:
        if not self._has_changed:
            return
        self._has_changed, blocked_since = False, None
        for adapter, queue in sorted(self._waiting.items(), key=lambda item: _oldest(item[1])):
            slot, is_new = self._held.get(adapter), adapter not in self._held
            if blocked_since is not None:
                if slot is None or not slot.users or _oldest(slot.users) > blocked_since:
                    continue
            elif slot is None:
                if (number := self._free_one()) is None:
                    blocked_since = _oldest(queue)
                    continue
                slot = self._held[adapter] = _Slot(number)
            slot.users |= self._waiting.pop(adapter)
            yield Grant(list(queue), slot.number, is_new)

    def _free_one(self) -> int | None:
        if self._empty:
            return self._empty.pop()
        idle = [adapter for adapter, slot in self._held.items() if not slot.users]
        # One that is about to be used again counts as the most recent.
        return self._held.pop(min(idle, key=self._waiting.__contains__)).number if idle else None


def _oldest(arrivals: dict[U, int]) -> int:
    return next(iter(arrivals.values()))
