"""The thread that a device posts jobs to. Here Python plays the device."""

import threading
from contextlib import closing

import torch

from engine.kernels.cpu.squad import Squad
from engine_offload.cpu.mailbox import Mailbox
from tests.kernels.test_cpu_jobs import is_asleep, multiply, record
from tests.support.server import wait_until


def test_a_posted_job_is_done_when_the_cell_clears_also_after_a_nap():
    cell, others = torch.ones(1, dtype=torch.int64), set(threading.enumerate())
    with closing(Squad(1)) as squad, closing(Mailbox(cell, most_jobs=2)) as mailbox:
        (thread,) = set(threading.enumerate()) - others
        jobs = [record(squad, multiply) for _ in range(2)]
        for turn in range(12):
            if turn % 5 == 4:
                wait_until(lambda: is_asleep(thread), seconds=30)
            x, job = jobs[turn % 2]
            x.normal_()
            cell.view(torch.int32)[0] = mailbox.number_of(job)
            wait_until(lambda: not cell, seconds=30)
            assert job.output.equal(multiply(x))
    assert not thread.is_alive()
