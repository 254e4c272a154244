"""One copy of the model and the requests that it has been given: schedule, run, record."""

import logging
from collections import deque
from collections.abc import Sequence
from typing import Any

from engine.api.gates import Gates
from engine.api.grammar.mask_index import MaskIndex
from engine.api.ledger import Ledger
from engine.api.outputs import FinishReason
from engine.api.quarantine import Quarantine
from engine.api.request import NOT_FINITE, Choice, Request
from engine.api.steps import StepInFlight, build_step
from engine.loading.capabilities import PREFIX_CACHING
from engine.parallel.worker import Answer, Worker
from engine.plugin import CoreOptions, Plan, RequestHandler
from engine.runtime.messages import FAILED_TOKEN, Sampled, mask_table_shape
from engine.scheduling.kv_manager import KVManager
from engine.scheduling.scheduler import Schedule, Scheduler

logger = logging.getLogger(__name__)


class Replica:
    """It never waits for a worker in another process: `launch` gives that work, and `land` takes results."""

    def __init__(
        self,
        worker: Worker,
        plan: Plan,
        options: CoreOptions,
        vocab_size: int,
        handlers: Sequence[RequestHandler[Any, Any]],
        ledger: Ledger,
    ) -> None:
        self.worker, self.plan, self._vocab_size = worker, plan, vocab_size
        self._gates, self._ledger, self._num_stages = Gates(handlers), ledger, plan.parallelism.pipeline
        overlaps = plan.device != "cpu" if options.async_scheduling is None else options.async_scheduling
        # A pipeline is kept busy by other sequences instead.
        self._overlaps = overlaps and self._num_stages == 1
        self.requests: dict[Request, None] = {}
        self.quarantine, self.is_suspended = Quarantine(), False
        self.scheduler = _create_scheduler(plan)
        self._mask_index = MaskIndex(*mask_table_shape(plan.max_num_seqs, vocab_size))
        # A step is forwarded, then sampled, and then its results are asked for.
        self._forwarded: Schedule[Choice] | None = None
        self._sampled: StepInFlight | None = None
        self._asked: deque[tuple[StepInFlight, Answer[Sampled]]] = deque()

    @property
    def is_open(self) -> bool:
        """To new requests."""
        return not (self.is_suspended or self.quarantine.is_on or self.worker.is_failing)

    @property
    def has_idle_stage(self) -> bool:
        return len(self._asked) < self._num_stages and self.is_open

    @property
    def has_steps(self) -> bool:
        return bool(self._asked or self._sampled)

    @property
    def has_results(self) -> bool:
        return bool(self._asked) and self._asked[0][1].value is not None

    def add(self, request: Request) -> None:
        self.requests[request] = None
        self._gates.enter(request)

    def end(self, request: Request, reason: FinishReason, stop_reason: str | None = None) -> None:
        for choice in request.unfinished_choices:
            self._end_choice(choice, reason, stop_reason)

    def launch(self) -> None:
        """If this or `land` raises, `suspend` or `drop_all` must follow."""
        while len(self._asked) < (1 if self.quarantine.is_on else self._num_stages):
            schedule = self._forward_next()
            if self._sampled:
                # Launching a step before reading the last one's tokens keeps the device busy.
                self._forwarded = schedule
                self._ask()
            elif schedule:
                self._sample(schedule)
                if not self._overlaps or self.quarantine.is_on:
                    self._ask()
            else:
                break

    def land(self) -> None:
        while self._asked and (sampled := self._asked[0][1].value) is not None:
            self._record(self._asked.popleft()[0], sampled)
            if self._forwarded:
                self._sample(self._forwarded)

    def suspend(self, cause: str) -> list[Request]:
        """The worker is lost, which preempts every request. Returns all but the suspects, for any replica."""
        in_flight = dict.fromkeys(each.request for each in self.scheduler.running if each.num_steps_in_flight)
        if culprit := self.quarantine.blame(in_flight, self):
            self._ledger.blame(culprit)
            self.end(culprit, "error", f"This request brought down a worker even when it ran alone. {cause}")
        self.is_suspended = True
        self._start_afresh()
        others = [request for request in self.requests if not self.quarantine.suspects(request)]
        for request in others:
            del self.requests[request]
        return others

    def resume(self, worker: Worker, plan: Plan) -> None:
        """With a new worker, which may have found more or less memory than the last."""
        self.worker, self.plan, self.is_suspended = worker, plan, False
        self._start_afresh()

    def drop_all(self) -> list[Request]:
        """Let go of every request, and trust nothing in the cache any more."""
        self._start_afresh()
        requests, self.requests, self.quarantine = list(self.requests), {}, Quarantine()
        return requests

    def _start_afresh(self) -> None:
        scheduler = _create_scheduler(self.plan)
        scheduler.num_preemptions = self.scheduler.num_preemptions
        self.scheduler, self._forwarded, self._sampled, self._asked = scheduler, None, None, deque()
        self._mask_index = MaskIndex(*mask_table_shape(self.plan.max_num_seqs, self._vocab_size))
        self._gates.reset()
        for request in self.requests:
            for choice in request.choices:
                choice.forget_cache()

    def _forward_next(self) -> Schedule[Choice] | None:
        if self.quarantine.is_on and self.quarantine.has_verdict():
            self._next_trial()
        self._pass_gates()
        for choice in self.quarantine.list_cleared():
            self.scheduler.withdraw(choice)
        if schedule := self.scheduler.schedule():
            self._ledger.meter.note_scheduled(schedule.sequences)
            self.worker.forward(build_step(schedule, self._gates.describe(schedule.sequences)))
        return schedule

    def _sample(self, schedule: Schedule[Choice]) -> None:
        self._forwarded, self._sampled = None, StepInFlight(schedule, self._vocab_size, self._mask_index)
        self.worker.sample(self._sampled.sampling)

    def _ask(self) -> None:
        assert self._sampled
        self._asked.append((self._sampled, self.worker.collect()))
        self._sampled = None

    def _next_trial(self) -> None:
        if acquitted := self.quarantine.on_trial:
            # Or it would hold what the next suspect needs, such as an adapter's slot.
            self._gates.withdraw(acquitted)
            for choice in acquitted.choices:
                self.scheduler.withdraw(choice)
        suspect = self.quarantine.next_trial()
        for request in [suspect] if suspect else self.requests:
            self._gates.enter(request)

    def _pass_gates(self) -> None:
        longest = self.plan.max_model_len
        for request, error in self._gates.take_passed():
            if error:
                self.end(request, "error", str(error))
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

    def _end_choice(self, choice: Choice, reason: FinishReason, stop_reason: str | None) -> None:
        self._ledger.end(choice, reason, stop_reason)
        self._finish(choice)

    def _finish(self, choice: Choice) -> None:
        self.scheduler.finish(choice)
        if not choice.request.num_unfinished:
            del self.requests[choice.request]
            self._gates.withdraw(choice.request)

    def _record(self, step: StepInFlight, sampled: Sampled) -> None:
        self.scheduler.record(step.schedule, sampled.token_ids)
        step.record_scores(sampled)
        choices = [choice for choice in step.schedule.sampled if not choice.finished]
        self._ledger.meter.note_step(choices)
        for choice in choices:
            choice.take_token()
            self._ledger.note_news(choice)
            if choice.finish_reason:
                self._finish(choice)
        if FAILED_TOKEN in sampled.token_ids and any(c.stop_reason is NOT_FINITE for c in choices):
            logger.warning(NOT_FINITE)
            # An overflow can spread to earlier positions of the same step, which others might reuse.
            self.scheduler.kv.forget_prefixes()


def _create_scheduler(plan: Plan) -> Scheduler[Choice]:
    caches_prefixes = PREFIX_CACHING.name in plan.features
    kv = KVManager(plan.num_blocks, plan.cache_groups, caches_prefixes, plan.kv_stale_after, plan.num_states)
    limits = plan.max_num_seqs, plan.max_num_batched_tokens, plan.max_chunk_tokens
    return Scheduler(kv, *limits, num_stages=plan.parallelism.pipeline)
