"""Schedules of linear layers and quotas of experts, for any sizes and rates."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from engine_offload.cpu.quotas import ExpertCosts, fastest_quotas, fastest_tables, predict
from engine_offload.ring import Load, Ring
from engine_offload.schedule import Costs, Scheduler, Turn
from tests.support.guard import LateLink

SECONDS = st.floats(0.01, 100)


def scheduler_for(sizes):
    """In the usual schedule, each layer has a turn to itself."""
    turns = [Turn(layer % 2, range(layer, layer + 1)) for layer in range(len(sizes))]
    return Scheduler(sizes, turns, [max(sizes[slot::2]) for slot in range(len(sizes[:2]))])


def costs_for(sizes, able, cpu_rate, handover=0, device=0):
    """The link carries a byte a second."""
    return Costs(
        {layer: handover + sizes[layer] / cpu_rate for layer in able}, [device] * (len(sizes) + 1), 1
    )


def cpu_share_of(sizes, schedule):
    return sum(sizes[layers.start] for slot, layers in schedule if slot is None) / sum(sizes)


@st.composite
def cases(draw):
    """A scheduler, the layers that the CPU can multiply, and a schedule of each kind."""
    sizes = draw(st.lists(st.integers(1, 40), min_size=1, max_size=14))
    scheduler, able = scheduler_for(sizes), {layer for layer in range(len(sizes)) if draw(st.integers(0, 9))}
    fixed = scheduler.with_share(draw(st.floats(0, 1)), able)
    return (
        scheduler,
        able,
        [fixed, scheduler.fastest(costs_for(sizes, able, *(draw(SECONDS) for _ in "abc")))],
    )


@given(cases())
def test_each_layer_has_one_turn_that_fits_and_the_first_ones_are_the_usual(case):
    scheduler, able, schedules = case
    for schedule in schedules:
        assert [layer for _, layers in schedule for layer in layers] == list(range(len(scheduler.sizes)))
        for slot, layers in schedule:
            if slot is None:
                assert len(layers) == 1 and layers.start in able
            else:
                assert sum(scheduler.sizes[layer] for layer in layers) <= scheduler.slot_bytes[slot]
        assert list(schedule[:2]) == scheduler.usual[:2] or all(slot is None for slot, _ in schedule)


@settings(max_examples=40)
@given(cases())
def test_whichever_schedule_comes_next_no_load_is_late_and_the_slots_end_as_they_began(case):
    scheduler, _, schedules = case
    memory, link, numbers = torch.zeros(2, 1, dtype=torch.uint8), LateLink(), {}
    for turn in (turn for each in (scheduler.usual, *schedules) for turn in each if turn.slot is not None):
        numbers.setdefault(turn, len(numbers))
    loads = {
        turn: Load(turn.slot, [(memory[turn.slot], memory.new_tensor([number]))])
        for turn, number in numbers.items()
    }
    ring = Ring([loads[turn] for turn in scheduler.usual], link, is_cyclic=True)
    ring.rewind()
    ring.join()
    at_rest = memory.clone()
    for schedule in (*schedules, scheduler.usual, *reversed(schedules)):
        turns, sent = [turn for turn in schedule if turn.slot is not None], ring.sent_bytes
        ring.expect([loads[turn] for turn in turns])
        for turn in turns:
            ring.acquire(loads[turn])
            assert memory[turn.slot] == numbers[turn]
            ring.release(loads[turn])
        ring.join()
        assert ring.sent_bytes - sent == len(turns) and memory.equal(at_rest)


@given(st.lists(st.integers(1, 40), min_size=30, max_size=60), st.floats(0, 0.6))
def test_a_fixed_share_is_met_to_within_a_layer(sizes, share):
    found = cpu_share_of(sizes, scheduler_for(sizes).with_share(share, range(len(sizes))))
    assert found == pytest.approx(min(share, sum(sizes[2:]) / sum(sizes)), abs=max(sizes) / sum(sizes))


@pytest.mark.parametrize("cpu_rate", [0.5, 1, 3])
def test_the_cpu_and_the_link_nearly_add_their_rates(cpu_rate):
    sizes = [14, 9, 64, 45] * 16
    scheduler, costs = scheduler_for(sizes), costs_for(sizes, range(len(sizes)), cpu_rate)
    assert scheduler.predict(scheduler.usual, costs) == sum(sizes)
    assert 1 <= scheduler.predict(scheduler.fastest(costs), costs) * (1 + cpu_rate) / sum(sizes) < 1.15


def test_dear_hand_overs_leave_the_cpu_only_large_layers_and_a_busy_device_none():
    sizes = [5, 5, 60, 60] * 10
    scheduler, layers = scheduler_for(sizes), range(len(sizes))
    schedule = scheduler.fastest(costs_for(sizes, layers, 2, handover=30))
    assert {sizes[each.start] for slot, each in schedule if slot is None} == {60}
    assert cpu_share_of(sizes, scheduler.fastest(costs_for(sizes, layers, 2, device=100))) == 0


RUNS = st.lists(st.builds(ExpertCosts, SECONDS, SECONDS, SECONDS, st.booleans()), min_size=1, max_size=2)


@given(RUNS, st.integers(0, 12))
def test_no_other_quotas_are_faster(run, num_misses):
    allowed = list(itertools.product(*(range(max(num_misses - each.can_hit, 0) + 1) for each in run)))
    quotas = fastest_quotas(run, num_misses)
    assert quotas in allowed
    assert predict(run, num_misses, quotas) == min(predict(run, num_misses, each) for each in allowed)


@pytest.mark.parametrize(
    ("on_cpu", "seconds", "quotas"),
    [
        # The link has the second site's two experts by the time that the CPU has done the first site's.
        (0.5, 21, [2, 0]),
        (1, 32, [1, 1]),
        (9, 60, [0, 0]),
    ],
)
def test_two_experts_are_divided_by_site_or_one_and_one(on_cpu, seconds, quotas):
    run = tuple(ExpertCosts(fetch, handover=1, on_cpu=on_cpu * fetch) for fetch in (20, 10))
    found_seconds, found = fastest_tables(run, 2, 2)
    assert (found_seconds, [table[2] for table in found]) == (seconds, quotas)
