"""Lets threads share an engine: one steps for all, and the others wake after each of its steps."""

import threading
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager


class Turns:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._turn_ended = threading.Condition()

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        finally:
            self._announce()

    def step_or_wait(self, step: Callable[[], None], inbox: Sized) -> None:
        """Return after one step, whoever ran it, or at once if the inbox holds something.

        Queueing for the lock would not do: a thread that steps takes it straight back, to its last token.
        """
        with self._turn_ended:
            if inbox:
                return
            if not self._lock.acquire(blocking=False):
                self._turn_ended.wait()
                return
        try:
            step()
        finally:
            self._lock.release()
            self._announce()

    def _announce(self) -> None:
        with self._turn_ended:
            self._turn_ended.notify_all()
