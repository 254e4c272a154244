"""Tries each new grammar in another process first.

llguidance bounds neither its recursion nor all of its time: a long chain of rules or of $refs overflows the
stack, and that would end the server.
"""

import json
import os
import signal
import subprocess
import sys
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

from engine.api.grammar import trial
from engine.errors import EngineError

_CAUSES: dict[int, str] = {
    -signal.SIGPROF: f"it takes more than {trial.MAX_SECONDS} seconds to compile",
    -signal.SIGSEGV: "its rules or references go too deep",
    -signal.SIGBUS: "its rules or references go too deep",
    -signal.SIGABRT: "it takes too much memory to compile",
}


class Rejected(Exception):
    """The reason, as part of a sentence."""


class Trials:
    """Each thread gets a process to itself, so a slow grammar delays no other."""

    def __init__(self, tokens: Sequence[bytes], special_ids: Sequence[int], end_ids: list[int]) -> None:
        # Single bytes can spell any text, and special tokens are what a grammar may name.
        needed = {*special_ids, *(id_ for id_, piece in enumerate(tokens) if len(piece) == 1)}
        pieces = [(id_, tokens[id_].hex()) for id_ in needed]
        self._vocabulary = json.dumps([len(tokens), pieces, special_ids, end_ids])
        self._idle: deque[_Process] = deque(maxlen=1)

    def pass_as_lark(self, text: str) -> str:
        try:
            process = self._idle.pop()
        except IndexError:
            process = None
        if not (process and process.is_alive):
            process = _Process(self._vocabulary)
        verdict = process.ask(text)
        self._idle.append(process)
        if "error" in verdict:
            raise Rejected(verdict["error"])
        return verdict["lark"]

    def close(self) -> None:
        self._idle = deque(maxlen=0)


class _Process:
    """It ends with this object, or when its input closes, as it does however the front ends."""

    def __init__(self, vocabulary: str) -> None:
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", trial.__name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(path or "." for path in sys.path)},
                start_new_session=True,
            )
        except OSError as error:
            raise EngineError(f"No process starts to check the grammar: {error.strerror}.") from error
        weakref.finalize(self, _end, self._process)
        self._tell(vocabulary)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, text: str) -> dict[str, str]:
        assert self._process.stdout
        self._tell(json.dumps(text))
        if (line := self._process.stdout.readline()).endswith(b"\n"):
            return dict(json.loads(line))
        if cause := _CAUSES.get(code := self._process.wait()):
            return {"error": cause}
        raise EngineError(f"The process that checks grammars ended with status {code}. Try again.")

    def _tell(self, line: str) -> None:
        assert self._process.stdin
        # Reading notices the end.
        with suppress(BrokenPipeError):
            self._process.stdin.write(f"{line}\n".encode())
            self._process.stdin.flush()


def _end(process: "subprocess.Popen[bytes]") -> None:
    with suppress(BrokenPipeError), process:
        process.kill()
