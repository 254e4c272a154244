"""Tries each new grammar in another process first.

llguidance bounds neither its recursion nor all of its time: a long chain of rules or of $refs overflows the
stack, and that would end the server.
"""

import json
import signal
import subprocess
import sys
import threading
import weakref
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache

from engine.api.grammar import vetting_process
from engine.api.grammar.lexicon import Lexicon
from engine.api.grammar.vetting_process import MAX_SECONDS, Verdict
from engine.errors import EngineError
from engine.parallel.nursery import make_child_environment

_NUM_VERDICTS_KEPT = 128
_CAUSES: dict[int, str] = {
    -signal.SIGPROF: f"it takes more than {MAX_SECONDS} seconds to compile",
    -signal.SIGSEGV: "its rules or references go too deep",
    -signal.SIGBUS: "its rules or references go too deep",
    -signal.SIGABRT: "it takes too much memory to compile",
}


@dataclass
class _Case:
    lock: threading.Lock = field(default_factory=threading.Lock)
    verdict: Verdict | None = None


class Vetting:
    """Each grammar gets a process to itself, so a slow one delays no other. It is tried just once."""

    def __init__(self) -> None:
        self._idle: deque[_Process] = deque(maxlen=1)
        self._case_of = lru_cache(_NUM_VERDICTS_KEPT)(lambda text: _Case())

    def recall(self, text: str) -> Verdict | None:
        return self._case_of(text).verdict

    def judge(self, lexicon: Lexicon, text: str) -> Verdict:
        with (case := self._case_of(text)).lock:
            case.verdict = case.verdict or self._try(lexicon, text)
            return case.verdict

    def close(self) -> None:
        self._idle = deque(maxlen=0)

    def _try(self, lexicon: Lexicon, text: str) -> Verdict:
        try:
            process = self._idle.pop()
        except IndexError:
            process = None
        if not (process and process.is_alive):
            process = _Process(lexicon)
        verdict = process.ask(text)
        self._idle.append(process)
        return verdict


class _Process:
    """It ends with this object, or when its input closes, as it does however the front ends."""

    def __init__(self, lexicon: Lexicon) -> None:
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", vetting_process.__name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=make_child_environment(),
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

    def ask(self, text: str) -> Verdict:
        assert self._process.stdout
        self._tell(json.dumps(text))
        if (line := self._process.stdout.readline()).endswith(b"\n"):
            return Verdict(*json.loads(line))
        if cause := _CAUSES.get(code := self._process.wait()):
            return Verdict(error=cause)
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
