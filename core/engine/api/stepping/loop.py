"""The engine's loop: hand requests to the replicas, keep those busy, and pass on what a lost one had."""

import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from engine.api.request import Request
from engine.api.stats import Stats
from engine.api.stepping.ledger import Deliveries, Ledger
from engine.api.stepping.replica import Replica
from engine.api.stepping.routing import route
from engine.api.stepping.speculator import Speculator
from engine.errors import EngineError, WorkerError
from engine.loading.ranks import add_up, combine
from engine.parallel.channel import exchange
from engine.parallel.health import Health, combine_health, explain_failure
from engine.parallel.supervisor import Supervisor
from engine.parallel.worker import Answer, WorkerFault
from engine.plugin import CoreOptions, Plan, RequestHandler

# Waits are short while a new request could start at once. Otherwise waking only takes time from the workers.
_SHORT_WAIT_SECONDS, _LONG_WAIT_SECONDS = 0.005, 0.1


class Loop:
    """`submit`, `abort`, `reset_prefix_cache`, `read_stats` and `health` are safe from any thread.

    The first three act at the next step.
    """

    def __init__(
        self,
        supervisors: Sequence[Supervisor],
        options: CoreOptions,
        vocab_size: int,
        handlers: Sequence[Sequence[RequestHandler[Any, Any]]],
        make_speculator: Callable[[], Speculator | None],
    ) -> None:
        """Each replica has a supervisor, and handlers and any speculator of its own."""
        self._ledger = Ledger()
        self.replicas = [
            Replica(each.worker, each.plan, options, vocab_size, own, self._ledger, make_speculator())
            for each, own in zip(supervisors, handlers, strict=True)
        ]
        self._supervisors: dict[object, Supervisor] = dict(zip(self.replicas, supervisors, strict=True))
        self.plan = _plan_of(self.replicas)
        """A new worker may have found more or less memory than the last."""
        self._inbox: deque[Callable[[], None]] = deque()
        self._queue: OrderedDict[Request, None] = OrderedDict()
        self._probes: dict[Replica, Answer[Mapping[str, int]]] = {}
        self._progress_at = time.monotonic()
        self._are_workers_elsewhere = options.distributed_executor_backend != "uni"

    @property
    def has_work(self) -> bool:
        return bool(self._inbox or self._ledger.requests) or any(each.has_steps for each in self.replicas)

    @property
    def is_probing(self) -> bool:
        return bool(self._probes)

    @property
    def health(self) -> Health:
        return combine_health([supervisor.health for supervisor in self._supervisors.values()])

    @property
    def counters(self) -> dict[str, int]:
        """As last read."""
        return add_up(supervisor.counters for supervisor in self._supervisors.values())

    def submit(self, requests: Sequence[Request]) -> None:
        self._ledger.meter.note_submitted(requests)
        self._inbox.append(lambda: self._add(requests))

    def abort(self, requests: Iterable[Request]) -> None:
        self._inbox.append(lambda: self._abort(requests))

    def reset_prefix_cache(self) -> None:
        self._inbox.append(self._forget_prefixes)

    def read_stats(self) -> Stats:
        stats, schedulers = self._ledger.meter.read(), [each.scheduler for each in self.replicas]
        stats.num_running = sum(len(each.running) for each in schedulers)
        stats.num_waiting = max(self._ledger.meter.num_unfinished - stats.num_running, 0)
        stats.num_preemptions = sum(each.num_preemptions for each in schedulers)
        pools = [each.scheduler.kv.pool for each in self.replicas if not each.is_suspended]
        num_pages = sum(pool.num_pages for pool in pools)
        stats.kv_cache_usage = 1 - sum(pool.num_available for pool in pools) / num_pages if pools else 0
        stats.counters, stats.seconds_since_progress = self.counters, time.monotonic() - self._progress_at
        return stats

    def step(self, are_readers_free: Callable[[], bool] = lambda: True) -> Deliveries:
        """Go on until some step has ended, or a moment has passed. If this raises, `fail_all` must follow."""
        self._follow_supervisors()
        self._feed()
        if self._queue and all(each.state == "failed" for each in self._supervisors.values()):
            last_words = self._ledger.take_news(takes_all=True)
            return last_words + self.fail_all(WorkerError(explain_failure(self.health)))
        if any(each.has_steps or not each.is_open for each in self.replicas):
            self._listen(lambda: any(each.has_results for each in self.replicas))
        self._on_each(self._land)
        if self._are_workers_elsewhere:
            # They need not wait while outputs are made and read.
            self._feed()
        return self._ledger.take_news(are_readers_free())

    def probe_workers(self, anew: bool) -> None:
        """Ask for their counters, which also shows up one that was lost while it had nothing to do."""

        def ask(replica: Replica) -> None:
            if anew or replica not in self._probes:
                self._probes[replica] = replica.worker.read_counters()

        self._follow_supervisors()
        self._on_each(ask)
        self.await_probes()

    def await_probes(self) -> None:
        """For a moment, unless requests would have to wait for that."""
        self._listen(lambda: not self._probes or self.has_work)

    def fail_all(self, error: EngineError) -> Deliveries:
        """End every request. A step broke off somewhere, so nothing in any cache is trusted any more."""
        self._read_inbox()
        self._queue.clear()
        for replica in self.replicas:
            replica.drop_all()
        return self._ledger.fail_all(error)

    def _feed(self) -> None:
        self._read_inbox()
        if self._queue:
            route(self._queue, self.replicas)
        self._on_each(Replica.launch)

    def _read_inbox(self) -> None:
        while self._inbox:
            self._inbox.popleft()()

    def _add(self, requests: Sequence[Request]) -> None:
        self._ledger.open(requests)
        self._queue.update(dict.fromkeys(requests))

    def _abort(self, requests: Iterable[Request]) -> None:
        for request in requests:
            if request in self._queue:
                del self._queue[request]
                for choice in request.unfinished_choices:
                    self._ledger.end(choice, "abort")
            for replica in self.replicas:
                if request in replica.requests:
                    replica.end(request, "abort")

    def _forget_prefixes(self) -> None:
        for replica in self.replicas:
            replica.scheduler.kv.forget_prefixes()

    def _follow_supervisors(self) -> None:
        for replica in [each for each in self.replicas if each.is_suspended]:
            if (supervisor := self._supervisors[replica]).state == "ready":
                replica.resume(supervisor.worker, supervisor.plan)
                self.plan = _plan_of(self.replicas)
            # Suspects wait for their replica, lest they bring down another, unless it fails to come back.
            elif replica.requests and (
                supervisor.state == "failed" or (supervisor.is_struggling and self.health.ready_replicas)
            ):
                self._put_first(replica.drop_all())

    def _on_each(self, work: Callable[[Replica], None]) -> None:
        for replica in self.replicas:
            try:
                if not replica.is_suspended:
                    work(replica)
            except WorkerFault as fault:
                self._probes.pop(replica, None)
                self._put_first(replica.suspend(str(fault)))
                self._supervisors[replica].replace_worker(fault)

    def _listen(self, is_enough: Callable[[], bool]) -> None:
        """To all workers, for a moment at most."""
        is_any_idle = any(each.has_idle_stage for each in self.replicas)
        deadline = time.monotonic() + (_SHORT_WAIT_SECONDS if is_any_idle else _LONG_WAIT_SECONDS)
        while True:
            channels = [
                channel for each in self.replicas if not each.is_suspended for channel in each.worker.channels
            ]
            seconds = 0 if is_enough() else max(deadline - time.monotonic(), 0)
            if channels or seconds:
                exchange(channels, seconds)
            self._on_each(self._check)
            if not seconds or is_enough():
                return

    def _check(self, replica: Replica) -> None:
        replica.worker.check()
        if (probe := self._probes.get(replica)) and probe.value is not None:
            self._supervisors[replica].note_counters(probe.value)
            del self._probes[replica]
            self._progress_at = time.monotonic()

    def _land(self, replica: Replica) -> None:
        if replica.has_results:
            replica.land()
            while self._ledger.explained_faults:
                self._supervisors[self._ledger.explained_faults.pop()].excuse()
            self._progress_at = time.monotonic()

    def _put_first(self, requests: Sequence[Request]) -> None:
        for request in reversed(requests):
            self._queue[request] = None
            self._queue.move_to_end(request, last=False)


def _plan_of(replicas: Sequence[Replica]) -> Plan:
    return combine([rank for replica in replicas for rank in replica.plan.ranks or [replica.plan]])
