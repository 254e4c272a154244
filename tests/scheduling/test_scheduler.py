"""The scheduler against a simulated device, whose cache slots remember the prefix that wrote them."""

import random
from collections import Counter

import pytest

from engine.scheduling.kv_manager import KVManager
from engine.scheduling.scheduler import Scheduler
from engine.scheduling.sequence import Sequence


def next_token(salt, prefix):
    return (sum(prefix) * 7 + len(prefix) + len(salt)) % 3


class Simulation:
    def __init__(
        self, num_blocks, block_size, max_sequences, max_tokens, chunk=0, caches=True, overlaps=True
    ):
        kv = KVManager(num_blocks, block_size, caches)
        self.scheduler = Scheduler(kv, max_sequences, max_tokens, chunk)
        self.limits = max_sequences, max_tokens, chunk or max_tokens
        self.overlaps = overlaps
        self.slots, self.samples, self.sequences = {}, [], []
        self.in_flight = None
        self.num_computed = 0

    def add(self, prompt, max_len, salt=b"", **options):
        self.sequences.append(Sequence(list(prompt), max_len, salt, **options))
        self.scheduler.add(self.sequences[-1])
        return self.sequences[-1]

    def step(self):
        schedule = self.scheduler.schedule()
        samples = self.run(schedule) if schedule else None
        self.record()
        if schedule:
            self.in_flight, self.samples = schedule, samples
        self.account()
        if not self.overlaps:
            self.record()

    def finish_all(self):
        for _ in range(5000):
            self.step()
            if not self.in_flight and all(sequence.finished for sequence in self.sequences):
                return
        pytest.fail("the scheduler stopped making progress")

    def run(self, schedule):
        max_sequences, max_tokens, chunk = self.limits
        assert len(set(schedule.sequences)) == len(schedule.sequences) <= max_sequences
        assert sum(schedule.lengths) == len(schedule.token_ids) <= max_tokens
        assert 0 < min(schedule.lengths) <= max(schedule.lengths) <= chunk
        self.num_computed += len(schedule.token_ids)
        size, tokens, ends, row = self.scheduler.kv.block_size, iter(schedule.token_ids), {}, -1
        for sequence, start, length in zip(
            schedule.sequences, schedule.starts, schedule.lengths, strict=True
        ):
            slots = [(sequence.blocks[p // size], p % size) for p in range(start + length)]
            prefix = ()
            for slot in slots[:start]:
                salt, written = self.slots[slot]
                assert (salt, written[:-1]) == (sequence.salt, prefix)
                prefix = written
            for slot in slots[start:]:
                token = next(tokens)
                prefix += (self.samples[~token] if token < 0 else token,)
                self.slots[slot] = sequence.salt, prefix
            assert list(prefix[: len(sequence.token_ids)]) == sequence.token_ids[: len(prefix)]
            row += length
            ends[row] = sequence, next_token(sequence.salt, prefix)
        assert [ends[row][0] for row in schedule.sampled_rows] == schedule.sampled
        return [ends[row][1] for row in schedule.sampled_rows]

    def record(self):
        if schedule := self.in_flight:
            self.in_flight = None
            self.scheduler.record(schedule, self.samples)
            for sequence in schedule.sampled:
                if len(sequence.token_ids) >= sequence.max_len and not sequence.finished:
                    self.scheduler.finish(sequence)

    def account(self):
        flying = self.in_flight.sequences if self.in_flight else []
        holders = {*self.scheduler.running, *flying}
        assert {sequence for sequence in self.sequences if sequence.blocks} == holders
        held = Counter(block for sequence in holders for block in sequence.blocks)
        pool = self.scheduler.kv.pool
        in_use, cached, free = pool.census()
        assert (in_use, in_use + cached + free) == (len(held), pool.num_blocks)
        for sequence in holders:
            assert all(held[block] == 1 for block in sequence.blocks[sequence.num_published_blocks :])


@pytest.mark.parametrize("seed", range(300))
def test_random_traffic_reads_only_its_own_prefixes_and_returns_every_block(seed):
    rng = random.Random(seed)
    num_blocks, block_size = rng.randint(2, 14), rng.choice([1, 2, 3, 4, 8])
    simulation = Simulation(
        num_blocks,
        block_size,
        max_sequences=rng.randint(1, 6),
        max_tokens=rng.randint(6, 20),
        chunk=rng.choice([0, 0, 1, 5]),
        caches=rng.random() < 0.8,
        overlaps=rng.random() < 0.7,
    )
    capacity = num_blocks * block_size
    stems = [rng.choices(range(3), k=capacity) for _ in range(2)]
    prompt_lengths, aborted = {}, set()
    for _ in range(80):
        while rng.random() < 0.3:
            length = rng.randint(1, rng.randint(1, capacity - 1))
            prompt = [*rng.choice(stems)[: length - 1], rng.randrange(3)]
            salt, max_len = rng.choice([b"", b"", b"x"]), rng.randint(length + 1, capacity)
            prompt_lengths[simulation.add(prompt, max_len, salt, reuses_prefix=rng.random() < 0.9)] = length
        unfinished = [sequence for sequence in simulation.sequences if not sequence.finished]
        if unfinished and rng.random() < 0.1:
            aborted.add(victim := rng.choice(unfinished[:6]))
            simulation.scheduler.finish(victim)
            simulation.account()
        if rng.random() < 0.02:
            simulation.scheduler.kv.pool.forget_prefixes()
        simulation.step()
    simulation.finish_all()

    assert simulation.scheduler.kv.pool.num_available == num_blocks
    for sequence, length in prompt_lengths.items():
        tokens = sequence.token_ids
        assert sequence in aborted or len(tokens) == sequence.max_len
        assert tokens[length:] == [
            next_token(sequence.salt, tokens[:end]) for end in range(length, len(tokens))
        ]


def test_a_full_pool_preempts_the_youngest_and_finishes_the_oldest_first():
    simulation = Simulation(num_blocks=6, block_size=2, max_sequences=4, max_tokens=16, caches=False)
    old, young = simulation.add([1], 11), simulation.add([2], 11)
    while not simulation.scheduler.num_preemptions:
        simulation.step()
    assert (list(simulation.scheduler.running), list(simulation.scheduler.waiting)) == ([old], [young])
    while not old.finished:
        simulation.step()
    assert not young.finished
    simulation.finish_all()


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_prefix_that_arrives_many_times_at_once_is_computed_once(overlaps):
    simulation = Simulation(num_blocks=99, block_size=4, max_sequences=8, max_tokens=400, overlaps=overlaps)
    stem = [1, 2, 0, 1] * 10
    copies = [simulation.add([*stem, 0], 42) for _ in range(5)]
    other = simulation.add([2, 2, 2], 9)
    simulation.step()
    assert other in simulation.scheduler.running
    simulation.finish_all()
    assert [copy.num_cached_tokens for copy in copies] == [0, 40, 40, 40, 40]
    assert simulation.num_computed == 41 + 4 + 8


def test_the_least_recently_used_prefix_is_evicted_tail_first():
    simulation = Simulation(num_blocks=6, block_size=2, max_sequences=1, max_tokens=16)

    def cached_tokens(prompt):
        sequence = simulation.add(prompt, len(prompt) + 1)
        simulation.finish_all()
        return sequence.num_cached_tokens

    first, second = [0, 0, 0, 0, 1], [1, 1, 1, 1, 1]
    assert [cached_tokens(prompt) for prompt in (first, second, first)] == [0, 0, 4]
    cached_tokens([2, 2, 2, 2, 2])
    assert [cached_tokens(prompt) for prompt in (first, second)] == [4, 2]


def test_a_step_never_looks_down_a_queue_of_100000():
    touched = set()

    class Watched(Sequence):
        def __getattribute__(self, name):
            touched.add(id(self))
            return super().__getattribute__(name)

    scheduler = Scheduler(KVManager(64, 4, True), max_sequences=8, max_tokens=64)
    queue = [Watched([index % 7] * 5, 8) for index in range(100_000)]
    for sequence in queue:
        scheduler.add(sequence)
    touched.clear()
    for _ in range(3):
        schedule = scheduler.schedule()
        scheduler.record(schedule, [1] * len(schedule.sampled))
    scheduler.finish(queue[50_000])
    assert len(touched) == 8
