"""One copy of the model and the requests that it has been given: schedule, run, record."""

import logging
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from engine.api.grammar.mask_index import MaskIndex
from engine.api.outputs import FinishReason
from engine.api.request import NOT_FINITE, Choice, Request
from engine.api.stepping.gates import Gates
from engine.api.stepping.ledger import Ledger
from engine.api.stepping.quarantine import Quarantine
from engine.api.stepping.speculator import Speculator
from engine.api.stepping.steps import StepInFlight, build_step
from engine.loading.capabilities import PREFIX_CACHING
from engine.parallel.worker import Answer, Worker
from engine.plugin import CoreOptions, Plan, RequestHandler, Verdict
from engine.runtime.messages import FAILED_TOKEN, Sampled, mask_table_shape
from engine.scheduling.kv_manager import KVManager
from engine.scheduling.scheduler import Schedule, Scheduler

logger = logging.getLogger(__name__)
_Described: TypeAlias = tuple[Schedule[Choice], Mapping[str, object]]


class Replica:
    """It never waits for a worker in another process: `launch` gives that work, and `land` takes results."""

    # A step is scheduled, given any drafts, forwarded, sampled, and then its results are asked for.
    _scheduled: _Described | None
    _forwarded: Schedule[Choice] | None
    _sampled: StepInFlight | None
    _asked: deque[tuple[StepInFlight, Answer[Sampled]]]

    def __init__(
        self,
        worker: Worker,
        plan: Plan,
        options: CoreOptions,
        vocab_size: int,
        handlers: Sequence[RequestHandler[Any, Any]],
        ledger: Ledger,
        speculator: Speculator | None,
    ) -> None:
        self.worker, self.plan, self._vocab_size = worker, plan, vocab_size
        self._gates, self._ledger, self._num_stages = Gates(handlers), ledger, plan.parallelism.pipeline
        overlaps = plan.device != "cpu" if options.async_scheduling is None else options.async_scheduling
        # A pipeline is kept busy by other sequences instead.
        self._overlaps = overlaps and self._num_stages == 1
        self.requests: dict[Request, None] = {}
        self.quarantine, self.is_suspended = Quarantine(), False
        self._planned_speculator = speculator
        self._clear_steps()

    @property
    def is_open(self) -> bool:
        """To new requests."""
        return not (self.is_suspended or self.quarantine.is_on or self.worker.is_failing)

    @property
    def has_idle_stage(self) -> bool:
        return len(self._asked) < self._num_stages and self.is_open and not self._scheduled

    @property
    def has_steps(self) -> bool:
        return bool(self._asked or self._sampled or self._scheduled)

    @property
    def has_results(self) -> bool:
        if self._scheduled:
            return not self._is_drafting
        return bool(self._asked) and self._asked[0][1].value is not None

    @property
    def _is_drafting(self) -> bool:
        return self.speculator is not None and self.speculator.is_drafting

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
        num_preemptions = self.scheduler.num_preemptions
        self._clear_steps()
        self.scheduler.num_preemptions = num_preemptions
        self._gates.reset()
        for request in self.requests:
            for choice in request.choices:
                choice.forget_cache()

    def _clear_steps(self) -> None:
        self.scheduler = _create_scheduler(self.plan)
        self._mask_index = MaskIndex(*mask_table_shape(self.plan.max_num_samples, self._vocab_size))
        self._scheduled, self._forwarded, self._sampled, self._asked = None, None, None, deque()
        self.speculator = self._planned_speculator if self.plan.max_draft_tokens else None
        if self.speculator:
            self.speculator.start_afresh(self.worker, self.plan, self.scheduler, self._overlaps)

    def _forward_next(self) -> Schedule[Choice] | None:
        if self.speculator and self._sampled and self.speculator.needs_tokens(self._sampled.schedule):
            return None
        self._scheduled = self._scheduled or self._schedule()
        if not self._scheduled or self._is_drafting:
            return None
        (schedule, feature_data), self._scheduled = self._scheduled, None
        if self.speculator:
            self.speculator.complete()
        self.worker.forward(build_step(schedule, feature_data))
        return schedule

    def _schedule(self) -> _Described | None:
        """It is described at once, for its requests may end while the worker drafts."""
        if self.quarantine.is_on and self.quarantine.has_verdict():
            self._next_trial()
        self._pass_gates()
        for choice in self.quarantine.list_cleared():
            self.scheduler.withdraw(choice)
        if not (schedule := self.scheduler.schedule()):
            return None
        self._ledger.meter.note_scheduled(schedule.sequences)
        if self.speculator:
            self.speculator.begin(schedule, self._gates.describe)
        return schedule, self._gates.describe(schedule.sequences)

    def _sample(self, schedule: Schedule[Choice]) -> None:
        self._forwarded, self._sampled = None, StepInFlight(schedule, self._mask_index)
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
        if self.speculator:
            self.speculator.forget(choice)
        if not choice.request.num_unfinished:
            del self.requests[choice.request]
            self._gates.withdraw(choice.request)

    def _record(self, step: StepInFlight, sampled: Sampled) -> None:
        schedule, verdicts = step.schedule, {}
        samples = dict(zip(schedule.sampled, step.first_samples, strict=True))
        # A wrong guess may have overflowed, and that spreads to earlier rows.
        redone = {choice for choice in schedule.drafts if sampled.token_ids[samples[choice]] == FAILED_TOKEN}
        self.scheduler.record(schedule, [sampled.token_ids[sample] for sample in samples.values()], redone)
        if sampled.prompt_scores:
            step.record_prompt_logprobs(sampled.prompt_scores)
        samples = {each: sample for each, sample in samples.items() if not (each.finished or each in redone)}
        self._ledger.meter.note_step(samples)
        for choice, sample in samples.items():
            step.hand_over(sample, sampled)
            if choice in schedule.drafts:
                verdicts[choice] = self._verify(choice, step, sample, sampled)
            self._ledger.note_news(choice)
            if choice.finish_reason:
                self._finish(choice)
        if self.speculator:
            self.speculator.end(verdicts, redone)
        if FAILED_TOKEN in sampled.token_ids and any(c.stop_reason is NOT_FINITE for c in samples):
            logger.warning(NOT_FINITE)
            # An overflow can spread to earlier positions of the same step, which others might reuse.
            self.scheduler.kv.forget_prefixes()

    def _verify(self, choice: Choice, step: StepInFlight, sample: int, sampled: Sampled) -> Verdict:
        """Take further samples, for as long as the draft has guessed the one before."""
        num_drafted, num_accepted = len(step.schedule.drafts[choice]), 0
        for guess in step.drafts[choice]:
            token_id = sampled.token_ids[sample + num_accepted + 1]
            if choice.finish_reason or choice.token_ids[-1] != guess or token_id == FAILED_TOKEN:
                break
            num_accepted += 1
            self.scheduler.accept(choice, token_id)
            step.hand_over(sample + num_accepted, sampled)
        choice.request.num_accepted_draft_tokens += num_accepted
        self._ledger.meter.note_draft(num_drafted, num_accepted)
        return Verdict(num_drafted, num_accepted, num_accepted < num_drafted and not choice.finish_reason)


def _create_scheduler(plan: Plan) -> Scheduler[Choice]:
    caches_prefixes = PREFIX_CACHING.name in plan.features
    kv = KVManager(plan.num_blocks, plan.cache_groups, caches_prefixes, plan.kv_stale_after, plan.num_states)
    limits = plan.max_num_seqs, plan.max_num_batched_tokens, plan.max_chunk_tokens
    return Scheduler(kv, *limits, num_stages=plan.parallelism.pipeline)
