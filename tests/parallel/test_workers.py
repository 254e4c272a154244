"""A worker fails alike in this process and in its own, and never outlives its front."""

import subprocess
import sys

import psutil
import pytest

from engine import OptionError, PluginError, WorkerError
from tests.support.plugins import faulty
from tests.support.reference import assert_idle, assert_matches
from tests.support.tiny import generate, open_engine, random_prompts, scored

SEPARATE = {"distributed_executor_backend": "mp"}


@pytest.mark.parametrize("backend", ["uni", "mp"])
def test_a_failed_step_reports_its_cause_and_the_engine_goes_on(backend, tiny):
    options = {"distributed_executor_backend": backend, "async_scheduling": True}
    with open_engine(tiny.path, plugins=[faulty.__name__], **options) as llm:
        bystander = llm.stream(random_prompts(40), scored(50))
        next(bystander)
        with pytest.raises(WorkerError, match="ZeroDivisionError: planted in a step"):
            generate(llm, random_prompts(faulty.FATAL_LENGTH - 1, seed=1), scored())
        with pytest.raises(WorkerError, match="planted"):
            list(bystander)
        assert_idle(llm)
        assert_matches(tiny.model, generate(llm, random_prompts(40, 3), scored()))


def test_a_failed_start_shows_the_workers_error_and_leaves_no_process(tiny):
    before = set(psutil.Process().children())
    with pytest.raises(PluginError, match=r"faulty' failed in engine_wrap_forward .* planted at start-up"):
        open_engine(tiny.path, plugins=[faulty.__name__], fail_to_start=True, **SEPARATE)
    assert set(psutil.Process().children()) <= before


def test_plugin_objects_cannot_cross(tiny):
    with pytest.raises(OptionError, match="names or import paths"):
        open_engine(tiny.path, plugins=[faulty], **SEPARATE)


def test_a_killed_worker_is_an_error_not_a_hang(tiny):
    with open_engine(tiny.path, **SEPARATE) as llm:
        stream = llm.stream(random_prompts(9), scored(50))
        next(stream)
        psutil.Process(llm._front.loop.worker.pid).kill()
        for call in (lambda: list(stream), lambda: generate(llm, "a", scored())):
            with pytest.raises(WorkerError, match="killed by SIGKILL"):
                call()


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
        (worker,) = [
            child for child in psutil.Process(front.pid).children() if "engine.parallel" in child.cmdline()
        ]
        front.kill()
        # The forked child still lives. An orphan stays a zombie where nothing reaps it.
        for survivor in psutil.wait_procs([worker], timeout=3)[1]:
            assert survivor.status() == psutil.STATUS_ZOMBIE
