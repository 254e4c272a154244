"""Threads of our own that run recorded launches beside whichever thread leads them, even a GPU driver's.

torch's threads will not do there. Each calling thread gets a team of its own, two teams make all members
sleep between launches, and a launch waits for the last one to wake. Here a launch waits only for the threads
that have joined it, which is enough for kernels that `claim` their tasks.
"""

import ctypes
import math
import threading
from array import array

from engine.kernels.cpu.atomics import PAUSES_BEFORE_SLEEP, add, call_c, pause, peek, swap
from engine.kernels.cpu.codegen import inlined
from engine.kernels.cpu.launch import ENTRY, LAUNCH_SLOTS, WORKERS, Kernel
from engine.kernels.cpu.pointers import Floats, Longs, longs_at
from engine.kernels.cpu.target import CACHE_LINE
from engine.kernels.cpu.workers import CLAIMED, FINISHED, REJECTED, Worker, reject

__all__ = ["Squad"]

_LINE = CACHE_LINE // 8
# The board that the threads share. What they write at different times lies in different cache lines.
_SIZE, _ACQUIRE, _RELEASE = range(3)
_CALLS, _OPEN_LAUNCH, _IS_DISMISSED = range(_LINE, _LINE + 3)
_INSIDE = 2 * _LINE
_IS_ASLEEP, _LOCK = range(3 * _LINE, 3 * _LINE + 2)  # and a line further on for each thread

# Python's own locks exist on every system, and need no GIL.
_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_free_lock = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThread_free_lock", ctypes.pythonapi))
_acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)


class Squad:
    """Its size counts the leader. There may be only one leader at a time."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._board = board = array("q", [0] * (_IS_ASLEEP + size * _LINE))
        self._address = board.buffer_info()[0]
        board[_SIZE] = size
        for slot, function in (_ACQUIRE, _acquire), (_RELEASE, ctypes.pythonapi.PyThread_release_lock):
            board[slot] = ctypes.cast(function, ctypes.c_void_p).value or 0
        for member in range(1, size):
            board[_LOCK + member * _LINE] = lock = _new_lock()
            _acquire(lock, True)
        self._helpers: list[threading.Thread] = []

    def start(self) -> None:
        """Until then, the leader works alone."""
        # With nobody to help, these return at once, and are then compiled.
        _help(1, self._address, 0)
        self.lead(array("q"))
        for member in range(1, self.size):
            helper = threading.Thread(target=self._serve, args=[member], name="engine-squad", daemon=True)
            self._helpers.append(helper)
            helper.start()

    def lead(self, launches: "array[int]", output: int = 0, num_floats: int = 0) -> None:
        """Run them in order, to the end. This is itself a launch, so it can be recorded.

        If one fails, the floats at `output` become NaN, since a caller in C has no other way to hear of it.
        """
        address, num_slots = launches.buffer_info()
        _lead(1, self._address, address, num_slots // LAUNCH_SLOTS, output, num_floats)

    def close(self) -> None:
        """No launch may be running."""
        self._board[_IS_DISMISSED] = True
        if self._helpers:
            self.lead(array("q"))
        for helper in self._helpers:
            if helper.is_alive():
                helper.join()
        self._helpers.clear()
        for member in range(1, self._board[_SIZE]):
            _free_lock(self._board[_LOCK + member * _LINE])
        self._board[_SIZE] = 1

    def _serve(self, member: int) -> None:
        _help(1, self._address, member)


@inlined
def _await_call(board: Longs, member: int, seen: int) -> None:
    own, spins = board + member * _LINE, 0
    while peek(board + _CALLS) == seen:
        pause()
        spins += 1
        if spins == PAUSES_BEFORE_SLEEP:
            swap(own + _IS_ASLEEP, 1)
            # Whoever takes the flag down releases the lock, so that release must be used up.
            if peek(board + _CALLS) == seen or not swap(own + _IS_ASLEEP, 0):
                call_c(board[_ACQUIRE], (own[_LOCK], 1))
            spins = 0


@inlined
def _call_helpers(board: Longs) -> None:
    add(board + _CALLS, 1)
    for member in range(1, board[_SIZE]):
        own = board + member * _LINE
        if peek(own + _IS_ASLEEP) and swap(own + _IS_ASLEEP, 0):
            call_c(board[_RELEASE], (own[_LOCK],))


@Kernel
def _help(worker: Worker, board: Longs, member: int) -> None:
    while member:
        seen = peek(board + _CALLS)
        if peek(board + _IS_DISMISSED):
            return
        add(board + _INSIDE, 1)
        address = peek(board + _OPEN_LAUNCH)
        if address:
            launch = longs_at(address)
            if member < launch[WORKERS]:
                call_c(launch[ENTRY], (member, member + 1, launch))
        add(board + _INSIDE, -1)
        _await_call(board, member, seen)


@Kernel
def _lead(worker: Worker, board: Longs, address: int, count: int, output: Floats, num_floats: int) -> None:
    # Sleepers wake while the first launches, which are small, prepare the activations.
    _call_helpers(board)
    for index in range(count):
        launch = longs_at(address) + index * LAUNCH_SLOTS
        launch[CLAIMED], launch[FINISHED], launch[REJECTED] = 0, 0, 0
        if launch[WORKERS] > 1:
            swap(board + _OPEN_LAUNCH, address + 8 * index * LAUNCH_SLOTS)
            _call_helpers(board)
        call_c(launch[ENTRY], (0, 1, launch))
        swap(board + _OPEN_LAUNCH, 0)
        while peek(board + _INSIDE):
            pause()
        if launch[REJECTED]:
            for place in range(num_floats):
                output[place] = math.nan
            reject(worker)
            return
