"""One rank fails, in real processes. Its peers are waiting for it in a collective."""

import os

import psutil
import pytest

from engine import PluginError, RequestOutputKind, SamplingParams
from engine.parallel.nursery import Child
from tests.lora.helpers import open_with_lora, tuned
from tests.support.plugins import hazard
from tests.support.processes import hosts_listened_on, layout, ranks_of, workers_of
from tests.support.reference import assert_idle, assert_matches
from tests.support.server import is_gone, wait_until
from tests.support.tiny import generate, open_engine, random_prompts, scored, tokens_of

GROWING = scored(20, logprobs=5, output_kind=RequestOutputKind.CUMULATIVE)


def hazards(folder, victim=None):
    return {"plugins": [hazard.__name__], "orders": str(folder), "victim": victim}


def finish(stream):
    return sorted((output for output in stream if output.finished), key=lambda output: output.prompt_index)


def test_a_rank_that_is_killed_mid_stream_loses_nothing(tiny, device, tmp_path):
    adapter, prompts = tuned(tmp_path, tiny.model), random_prompts(9, 30, 4)
    params = SamplingParams(seed=5, max_tokens=20, ignore_eos=True, logprobs=5)
    with open_with_lora(tiny.path, **layout(device, tp=2, pp=2), cpu_offload_gb=1) as llm:
        undisturbed = llm.generate(prompts, params, lora_request=adapter.request, use_tqdm=False)
        assert_matches(adapter.model, undisturbed)
        ranks, tokens = ranks_of(llm), [[], [], []]
        assert hosts_listened_on([psutil.Process(), ranks[0].parent(), *ranks]) == {"127.0.0.1"}

        for count, output in enumerate(llm.stream(prompts, params, lora_request=adapter.request)):
            tokens[output.prompt_index] += output.outputs[0].token_ids
            if count == 10:
                ranks[1].kill()
        assert tokens == tokens_of(undisturbed)
        health = llm.get_health()
        assert health.restarts == 1 and not any(rank.is_running() for rank in ranks)
        assert health.last_fault.cause.startswith("On rank 1 (") and "SIGKILL" in health.last_fault.cause
        assert_idle(llm)
    assert not workers_of(os.getpid())


@pytest.mark.parametrize(("sizes", "victim"), [({"tp": 2}, 1), ({"pp": 2}, 0)], ids=["tensor", "pipeline"])
def test_an_error_a_crash_or_a_hang_in_one_rank_is_named_and_overcome(sizes, victim, tiny, device, tmp_path):
    causes = {
        "raise": "planted in a step",
        "stray": "SIGSEGV" if device == "cpu" else "illegal",
        "hang": "hung",
    }
    options = {
        "worker_timeout": 2 if device == "cpu" else 10,
        "enforce_eager": True,
        **hazards(tmp_path, victim),
    }
    with open_engine(tiny.path, **layout(device, **sizes), **options) as llm:
        for count, (order, cause) in enumerate(causes.items(), start=1):
            next(stream := llm.stream(random_prompts(9, 20), GROWING))
            hazard.leave_order(tmp_path, "once", order)
            assert_matches(tiny.model, finish(stream))
            health = llm.get_health()
            assert health.restarts == count
            assert cause in health.last_fault.cause and f"rank {victim} (" in health.last_fault.cause


def test_a_rank_that_died_idle_is_replaced_by_the_next_call(tiny):
    with open_engine(tiny.path, **layout(pp=2), enforce_eager=True) as llm:
        ranks_of(llm)[0].kill()
        # The front has seen its end, but not yet learnt the cause.
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Child, "read_exit_code", lambda child: None)
            wait_until(lambda: llm._front.check_workers() or llm._front.loop.replicas[0].worker.is_failing)
        assert_matches(tiny.model, generate(llm, "the", scored()))


def test_one_ranks_failed_start_gives_its_own_cause_and_leaves_nothing(tiny, device, tmp_path):
    hazard.leave_order(tmp_path, "refuse")
    with pytest.raises(PluginError, match=r"^On rank 3 \(.*ZeroDivisionError: planted at start-up"):
        open_engine(tiny.path, **layout(device, tp=2, dp=2), **hazards(tmp_path, 3))
    assert not workers_of(os.getpid())


def test_the_other_replica_takes_over_while_one_cannot_come_back(tiny, device, tmp_path):
    (orders := tmp_path / "orders").mkdir()
    adapter, prompts = tuned(tmp_path / "adapter", tiny.model), random_prompts(9, 30, 4, 17)
    with open_with_lora(tiny.path, **layout(device, dp=2), **hazards(orders), max_worker_restarts=1) as llm:
        first, second = llm._front.loop.replicas
        next(stream := llm.stream(prompts, GROWING, lora_request=adapter.request))
        assert (len(first.requests), len(second.requests)) == (2, 2)
        hazard.leave_order(orders, "hold")
        ranks_of(llm, 0)[0].kill()
        outputs = finish(stream)
        assert list(map(len, tokens_of(outputs))) == [20] * 4
        assert_matches(adapter.model, outputs)
        health = llm.get_health()
        assert (health.state, health.replicas, health.ready_replicas) == ("ready", 2, 1)

        (orders / "hold").unlink()
        wait_until(lambda: llm.get_health().ready_replicas == 2)
        next(stream := llm.stream(prompts, GROWING, lora_request=adapter.request))
        assert first.requests and second.requests
        # Its budget is spent, so this time it is gone for good.
        ranks_of(llm, 0)[0].kill()
        assert_matches(adapter.model, finish(stream))
        assert (llm.get_health().state, llm.get_health().restarts) == ("ready", 1)
        assert_idle(llm)


def test_a_frozen_replica_holds_up_only_its_own_requests(tiny, tmp_path):
    """Not even an adapter that is too large for its socket."""
    adapter = tuned(tmp_path, tiny.model, r=256)
    with open_with_lora(tiny.path, **layout(dp=2), worker_timeout=3, max_lora_rank=256) as llm:
        (frozen,) = ranks_of(llm, 0)
        frozen.suspend()
        stream = llm.stream(random_prompts(9, 9), GROWING, lora_request=adapter.request)
        first = next(output for output in stream if output.finished)
        assert (first.prompt_index, llm.get_health().restarts, is_gone(frozen)) == (1, 0, False)
        assert_matches(adapter.model, [first, *finish(stream)])
        assert "rank 0" in llm.get_health().last_fault.cause


def test_a_poisonous_request_fails_alone_and_uses_up_no_replicas_restarts(tiny, tmp_path):
    options = {"is_poisonable": True, "enforce_eager": True, "max_worker_restarts": 2, **hazards(tmp_path)}
    with open_engine(tiny.path, **layout(dp=2), **options) as llm:
        for count in (3, 6):
            culprit, *others = generate(llm, [hazard.POISON, *random_prompts(9, 20, 5)], scored(12))
            assert "even when it ran alone" in culprit.outputs[0].stop_reason
            assert list(map(len, tokens_of(others))) == [12] * 3
            assert_matches(tiny.model, [*others, *generate(llm, "the", scored())])
            wait_until(lambda: llm.get_health().ready_replicas == 2, seconds=30)
            assert llm.get_health().restarts == count
