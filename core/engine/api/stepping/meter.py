"""Keeps an engine's `Stats`, at little cost for each token."""

import threading
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Iterable
from copy import copy

from engine.api.request import Choice, Request
from engine.api.stats import Histogram, Stats


class Meter:
    def __init__(self) -> None:
        self._stats = Stats()
        self._num_submitted, self._submitting = 0, threading.Lock()

    @property
    def num_unfinished(self) -> int:
        return self._num_submitted - sum(self._stats.finish_reasons.values())

    def read(self) -> Stats:
        """A copy. This is safe while another thread counts, which `deepcopy` is not."""
        stats = copy(self._stats)
        stats.finish_reasons = stats.finish_reasons.copy()
        for name, value in vars(self._stats).items():
            if isinstance(value, Histogram):
                setattr(stats, name, Histogram(counts=list(value.counts), total=value.total))
        return stats

    def note_submitted(self, requests: Iterable[Request]) -> None:
        """Unlike the others, from any thread."""
        with self._submitting:
            self._num_submitted += sum(request.num_unfinished for request in requests)

    def note_scheduled(self, choices: list[Choice]) -> None:
        for choice in [choice for choice in choices if not choice.has_run]:
            choice.has_run = True
            _add(self._stats.queue_time, time.monotonic() - choice.request.arrived_at)
            if choice.index == 0:
                self._stats.prompt_tokens += choice.num_prompt_tokens
                self._stats.cached_prompt_tokens += choice.num_cached_tokens or 0

    def note_step(self, sampled: Collection[Choice]) -> None:
        stats, now = self._stats, time.monotonic()
        stats.num_steps += 1
        stats.generated_tokens += len(sampled)
        # Most had their last token in one and the same step.
        for last_token_at, count in Counter([choice.last_token_at for choice in sampled]).items():
            if last_token_at is not None:
                _add(stats.inter_token_latency, now - last_token_at, count)
        for choice in sampled:
            if choice.last_token_at is None:
                _add(stats.time_to_first_token, now - choice.request.arrived_at)
            choice.last_token_at = now

    def note_draft(self, num_drafted: int, num_accepted: int) -> None:
        stats = self._stats
        stats.num_drafts += 1
        stats.draft_tokens += num_drafted
        stats.accepted_draft_tokens += num_accepted
        stats.generated_tokens += num_accepted

    def note_failed(self, requests: Iterable[Request]) -> None:
        self._stats.finish_reasons["error"] += sum(request.num_unfinished for request in requests)

    def note_finished(self, choice: Choice) -> None:
        self._stats.finish_reasons[str(choice.finish_reason)] += 1
        _add(self._stats.request_latency, time.monotonic() - choice.request.arrived_at)


def _add(histogram: Histogram, value: float, count: int = 1) -> None:
    histogram.counts[bisect_left(Histogram.BOUNDS, value)] += count
    histogram.total += value * count
