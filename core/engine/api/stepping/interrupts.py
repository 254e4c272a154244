"""Makes Ctrl-C wait for the end of a step, so that it never leaves one half recorded."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def interrupts_deferred() -> Iterator[None]:
    """A second Ctrl-C does not wait."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    is_waiting = False

    def defer(number: int, frame: FrameType | None) -> None:
        nonlocal is_waiting
        is_waiting = not is_waiting
        if not is_waiting:
            handler(number, frame)

    signal.signal(signal.SIGINT, defer)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if is_waiting:
            handler(signal.SIGINT, None)
