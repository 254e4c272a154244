"""A worker in a process of its own, so that a device fault cannot poison the front."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

from engine.errors import OptionError, WorkerError
from engine.plugin import Plan, Settings
from engine.runtime.messages import Sampled, Sampling, Step

_EXIT_SECONDS = 5


class ProcessWorker:
    def __init__(self, settings: Settings, plugins: Sequence[object]) -> None:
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
        self._send("configure", (settings.as_values(), list(plugins)))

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

    def close(self) -> None:
        self._connection.close()
        assert self._process.stdin
        self._process.stdin.close()
        self._reap()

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
