"""A worker in a process of its own, so that a device fault cannot poison the front."""

import os
import signal
import socket
import subprocess
import sys
import weakref
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any

import torch

from engine.errors import OptionError, WorkerError
from engine.loading.planner import Blueprint
from engine.plugin import Plan
from engine.runtime.messages import Sampled, Sampling, Step

_EXIT_SECONDS = 5


class ProcessWorker:
    def __init__(self, blueprint: Blueprint, plugins: Sequence[object]) -> None:
        if not all(isinstance(plugin, str) for plugin in plugins):
            raise OptionError(
                "A worker in its own process builds its own plugins, so plugins= must hold names or import "
                "paths. Pass those, or distributed_executor_backend='uni'."
            )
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
                env=os.environ | {"PYTHONPATH": os.pathsep.join(path or "." for path in sys.path)},
                # Ctrl-C is for the front, which decides what it means.
                start_new_session=True,
            )
        self._connection = Connection(ours.detach())
        self._num_questions = 0
        self._is_mid_message = False
        _live_workers.add(self)
        # The current device and the thread count are this process's state, which the worker would not see.
        values = blueprint.settings.as_values() | {"device": blueprint.plan.device}
        self._send("configure", (values, list(plugins), torch.get_num_threads()))

    @property
    def pid(self) -> int:
        return self._process.pid

    def wait_ready(self) -> Plan:
        plan: Plan = self._ask("wait_ready")
        return plan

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

    def close(self) -> None:
        self.hang_up()
        self._reap()

    def hang_up(self) -> None:
        self._connection.close()
        assert self._process.stdin
        self._process.stdin.close()

    def _send(self, method: str, argument: object) -> None:
        if self._is_mid_message:
            raise self._gone()
        self._is_mid_message = True
        try:
            self._connection.send((method, argument))
        except OSError as error:
            raise self._gone() from error
        self._is_mid_message = False

    def _ask(self, method: str) -> Any:
        self._num_questions += 1
        self._send(method, self._num_questions)
        # An interrupted caller leaves an answer behind, which the numbers tell from the current one.
        number = None
        while number != self._num_questions:
            try:
                self._connection.poll(None)
                self._is_mid_message = True
                number, answer = self._connection.recv()
            except (EOFError, OSError) as error:
                raise self._gone() from error
            self._is_mid_message = False
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _gone(self) -> WorkerError:
        self._is_mid_message = True
        self.close()
        code = self._process.returncode
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
        hint = " The system may have run out of memory." if code == -signal.SIGKILL else ""
        return WorkerError(f"The worker process {how}.{hint} Create the engine again.")

    def _reap(self) -> None:
        try:
            self._process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


def _hang_up_all() -> None:
    for worker in _live_workers:
        worker.hang_up()


# A forked child's copies of the pipes would keep a worker alive after its front has gone.
_live_workers: weakref.WeakSet[ProcessWorker] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_hang_up_all)
