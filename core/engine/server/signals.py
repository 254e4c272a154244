"""Requests to stop. They are counted, not raised, so that none can break into the cleaning up."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

_SIGNALS = signal.SIGINT, signal.SIGTERM


class StopRequests:
    def __init__(self) -> None:
        self.count, self._interrupts = 0, False

    def __enter__(self) -> Self:
        for number in _SIGNALS:
            signal.signal(number, self._receive)
        return self

    def __exit__(self, *exception: object) -> None:
        # The process is about to end, with a status that a late signal must not replace.
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_IGN)

    @contextmanager
    def interrupting(self) -> Iterator[None]:
        """For work that cannot look at the count. The first request raises `KeyboardInterrupt` in it."""
        self._interrupts = True
        try:
            if self.count:
                raise KeyboardInterrupt
            yield
        finally:
            self._interrupts = False

    def _receive(self, *_: object) -> None:
        self.count += 1
        if self._interrupts and self.count == 1:
            raise KeyboardInterrupt
