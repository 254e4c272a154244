"""The thread that a device posts jobs to. Here Python plays the device."""

import threading
import time
from contextlib import closing

import psutil
import torch

from engine.kernels.cpu.squad import Squad
from engine_offload.cpu.mailbox import Mailbox
from tests.kernels.test_cpu_jobs import multiply, record


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def test_a_posted_job_is_done_when_the_cell_clears_also_after_a_nap():
    cell, others = torch.ones(1, dtype=torch.int64), set(threading.enumerate())
    with closing(Squad(1)) as squad, closing(Mailbox(cell, most_jobs=2)) as mailbox:
        (thread,) = set(threading.enumerate()) - others
        jobs = [record(squad, multiply) for _ in range(2)]
        for turn in range(12):
            if turn % 5 == 4:
                wait_until(lambda: psutil.Process(thread.native_id).status() == psutil.STATUS_SLEEPING)
            x, job = jobs[turn % 2]
            x.normal_()
            cell.view(torch.int32)[0] = mailbox.number_of(job)
            wait_until(lambda: not cell)
            assert job.output.equal(multiply(x))
    assert not thread.is_alive()
