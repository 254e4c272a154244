"""A lost worker is a preemption of everything. These workers stay in this process, and start at once."""

import asyncio
import logging
import random
import shutil
import time
from unittest.mock import Mock

import pytest

from engine import (
    AsyncLLM,
    EngineError,
    InsufficientMemoryError,
    RequestOutputKind,
    SamplingParams,
    WorkerError,
)
from engine.api import front
from engine.loading.core_plugin import create_host
from engine.loading.planner import draw_up
from engine.parallel import supervisor
from engine.parallel.worker import LocalWorker, WorkerFault
from tests.lora.helpers import open_with_lora, tuned
from tests.support.families import tiny_family
from tests.support.plugins.hazard import POISON
from tests.support.reference import assert_idle, assert_matches, poison_pool
from tests.support.server import wait_until
from tests.support.tiny import OPTIONS, generate, open_engine, random_prompts, scored, tokens_of

both_loops = pytest.mark.parametrize("overlap", [False, True], ids=["serial", "overlapped"])


class Fate:
    """What becomes of the workers."""

    def __init__(self):
        self.is_fatal = lambda method, argument: False
        self.changes, self.refusals, self.num_started, self.is_loading_slow = {}, [], 0, False

    def strike_at(self, *numbers, methods=("forward", "sample", "collect")):
        calls = iter(range(10**9))
        self.is_fatal = lambda method, argument: method in methods and next(calls) in numbers


@pytest.fixture
def fate(monkeypatch):
    fate = Fate()

    class Mortal(LocalWorker):
        def __init__(self, blueprint):
            super().__init__(draw_up(create_host(), blueprint.settings.as_values() | fate.changes))
            fate.num_started += 1

        def wait_ready(self, keeps_waiting):
            while fate.is_loading_slow and keeps_waiting():
                time.sleep(0.01)
            if fate.refusals:
                raise fate.refusals.pop(0)
            return super().wait_ready(keeps_waiting)

    def mortal(method):
        def call(self, *arguments):
            if fate.is_fatal(method, *arguments or [None]):
                self.close()
                raise WorkerFault(f"Struck worker {fate.num_started}.")
            return getattr(LocalWorker, method)(self, *arguments)

        return call

    for method in ("forward", "sample", "collect", "read_counters"):
        setattr(Mortal, method, mortal(method))
    monkeypatch.setattr(front, "LocalWorker", Mortal)
    monkeypatch.setattr(front, "Crew", lambda launch, replica: Mortal(launch.blueprint))
    monkeypatch.setattr(front, "Launch", lambda blueprints, plugins: Mock(blueprint=blueprints[0]))
    monkeypatch.setattr(supervisor, "_RETRY_PAUSE_SECONDS", 0)
    return fate


def is_poisoned(method, step):
    return method == "forward" and str(POISON)[1:-1] in str(step.token_ids.tolist())


def streamed(llm, prompts, params, **arguments):
    """By prompt and completion, the text, tokens and ends that a stream's deltas add up to."""
    seen = {}
    for output in llm.stream(prompts, params, **arguments):
        for each in output.outputs:
            text, tokens, ends = seen.get((output.prompt_index, each.index), ("", [], []))
            ends = [*ends, each.finish_reason] if each.finish_reason else ends
            seen[output.prompt_index, each.index] = text + each.text, tokens + each.token_ids, ends
    return seen


@both_loops
@pytest.mark.parametrize("seed", range(4))
def test_faults_at_random_lose_and_repeat_nothing(seed, overlap, fate, tiny, device, tmp_path):
    rng = random.Random(seed)
    adapters = [None, *(tuned(tmp_path / str(each), tiny.model, each).request for each in range(2))]
    prompts = random_prompts(*rng.choices(range(1, 150), k=7), seed=seed)
    params = [
        SamplingParams(
            n=rng.randint(1, 3),
            seed=index,
            max_tokens=rng.randint(1, 40),
            presence_penalty=0.5,
            stop=["e q"],
            prompt_logprobs=rng.choice([None, 1]),
        )
        for index in range(len(prompts))
    ]
    arguments = {"lora_request": rng.choices(adapters, k=len(prompts))}
    tight = {
        "max_loras": 1,
        "num_gpu_blocks_override": 24,
        "max_num_batched_tokens": 64,
        "enforce_eager": True,
    }
    with open_with_lora(
        tiny.path, device=device, async_scheduling=overlap, skip_tokenizer_init=False, **tight
    ) as llm:
        expected = streamed(llm, prompts, params, **arguments)
        calls, strikes = iter(range(10**9)), [rng.randrange(40) for _ in range(4)]

        def is_fatal(method, argument):
            nonlocal calls
            # A fault in a suspect's trial would convict it.
            if strikes and not llm._front.loop.replicas[0].quarantine.is_on and next(calls) == strikes[0]:
                calls = iter(range(10**9))
                return strikes.pop(0) is not None
            return False

        fate.is_fatal = is_fatal
        assert streamed(llm, prompts, params, **arguments) == expected
        assert llm.get_health().restarts == 4 - len(strikes) >= 2
        assert_idle(llm)
        stats = llm.get_stats()
        assert stats.generated_tokens == 2 * sum(len(tokens) for _, tokens, _ in expected.values())
        assert (stats.prompt_tokens, stats.num_waiting) == (2 * sum(map(len, prompts)), 0)


def test_preemptions_stay_counted_after_a_restart(fate, tiny):
    with open_engine(tiny.path, num_gpu_blocks_override=6, enforce_eager=True) as llm:
        generate(llm, random_prompts(20, 21), scored(50))
        before = llm.get_stats().num_preemptions
        fate.strike_at(1)
        generate(llm, "the", scored())
        assert (llm.get_health().restarts, llm.get_stats().num_preemptions) == (1, before)
        assert before > 0


@both_loops
def test_a_constrained_answer_goes_on_where_it_was(overlap, fate, tiny):
    params = SamplingParams(n=3, seed=0, max_tokens=60, structured_outputs={"regex": r"(\d[a-z ]{3}){8}"})
    with open_engine(tiny.path, async_scheduling=overlap, enforce_eager=True) as llm:
        expected = streamed(llm, "the", params)
        fate.strike_at(20)
        assert (streamed(llm, "the", params), fate.num_started) == (expected, 2)


def test_logprobs_of_a_prompt_cut_by_a_fault_are_whole(fate, tiny):
    with open_engine(tiny.path, max_num_batched_tokens=32, async_scheduling=True) as llm:
        generate(llm, random_prompts(100), scored())
        fate.strike_at(5)
        assert_matches(
            tiny.model, generate(llm, random_prompts(100), scored(prompt_logprobs=-1)), with_prompts=True
        )
        assert fate.num_started == 2
        llm.reset_prefix_cache()
        poison_pool(llm)
        assert_matches(tiny.model, generate(llm, random_prompts(100), scored()))


@both_loops
@pytest.mark.parametrize("place", [0, 2, 4])
def test_a_poisonous_request_fails_alone(place, overlap, fate, tiny, tmp_path):
    """Its neighbours need the one slot in turn, so a suspect that kept it would block the next trial."""
    adapters = [tuned(tmp_path / str(seed), tiny.model, seed) for seed in range(2)]
    prompts, chosen = random_prompts(20, 9, 31, 5), [adapters[0], adapters[0], adapters[1], adapters[0]]
    requests = [each.request for each in chosen]
    prompts.insert(place, [5, *POISON])
    requests.insert(place, None)
    with open_with_lora(tiny.path, max_loras=1, async_scheduling=overlap, enforce_eager=True) as llm:
        fate.is_fatal = is_poisoned
        outputs = llm.generate(prompts, scored(12), lora_request=requests, use_tqdm=False)
        (culprit,) = outputs.pop(place).outputs
        assert (culprit.finish_reason, llm.get_health().restarts) == ("error", 3)
        assert "even when it ran alone. Struck worker 3." in culprit.stop_reason
        for adapter, output in zip(chosen, outputs, strict=True):
            assert len(output.outputs[0].token_ids) == 12
            assert_matches(adapter.model, [output])
        assert_idle(llm)


@pytest.mark.parametrize("period", [1, 16])
def test_a_request_that_is_fatal_only_while_decoding_is_found_too(period, fate, tiny):
    def decodes_far_out(method, step):
        if method != "forward":
            return False
        return (
            (step.lengths == 1) & (step.first_positions > 105) & (step.first_positions % period == 0)
        ).any()

    with open_engine(tiny.path, async_scheduling=True, enforce_eager=True) as llm:
        fate.is_fatal = decodes_far_out
        innocent, culprit = generate(llm, random_prompts(10, 100), scored(90))
        assert (culprit.outputs[0].finish_reason, len(innocent.outputs[0].token_ids)) == ("error", 90)
        assert llm.get_health().restarts <= 4


def test_suspects_run_alone_only_for_a_moment(fate, tiny):
    with open_engine(tiny.path, enforce_eager=True) as llm:
        fate.strike_at(3, 6, methods=["forward"])
        assert list(map(len, tokens_of(generate(llm, random_prompts(*[9] * 8), scored(60))))) == [60] * 8
        assert llm.get_stats().num_steps < 60 + 8 * 4


def test_so_do_the_completions_of_a_suspect_that_cannot_all_run_at_once(fate, tiny):
    with open_engine(tiny.path, enforce_eager=True, max_num_seqs=4) as llm:
        strikes, steps_on_trial = [3, 6], []

        def is_fatal(method, argument):
            steps_on_trial.append(method == "forward" and llm._front.loop.replicas[0].quarantine.is_on)
            return method == "forward" and strikes[:1] == [llm.get_stats().num_steps] and strikes.pop(0)

        fate.is_fatal = is_fatal
        outputs = generate(llm, "a", scored(40, n=12, temperature=1))
        assert (list(map(len, tokens_of(outputs))), sum(steps_on_trial)) == ([40] * 12, 3 * 4)


def test_poison_does_not_use_up_the_budget_while_others_are_served(fate, tiny):
    with open_engine(tiny.path, max_worker_restarts=3, enforce_eager=True) as llm:
        fate.is_fatal = is_poisoned
        for _ in range(2):
            outputs = generate(llm, [POISON, [5]], scored())
            assert [output.outputs[0].finish_reason for output in outputs] == ["error", "length"]
        fate.is_fatal = lambda method, argument: True
        with pytest.raises(WorkerError, match="given up"):
            generate(llm, random_prompts(3, 4, 5), scored())


@both_loops
@pytest.mark.parametrize("family", ["gemma2", "phi3"])
def test_windows_and_a_rope_that_changes_with_the_length_recover_too(family, overlap, fate, tmp_path):
    model = tiny_family(tmp_path, family)
    with open_engine(model.path, async_scheduling=overlap, enforce_eager=True) as llm:
        fate.strike_at(9, 14, methods=["collect"])
        assert_matches(model.model, generate(llm, random_prompts(30, 32, 70), scored(30)))
        assert llm.get_health().restarts == 2
        assert_idle(llm)


def test_adapters_outlive_a_worker_though_their_files_are_gone(fate, tiny, tmp_path):
    running, idle, latest = (tuned(tmp_path / str(seed), tiny.model, seed) for seed in range(3))
    options = {"distributed_executor_backend": "mp", "max_loras": 2, "enforce_eager": True}
    with open_with_lora(tiny.path, **options) as llm:
        params = scored(20, output_kind=RequestOutputKind.CUMULATIVE)
        next(stream := llm.stream([5, 6], params, lora_request=running.request))
        # These two push the first out of host memory, though not out of its slot.
        for adapter in (latest, idle):
            llm.generate([5], scored(1), lora_request=adapter.request, use_tqdm=False)
        shutil.rmtree(tmp_path)
        fate.strike_at(0)
        assert_matches(running.model, list(stream)[-1:])
        assert_matches(idle.model, llm.generate([5], scored(), lora_request=idle.request, use_tqdm=False))
        assert llm.get_health().restarts == 1


def test_requests_come_and_go_while_a_worker_loads(fate, tiny):
    async def main():
        async with AsyncLLM(tiny.path, **OPTIONS, enforce_eager=True) as llm:
            fate.is_loading_slow = True
            fate.strike_at(3)
            leaving = await llm.submit("the", scored(50))
            await asyncio.to_thread(wait_until, lambda: llm.get_health().restarts == 1)
            staying = await llm.submit("dog", scored(50))
            leaving.abort()
            assert [output async for output in leaving][-1].outputs[0].finish_reason == "abort"
            assert (llm.get_stats().num_waiting, llm.get_health().state) == (1, "recovering")
            fate.is_loading_slow = False
            return [output async for output in staying][-1]

    assert_matches(tiny.model, [asyncio.run(main())])


def test_past_its_budget_it_gives_up_with_the_first_cause_logged_once(fate, tiny, caplog):
    with open_engine(tiny.path, max_worker_restarts=3) as llm:
        fate.strike_at(4)
        fate.refusals = [InsufficientMemoryError("No room.")] * 3
        for _ in range(2):
            with pytest.raises(WorkerError, match=r"first cause: Struck worker 1\. The last: No room\."):
                generate(llm, random_prompts(9, 9), scored())
        assert (llm.get_health().state, fate.num_started, llm.get_stats().num_waiting) == ("failed", 4, 0)
    errors = [record.message for record in caplog.records if record.levelno == logging.ERROR]
    assert (errors.count("Struck worker 1."), errors.count("No room."), len(errors)) == (1, 1, 4)


def test_a_worker_that_lasts_clears_the_count(fate, tiny, monkeypatch):
    with open_engine(tiny.path, max_worker_restarts=1, enforce_eager=True) as llm:
        with monkeypatch.context() as patch:
            patch.setattr(supervisor, "FORGIVEN_AFTER_SECONDS", 0)
            for _ in range(3):
                fate.strike_at(2)
                assert_matches(tiny.model, generate(llm, "the", scored()))
        fate.strike_at(2)
        with pytest.raises(WorkerError, match="given up"):
            generate(llm, "the", scored())


def test_a_new_worker_with_less_memory_ends_only_what_no_longer_fits(fate, tiny):
    with open_engine(tiny.path) as llm:
        fate.strike_at(7)
        fate.changes = {"num_gpu_blocks_override": 4}
        short, cut, lost = generate(llm, random_prompts(9, 50, 80), scored(30))
        assert_matches(tiny.model, [short, cut])
        assert list(map(len, tokens_of([short, cut]))) == [30, 14]
        assert lost.outputs[0].stop_reason == "A new worker has memory for only 64 tokens."
        with pytest.raises(EngineError, match="maximum context length is 64"):
            generate(llm, random_prompts(80), scored())


def test_a_new_worker_must_find_the_same_model(fate, tiny):
    with open_engine(tiny.path, max_worker_restarts=1, load_format="dummy") as llm:
        fate.strike_at(1)
        fate.changes = {"hf_overrides": {"num_hidden_layers": 1}}
        with pytest.raises(WorkerError, match="now hold another model"):
            generate(llm, "the", scored())


def test_an_idle_worker_is_replaced_and_the_counters_go_on(fate, tiny):
    async def answer():
        async for _ in llm.generate("the dog", scored()):
            pass
        return llm.get_counters()["streamed_bytes"]

    llm = AsyncLLM(tiny.path, **OPTIONS, distributed_executor_backend="uni", cpu_offload_gb=1)
    before = asyncio.run(answer())
    fate.strike_at(0, methods=["read_counters"])
    wait_until(lambda: (health := llm.get_health()).restarts == 1 and health.state == "ready", seconds=20)
    assert asyncio.run(answer()) == 2 * before > 0
    llm.close()
