"""A thread that leads the jobs whose numbers appear in a cell of memory, and clears the cell after each."""

import ctypes
import threading
import time
from array import array

from torch import Tensor

from engine.kernels.cpu.atomics import PAUSES_BEFORE_SLEEP, call_c, pause, peek, swap
from engine.kernels.cpu.jobs import Job, run_job
from engine.kernels.cpu.launch import Kernel
from engine.kernels.cpu.pointers import Longs
from engine.kernels.cpu.workers import Worker

# The table starts with these. A job's number is the place of its address.
_IS_DISMISSED, _SLEEP, _FIRST_JOB = range(3)
_FIRST_NAP_MICROSECONDS, _LONGEST_NAP_MICROSECONDS = 64, 4000


class Mailbox:
    """A device cannot wake a thread, so an idle one only naps, for longer and longer."""

    def __init__(self, cell: Tensor, most_jobs: int) -> None:
        self._cell = cell
        self._numbers: dict[Job, int] = {}
        self._table = array("q", [0] * (_FIRST_JOB + most_jobs))
        self._table[_SLEEP] = ctypes.cast(ctypes.CDLL(None).usleep, ctypes.c_void_p).value or 0
        # A dismissed one returns at once, and is then compiled.
        self._table[_IS_DISMISSED] = True
        self._attend()
        self._table[_IS_DISMISSED] = False
        self._thread = threading.Thread(target=self._attend, name="engine-squad", daemon=True)
        # While it runs Python, a collection could make it wait for the device, and so for its own job.
        cell.fill_(1)
        self._thread.start()
        while cell.item() and self._thread.is_alive():
            time.sleep(0.001)

    def number_of(self, job: Job) -> int:
        if job not in self._numbers:
            number = _FIRST_JOB + len(self._numbers)
            self._table[number] = job.address
            self._numbers[job] = number
        return self._numbers[job]

    def close(self) -> None:
        """Nobody may be about to post a job."""
        self._table[_IS_DISMISSED] = True
        self._thread.join()

    def _attend(self) -> None:
        _attend(1, self._cell.data_ptr(), self._table.buffer_info()[0])


@Kernel
def _attend(worker: Worker, cell: Longs, table: Longs) -> None:
    swap(cell, 0)
    spins, nap = 0, _FIRST_NAP_MICROSECONDS
    while not peek(table + _IS_DISMISSED):
        number = peek(cell)
        if number:
            run_job(table[number])
            swap(cell, 0)
            spins, nap = 0, _FIRST_NAP_MICROSECONDS
        elif spins < PAUSES_BEFORE_SLEEP:
            pause()
            spins += 1
        else:
            call_c(table[_SLEEP], (nap,))
            nap = min(nap + nap // 8, _LONGEST_NAP_MICROSECONDS)
