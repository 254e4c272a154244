"""A replica's ranks, each in a process of its own, so that a device fault cannot poison the front."""

import secrets
import shutil
import signal
import tempfile
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from engine.errors import EngineError, WorkerError
from engine.loading.ranks import add_up, combine
from engine.parallel.channel import Channel, encode, exchange
from engine.parallel.launch import Connecting, Launch, Process
from engine.parallel.nursery import UNKNOWN_CODE
from engine.parallel.worker import Answer, WorkerFault
from engine.plugin import Plan
from engine.runtime.messages import Drawn, Sampled, Sampling, Step

T = TypeVar("T")
E = TypeVar("E", bound=EngineError)
_EXIT_SECONDS, _WATCH_SECONDS, _REAP_SECONDS = 5, 0.25, 0.005
# A rank may report that it has lost a peer before that peer's own end shows.
_GRACE_SECONDS = 0.5
# Even a short step timeout must allow for a disk or a hub that is slow to answer.
_LEAST_LOADING_PAUSE_SECONDS = 60
_LEAST_CONNECTING_SECONDS = 120


class _Question(NamedTuple):
    answer: Answer[Any]
    channels: Sequence[Channel]
    """Of the ranks that answer it."""
    reduce: Callable[[list[Any]], Any]


class Crew:
    """Every rank gets every message. A step's results come from one, but any may report a failure.

    Ranks that wait in a collective for one that has failed cannot go on, so any fault ends them all.
    """

    def __init__(self, launch: Launch, replica: int) -> None:
        self._launch, self._ranks = launch, launch.layout.ranks_of(replica)
        self.channels: list[Channel] = []
        self.processes: list[Process] = []
        self._questions: deque[_Question] = deque()
        self._asked_at = 0.0
        # As with a channel: an exception in the middle of a change would leave the ranks out of step.
        self._is_torn = False
        self._troubled_at: float | None = None
        self._meeting_folder = str(Path(tempfile.gettempdir(), f"engine-{secrets.token_hex(16)}"))

    @property
    def is_failing(self) -> bool:
        return self._troubled_at is not None

    def wait_ready(self, keeps_waiting: Callable[[], bool]) -> Plan:
        """Until they are ready, whatever the ranks say is passed on to them all."""
        for rank in self._ranks:
            connection, process = self._launch.venue.start(rank, keeps_waiting)
            self.processes.append(process)
            self.channels.append(channel := Channel(connection))
            orders = replace(self._launch.orders[rank], meeting_folder=self._meeting_folder)
            channel.outbox += encode([orders])
        connecting = None
        while True:
            are_ready, messages = zip(*self._hear_from_all(keeps_waiting, connecting), strict=True)
            if all(are_ready):
                return combine(messages)
            connecting = messages[0] if isinstance(messages[0], Connecting) else None
            self._post(messages)

    def forward(self, step: Step) -> None:
        # A `sample` or a `collect` follows at once, and takes it along.
        self._post(("forward", step), flushes=False)

    def sample(self, sampling: Sampling) -> None:
        # Waking many ranks takes the front longer than they would gain by starting early.
        self._post(("sample", sampling), flushes=len(self.channels) == 1)

    def collect(self) -> Answer[Sampled]:
        return self._ask_for_tokens("collect")

    def draft(self, steps: Sequence[tuple[Step, Sampling]]) -> Answer[Drawn]:
        return self._ask_for_tokens("draft", steps)

    def read_counters(self) -> Answer[Mapping[str, int]]:
        return self._ask(["read_counters"], self.channels, add_up)

    def check(self) -> None:
        if error := self._find_error():
            self.interrupt()
            fault = WorkerFault(str(error))
            fault.__notes__ = getattr(error, "__notes__", [])
            raise fault
        while self._questions and not self.is_failing:
            answer, channels, reduce = self._questions[0]
            if not all(channel.messages for channel in channels):
                heard_at = max(self._asked_at, *(channel.active_at for channel in self.channels))
                if time.monotonic() > heard_at + self._launch.timeout:
                    self.interrupt()
                    raise self._hang(self._list_suspects(channels))
                break
            self._is_torn = True
            self._questions.popleft()
            answer.value = reduce([channel.messages.popleft() for channel in channels])
            self._is_torn = False

    def interrupt(self) -> None:
        for process in self.processes:
            process.kill()

    def close(self) -> None:
        self.interrupt()
        for channel in self.channels:
            channel.close()
        # A process that is stuck in its driver cannot be waited for.
        deadline = time.monotonic() + self._launch.timeout + _EXIT_SECONDS
        while time.monotonic() < deadline and None in [each.read_exit_code() for each in self.processes]:
            time.sleep(_REAP_SECONDS)
        self.processes = []
        shutil.rmtree(self._meeting_folder, ignore_errors=True)

    def _post(self, message: object, flushes: bool = True) -> None:
        pieces, was_torn = encode(message), self._is_torn
        self._is_torn = True
        for channel in self.channels:
            channel.outbox += pieces
            if flushes:
                channel.flush()
        self._is_torn = was_torn

    def _ask_for_tokens(self, *call: object) -> Answer[Any]:
        """The first rank of the last stage draws them."""
        return self._ask(call, [self.channels[-self._launch.layout.tensor]], itemgetter(0))

    def _ask(
        self, call: Sequence[object], channels: Sequence[Channel], reduce: Callable[[list[Any]], T]
    ) -> Answer[T]:
        question, was_torn = _Question(Answer(), channels, reduce), self._is_torn
        if not self._questions:
            self._asked_at = time.monotonic()
        self._is_torn = True
        self._questions.append(question)
        self._post(call)
        self._is_torn = was_torn
        return question.answer

    def _hear_from_all(self, keeps_waiting: Callable[[], bool], connecting: Connecting | None) -> list[Any]:
        """Loading may take hours, so a rank is waited for as long as it uses the processor.

        That tells nothing while they connect, since a rank that waits for a stuck GPU spins.
        """
        allowed, started_at = max(self._launch.timeout, _LEAST_CONNECTING_SECONDS), time.monotonic()
        longest_pause = max(self._launch.timeout, _LEAST_LOADING_PAUSE_SECONDS)
        activity = [(0.0, started_at)] * len(self.channels)
        while self.is_failing or not all(channel.messages for channel in self.channels):
            owing = [number for number, channel in enumerate(self.channels) if not channel.messages]
            exchange(self.channels, _REAP_SECONDS if self.is_failing else _WATCH_SECONDS)
            if error := self._find_error():
                raise error
            if connecting and time.monotonic() > started_at + allowed:
                cause = f"The ranks did not connect in {allowed:g} s (worker_timeout).{connecting.advice}"
                raise self._locate(WorkerFault(cause), *owing)
            for number in owing:
                if (seconds := self.processes[number].read_cpu_seconds()) != activity[number][0]:
                    activity[number] = seconds, time.monotonic()
            idle = [number for number in owing if time.monotonic() > activity[number][1] + longest_pause]
            if (idle and not connecting) or not keeps_waiting():
                raise self._hang(idle or owing)
        return [channel.messages.popleft() for channel in self.channels]

    def _find_error(self) -> EngineError | None:
        """The first cause, once it is known. A rank that has failed says so, and then nothing more."""
        if self._is_torn or any(channel.is_torn for channel in self.channels):
            return WorkerFault("The worker was interrupted in the middle of a message.")
        troubled = [
            (number, channel)
            for number, channel in enumerate(self.channels)
            if channel.has_ended or (channel.messages and isinstance(channel.messages[-1], EngineError))
        ]
        if not troubled:
            return None
        self._troubled_at = self._troubled_at or time.monotonic()
        waited = time.monotonic() - self._troubled_at
        number, channel = max(troubled, key=lambda pair: pair[1].has_ended)
        if channel.messages and isinstance(error := channel.messages[-1], EngineError):
            return self._locate(error, number) if waited >= _GRACE_SECONDS or len(self._ranks) == 1 else None
        # Its socket closes a while before a process with much memory has gone.
        code = self.processes[number].read_exit_code()
        if code is None and waited < self._launch.timeout + _EXIT_SECONDS:
            return None
        return self._locate(WorkerFault(_explain_exit(code)), number)

    def _list_suspects(self, asked: Sequence[Channel]) -> list[int]:
        """A rank that owes a step's results may be waiting for any other."""
        were_all_asked = len(asked) == len(self.channels)
        return [number for number, each in enumerate(self.channels) if not (were_all_asked and each.messages)]

    def _hang(self, numbers: Sequence[int]) -> WorkerError:
        fix = f"If it is only slow, raise worker_timeout (now {self._launch.timeout:g} s)."
        return self._locate(WorkerFault(f"The worker hung. {fix}"), *numbers)

    def _locate(self, error: E, *numbers: int) -> E:
        if self._launch.layout.num_ranks > 1:
            names = " or ".join(self._launch.names[self._ranks[number]] for number in numbers)
            error.args = (f"On {names}: {error}",)
        return error


def _explain_exit(code: int | None) -> str:
    if code is None or code == UNKNOWN_CODE:
        return "The worker process hung up."
    if code >= 0:
        return f"The worker process exited with status {code}."
    name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
    hint = " The system may have run out of memory." if code == -signal.SIGKILL else ""
    return f"The worker process was killed by {name}.{hint}"
