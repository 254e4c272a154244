"""Jobs, and the squad that runs them."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest
import torch

from engine.kernels import Routing, cpu
from engine.kernels.cpu.jobs import Arena, JobRecorder, UnrecordableError, run_job
from engine.kernels.cpu.launch import Kernel
from engine.kernels.cpu.routing import sort_pairs
from engine.kernels.cpu.squad import Squad
from engine.kernels.cpu.workers import Worker

WEIGHTS = [torch.randn(rows, 300, generator=torch.Generator().manual_seed(rows)) for rows in (2051, 77)]


def multiply(x):
    return torch.cat([cpu.linear(x, weight, True) for weight in WEIGHTS], 1)


def record(squad, call, arena_bytes=1 << 17):
    arena = Arena(torch.empty(arena_bytes, dtype=torch.uint8))
    x = arena.take((3, 300), torch.float32).zero_()
    return x, JobRecorder(squad).record(lambda: call(x), arena)


@Kernel
def run_in_c(worker: Worker, job: int) -> None:
    run_job(job)


def is_asleep(thread):
    return psutil.Process(thread.native_id).status() == psutil.STATUS_SLEEPING


@pytest.mark.parametrize("size", [1, 5])
def test_any_thread_can_lead_a_job_from_c_whether_the_others_are_awake_or_not(size):
    others = set(threading.enumerate())
    with closing(Squad(size)) as squad, ThreadPoolExecutor(1) as pool:
        squad.start()
        helpers = set(threading.enumerate()) - others
        x, job = record(squad, multiply)
        for turn in range(30):
            deadline = time.monotonic() + 30
            while turn % 10 == 0 and not all(map(is_asleep, helpers)):
                assert time.monotonic() < deadline, "an idle squad keeps spinning"
                time.sleep(0.01)
            x.normal_()
            job.output.fill_(torch.nan)
            pool.submit(run_in_c, 1, job.address).result()
            assert job.output.equal(multiply(x))
    assert len(helpers) == size - 1 and not any(helper.is_alive() for helper in helpers)


def test_a_launch_does_not_wait_for_threads_that_never_come():
    with closing(Squad(4)) as squad:
        x, job = record(squad, multiply)
        x.normal_()
        job.run()
    assert job.output.equal(multiply(x))


def test_a_job_that_fails_under_c_leaves_no_stale_result():
    slots, experts = torch.zeros(1, dtype=torch.int32), torch.zeros(3, 1, dtype=torch.int32)
    routing = Routing(experts, torch.ones(3, 1), 1)
    with closing(Squad(1)) as squad:
        _, job = record(
            squad, lambda x: cpu.grouped_linear(x, WEIGHTS[1][None], slots, sort_pairs(routing), True)
        )
        for slot in (0, 5):
            slots[0] = slot
            run_in_c(1, job.address)
            assert job.output.isnan().all() if slot else job.output.isfinite().all()


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda x: multiply(x + 1), "torch's add"),
        (lambda x: multiply(x).mul_(2), "torch's mul_"),
        (lambda x: torch.cat([multiply(x)] * 2), "torch's cat"),
        (lambda x: multiply(x) if x[0, 0].item() else x, "torch's (item|_local_scalar_dense)"),
        (lambda x: WEIGHTS[0], "no kernel writes"),
        (lambda x: multiply(x)[:, 1:], "no kernel writes"),
        (lambda x: torch.cat([multiply(x)] * 20, 1), "too large"),
    ],
)
def test_what_a_job_would_not_repeat_is_refused(call, reason):
    with closing(Squad(1)) as squad, pytest.raises(UnrecordableError, match=reason):
        record(squad, call)
