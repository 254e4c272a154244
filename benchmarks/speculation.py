"""What drafting and verifying take, and what speculation costs when nothing is accepted.

python benchmarks/speculation.py llama-3-8b --config '{"method": "self"}' \
    --options '{"gpu_memory": "12GiB", "cpu_offload_gb": "auto", "max_model_len": 8192}'

Random weights say nothing about acceptance, so it is staged: at a temperature at which the noise decides,
every draft is right unless it is spoilt.
"""

import argparse
import json
import random
import statistics
import time
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from engine import LLM, SamplingParams
from engine.api.stepping.drafting import Drafting
from engine.bench.shapes import model_for
from engine.plugin import Outcome, Proposal, Proposer

PROMPT_TOKENS, TIMED_STEPS, STAGED_TOKENS = 128, 6, 512


class Stopwatch(Proposer[None]):
    """Proposes drafts of one length."""

    def __init__(self, length: int, is_drawn: bool) -> None:
        self.outcomes: list[Outcome] = []
        self._proposal: Proposal = length if is_drawn else list(range(length))

    def track(self, token_ids: Sequence[int], max_len: int) -> None:
        return None

    def propose(self, tracks: Sequence[None], room: int) -> Sequence[Proposal]:
        return [self._proposal]

    def observe(self, tracks: Sequence[None], outcome: Outcome) -> None:
        self.outcomes.append(outcome)


def spoil_drafts(acceptance: float) -> None:
    """From now on, each token that the worker draws is kept with this chance, and otherwise replaced."""
    read, rng = getattr(Drafting.read, "unspoilt", Drafting.read), random.Random(0)

    def spoilt(drafting: Drafting) -> dict[Any, list[int]]:
        drafts = read(drafting).items()
        return {key: [each if rng.random() < acceptance else 0 for each in draft] for key, draft in drafts}

    spoilt.unspoilt, Drafting.read = read, spoilt


def tokens_per_second(llm: LLM, batch_size: int, num_tokens: int, few_tokens: bool = False) -> float:
    """Past the first token. With `few_tokens`, short n-grams match all the time and rarely go on."""
    rng, allowed = random.Random(), list(range(100, 116)) if few_tokens else None
    prompts = [rng.choices(allowed or range(100, 10_000), k=PROMPT_TOKENS) for _ in range(batch_size)]
    params = SamplingParams(
        max_tokens=num_tokens, ignore_eos=True, allowed_token_ids=allowed, temperature=100
    )
    stream = llm.stream(prompts, params)
    next(stream)
    start, first = time.perf_counter(), llm.get_stats().generated_tokens
    # Outputs that were kept would set off a full collection of garbage in every other run.
    deque(stream, maxlen=0)
    return (llm.get_stats().generated_tokens - first) / (time.perf_counter() - start)


def time_steps(llm: LLM, length: int, is_drawn: bool) -> None:
    speculator = llm._front.loop.replicas[0].speculator
    usual, speculator._proposer = speculator._proposer, (stopwatch := Stopwatch(length, is_drawn))
    params = SamplingParams(max_tokens=length + 2 * TIMED_STEPS, ignore_eos=True)
    for _ in llm.stream([list(range(100, 100 + PROMPT_TOKENS))], params):
        if len(stopwatch.outcomes) >= TIMED_STEPS:
            break
    llm.generate([[1]], SamplingParams(max_tokens=1), use_tqdm=False)
    speculator._proposer, outcomes = usual, stopwatch.outcomes[1:TIMED_STEPS]
    drafting = statistics.median(each.draft_seconds for each in outcomes)
    verifying = statistics.median(each.seconds - each.draft_seconds for each in outcomes)
    print(
        f"Drafts of {length}: {1e3 * drafting:.1f} ms to draw, {1e3 * verifying:.1f} ms to verify", flush=True
    )


def compare(llm: LLM, batch_size: int, num_tokens: int, few_tokens: bool) -> None:
    """With the same engine, in turns, as if it had no speculation."""
    replica, rates = llm._front.loop.replicas[0], {True: [], False: []}
    speculator, before = replica.speculator, llm.get_stats()
    for is_on in (False, True, False, True):
        replica.speculator = speculator if is_on else None
        rates[is_on].append(tokens_per_second(llm, batch_size, num_tokens, few_tokens))
    after, plain = llm.get_stats(), statistics.mean(rates[False])
    drafted, accepted = (
        getattr(after, name) - getattr(before, name) for name in ("draft_tokens", "accepted_draft_tokens")
    )
    shares = " and ".join(f"{rate / plain:.1%}" for rate in rates[True])
    print(
        f"Batch {batch_size}: {plain:,.1f} tokens/s without, {shares} with; {accepted} of {drafted} accepted",
        flush=True,
    )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", help="a shape that `engine bench` knows, a folder or a hub name")
    parser.add_argument("--config", type=json.loads, default={}, help="speculative_config; unset, plain")
    parser.add_argument("--options", type=json.loads, default={}, help="of the engine, as JSON")
    parser.add_argument("--lengths", type=int, nargs="*", default=[7, 15, 31])
    parser.add_argument("--batch-sizes", type=int, nargs="*", default=[1], help="for the cost of rejection")
    parser.add_argument("--output-tokens", type=int, default=256)
    parser.add_argument("--acceptances", type=float, nargs="*", default=[], help="to run the pacer with")
    return parser.parse_args()


def measure(llm: LLM, arguments: argparse.Namespace, is_drawn: bool) -> None:
    if not arguments.config:
        print(f"{tokens_per_second(llm, 1, 24):.2f} tokens/s")
        return
    for acceptance in arguments.acceptances:
        spoil_drafts(acceptance)
        before, rate = llm.get_stats().num_steps, tokens_per_second(llm, 1, STAGED_TOKENS)
        steps = llm.get_stats().num_steps - before
        print(
            f"With {acceptance:.0%} of drafted tokens kept: {rate:.1f} tokens/s, in {steps} steps", flush=True
        )
    spoil_drafts(0)
    for length in arguments.lengths:
        time_steps(llm, length, is_drawn)
    for batch_size in arguments.batch_sizes:
        compare(llm, batch_size, arguments.output_tokens, few_tokens=not is_drawn)


def main() -> None:
    arguments = parse_arguments()
    with ExitStack() as stack:
        config, is_drawn = arguments.config, arguments.config.get("method") != "ngram"
        if "model" in config:
            config["model"] = stack.enter_context(model_for(config["model"]))
        options = {"load_format": "dummy", "skip_tokenizer_init": True, **arguments.options}
        model, start = stack.enter_context(model_for(arguments.model)), time.perf_counter()
        llm = stack.enter_context(LLM(model, speculative_config=config or None, **options))
        print(f"Ready in {time.perf_counter() - start:.0f} s:\n{llm.plan}", flush=True)

        measure(llm, arguments, is_drawn)


if __name__ == "__main__":
    main()
