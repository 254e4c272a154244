"""Keeps a worker running: replaces one that is lost, within a budget, and remembers why."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal, TypeAlias

from engine.errors import EngineError, WorkerError, describe
from engine.parallel.worker import Worker
from engine.plugin import Plan

logger = logging.getLogger(__name__)
State: TypeAlias = Literal["ready", "recovering", "failed", "closed"]
FORGIVEN_AFTER_SECONDS = 600
# Times the first start, whose files may have been in a cache that they have since left.
_RESTART_ALLOWANCE = 30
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
        self._num_restarts = self._num_recent_restarts = 0
        self._is_interrupted = threading.Event()
        self.counters: Mapping[str, int] = {}
        """As last read, and summed over all the workers that there have been."""
        self._earlier_counters: Mapping[str, int] = {}

        started_at = time.monotonic()
        self.plan = self._start(float("inf"))
        self._ready_at = time.monotonic()
        self._restart_seconds = max(
            _RESTART_ALLOWANCE * (self._ready_at - started_at), FORGIVEN_AFTER_SECONDS
        )

    @property
    def health(self) -> Health:
        return Health(self.state, self._num_restarts, self._first_fault, self._last_fault)

    def read_counters(self) -> None:
        counters = Counter(self._earlier_counters)
        counters.update(self.worker.read_counters())
        self.counters = dict(counters)

    def report(self, fault: EngineError) -> None:
        """The worker is lost. `restart` must follow."""
        if self._is_interrupted.is_set():
            return
        if self.state == "ready" and time.monotonic() - self._ready_at > FORGIVEN_AFTER_SECONDS:
            self._num_recent_restarts = 0
        is_new = self._last_fault is None or self._last_fault.cause != str(fault)
        logger.error("%s", describe(fault) if is_new else "The worker was lost again, for the same reason.")
        self._last_fault = Fault(str(fault), datetime.now(UTC))
        self._first_fault = self._first_fault or self._last_fault
        self._earlier_counters = self.counters
        self.state = "recovering" if self._num_recent_restarts < self._max_restarts else "failed"

    def restart(self) -> bool:
        """Try once."""
        self._num_restarts += 1
        self._num_recent_restarts += 1
        started_at = time.monotonic()
        logger.warning("Restarting the worker (%d of %d).", self._num_recent_restarts, self._max_restarts)
        try:
            self.plan = _check_same_model(self._start(self._restart_seconds), self.plan)
        except (EngineError, OSError) as error:
            self.worker.close()
            self.report(
                error if isinstance(error, EngineError) else WorkerError(f"No worker started: {error}.")
            )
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

    def _start(self, longest_seconds: float) -> Plan:
        self.worker = self._create_worker()
        try:
            if self._is_interrupted.is_set():
                self.worker.interrupt()
            return self.worker.wait_ready(longest_seconds)
        except BaseException:
            self.worker.close()
            raise


def _check_same_model(plan: Plan, before: Plan) -> Plan:
    if any(getattr(plan, name) != getattr(before, name) for name in ("architecture", "dtype", "formats")):
        raise WorkerError(f"The files of {plan.model} now hold another model. Start the engine again.")
    return plan
