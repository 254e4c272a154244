"""Starts workers on this machine, as forks of one process that has done the imports and nothing else.

So the imports, which take seconds and hundreds of megabytes, are paid once for all ranks and all restarts.
"""

import os
import select
import socket
import struct
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress

import psutil

from engine.errors import WorkerError

RECORD = struct.Struct("q")
"""A request is `FORK` with a socket, or a process to reap. The answer is a process, or its exit code."""
FORK, STILL_RUNNING, UNKNOWN_CODE = 0, 1000, 1001
_IMPORT_SECONDS, _REAP_SECONDS, _WATCH_SECONDS = 600, 5, 0.1


def make_child_environment() -> dict[str, str]:
    """In it, a new interpreter finds the modules that this one does."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(path or "." for path in sys.path)}


class Nursery:
    """Its workers are all alike, whatever the program changes later. Closing it ends them."""

    def __init__(self, folder: str, imports: Sequence[str] = ()) -> None:
        self._environment = make_child_environment()
        self._folder, self._imports, self._lock = folder, imports, threading.Lock()
        self._parents: list[_Parent] = []

    def start(self, connection: socket.socket, keeps_waiting: Callable[[], bool]) -> "Child":
        """A worker that serves on this connection, of which it gets a copy."""
        with self._lock:
            # The workers of one that has died go on.
            if not (self._parents and self._parents[-1].is_alive()):
                self._parents.append(_Parent(self._environment, self._folder, self._imports))
            parent = self._parents[-1]
        if (pid := parent.ask(FORK, [connection.fileno()], _IMPORT_SECONDS, keeps_waiting)) is None:
            raise WorkerError("The process that starts workers has died or hung. Any lines above say why.")
        return Child(pid, parent)

    def close(self) -> None:
        while self._parents:
            self._parents.pop().close()


class Child:
    """It stays a zombie until its exit code is read, so its number is not given to another process."""

    def __init__(self, pid: int, parent: "_Parent") -> None:
        self.pid, self._parent, self._process = pid, parent, psutil.Process(pid)
        self._exit_code: int | None = None

    def read_cpu_seconds(self) -> float:
        with suppress(psutil.Error):
            return sum(self._process.cpu_times())
        return 0

    def read_exit_code(self) -> int | None:
        if self._exit_code is None and not self._is_running():
            answer = self._parent.ask(self.pid, [], _REAP_SECONDS)
            self._exit_code = None if answer == STILL_RUNNING else UNKNOWN_CODE if answer is None else answer
        return self._exit_code

    def kill(self) -> None:
        if self._is_running():
            with suppress(psutil.Error):
                self._process.kill()

    def _is_running(self) -> bool:
        with suppress(psutil.Error):
            is_there = self._parent.is_ours and self._process.is_running()
            return is_there and self._process.status() != psutil.STATUS_ZOMBIE
        return False


class _Parent:
    def __init__(self, environment: dict[str, str], folder: str, imports: Sequence[str]) -> None:
        self._control, theirs = socket.socketpair()
        with theirs:
            # A default timeout set by the program would have made the sockets non-blocking.
            self._control.setblocking(True)
            theirs.setblocking(True)
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "engine.parallel", str(theirs.fileno()), *imports],
                # It and its workers leave when this pipe closes, which it does however the front ends.
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=environment,
                cwd=folder if os.path.isdir(folder) else None,
                # Ctrl-C is for the front, which decides what it means.
                start_new_session=True,
            )
        self.is_ours, self._lock = True, threading.Lock()
        _live_parents.add(self)

    def is_alive(self) -> bool:
        return self.is_ours and self._process.poll() is None

    def ask(
        self,
        pid: int,
        descriptors: list[int],
        seconds: float,
        keeps_waiting: Callable[[], bool] = lambda: True,
    ) -> int | None:
        """Without an answer it is killed, since a late one would pass for the next."""
        deadline, answer = time.monotonic() + seconds, b""
        if not self.is_alive():
            return None
        with self._lock, suppress(OSError, ValueError):
            try:
                socket.send_fds(self._control, [RECORD.pack(pid)], descriptors)
                (poller := select.poll()).register(self._control, select.POLLIN)
                while not poller.poll(1000 * _WATCH_SECONDS):
                    if time.monotonic() > deadline or not keeps_waiting():
                        return None
                answer = self._control.recv(RECORD.size)
            finally:
                if not answer:
                    self._process.kill()
                    self._process.wait()
        return RECORD.unpack(answer)[0] if answer else None

    def hang_up(self) -> None:
        self.is_ours = False
        self._control.close()
        assert self._process.stdin
        self._process.stdin.close()

    def close(self) -> None:
        self.hang_up()
        self._process.kill()
        self._process.wait()


def _hang_up_all() -> None:
    for parent in _live_parents:
        parent.hang_up()


# A forked child's copy of the pipe would keep workers alive after their front has gone.
_live_parents: weakref.WeakSet[_Parent] = weakref.WeakSet()
os.register_at_fork(after_in_child=_hang_up_all)
