"""What to measure and how to time it, for this engine and for any peer."""

import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from engine.errors import OptionError

Generate: TypeAlias = Callable[[list[list[int]], int], object]
"""Samples exactly this many tokens for each prompt, at temperature 1, and returns when they are there."""
_WARM_UP_TOKENS = 8


@dataclass(frozen=True)
class Workload:
    batch_sizes: Sequence[int] = (1, 64)
    prompt_tokens: int = 128
    output_tokens: int = 128
    prefill_tokens: int = 2048
    offline_requests: int = 0
    repeats: int = 3

    def __post_init__(self) -> None:
        lowest = {
            "prompt_tokens": 1,
            "output_tokens": 2,
            "prefill_tokens": 0,
            "offline_requests": 0,
            "repeats": 1,
        }
        for name, value in [
            *((name, getattr(self, name)) for name in lowest),
            *(("batch_sizes", n) for n in self.batch_sizes),
        ]:
            if value < lowest.get(name, 1):
                raise OptionError(f"{name} should be at least {lowest.get(name, 1)} (got {value}).")


@dataclass
class Result:
    case: str
    """Decode counts output tokens after the first, prefill prompt tokens, and offline all output tokens."""
    sequences: int
    tokens_per_second: float
    with_prefill: float | None = None
    """For decoding: all output tokens, over the time of the whole call."""
    share_of_limit: float | None = None
    expert_hit_rate: float | None = None

    def __str__(self) -> str:
        share = f", {self.share_of_limit:.0%} of the machine's limit" if self.share_of_limit else ""
        hits = "" if self.expert_hit_rate is None else f", {self.expert_hit_rate:.0%} of experts cached"
        return f"{self.case} x{self.sequences}: {self.tokens_per_second:,.1f} tokens/s{share}{hits}"


def run_workload(
    generate: Generate, vocab_size: int, workload: Workload, *, is_peer: bool = False
) -> Iterator[Result]:
    rng = random.Random(0)

    def seconds(
        num_prompts: int, prompt_tokens: int, output_tokens: int, runs: int = workload.repeats
    ) -> float:
        times = []
        for _ in range(runs):
            # New prompts for every run, so that no prefix is ever cached.
            prompts = [rng.choices(range(vocab_size), k=prompt_tokens) for _ in range(num_prompts)]
            start = time.perf_counter()
            generate(prompts, output_tokens)
            times.append(time.perf_counter() - start)
        return statistics.median(times)

    prompt, output = workload.prompt_tokens, workload.output_tokens
    for size in workload.batch_sizes:
        # A peer gets a whole run, because it may prepare kernels for each length of context.
        seconds(size, prompt, output if is_peer else min(output, _WARM_UP_TOKENS), runs=1)
        first, whole = seconds(size, prompt, 1), seconds(size, prompt, output)
        yield Result(
            "decode", size, size * (output - 1) / (whole - first), with_prefill=size * output / whole
        )
    if length := workload.prefill_tokens:
        seconds(1, length, 1, runs=1)
        yield Result("prefill", 1, length / seconds(1, length, 1))
    if count := workload.offline_requests:
        yield Result("offline", count, count * output / seconds(count, prompt, output))
