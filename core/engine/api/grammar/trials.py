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
from contextlib import suppress

from engine.api.grammar import trial
from engine.api.grammar.lexicon import Lexicon
from engine.errors import EngineError

_CAUSES: dict[int, str] = {
    -signal.SIGPROF: f"it takes more than {trial.MAX_SECONDS} seconds to compile",
    -signal.SIGSEGV: "its rules or references go too deep",
    -signal.SIGBUS: "its rules or references go too deep",
    -signal.SIGABRT: "it takes too much memory to compile",
}


class Trials:
    """Each thread gets a process to itself, so a slow grammar delays no other."""

    def __init__(self) -> None:
        self._idle: deque[_Process] = deque(maxlen=1)

    def judge(self, lexicon: Lexicon, text: str) -> dict[str, str]:
        """The grammar as `lark`, or else an `error`, as part of a sentence."""
        try:
            process = self._idle.pop()
        except IndexError:
            process = None
        if not (process and process.is_alive):
            process = _Process(lexicon)
        verdict = process.ask(text)
        self._idle.append(process)
        return verdict

    def close(self) -> None:
        self._idle = deque(maxlen=0)


class _Process:
    """It ends with this object, or when its input closes, as it does however the front ends."""

    def __init__(self, lexicon: Lexicon) -> None:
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
        # Single bytes can spell any text, and special tokens are what a grammar may name.
        pieces = [(id_, lexicon.tokens[id_].hex()) for id_ in (*lexicon.byte_ids, *lexicon.special_ids)]
        self._tell(json.dumps([len(lexicon.tokens), pieces, lexicon.special_ids, lexicon.end_ids]))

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
