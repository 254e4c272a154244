"""What an engine has done so far, and what it is doing. Latencies are in seconds."""

from dataclasses import dataclass, field
from typing import ClassVar, get_args

from engine.api.outputs import FinishReason


@dataclass(kw_only=True)
class Histogram:
    BOUNDS: ClassVar = (
        *(0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 0.75),
        *(1.0, 1.5, 2.5, 5.0, 7.5, 10.0, 15.0, 20.0, 30.0, 60.0, 120.0, 300.0, 600.0, 1800.0, float("inf")),
    )
    counts: list[int] = field(default_factory=lambda: [0] * len(Histogram.BOUNDS))
    """Of the values up to each bound, and above the one before."""
    total: float = 0.0
    """The sum of the values."""


@dataclass(kw_only=True)
class Stats:
    """A request with `n` completions counts `n` times, except in its prompt's tokens."""

    num_running: int = 0
    num_waiting: int = 0
    kv_cache_usage: float = 0.0
    """The share of the pool that running requests hold."""
    seconds_since_progress: float = 0.0
    """Since a step last ended, or the idle worker last answered."""

    num_steps: int = 0
    num_preemptions: int = 0
    prompt_tokens: int = 0
    cached_prompt_tokens: int = 0
    generated_tokens: int = 0
    num_drafts: int = 0
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0
    finish_reasons: dict[str, int] = field(default_factory=lambda: dict.fromkeys(get_args(FinishReason), 0))
    counters: dict[str, int] = field(default_factory=dict)
    """Those of `get_counters`, as of about a second ago."""

    queue_time: Histogram = field(default_factory=Histogram)
    time_to_first_token: Histogram = field(default_factory=Histogram)
    inter_token_latency: Histogram = field(default_factory=Histogram)
    request_latency: Histogram = field(default_factory=Histogram)
