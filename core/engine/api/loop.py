"""The engine's loop: schedule, run, record."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from engine.api.gates import Gates
from engine.api.meter import Meter
from engine.api.outputs import FinishReason
from engine.api.quarantine import Quarantine
from engine.api.request import NOT_FINITE, Choice, News, Request
from engine.api.stats import Stats
from engine.api.steps import StepInFlight, build_step
from engine.errors import EngineError
from engine.loading.capabilities import PREFIX_CACHING
from engine.parallel.worker import Worker
from engine.plugin import CoreOptions, Plan, RequestHandler
from engine.runtime.messages import FAILED_TOKEN
from engine.scheduling.kv_manager import KVManager
from engine.scheduling.scheduler import Scheduler

logger = logging.getLogger(__name__)
Deliveries: TypeAlias = list[tuple[Request, News]]


class Loop:
    """`submit`, `abort`, `reset_prefix_cache` and `read_stats` are safe from any thread.

    The first three act at the next step.
    """

    def __init__(
        self,
        worker: Worker,
        plan: Plan,
        options: CoreOptions,
        vocab_size: int,
        handlers: Sequence[RequestHandler[Any, Any]],
    ) -> None:
        self.worker, self._gates = worker, Gates(handlers)
        self._plan, self._vocab_size = plan, vocab_size
        self._overlaps = (
            plan.device != "cpu" if options.async_scheduling is None else options.async_scheduling
        )
        self._inbox: deque[Callable[[], None]] = deque()
        # In order of arrival.
        self._requests: dict[Request, None] = {}
        self._with_news: dict[Request, None] = {}
        self.quarantine, self._meter = Quarantine(), Meter()
        self._is_suspended = False
        self.scheduler = _create_scheduler(plan)
        self._in_flight: StepInFlight | None = None

    @property
    def has_work(self) -> bool:
        return bool(self._inbox or self._requests or self._in_flight)

    def submit(self, requests: Sequence[Request]) -> None:
        self._meter.note_submitted(requests)
        self._inbox.append(lambda: self._add(requests))

    def abort(self, requests: Iterable[Request]) -> None:
        self._inbox.append(lambda: self._abort(requests))

    def reset_prefix_cache(self) -> None:
        self._inbox.append(lambda: self.scheduler.kv.pool.forget_prefixes())

    def read_stats(self) -> Stats:
        stats, scheduler = self._meter.stats.copy(), self.scheduler
        pool = scheduler.kv.pool
        stats.num_running, stats.num_preemptions = len(scheduler.running), scheduler.num_preemptions
        stats.kv_cache_usage = 1 - pool.num_available / pool.num_pages
        stats.num_waiting = max(self._meter.num_unfinished - stats.num_running, 0)
        return stats

    def step(self, are_readers_free: Callable[[], bool] = lambda: True) -> Deliveries:
        """If this raises, `suspend` or `fail_all` must follow.

        Readers that are not free get only first and last outputs. The others wait, and grow.
        """
        self._read_inbox()
        if self.quarantine.is_on and self.quarantine.has_verdict():
            self._next_trial()
        self._pass_gates()
        for choice in self.quarantine.list_cleared():
            self.scheduler.withdraw(choice)
        # Launching a step before reading the last one's tokens keeps the device busy while the host works.
        if schedule := self.scheduler.schedule():
            self._meter.note_scheduled(schedule.sequences)
            self.worker.forward(build_step(schedule, self._gates.describe(schedule.sequences)))
        self._record()
        if schedule:
            self._in_flight = StepInFlight(schedule, self._vocab_size)
            self.worker.sample(self._in_flight.sampling)
        if not self._overlaps or self.quarantine.is_on:
            self._record()
        return self._take_news(are_readers_free())

    def suspend(self, cause: str) -> Deliveries:
        """The worker is lost, which preempts every request. `resume` or `fail_all` must follow."""
        in_flight = dict.fromkeys(each.request for each in self.scheduler.running if each.num_steps_in_flight)
        if culprit := self.quarantine.blame(in_flight):
            self._end(culprit, "error", f"This request brought down a worker even when it ran alone. {cause}")
        deliveries = self._take_news(takes_all=True)
        self._gates.reset()
        self._start_afresh()
        self._is_suspended = True
        for request in self._requests:
            for choice in request.choices:
                choice.forget_cache()
        return deliveries

    def stand_by(self) -> Deliveries:
        """While suspended, requests still come and go."""
        self._read_inbox()
        return self._take_news(takes_all=True)

    def resume(self, worker: Worker, plan: Plan) -> None:
        """With a new worker, which may have found more or less memory than the last."""
        self.worker, self._plan, self._is_suspended = worker, plan, False
        self._start_afresh()
        for request in self._requests:
            self._enter(request)

    def fail_all(self, error: EngineError) -> Deliveries:
        """End every request. A step broke off somewhere, so nothing in the cache is trusted any more."""
        self._read_inbox()
        deliveries: Deliveries = [(request, error) for request in self._requests]
        self._meter.note_failed(self._requests)
        self._requests, self._with_news, self.quarantine = {}, {}, Quarantine()
        self._gates.reset()
        self._start_afresh()
        return deliveries

    def _start_afresh(self) -> None:
        scheduler = _create_scheduler(self._plan)
        scheduler.num_preemptions = self.scheduler.num_preemptions
        self.scheduler, self._in_flight = scheduler, None

    def _read_inbox(self) -> None:
        while self._inbox:
            self._inbox.popleft()()

    def _add(self, requests: Iterable[Request]) -> None:
        for request in requests:
            self._requests[request] = None
            self._enter(request)

    def _enter(self, request: Request) -> None:
        if not (self._is_suspended or self.quarantine.is_on):
            self._gates.enter(request)

    def _next_trial(self) -> None:
        if acquitted := self.quarantine.on_trial:
            # Or it would hold what the next suspect needs, such as an adapter's slot.
            self._gates.withdraw(acquitted)
            for choice in acquitted.choices:
                self.scheduler.withdraw(choice)
        suspect = self.quarantine.next_trial()
        for request in [suspect] if suspect else self._requests:
            self._gates.enter(request)

    def _pass_gates(self) -> None:
        longest = self._plan.max_model_len
        for request, error in self._gates.take_passed():
            if error:
                self._end(request, "error", str(error))
                continue
            for choice in request.choices:
                # It was admitted by an earlier worker's limit, perhaps.
                choice.max_len = min(choice.max_len, longest)
                if choice.finished:
                    continue
                if len(choice.token_ids) < choice.max_len:
                    self.scheduler.add(choice)
                else:
                    self._end_choice(choice, "error", f"A new worker has memory for only {longest} tokens.")

    def _abort(self, requests: Iterable[Request]) -> None:
        for request in requests:
            if request in self._requests:
                self._end(request, "abort")

    def _end(self, request: Request, reason: FinishReason, stop_reason: str | None = None) -> None:
        for choice in request.choices:
            if not choice.finished:
                self._end_choice(choice, reason, stop_reason)
        self._gates.leave(request)

    def _end_choice(self, choice: Choice, reason: FinishReason, stop_reason: str | None) -> None:
        choice.end(reason, stop_reason)
        self._finish(choice)
        self._note_news(choice)

    def _finish(self, choice: Choice) -> None:
        self.scheduler.finish(choice)
        self._meter.note_finished(choice)
        self.quarantine.note_finished(choice)

    def _note_news(self, choice: Choice) -> None:
        if choice.request.may_report:
            self._with_news[choice.request] = None

    def _record(self) -> None:
        if (step := self._in_flight) is None:
            return
        sampled, self._in_flight = self.worker.collect(), None
        self.scheduler.record(step.schedule, sampled.token_ids)
        step.record_scores(sampled)
        choices = [choice for choice in step.schedule.sampled if not choice.finished]
        self._meter.note_step(choices)
        for choice in choices:
            choice.take_token()
            if choice.finish_reason:
                self._finish(choice)
            self._note_news(choice)
        if FAILED_TOKEN in sampled.token_ids and any(c.stop_reason is NOT_FINITE for c in choices):
            logger.warning(NOT_FINITE)
            # An overflow can spread to earlier positions of the same step, which others might reuse.
            self.scheduler.kv.pool.forget_prefixes()

    def _take_news(self, takes_all: bool) -> Deliveries:
        due = [
            each for each in self._with_news if takes_all or not (each.has_reported and each.num_unfinished)
        ]
        deliveries: Deliveries = [(request, request.take_output()) for request in due]
        for request in due:
            del self._with_news[request]
            if not request.num_unfinished:
                del self._requests[request]
                self._gates.leave(request)
                # They refer back to it, and long prompts should not have to wait for the garbage collector.
                request.choices = []
        return deliveries


def _create_scheduler(plan: Plan) -> Scheduler[Choice]:
    caches_prefixes = PREFIX_CACHING.name in plan.features
    kv = KVManager(plan.num_blocks, plan.cache_groups, caches_prefixes, plan.kv_stale_after)
    return Scheduler(kv, plan.max_num_seqs, plan.max_num_batched_tokens, plan.max_chunk_tokens)
