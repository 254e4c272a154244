"""Many adapters through few slots, the prefix cache, and requests that fail or go away."""

import asyncio
import gc
import os
import random
import shutil

import numpy as np
import pytest
import torch

from engine import AsyncLLM, EngineError, LoRARequest, RequestError, SamplingParams
from engine.api.request import _salt_of
from engine.plugin import Ticket
from tests.lora.helpers import (
    WEIGHTS,
    Tuned,
    assert_mixed_batch_matches,
    open_with_lora,
    run,
    steps_of,
    tuned,
)
from tests.support.reference import assert_idle, assert_matches, scheduler_of
from tests.support.tiny import OPTIONS, random_prompts, scored

PROMPT = random_prompts(9)


@pytest.mark.parametrize(
    "options",
    [
        {"max_loras": 1, "async_scheduling": True},
        {"max_loras": 2, "max_cpu_loras": 4, "num_gpu_blocks_override": 9, "max_model_len": 128},
        {"max_loras": 3, "max_lora_heads": 1, "enforce_eager": True},
        {"max_loras": 2, "distributed_executor_backend": "mp", "async_scheduling": True},
    ],
    ids=["one slot", "preemption", "eager", "in a process"],
)
def test_more_adapters_than_slots(options, adapters, tiny, device):
    rng = random.Random(0)
    chosen = rng.choices([*adapters, Tuned(None, tiny.model)], k=40)
    prompts = random_prompts(*rng.choices([1, 3, 20, 60], k=len(chosen)))
    params = [scored(rng.randint(1, 20), logprobs=5) for _ in chosen]
    with open_with_lora(tiny.path, device=device, **options) as llm:
        for part in slice(30), slice(30, None):
            requests = [each.request for each in chosen[part]]
            outputs = llm.generate(prompts[part], params[part], lora_request=requests, use_tqdm=False)
            for each, output in zip(chosen[part], outputs, strict=True):
                assert_matches(each.model, [output])
        assert_idle(llm)


def test_adapters_take_turns_step_by_step(adapters, tiny, device):
    """Each step has one token, so all replay the same few graphs."""
    chosen = [*adapters, Tuned(None, tiny.model)] * 2
    with open_with_lora(tiny.path, device=device, max_loras=2, max_cpu_loras=6, max_num_seqs=1) as llm:
        outputs = run(llm, [[7]] * len(chosen), [each.request for each in chosen], max_tokens=1)
    for each, output in zip(chosen, outputs, strict=True):
        assert_matches(each.model, [output])


def test_prefixes_are_shared_by_content_and_never_by_name(adapters, tiny, tmp_path):
    first, second = adapters[:2]
    copied = Tuned(LoRARequest("other", 9, shutil.copytree(first.folder, tmp_path / "copy")), first.model)
    prompt, base = random_prompts(100), Tuned(None, tiny.model)
    with open_with_lora(tiny.path, max_loras=1) as llm:
        for each, cached in (base, 0), (first, 0), (second, 0), (copied, 96), (base, 96), (second, 96):
            (output,) = llm.generate(prompt, scored(), lora_request=each.request, use_tqdm=False)
            assert output.num_cached_tokens == cached
            assert_matches(each.model, [output])


def test_no_cache_salt_passes_for_an_adapter():
    with pytest.raises(UnicodeDecodeError, match="position 0"):
        _salt_of([Ticket(b"any")]).decode()


def test_bad_adapters_fail_alone_while_another_streams(adapters, tiny, tmp_path):
    truncated = shutil.copytree(adapters[0].folder, tmp_path / "truncated")
    os.truncate(truncated / WEIGHTS, 5000)
    paths = [tmp_path / "missing", truncated, tuned(tmp_path / "large", tiny.model, r=32).folder]

    async def serve():
        async with AsyncLLM(
            tiny.path, **OPTIONS, enable_lora=True, distributed_executor_backend="uni"
        ) as llm:
            stream = llm.generate(PROMPT[0], scored(200, logprobs=3), lora_request=adapters[0].request)
            assert not (await anext(stream)).finished
            for path in paths:
                with pytest.raises(RequestError, match=path.name):
                    await anext(llm.generate(PROMPT[0], scored(), lora_request=LoRARequest("bad", 2, path)))
            return [output async for output in stream][-1]

    output = asyncio.run(serve())
    assert len(output.outputs[0].token_ids) == 200
    assert_matches(adapters[0].model, [output])


def test_requests_that_go_away_give_back_their_slots(adapters, tiny):
    """One is decoding, one prefilling, and two are waiting for a slot."""
    params, requests = SamplingParams(n=2, max_tokens=50), [each.request for each in adapters[:4]]
    with open_with_lora(tiny.path, max_loras=2, max_num_batched_tokens=32) as llm:
        stream = llm.stream(random_prompts(2, 200, 5, 5), params, lora_request=requests)
        next(stream)
        assert {choice.request.prompt_index for choice in scheduler_of(llm).running} == {0, 1}
        stream.close()
        assert_idle(llm)
        stream = llm.stream(PROMPT * 2, scored(), lora_request=[each.request for each in adapters[4:]])
        assert {next(stream).prompt_index for _ in range(2)} == {0, 1}


def test_requests_aborted_before_their_first_step_are_never_scheduled(adapters, tiny, monkeypatch):
    with open_with_lora(tiny.path) as llm:
        loop, arguments = llm._front.loop, {"lora_request": [None, adapters[0].request]}
        requests = llm._front.admission.admit(PROMPT * 2, None, default_kind=None, plugin_arguments=arguments)
        monkeypatch.setattr(loop.replicas[0].worker, "forward", lambda step: pytest.fail("a step was run"))
        loop.submit(requests)
        loop.abort(requests)
        assert [output.outputs[0].finish_reason for _, output in loop.step()] == ["abort"] * 2
        assert_idle(llm)


@pytest.mark.parametrize("container", [tuple, np.array])
def test_requests_in_other_sequences(container, adapters, tiny):
    chosen = [adapters[1], Tuned(None, tiny.model), adapters[0]]
    with open_with_lora(tiny.path) as llm:
        outputs = run(llm, PROMPT * 3, container([each.request for each in chosen]))
    for each, output in zip(chosen, outputs, strict=True):
        assert_matches(each.model, [output])


def test_after_a_step_has_failed_the_slots_are_filled_again(adapters, tiny, monkeypatch):
    with open_with_lora(tiny.path, max_loras=2) as llm:
        run(llm, PROMPT, adapters[0].request)
        with monkeypatch.context() as patch, pytest.raises((EngineError, ZeroDivisionError)):
            patch.setattr(steps_of(llm), "_fill", lambda *_: 1 / 0)
            run(llm, PROMPT, adapters[1].request)
        assert_mixed_batch_matches(llm, tiny.model, *adapters[:2])


def test_it_ignores_torchs_defaults(adapters, tiny):
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"), open_with_lora(tiny.path) as llm:
            outputs = run(llm, PROMPT * len(adapters), [each.request for each in adapters])
    finally:
        torch.set_default_dtype(torch.float32)
    for each, output in zip(adapters, outputs, strict=True):
        assert_matches(each.model, [output])


def test_the_plan_counts_what_the_worker_holds(tiny, device):
    def storages(holder):
        for part in gc.get_referents(vars(holder)):
            if isinstance(part, torch.Tensor):
                yield part.untyped_storage().nbytes()
            elif type(part).__name__ in ("Assignment", "SavedHeads"):
                yield from storages(part)

    with open_with_lora(tiny.path, device=device, max_lora_rank=33, max_lora_heads=2) as llm:
        holders = steps_of(llm), *steps_of(llm)._embeddings.values()
        assert llm.plan.reserved == {"lora": sum(sum(storages(each)) for each in holders)}
