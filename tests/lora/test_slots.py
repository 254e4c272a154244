"""The slots and the rows' tiles, under random traffic."""

import itertools

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from engine_lora.assignment import Assignment
from engine_lora.kernels.operands import MOST_TILE_ROWS
from engine_lora.slots import Slots

LONGEST = 5
arrival = st.tuples(st.sampled_from("abcde"), st.integers(1, LONGEST))


class Traffic:
    """A user is its number, its adapter, and the steps that it takes."""

    def __init__(self, count):
        self.slots, self.count, self.numbers = Slots(count), count, itertools.count()
        self.contents, self.waiting, self.running, self.fills = {}, [], {}, []

    def step(self, arrivals=(), leaver=None):
        for adapter, length in arrivals:
            self.waiting.append(user := (next(self.numbers), adapter, length))
            self.slots.request(adapter, user)
        if leaver is not None and (present := [*self.waiting, *self.running]):
            self.end(present[leaver % len(present)])
        for users, slot, is_new in self.slots.grant():
            if is_new:
                self.contents[slot] = users[0][1]
                self.fills.append(users[0][1])
            for user in users:
                self.waiting.remove(user)
                self.running[user] = [slot, user[2]]
        assert self.contents.keys() <= set(range(self.count))
        assert len(set(self.contents.values())) == len(self.contents)
        assert self.running or not self.waiting
        for user, state in list(self.running.items()):
            assert self.contents[state[0]] == user[1]
            state[1] -= 1
            if not state[1]:
                self.end(user)

    def end(self, user):
        self.slots.release(user[1], user)
        if self.running.pop(user, None) is None:
            self.waiting.remove(user)


@given(st.integers(1, 3), st.lists(st.tuples(st.lists(arrival, max_size=3), st.none() | st.integers(0, 9))))
def test_every_user_runs_in_its_adapters_slot(count, events):
    traffic = Traffic(count)
    for arrivals, leaver in events:
        traffic.step(arrivals, leaver)
    for _ in range(2 * LONGEST * 5):
        traffic.step()
    assert not (traffic.waiting or traffic.running)


@given(st.integers(1, 3), st.lists(st.lists(arrival, min_size=2, max_size=6), min_size=1, max_size=4))
def test_endless_traffic_starves_nobody(count, cycle):
    traffic = Traffic(count)
    for arrivals in cycle:
        traffic.step(arrivals)
    traffic.step([("rare", 1)])
    # Each adapter ahead of it can wait for one round of users, and for those that join them meanwhile.
    for arrivals in itertools.islice(itertools.cycle(cycle), 2 * LONGEST * 6):
        traffic.step(arrivals)
    assert "rare" in traffic.fills


def test_the_least_recently_used_goes_first():
    traffic = Traffic(3)
    for adapter in "abcadacb":
        traffic.step([(adapter, 1)])
    assert "".join(traffic.fills) == "abcdb"


def test_an_idle_slot_whose_adapter_is_wanted_goes_last():
    traffic = Traffic(2)
    for arrivals in "a", "b", "ca":
        traffic.step([(adapter, 1) for adapter in arrivals])
    assert "".join(traffic.fills) == "abc" and not traffic.waiting


def test_latecomers_join_a_slot_that_an_earlier_user_holds_anyway():
    traffic = Traffic(1)
    traffic.step([("a", LONGEST), ("b", 1)])
    traffic.step([("a", 1)])
    assert [user[1] for user in traffic.waiting] == ["b"]


@given(st.lists(st.integers(-1, 4), min_size=1, max_size=300), st.sampled_from([1, 3, 16, MOST_TILE_ROWS]))
def test_every_adapted_row_is_in_one_tile_of_its_slot(slots, tile_rows):
    rows = Assignment(len(slots), 5, torch.device("cpu")).fill(np.array(slots, np.int32), tile_rows)
    tiles = zip(rows.tile_slots.tolist(), rows.tiles.tolist(), strict=True)
    found = sorted((row, slot) for slot, tile in tiles for row in tile if row >= 0)
    assert found == [(row, slot) for row, slot in enumerate(slots) if slot >= 0]
    assert (rows.tile_slots >= 0).equal(rows.tiles[:, 0] >= 0) and rows.slots.tolist() == slots
