"""The engine's loop: schedule, run, record."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from engine.api.gates import Gates
from engine.api.outputs import FinishReason
from engine.api.request import NOT_FINITE, Choice, News, Request
from engine.api.sampling_params import RequestOutputKind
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
    """`submit`, `abort` and `reset_prefix_cache` are safe from any thread, and act at the next step."""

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
        self._requests: set[Request] = set()
        self._in_flight: StepInFlight | None = None
        self._start_afresh()

    @property
    def has_work(self) -> bool:
        return bool(self._inbox or self._requests or self._in_flight)

    def submit(self, requests: Iterable[Request]) -> None:
        self._inbox.append(lambda: self._add(requests))

    def abort(self, requests: Iterable[Request]) -> None:
        self._inbox.append(lambda: self._abort(requests))

    def reset_prefix_cache(self) -> None:
        self._inbox.append(lambda: self.scheduler.kv.pool.forget_prefixes())

    def step(self) -> Deliveries:
        """If this raises, `fail_all` must follow."""
        self._read_inbox()
        self._pass_gates()
        # Launching a step before reading the last one's tokens keeps the device busy while the host works.
        if schedule := self.scheduler.schedule():
            self.worker.forward(build_step(schedule, self._gates.describe(schedule.sequences)))
        self._record()
        if schedule:
            self._in_flight = StepInFlight(schedule, self._vocab_size)
            self.worker.sample(self._in_flight.sampling)
        if not self._overlaps:
            self._record()

        deliveries: Deliveries = [(request, request.take_output()) for request in self._with_news]
        for request in self._with_news:
            if not request.num_unfinished:
                self._requests.discard(request)
                self._gates.leave(request)
        self._with_news.clear()
        return deliveries

    def fail_all(self, error: EngineError) -> Deliveries:
        """End every request. A step broke off somewhere, so nothing in the cache is trusted any more."""
        self._read_inbox()
        deliveries: Deliveries = [(request, error) for request in self._requests]
        self._requests.clear()
        self._gates.reset()
        self._start_afresh()
        return deliveries

    def _start_afresh(self) -> None:
        plan = self._plan
        caches_prefixes = PREFIX_CACHING.name in plan.features
        self.scheduler: Scheduler[Choice] = Scheduler(
            KVManager(plan.num_blocks, plan.cache_groups, caches_prefixes, plan.kv_stale_after),
            plan.max_num_seqs,
            plan.max_num_batched_tokens,
            plan.max_chunk_tokens,
        )
        self._in_flight = None
        self._with_news: dict[Request, None] = {}

    def _read_inbox(self) -> None:
        while self._inbox:
            self._inbox.popleft()()

    def _add(self, requests: Iterable[Request]) -> None:
        for request in requests:
            self._requests.add(request)
            self._gates.enter(request)

    def _pass_gates(self) -> None:
        for request, error in self._gates.take_passed():
            if error:
                self._end(request, "error", str(error))
            else:
                for choice in request.choices:
                    self.scheduler.add(choice)

    def _abort(self, requests: Iterable[Request]) -> None:
        for request in self._requests.intersection(requests):
            self._end(request, "abort")

    def _end(self, request: Request, reason: FinishReason, stop_reason: str | None = None) -> None:
        for choice in request.choices:
            if not choice.finished:
                choice.end(reason, stop_reason)
                self.scheduler.finish(choice)
        self._gates.leave(request)
        self._with_news[request] = None

    def _record(self) -> None:
        if (step := self._in_flight) is None:
            return
        sampled, self._in_flight = self.worker.collect(), None
        self.scheduler.record(step.schedule, sampled.token_ids)
        step.record_scores(sampled)
        for choice in step.schedule.sampled:
            if choice.finished:
                continue
            choice.take_token()
            if choice.finish_reason:
                self.scheduler.finish(choice)
            if choice.recipe.kind is not RequestOutputKind.FINAL_ONLY or not choice.request.num_unfinished:
                self._with_news[choice.request] = None
        if FAILED_TOKEN in sampled.token_ids and any(
            c.stop_reason is NOT_FINITE for c in step.schedule.sampled
        ):
            logger.warning(NOT_FINITE)
            # An overflow can spread to earlier positions of the same step, which others might reuse.
            self.scheduler.kv.pool.forget_prefixes()
