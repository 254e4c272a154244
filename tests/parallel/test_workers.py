"""How workers fail, in this process and in their own, and that none outlives its front."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from engine import EngineError, OptionError, RequestOutputKind, WorkerError
from engine.loading.core_plugin import create_host
from engine.loading.planner import draw_up, draw_up_ranks
from engine.parallel import crew
from engine.parallel.launch import Launch
from engine.parallel.nursery import Nursery
from tests.support.hub import mock_hub
from tests.support.plugins import faulty, hazard
from tests.support.processes import ranks_of, workers_of
from tests.support.reference import assert_idle, assert_matches
from tests.support.server import is_gone, wait_until
from tests.support.tiny import generate, open_engine, random_prompts, scored

SEPARATE = {"distributed_executor_backend": "mp"}


def test_a_failed_step_in_this_process_reports_its_cause_and_the_engine_goes_on(tiny):
    with open_engine(tiny.path, plugins=[faulty.__name__], async_scheduling=True) as llm:
        bystander = llm.stream(random_prompts(40), scored(50))
        next(bystander)
        with pytest.raises(WorkerError, match="ZeroDivisionError: planted in a step"):
            generate(llm, random_prompts(faulty.FATAL_LENGTH - 1, seed=1), scored())
        with pytest.raises(WorkerError, match="planted"):
            list(bystander)
        assert_idle(llm)
        assert_matches(tiny.model, generate(llm, random_prompts(40, 3), scored()))


def test_plugin_objects_cannot_cross(tiny):
    with pytest.raises(OptionError, match="names or import paths"):
        open_engine(tiny.path, plugins=[faulty], **SEPARATE)


def test_a_killed_worker_is_replaced_and_closing_does_not_wait_for_one_that_loads(
    tiny, tmp_path, monkeypatch
):
    monkeypatch.setattr("engine.parallel.launch.Nursery", Nursery)
    before = set(psutil.Process().children())
    options = {"plugins": [hazard.__name__], "orders": str(tmp_path), "async_scheduling": True}
    with ThreadPoolExecutor(1) as pool, open_engine(tiny.path, **SEPARATE, **options) as llm:
        stream = llm.stream(random_prompts(9), scored(50, output_kind=RequestOutputKind.CUMULATIVE))
        next(stream)
        # Without the process that forked it, a worker goes on, and the next one gets a new parent.
        (nursery := ranks_of(llm)[0].parent()).kill()
        wait_until(lambda: is_gone(nursery))
        assert len([next(stream) for _ in range(9)]) == 9 and llm.get_health().restarts == 0
        ranks_of(llm)[0].kill()
        *_, last = stream
        assert len(last.outputs[0].token_ids) == 50
        assert_matches(tiny.model, [last])

        hazard.leave_order(tmp_path, "hold")
        hazard.leave_order(tmp_path, "once", "raise")
        call = pool.submit(generate, llm, "a", scored())
        wait_until(lambda: llm.get_health().restarts == 2)
        llm.close()
        with pytest.raises(EngineError, match="closed"):
            call.result()
    assert set(psutil.Process().children()) <= before


def test_a_worker_that_freezes_while_loading_is_noticed(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(crew, "_LEAST_LOADING_PAUSE_SECONDS", 0)
    hazard.leave_order(tmp_path, "hold")
    options = {"plugins": [hazard.__name__], "orders": str(tmp_path), "worker_timeout": 1}
    with ThreadPoolExecutor(1) as pool:
        start = pool.submit(open_engine, tiny.path, **SEPARATE, **options)
        (worker,) = wait_until(lambda: workers_of(os.getpid()))
        worker.suspend()
        with pytest.raises(WorkerError, match="hung"):
            start.result()
    assert not worker.is_running()


def test_workers_are_pinned_to_the_commit_that_the_front_opened(tiny, tmp_path):
    with mock_hub("owner/tiny", tmp_path) as hub:
        shutil.copytree(tiny.path, hub.folder, dirs_exist_ok=True)
        options = {"model": "owner/tiny", "device": "cpu", "load_format": "dummy"}
        options["speculative_config"] = {"method": "draft_model", "model": "owner/tiny"}
        (orders,) = Launch([draw_up(create_host(), options)], []).orders.values()
        opened, hub.commit = hub.commit, "b" * 40
        (again,) = draw_up_ranks(create_host(), orders.values, seat=orders.seat)
        assert again.checkpoint.commit == again.draft_model.checkpoint.commit == opened


def test_a_script_needs_no_main_guard_and_its_worker_dies_with_it(tiny, tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import os, sys, engine\n"
        f"llm = engine.LLM({str(tiny.path)!r}, device='cpu', distributed_executor_backend='mp')\n"
        "(output,) = llm.generate('the', engine.SamplingParams(ignore_eos=True))\n"
        "if os.fork() == 0:\n"
        "    sys.stdin.read()\n"
        "    os._exit(0)\n"
        "print(len(output.outputs[0].token_ids), flush=True)\n"
        "sys.stdin.read()\n"
    )
    with subprocess.Popen([sys.executable, script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as front:
        assert front.stdout.readline() == b"16\n"
        (worker,) = workers_of(front.pid)
        nursery = worker.parent()
        front.kill()
        # The forked child still lives. An orphan stays a zombie where nothing reaps it.
        for survivor in psutil.wait_procs([worker, nursery], timeout=3)[1]:
            assert survivor.status() == psutil.STATUS_ZOMBIE
