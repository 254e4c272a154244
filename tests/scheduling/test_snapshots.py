"""Where a model with states can start again. Blocks have 2 tokens, so snapshots are at least 8 apart."""

import pytest

from tests.scheduling.simulation import Simulation, cache_groups

THINK, END = 98, 99
CHAT = {"message_end_ids": frozenset({END})}


def simulate(num_states=16, **options):
    return Simulation(
        2000, cache_groups(2), max_sequences=16, max_tokens=500, num_states=num_states, **options
    )


def message(token, length=20):
    return [token] * (length - 1) + [END]


@pytest.mark.parametrize("num_states", [3, 16])
def test_each_turn_starts_after_the_last_one_s_question_though_the_reply_was_rewritten(num_states):
    simulation, history, cached = simulate(num_states), message(3), []
    for turn in range(5):
        history += message(10 + turn)
        cached.append(simulation.cached_tokens([*history, 4, 5, 6], num_new=30, **CHAT))
        history += [4, *message(20 + turn, 19)]
    assert cached == [0, 40, 80, 120, 160]


@pytest.mark.parametrize("num_plain_turns", [0, 3])
def test_a_tool_loop_keeps_the_snapshot_before_it_and_those_of_others(num_plain_turns):
    """As Qwen3.5's template does, a loop keeps its reasoning until the user speaks again."""
    simulation, cue = simulate(num_states=6), [4, THINK, 6]
    system, idle = message(3), [*message(3), *message(50)]

    def ask(history):
        return simulation.cached_tokens([*history, *cue], **CHAT)

    ask(idle)
    history = [*system, *message(10)]
    for turn in range(num_plain_turns):
        ask(history)
        history += [4, *message(20 + turn, 19), *message(11 + turn)]
    ask(history)
    loop = history
    for call in range(8):
        cached, loop = len(loop), [*loop, 4, THINK, *message(30 + call, 8), *message(40 + call, 10)]
        assert ask(loop) == cached
    assert ask([*history, 4, *message(30, 9), *message(19)]) == len(history)
    assert ask([*idle, 4, *message(51, 9), *message(52)]) == len(idle)
    assert ask([*system, *message(60)]) == len(system)


def test_one_spare_slot_goes_to_the_last_message():
    simulation, prompt = simulate(num_states=2), [*message(3), *message(4), 5]
    assert [simulation.cached_tokens(prompt, **CHAT) for _ in range(2)] == [0, 40]


def test_a_reply_that_comes_back_unchanged_costs_no_snapshot_of_its_own():
    simulation = simulate()
    first = simulation.add([*message(3), 4], 60, **CHAT)
    simulation.finish_all()
    assert simulation.cached_tokens([*first.token_ids, END, *message(5, 19), 4], **CHAT) == 20
    assert simulation.scheduler.kv.states.pool.census() == (0, 2, 14)


def test_conversations_that_arrive_together_compute_their_first_message_once():
    simulation = simulate()
    sequences = [simulation.add([*message(3), *message(10 + i), 4], 45, **CHAT) for i in range(4)]
    simulation.finish_all()
    assert [each.num_cached_tokens for each in sequences] == [0, 20, 20, 20]


def test_the_second_prompt_to_part_from_a_document_leaves_a_snapshot_there():
    simulation = simulate()
    sequences = [simulation.add([3] * 50 + [10 + i] * 20, 75) for i in range(5)]
    simulation.finish_all()
    assert [each.num_cached_tokens for each in sequences] == [0, 0, 50, 50, 50]


def test_completions_of_one_prompt_share_it():
    simulation = simulate()
    sequences = [simulation.add([3] * 41, 50) for _ in range(3)]
    simulation.finish_all()
    assert [each.num_cached_tokens for each in sequences] == [0, 40, 40]


def test_a_common_start_too_short_for_a_snapshot_holds_nobody_up():
    simulation = simulate()
    for token in range(8):
        simulation.add([3] * 6 + [10 + token] * 2, 20)
    assert simulation.scheduler.schedule().lengths == [8] * 8


@pytest.mark.parametrize("options", [{"num_states": 1}, {"caches": False}])
def test_a_prompt_is_not_cut_for_a_snapshot_that_cannot_be_kept(options):
    simulation = simulate(**options)
    simulation.add([*message(3), *message(4), 5], 50, **CHAT)
    assert simulation.scheduler.schedule().lengths == [41]


def test_no_more_sequences_run_than_there_are_states():
    simulation = simulate(num_states=3)
    for token in range(5):
        simulation.add([token], 9)
    simulation.step()
    assert (len(simulation.scheduler.running), len(simulation.scheduler.waiting)) == (3, 2)
    simulation.finish_all()
