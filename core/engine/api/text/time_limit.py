"""Stops Python code that runs for too long, on any thread. A single call into C is not cut short.

A signal would reach only the main thread, and a trace function makes a chat template three times slower.
"""

import ctypes
import threading
import time
from collections.abc import Callable
from functools import cache
from typing import TypeVar

T = TypeVar("T")
_CHECK_SECONDS = 1
_deadlines: dict[int, float] = {}
"""By thread. The lock keeps a thread from leaving `call_within` just as it is interrupted."""
_lock = threading.Lock()


class _Overdue(BaseException):
    """No `except Exception` on its way may swallow it."""


def call_within(seconds: float, work: Callable[[], T]) -> T:
    """Or raise `TimeoutError`. The work may stop anywhere, so it must change nothing that outlasts it."""
    thread = threading.get_ident()
    try:
        try:
            with _lock:
                _start_watching()
                _deadlines[thread] = time.monotonic() + seconds
            return work()
        finally:
            with _lock:
                _deadlines.pop(thread, None)
    except _Overdue:
        raise TimeoutError from None


@cache
def _start_watching() -> None:
    threading.Thread(target=_watch, name="engine-time-limit", daemon=True).start()


def _watch() -> None:
    while True:
        time.sleep(_CHECK_SECONDS)
        with _lock:
            for thread in [each for each, deadline in _deadlines.items() if deadline < time.monotonic()]:
                del _deadlines[thread]
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(_Overdue))
