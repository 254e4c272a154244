"""Has the CPU run a job at a point in the device's work, which a graph can repeat."""

from contextlib import closing, suppress
from typing import Protocol

import torch
from torch import Tensor

from engine.kernels.cpu.jobs import Job
from engine_offload.cpu.mailbox import Mailbox
from engine_offload.link import Arrival

_WAIT_FOR_EQUAL = 1


class HandoverError(RuntimeError):
    """The device cannot be made to wait for the CPU."""


class Handover(Protocol):
    def start(self, job: Job) -> Arrival:
        """It runs after all the work launched so far, and beside what is next. The last must be joined."""

    def join(self) -> None:
        """Make all later work wait for the last job, if there is one."""

    def close(self) -> None: ...


def handover_through(cell: Tensor, on_device: Tensor, most_jobs: int) -> Handover:
    """The cell is one locked int64, as the host and as the device see it."""
    return _StreamSignals(Mailbox(cell, most_jobs), on_device) if on_device.is_cuda else _PlainCalls()


class _StreamSignals:
    """The stream itself posts a job and waits for the cell to clear, so neither Python nor a kernel runs.

    A host function would be simpler, but the driver takes over 100 microseconds to call one and resume.
    """

    def __init__(self, mailbox: Mailbox, cell: Tensor) -> None:
        self._mailbox, self._cell = mailbox, cell

    def start(self, job: Job) -> Arrival:
        self._enqueue("cuStreamWriteValue32", self._mailbox.number_of(job), 0)
        return self.join

    def join(self) -> None:
        self._enqueue("cuStreamWaitValue32", 0, _WAIT_FOR_EQUAL)

    def close(self) -> None:
        # A stream would wait for ever for a job that it posts later. After a fault, it posts none.
        with closing(self._mailbox), suppress(RuntimeError):
            torch.cuda.synchronize(self._cell.device)

    def _enqueue(self, operation: str, value: int, flags: int) -> None:
        from cuda.bindings import driver

        stream = torch.cuda.current_stream(self._cell.device).cuda_stream
        (error,) = getattr(driver, operation)(stream, self._cell.data_ptr(), value, flags)
        if error:
            raise HandoverError(f"the driver would not let a stream signal the CPU ({error.name})")


class _PlainCalls:
    def start(self, job: Job) -> Arrival:
        job.run()
        return self.join

    def join(self) -> None:
        pass

    def close(self) -> None:
        pass
