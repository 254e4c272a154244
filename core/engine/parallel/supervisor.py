"""Keeps a replica's worker running: replaces one that is lost, within a budget, and remembers why."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from datetime import UTC, datetime

from engine.errors import EngineError, WorkerError, describe, first_line
from engine.loading.ranks import add_up
from engine.parallel.health import Fault, Health, State
from engine.parallel.worker import Worker
from engine.plugin import Plan

logger = logging.getLogger(__name__)
FORGIVEN_AFTER_SECONDS = 600
# Times the first start, whose files may have been in a cache that they have since left.
_RESTART_ALLOWANCE = 30
_LEAST_RESTART_SECONDS = 600
_RETRY_PAUSE_SECONDS = 1


class Supervisor:
    """A thread of its own does the restarting, so that other replicas go on meanwhile.

    `health`, `counters` and `interrupt` are for any thread, and the rest for the one that is stepping.
    """

    worker: Worker
    plan: Plan

    def __init__(
        self, create_worker: Callable[[], Worker], max_restarts: int, name: str = "the worker"
    ) -> None:
        self._create_worker, self._max_restarts, self._name = create_worker, max_restarts, name
        self.worker = create_worker()
        self.state: State = "ready"
        self.is_struggling = False
        """A restart has failed since the worker was lost."""
        self._first_fault: Fault | None = None
        self._last_fault: Fault | None = None
        self._logged_causes: deque[str] = deque(maxlen=100)
        self._num_restarts = self._num_recent_restarts = 0
        self._is_interrupted = threading.Event()
        self._restarter: threading.Thread | None = None
        self.counters: Mapping[str, int] = {}
        """As last read, and summed over all the workers that there have been."""
        self._earlier_counters: Mapping[str, int] = {}

    @property
    def health(self) -> Health:
        num_ready = int((state := self.state) == "ready")
        return Health(state, self._num_restarts, self._first_fault, self._last_fault, 1, num_ready)

    def start(self) -> None:
        started_at = time.monotonic()
        self.plan = self.worker.wait_ready(lambda: not self._is_interrupted.is_set())
        self._ready_at = time.monotonic()
        self._restart_seconds = max(
            _RESTART_ALLOWANCE * (self._ready_at - started_at), _LEAST_RESTART_SECONDS
        )

    def note_counters(self, counters: Mapping[str, int]) -> None:
        self.counters = add_up([self._earlier_counters, counters])

    def replace_worker(self, fault: Exception) -> None:
        """The state turns "ready" again, with a new `worker`, or "failed"."""
        if time.monotonic() - self._ready_at > FORGIVEN_AFTER_SECONDS:
            self._num_recent_restarts = 0
        self._earlier_counters = self.counters
        self._note_fault(fault)
        self.is_struggling = False
        restarter = threading.Thread(target=self._keep_trying, name="engine-restart", daemon=True)
        try:
            restarter.start()
            self._restarter = restarter
        except RuntimeError as error:
            self._note_fault(_as_failed_start(error))
            self.state = "failed"

    def excuse(self) -> None:
        """One restart was the fault of a request, which has been dealt with."""
        self._num_recent_restarts = max(self._num_recent_restarts - 1, 0)

    def interrupt(self) -> None:
        """Make whoever waits for the worker return. `close` must follow."""
        self._is_interrupted.set()
        self.worker.interrupt()

    def close(self) -> None:
        self.interrupt()
        # A collection of garbage can close an engine on any thread.
        if self._restarter and self._restarter is not threading.current_thread():
            self._restarter.join()
        self.state = "closed"
        self.worker.close()
        # It may hold the model's structure.
        del self._create_worker

    def _note_fault(self, fault: Exception) -> None:
        if self._is_interrupted.is_set():
            self.state = "closed"
            return
        if str(fault) in self._logged_causes:
            logger.error("%s was lost again, for a reason given above.", self._name.capitalize())
        else:
            logger.error("%s", describe(fault))
            self._logged_causes.append(str(fault))
        self._last_fault = Fault(str(fault), datetime.now(UTC))
        self._first_fault = self._first_fault or self._last_fault
        self.state = "recovering" if self._num_recent_restarts < self._max_restarts else "failed"
        self._num_recent_restarts += 1

    def _keep_trying(self) -> None:
        self.worker.close()
        while self.state == "recovering" and not self._is_interrupted.is_set():
            try:
                return self._restart()
            except Exception as error:
                self.worker.close()
                self.is_struggling = True
                self._note_fault(_as_failed_start(error))
            self._is_interrupted.wait(_RETRY_PAUSE_SECONDS if self.state == "recovering" else 0)
        return None

    def _restart(self) -> None:
        self._num_restarts += 1
        logger.warning("Restarting %s (%d of %d).", self._name, self._num_recent_restarts, self._max_restarts)
        started_at = time.monotonic()

        def keeps_waiting() -> bool:
            return time.monotonic() < started_at + self._restart_seconds and not self._is_interrupted.is_set()

        self.worker = self._create_worker()
        self.plan = _check_same_model(self.worker.wait_ready(keeps_waiting), self.plan)
        self._ready_at = time.monotonic()
        logger.warning("%s is back, after %.0f s.", self._name.capitalize(), self._ready_at - started_at)
        self.state = "ready"


def start_all(supervisors: Sequence[Supervisor]) -> None:
    """Side by side. The first failure stops the others, and they all still have to be closed."""
    if len(supervisors) == 1:
        return supervisors[0].start()
    with ThreadPoolExecutor(len(supervisors), thread_name_prefix="engine-start") as pool:
        try:
            for start in wait([pool.submit(each.start) for each in supervisors], None, FIRST_EXCEPTION).done:
                start.result()
        except BaseException:
            for supervisor in supervisors:
                supervisor.interrupt()
            raise
    return None


def _as_failed_start(error: Exception) -> EngineError:
    return (
        error if isinstance(error, EngineError) else WorkerError(f"No worker started: {first_line(error)}.")
    )


def _check_same_model(plan: Plan, before: Plan) -> Plan:
    if any(getattr(plan, name) != getattr(before, name) for name in ("architecture", "dtype", "formats")):
        raise WorkerError(f"The files of {plan.model} now hold another model. Start the engine again.")
    return plan
