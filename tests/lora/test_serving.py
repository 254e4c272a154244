"""Many adapters through few slots, the prefix cache, and requests that fail or go away."""

import asyncio
import gc
import os
import random
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from engine import AsyncLLM, EngineError, LoRARequest, RequestError, RequestOutputKind, SamplingParams
from engine_lora import requests as front
from tests.lora.helpers import (
    EVERYTHING,
    WEIGHTS,
    Tuned,
    assert_mixed_batch_matches,
    open_with_lora,
    run,
    tuned,
)
from tests.support.hub import mock_hub
from tests.support.reference import assert_idle, assert_matches, scheduler_of
from tests.support.tiny import OPTIONS, random_prompts, scored

PROMPT = random_prompts(9)


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    """All have the same name and id. Each leaves something in its slot that the next must not see."""
    configs = [
        {"target_modules": EVERYTHING, "r": 16},
        {"target_modules": ["v_proj"], "r": 2, "lora_alpha": 3},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"use_dora": True},
        {"lora_bias": True},
        {"modules_to_save": ["lm_head"], "target_modules": ["o_proj"]},
    ]
    return [
        tuned(tmp_path_factory.mktemp("adapter"), tiny.model, seed, **config)
        for seed, config in enumerate(configs)
    ]


@pytest.fixture
def readings(monkeypatch):
    """The references that have been read, in order."""
    references, opened = [], front.opened
    monkeypatch.setattr(front, "opened", lambda *given: references.append(given[0]) or opened(*given))
    return references


def steps_of(llm):
    (steps,) = llm._front.loop.worker.runner._handlers
    return steps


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


def test_a_new_id_reads_the_path_again(adapters, tiny, tmp_path):
    old, new = adapters[3], adapters[4]
    request, prompt = LoRARequest("a", 1, shutil.copytree(old.folder, tmp_path / "a")), random_prompts(50)
    with open_with_lora(tiny.path) as llm:
        assert_matches(old.model, llm.generate(prompt, scored(), lora_request=request))
        shutil.copytree(new.folder, request.lora_path, dirs_exist_ok=True)
        assert_matches(old.model, llm.generate(prompt, scored(), lora_request=request))
        assert_matches(
            new.model, llm.generate(prompt, scored(), lora_request=replace(request, lora_int_id=2))
        )


def test_the_least_recently_used_leaves_host_memory(adapters, tiny, readings):
    order = [0, 1, 2, 0, 3, 0, 2, 1]
    with open_with_lora(tiny.path, max_loras=1, max_cpu_loras=3) as llm:
        for number in order:
            assert_matches(adapters[number].model, run(llm, PROMPT, adapters[number].request))
            assert len(steps_of(llm)._held) <= 3
    assert readings == [str(adapters[number].folder) for number in (0, 1, 2, 3, 1)]


@pytest.mark.parametrize("change", ["removed", "overwritten"])
def test_an_adapter_that_changes_while_its_request_waits(change, adapters, tiny, tmp_path):
    first, doomed, last = adapters[:3]
    folder = shutil.copytree(doomed.folder, tmp_path / "doomed")
    requests = [first.request, LoRARequest("doomed", 1, folder), last.request]
    with open_with_lora(tiny.path, max_loras=1) as llm:
        stream = llm.stream(
            PROMPT * 3, scored(output_kind=RequestOutputKind.CUMULATIVE), lora_request=requests
        )
        next(stream)
        shutil.rmtree(folder)
        if change == "overwritten":
            shutil.copytree(first.folder, folder)
        ends = {output.prompt_index: output for output in stream}
        assert_idle(llm)
    (failed,) = ends[1].outputs
    assert failed.finish_reason == "error" and str(folder) in failed.stop_reason
    assert_matches(first.model, [ends[0]])
    assert_matches(last.model, [ends[2]])


def test_a_default_adapter(adapters, tiny):
    with open_with_lora(tiny.path, enable_lora=None, lora=adapters[0].folder, max_loras=1) as llm:
        outputs = run(llm, PROMPT * 3, [None, adapters[1].request, None])
    for number, output in zip((0, 1, 0), outputs, strict=True):
        assert_matches(adapters[number].model, [output])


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


def test_after_a_step_has_failed_the_slots_are_filled_again(adapters, tiny, monkeypatch):
    with open_with_lora(tiny.path, max_loras=2) as llm:
        run(llm, PROMPT, adapters[0].request)
        with monkeypatch.context() as patch, pytest.raises((EngineError, ZeroDivisionError)):
            patch.setattr(steps_of(llm), "_place", lambda *_: 1 / 0)
            run(llm, PROMPT, adapters[1].request)
        assert_mixed_batch_matches(llm, tiny.model, *adapters[:2])


@pytest.mark.parametrize("weights", [WEIGHTS, "adapter_model.bin"])
def test_from_the_hub(weights, adapters, tiny, tmp_path):
    with mock_hub("me/tuned", tmp_path) as hub, open_with_lora(tiny.path) as llm:
        shutil.copytree(adapters[0].folder, hub.folder, dirs_exist_ok=True)
        if weights != WEIGHTS:
            torch.save(load_file(hub.folder / WEIGHTS), hub.folder / weights)
            (hub.folder / WEIGHTS).unlink()
        assert_matches(adapters[0].model, run(llm, PROMPT, LoRARequest("tuned", 1, "me/tuned")))
        with pytest.raises(RequestError, match=r"no adapter_config\.json was found for it"):
            run(llm, PROMPT, LoRARequest("tuned", 1, "me/other"))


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
            elif type(part).__name__ in ("Assignment", "SavedEmbeddings", "SavedHeads"):
                yield from storages(part)

    with open_with_lora(tiny.path, device=device, max_lora_rank=33, max_lora_heads=2) as llm:
        assert llm.plan.reserved == {"lora": sum(storages(steps_of(llm)))}
