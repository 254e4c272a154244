"""Keeps a worker running: replaces one that is lost, within a budget, and remembers why."""

import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal, TypeAlias

from engine.errors import EngineError, WorkerError, describe, first_line
from engine.parallel.worker import Worker
from engine.plugin import Plan

logger = logging.getLogger(__name__)
State: TypeAlias = Literal["ready", "recovering", "failed", "closed"]
FORGIVEN_AFTER_SECONDS = 600
# Times the first start, whose files may have been in a cache that they have since left.
_RESTART_ALLOWANCE = 30
_LEAST_RESTART_SECONDS = 600
_RETRY_PAUSE_SECONDS = 1


@dataclass(frozen=True)
class Fault:
    cause: str
    time: datetime


@dataclass(frozen=True)
class Health:
    state: State
    restarts: int
    first_fault: Fault | None
    last_fault: Fault | None

    def explain_failure(self) -> str:
        first, last = self.first_fault, self.last_fault
        assert first and last
        latest = "" if last.cause == first.cause else f" The last: {last.cause}"
        return f"The engine has given up, past max_worker_restarts. The first cause: {first.cause}{latest}"


class Supervisor:
    """`health`, `counters` and `interrupt` are for any thread, and the rest for the one that is stepping."""

    def __init__(self, create_worker: Callable[[], Worker], max_restarts: int) -> None:
        self._create_worker, self._max_restarts = create_worker, max_restarts
        self.state: State = "ready"
        self._first_fault: Fault | None = None
        self._last_fault: Fault | None = None
        self._logged_causes: deque[str] = deque(maxlen=100)
        self._num_restarts = self._num_recent_restarts = 0
        self._is_interrupted = threading.Event()
        self.counters: Mapping[str, int] = {}
        """As last read, and summed over all the workers that there have been."""
        self._earlier_counters: Mapping[str, int] = {}

        started_at = time.monotonic()
        self.plan = self._start(lambda: True)
        self._ready_at = time.monotonic()
        self._restart_seconds = max(
            _RESTART_ALLOWANCE * (self._ready_at - started_at), _LEAST_RESTART_SECONDS
        )

    @property
    def health(self) -> Health:
        return Health(self.state, self._num_restarts, self._first_fault, self._last_fault)

    def read_counters(self) -> None:
        counters = Counter(self._earlier_counters)
        counters.update(self.worker.read_counters())
        self.counters = dict(counters)

    def report(self, fault: Exception) -> None:
        """The worker is lost. `restart` must follow."""
        if self._is_interrupted.is_set():
            return
        if self.state == "ready" and time.monotonic() - self._ready_at > FORGIVEN_AFTER_SECONDS:
            self._num_recent_restarts = 0
        if str(fault) in self._logged_causes:
            logger.error("The worker was lost again, for a reason given above.")
        else:
            logger.error("%s", describe(fault))
            self._logged_causes.append(str(fault))
        self._last_fault = Fault(str(fault), datetime.now(UTC))
        self._first_fault = self._first_fault or self._last_fault
        self._earlier_counters = self.counters
        self.state = "recovering" if self._num_recent_restarts < self._max_restarts else "failed"

    def excuse(self, num_restarts: int) -> None:
        """Those were the fault of a request, which has been dealt with."""
        self._num_recent_restarts = max(self._num_recent_restarts - num_restarts, 0)

    def restart(self, meanwhile: Callable[[], None]) -> bool:
        """Try once."""
        self._num_restarts += 1
        self._num_recent_restarts += 1
        started_at = time.monotonic()

        def keeps_waiting() -> bool:
            meanwhile()
            return time.monotonic() < started_at + self._restart_seconds

        logger.warning("Restarting the worker (%d of %d).", self._num_recent_restarts, self._max_restarts)
        try:
            self.plan = _check_same_model(self._start(keeps_waiting), self.plan)
        except Exception as error:
            self.worker.close()
            is_ours = isinstance(error, EngineError)
            self.report(error if is_ours else WorkerError(f"No worker started: {first_line(error)}."))
            self._is_interrupted.wait(_RETRY_PAUSE_SECONDS if self.state == "recovering" else 0)
            return False
        self.state, self._ready_at = "ready", time.monotonic()
        logger.warning("The worker is back, after %.0f s.", self._ready_at - started_at)
        return True

    def interrupt(self) -> None:
        """Make whoever waits for the worker return. `close` must follow."""
        self._is_interrupted.set()
        self.worker.interrupt()

    def close(self) -> None:
        self.state = "closed"
        self.worker.close()
        # It may hold the model's structure.
        del self._create_worker

    def _start(self, keeps_waiting: Callable[[], bool]) -> Plan:
        self.worker = self._create_worker()
        try:
            if self._is_interrupted.is_set():
                self.worker.interrupt()
            return self.worker.wait_ready(keeps_waiting)
        except BaseException:
            self.worker.close()
            raise


def _check_same_model(plan: Plan, before: Plan) -> Plan:
    if any(getattr(plan, name) != getattr(before, name) for name in ("architecture", "dtype", "formats")):
        raise WorkerError(f"The files of {plan.model} now hold another model. Start the engine again.")
    return plan
