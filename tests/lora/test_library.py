"""When adapters are read, which stay in host memory, and files that change meanwhile."""

import asyncio
import gc
import os
import shutil
import threading
from dataclasses import replace

import pytest

from engine import AsyncLLM, LoRARequest, RequestError, RequestOutputKind
from engine_lora import requests as front
from tests.lora.helpers import (
    WEIGHTS,
    open_with_lora,
    run,
    save_as_bin,
    steps_of,
)
from tests.support.hub import mock_hub
from tests.support.reference import assert_idle, assert_matches
from tests.support.tiny import OPTIONS, random_prompts, scored

PROMPT = random_prompts(9)


@pytest.fixture
def readings(monkeypatch):
    """The references that have been read, in order."""
    references, opened = [], front.opened
    monkeypatch.setattr(front, "opened", lambda *given: references.append(given[0]) or opened(*given))
    return references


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


def test_reading_one_again_does_not_push_out_the_next(adapters, tiny, readings):
    with open_with_lora(tiny.path, max_loras=1, max_cpu_loras=5) as llm:
        run(llm, PROMPT * 6, [each.request for each in adapters])
    assert readings == [str(adapters[number].folder) for number in (*range(6), 0)]


def test_copies_take_one_place(adapters, tiny, readings):
    first, second = (each.request for each in adapters[:2])
    with open_with_lora(tiny.path, max_loras=1, max_cpu_loras=2) as llm:
        for request in first, second, replace(second, lora_int_id=2), first, second:
            run(llm, PROMPT, request)
    assert len(readings) == 3


def test_one_in_a_slot_is_not_read_again(adapters, tiny, readings):
    with open_with_lora(tiny.path, max_loras=1) as llm:
        run(llm, PROMPT, adapters[0].request)
        llm._front.admission.admit(
            PROMPT, None, default_kind=None, plugin_arguments={"lora_request": adapters[1].request}
        )
        gc.collect()
        assert_matches(adapters[0].model, run(llm, PROMPT, adapters[0].request))
    assert len(readings) == 2


def start(llm, requests):
    """By the first output, all have been admitted and only the first has had a slot."""
    params = scored(output_kind=RequestOutputKind.CUMULATIVE)
    next(stream := llm.stream(PROMPT * len(requests), params, lora_request=requests))
    return stream


@pytest.mark.parametrize("change", ["removed", "overwritten"])
def test_an_adapter_that_changes_while_its_request_waits(change, adapters, tiny, tmp_path):
    """The next request finds the files as they are then, and not what the slot held before."""
    first, old, new = adapters[:3]
    doomed = LoRARequest("doomed", 1, folder := shutil.copytree(old.folder, tmp_path / "doomed"))
    with open_with_lora(tiny.path, max_loras=1) as llm:
        stream = start(llm, [first.request, doomed, first.request])
        shutil.rmtree(folder)
        if change == "overwritten":
            shutil.copytree(new.folder, folder)
        ends = {output.prompt_index: output for output in stream}
        assert_idle(llm)
        if change == "removed":
            shutil.copytree(old.folder, folder)
        assert_matches((old if change == "removed" else new).model, run(llm, PROMPT, doomed))
    (failed,) = ends[1].outputs
    assert failed.finish_reason == "error" and str(folder) in failed.stop_reason
    assert_matches(first.model, [ends[0], ends[2]])


def test_any_copy_will_do(adapters, tiny, tmp_path):
    first, second = adapters[:2]
    copied = LoRARequest("copied", 1, shutil.copytree(second.folder, tmp_path / "copied"))
    with open_with_lora(tiny.path, max_loras=1) as llm:
        stream = start(llm, [first.request, copied, second.request, first.request])
        shutil.rmtree(copied.lora_path)
        ends = {output.prompt_index: output for output in stream}
    assert [ends[index].outputs[0].finish_reason for index in (1, 2)] == ["length"] * 2
    assert_matches(second.model, [ends[1], ends[2]])


@pytest.mark.parametrize("weights", [WEIGHTS, "adapter_model.bin"])
def test_a_file_that_is_saved_over_while_it_is_read(weights, adapters, tiny, tmp_path, monkeypatch):
    folder, pack = shutil.copytree(adapters[0].folder, tmp_path / "live"), front.pack
    if weights != WEIGHTS:
        save_as_bin(folder)
    monkeypatch.setattr(front, "pack", lambda *given: os.truncate(folder / weights, 0) or pack(*given))
    with open_with_lora(tiny.path) as llm:
        assert_matches(adapters[0].model, run(llm, PROMPT, LoRARequest("live", 1, folder)))


def test_relative_paths(adapters, tiny, tmp_path, monkeypatch):
    """The first is read again after the working directory has changed."""
    request = LoRARequest("a", 1, "adapter")
    for number, each in enumerate(adapters[:2]):
        shutil.copytree(each.folder, tmp_path / str(number) / "adapter")
    monkeypatch.chdir(tmp_path / "0")
    with open_with_lora(tiny.path, max_loras=1) as llm:
        stream = start(llm, [adapters[2].request, request, adapters[2].request])
        monkeypatch.chdir(tmp_path / "1")
        waited = [output for output in stream if output.prompt_index == 1][-1]
        assert_matches(adapters[1].model, run(llm, PROMPT, request))
    assert waited.outputs[0].finish_reason == "length"
    assert_matches(adapters[0].model, [waited])


def test_the_default_adapter_outlives_its_files(adapters, tiny, tmp_path):
    default, other = adapters[3], adapters[1]
    folder = shutil.copytree(default.folder, tmp_path / "default")
    with open_with_lora(tiny.path, enable_lora=None, lora=folder, max_loras=1) as llm:
        shutil.rmtree(folder)
        for each in default, other, default:
            assert_matches(each.model, run(llm, PROMPT, None if each is default else each.request))


def test_a_slow_adapter_is_read_once_and_holds_up_no_other(adapters, tiny, readings, monkeypatch):
    known, slow = adapters[:2]
    may_finish, pack = threading.Event(), front.pack

    async def answer(llm, adapter):
        return [output async for output in llm.generate(PROMPT[0], scored(1), lora_request=adapter.request)]

    async def serve():
        async with AsyncLLM(
            tiny.path, **OPTIONS, enable_lora=True, distributed_executor_backend="uni"
        ) as llm:
            await answer(llm, known)
            monkeypatch.setattr(front, "pack", lambda *given: may_finish.wait(60) and pack(*given))
            # More than any pool has threads.
            waiting = [asyncio.create_task(answer(llm, slow)) for _ in range(40)]
            await asyncio.sleep(0)
            try:
                meanwhile = asyncio.gather(answer(llm, known), asyncio.to_thread(int))
                outputs, _ = await asyncio.wait_for(meanwhile, 30)
            finally:
                may_finish.set()
            assert_matches(known.model, outputs)
            assert_matches(slow.model, [output for task in waiting for output in await task])

    asyncio.run(serve())
    assert len(readings) == 2


@pytest.mark.parametrize("weights", [WEIGHTS, "adapter_model.bin"])
def test_from_the_hub(weights, adapters, tiny, tmp_path):
    with mock_hub("me/tuned-gguf", tmp_path) as hub, open_with_lora(tiny.path) as llm:
        shutil.copytree(adapters[0].folder, hub.folder, dirs_exist_ok=True)
        (hub.folder / "merged.gguf").write_bytes(b"GGUF")
        if weights != WEIGHTS:
            save_as_bin(hub.folder)
        assert_matches(adapters[0].model, run(llm, PROMPT, LoRARequest("tuned", 1, "me/tuned-gguf")))
        with pytest.raises(RequestError, match=r"no adapter_config\.json was found for it"):
            run(llm, PROMPT, LoRARequest("tuned", 1, "me/other"))
