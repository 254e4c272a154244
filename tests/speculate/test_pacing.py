"""The drafts' lengths, on a simulated machine whose clock is the test's."""

import itertools
import random
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from engine.plugin import Outcome, Verdict
from engine_offload.options import CPU_STEP_SIZES
from engine_speculate import proposer
from engine_speculate.options import SpeculativeConfig


@dataclass
class Machine:
    """Its times are in plain steps of one sequence."""

    free_rows: int
    per_row: float
    per_draw: float
    per_wait: float = 0.0
    without_cpu: float = 0.0
    """What a step loses once it is too large for the CPU's share."""

    def seconds(self, rows, depth=0):
        return (
            1
            + max(rows - self.free_rows, 0) * self.per_row
            + depth * self.per_draw
            + bool(depth) * self.per_wait
            + (rows > max(CPU_STEP_SIZES)) * self.without_cpu
        )

    def best_speed_up(self, chance):
        return max(sum(chance**n for n in range(k + 1)) / self.seconds(1 + k, k) for k in range(32))


MACHINES = {
    "behind a link": Machine(1000, 0, 0.015),
    "behind a link, with the CPU": Machine(1000, 0, 0.03, without_cpu=1.1),
    "resident": Machine(32, 0.01, 0.2, per_wait=0.15),
    "a CPU": Machine(1, 0.4, 0.5),
}


class Run:
    def __init__(self, machine, seed=0):
        self.machine, self.rng = machine, random.Random(seed)
        self.proposer = proposer.PacedProposer(SpeculativeConfig(method="self"))

    def decode(self, chances, num_steps):
        """The speed-up for new sequences with these chances of acceptance."""
        tracks, count = [self.proposer.track([], 10**6) for _ in chances], len(chances)
        self.drafted, tokens, seconds = [0] * count, 0, 0
        for _ in range(num_steps):
            lengths = self.proposer.propose(tracks, 128 - count)
            assert sum(lengths) <= 128 - count and max(lengths, default=0) <= 31
            verdicts = list(map(self._judge, lengths, chances))
            depth, jitter = max(lengths, default=0), self.rng.uniform(0.97, 1.03)
            taken = self.machine.seconds(count + sum(lengths), depth) * jitter
            self.proposer.observe(
                tracks, Outcome(verdicts, taken, depth * self.machine.per_draw, False, not depth)
            )
            tokens, seconds = tokens + count + sum(each.num_accepted for each in verdicts), seconds + taken
            self.drafted = list(map(sum, zip(self.drafted, lengths or [0] * count, strict=True)))
        return tokens / count * self.machine.seconds(count) / seconds

    def _judge(self, length, chance):
        accepted = next((place for place in range(length) if self.rng.random() >= chance), length)
        return Verdict(length, accepted, accepted < length)


@pytest.fixture(autouse=True)
def think(monkeypatch):
    """Sets how long each proposal takes."""

    def set_pace(seconds):
        monkeypatch.setattr(
            proposer, "time", SimpleNamespace(perf_counter=itertools.count(step=seconds).__next__)
        )

    set_pace(0.003)
    return set_pace


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("batch_size", [1, 7, 60])
@pytest.mark.parametrize("chance", [0, 0.3, 0.6])
def test_it_never_costs_a_twentieth(machine, batch_size, chance):
    assert Run(MACHINES[machine]).decode([chance] * batch_size, 250) > 0.95


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("chance", [0.5, 0.8, 0.95])
def test_it_comes_near_the_best_fixed_length(machine, chance):
    assert Run(MACHINES[machine]).decode([chance], 1500) > 0.9 * MACHINES[machine].best_speed_up(chance)


@pytest.mark.parametrize("name", ["behind a link", "behind a link, with the CPU", "resident"])
def test_it_follows_a_change_of_text_both_ways(name):
    run, best = Run(MACHINES[name]), MACHINES[name].best_speed_up(0.9)
    for _ in range(2):
        assert run.decode([0], 300) > 0.95
        assert run.decode([0.9], 300) > 0.75 * best


def test_a_dear_search_is_made_seldom_but_still_finds_a_change(think):
    think(0.1)
    run = Run(MACHINES["resident"])
    searches, choose = [], run.proposer._pacer.choose
    run.proposer._pacer.choose = lambda *given: searches.append(given) or choose(*given)
    run.decode([0] * 8, 1000)
    assert len(searches) < 200
    assert run.decode([0.95] * 8, 1000) > 1.5


def test_a_pause_in_the_middle_of_a_step_is_soon_forgotten():
    run = Run(MACHINES["behind a link"])
    run.decode([0.9], 100)
    run.proposer.observe(
        [run.proposer.track([], 99)], Outcome([Verdict(31, 0, True)], 1e4, 0.5, False, False)
    )
    assert run.decode([0.9], 20) > 3


def test_the_room_goes_to_sequences_that_accept():
    run = Run(MACHINES["behind a link"])
    run.decode([0.95, 0.1] * 10, 100)
    assert min(run.drafted[::2]) > 3 * max(run.drafted[1::2])


def test_a_load_that_leaves_no_rows_free_gets_hardly_any_drafts():
    run = Run(Machine(32, 0.03, 0.2))
    assert run.decode([0.7] * 4, 100) > 1.3
    run.decode([0.7] * 60, 200)
    assert sum(run.drafted) < 0.1 * 60 * 200


def test_it_notices_that_verifying_has_become_cheap():
    run = Run(Machine(1, 1, 0))
    assert run.decode([0.8], 300) < 1.05
    run.machine = Machine(2, 0, 0)
    assert run.decode([0.8], 1500) > 3


def serve(prompt_length, num_tokens, catch_up_seconds, is_forgetful=False):
    """The speed-up from a draft model that is free and always right, once it has read a request's prompt."""
    paced, seconds = proposer.PacedProposer(SpeculativeConfig(model="small", num_speculative_tokens=1)), 0
    for _ in range(2000 // num_tokens):
        tokens, is_read = [0] * prompt_length, False
        tracks = [paced.track(tokens, prompt_length + num_tokens - 1)]
        while len(tokens) < prompt_length + num_tokens:
            length = sum(paced.propose(tracks, 1))
            drawing = catch_up_seconds * (length and not is_read)
            is_read = (is_read or length) and not is_forgetful
            tokens += [0] * (1 + length)
            verdicts = [Verdict(1, 1, False)] * length
            paced.observe(tracks, Outcome(verdicts, 1 + drawing, drawing, bool(drawing), not length))
            seconds += 1 + drawing
    return 2000 / seconds


@pytest.mark.parametrize("prompt_length", [1000, 12, 2])
def test_a_draft_model_reads_prompts_as_long_as_the_answers_repay_that(prompt_length):
    assert serve(prompt_length, 200, catch_up_seconds=20) > 1.6
    assert 0.95 < serve(prompt_length, 10, catch_up_seconds=10) < 1
    assert 0.95 < serve(prompt_length, 10, catch_up_seconds=20) < 1


@pytest.mark.parametrize("gap", [9, 200])
def test_a_draft_model_earns_a_prompt_back_though_steps_without_drafts_intervene(gap):
    paced, tokens = proposer.PacedProposer(SpeculativeConfig(model="small")), [0] * 4000
    tracks = [paced.track(tokens, 10**6)]
    while not paced.propose(tracks, 1):
        tokens.append(0)
        paced.observe(tracks, Outcome([], 1, 0, False, True))
    tokens += [0, 0]
    paced.observe(tracks, Outcome([Verdict(1, 1, False)], 21, 20, True, False))
    # As when another request's prompt is read.
    tokens += [0] * gap
    assert sum(paced.propose(tracks, 1))
    assert not sum(paced.propose([paced.track([0] * 4000, 10**6)], 1))


def test_a_draft_model_whose_cache_keeps_nothing_is_soon_left_alone():
    assert serve(1000, 2000, catch_up_seconds=3, is_forgetful=True) > 0.95
