"""A worker in a process of its own, so that a device fault cannot poison the front."""

import os
import signal
import socket
import struct
import subprocess
import sys
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import psutil
import torch

from engine.errors import EngineError, OptionError, WorkerError
from engine.loading.planner import Blueprint
from engine.plugin import Plan
from engine.runtime.messages import Sampled, Sampling, Step

_EXIT_SECONDS, _WATCH_SECONDS = 5, 1
_GPU_TIMEOUT_SECONDS, _CPU_TIMEOUT_SECONDS = 120, 900
# Even a short step timeout must allow for a disk or a hub that is slow to answer.
_LEAST_LOADING_PAUSE_SECONDS = 60


class WorkerFault(WorkerError):
    """A worker's process has died, hung or failed, and is gone. Another can take its place."""


class Launch:
    """How to start workers that are all alike, whatever the program has changed in between."""

    def __init__(self, blueprint: Blueprint, plugins: Sequence[object]) -> None:
        if not all(isinstance(plugin, str) for plugin in plugins):
            raise OptionError(
                "A worker in its own process builds its own plugins, so plugins= must hold names or import "
                "paths. Pass those, or distributed_executor_backend='uni'."
            )
        options, device = blueprint.settings.core, blueprint.plan.device
        # The current device and the thread count are this process's state, which a worker would not see.
        pinned = {"device": device, "revision": blueprint.checkpoint.commit or options.revision}
        self.configuration = blueprint.settings.as_values() | pinned, list(plugins), torch.get_num_threads()
        self.environment = os.environ | {"PYTHONPATH": os.pathsep.join(path or "." for path in sys.path)}
        self.folder = os.path.realpath(".")
        self.timeout = options.worker_timeout or (
            _CPU_TIMEOUT_SECONDS if device == "cpu" else _GPU_TIMEOUT_SECONDS
        )


class ProcessWorker:
    """Once it is ready, whatever goes wrong ends the process and raises `WorkerFault`."""

    def __init__(self, launch: Launch) -> None:
        self._timeout = launch.timeout
        ours, theirs = socket.socketpair()
        with theirs:
            # A default timeout set by the program would have made the sockets non-blocking.
            ours.setblocking(True)
            theirs.setblocking(True)
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "engine.parallel", str(theirs.fileno())],
                # The worker leaves when this pipe closes, which it does however the front ends.
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=launch.environment,
                cwd=launch.folder if os.path.isdir(launch.folder) else None,
                # Ctrl-C is for the front, which decides what it means.
                start_new_session=True,
            )
        # A worker can also freeze in the middle of a message, or with its end of the socket full.
        timeout = struct.pack("ll", *divmod(round(launch.timeout * 10**6), 10**6))
        for direction in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            ours.setsockopt(socket.SOL_SOCKET, direction, timeout)
        self._connection = Connection(ours.detach())
        self._num_questions = 0
        self._is_mid_message = False
        _live_workers.add(self)
        self._send("configure", launch.configuration)

    @property
    def pid(self) -> int:
        return self._process.pid

    def wait_ready(self, keeps_waiting: Callable[[], bool]) -> Plan:
        """Loading may take hours, so a worker is waited for as long as it uses the processor."""
        active_at = time.monotonic()
        usage, longest_pause = None, max(self._timeout, _LEAST_LOADING_PAUSE_SECONDS)

        def is_loading() -> bool:
            nonlocal usage, active_at
            with suppress(psutil.Error):
                if usage != (usage := psutil.Process(self.pid).cpu_times()):
                    active_at = time.monotonic()
            return keeps_waiting() and time.monotonic() < active_at + longest_pause

        if isinstance(answer := self._exchange("wait_ready", _WATCH_SECONDS, is_loading), EngineError):
            raise answer
        assert isinstance(answer, Plan)
        return answer

    def forward(self, step: Step) -> None:
        self._send("forward", step)

    def sample(self, sampling: Sampling) -> None:
        self._send("sample", sampling)

    def collect(self) -> Sampled:
        sampled: Sampled = self._ask("collect")
        return sampled

    def read_counters(self) -> Mapping[str, int]:
        counters: Mapping[str, int] = self._ask("read_counters")
        return counters

    def interrupt(self) -> None:
        self._process.kill()

    def close(self) -> None:
        self.hang_up()
        self._process.kill()
        # A process that is stuck in its driver cannot be waited for.
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(self._timeout + _EXIT_SECONDS)

    def hang_up(self) -> None:
        self._connection.close()
        assert self._process.stdin
        self._process.stdin.close()

    def _send(self, method: str, argument: object) -> None:
        if self._is_mid_message:
            raise self._lose("The worker was interrupted in the middle of a message.")
        self._is_mid_message = True
        try:
            self._connection.send((method, argument))
        except OSError as error:
            raise self._lose(self._explain(error)) from None
        self._is_mid_message = False

    def _ask(self, method: str) -> Any:
        if isinstance(answer := self._exchange(method, self._timeout), EngineError):
            fault = self._lose(str(answer))
            fault.__notes__ = getattr(answer, "__notes__", [])
            raise fault
        return answer

    def _exchange(self, method: str, pause: float, is_busy: Callable[[], bool] = lambda: False) -> object:
        self._num_questions += 1
        self._send(method, self._num_questions)
        # An interrupted caller leaves an answer behind, which the numbers tell from the current one.
        number = None
        while number != self._num_questions:
            try:
                while not self._connection.poll(pause):
                    if not is_busy():
                        raise BlockingIOError
                self._is_mid_message = True
                number, answer = self._connection.recv()
            except (EOFError, OSError) as error:
                raise self._lose(self._explain(error)) from None
            self._is_mid_message = False
        return answer

    def _explain(self, error: Exception) -> str:
        if isinstance(error, BlockingIOError):
            return f"The worker hung. If it is only slow, raise worker_timeout (now {self._timeout:g} s)."
        try:
            # Its socket closes a while before a process with much memory has gone.
            code = self._process.wait(self._timeout + _EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            return "The worker process hung up."
        if code >= 0:
            return f"The worker process exited with status {code}."
        hint = " The system may have run out of memory." if code == -signal.SIGKILL else ""
        return f"The worker process was killed by {_name_signal(-code)}.{hint}"

    def _lose(self, cause: str) -> WorkerFault:
        self._is_mid_message = True
        self.close()
        return WorkerFault(cause)


def _name_signal(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"


def _hang_up_all() -> None:
    for worker in _live_workers:
        worker.hang_up()


# A forked child's copies of the pipes would keep a worker alive after its front has gone.
_live_workers: weakref.WeakSet[ProcessWorker] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_hang_up_all)
