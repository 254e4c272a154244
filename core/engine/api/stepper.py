"""The thread that steps for an `AsyncLLM`, and keeps an eye on its worker in between."""

import threading
import time
from collections.abc import Sequence
from contextlib import suppress

from engine.api.front import CLOSED, Front
from engine.api.output_stream import Courier
from engine.api.request import Request
from engine.errors import EngineError

_CHECK_SECONDS = 1


class Stepper:
    def __init__(self, front: Front) -> None:
        self._front = front
        self._wake = threading.Condition()
        self._thread = threading.Thread(target=self._run, name="engine-steps", daemon=True)
        self._is_closing = False
        self._thread.start()

    def submit(self, requests: Sequence[Request]) -> None:
        with self._wake:
            if self._is_closing:
                raise EngineError(CLOSED)
            self._front.loop.submit(requests)
            self._wake.notify()

    def abort(self, requests: Sequence[Request]) -> None:
        with self._wake:
            self._front.loop.abort(requests)
            self._wake.notify()

    def close(self) -> None:
        with self._wake:
            self._is_closing = True
            self._wake.notify()
        self._front.interrupt()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        courier = Courier()
        try:
            self._keep_stepping(courier)
        finally:
            with self._wake:
                self._is_closing = True
            self._front.close()
            # A step on a closed engine fails whatever is left.
            self._front.step(courier.deliver)

    def _keep_stepping(self, courier: Courier) -> None:
        front, checked_at = self._front, time.monotonic()
        while not self._is_closing:
            if front.loop.has_work:
                front.step(courier.deliver, courier.are_readers_free)
            else:
                with self._wake:
                    self._wake.wait_for(lambda: self._is_closing or front.loop.has_work, _CHECK_SECONDS)
            if time.monotonic() - checked_at >= _CHECK_SECONDS:
                # What ails a worker in this process will fail the next step, whose requests are told.
                with suppress(Exception):
                    front.check_workers()
                checked_at = time.monotonic()
