"""The program that a `ProcessWorker` starts. Its argument is the descriptor of its end of a socket pair."""

import fcntl
import gc
import os
import signal
import sys
import threading
from multiprocessing.connection import Connection


def _leave_with_front(lifeline: int) -> None:
    """The front never writes to this pipe, which closes however the front ends."""
    if sys.platform == "linux":
        # The kernel then sends the signal itself, which ends even a worker that is stopped or stuck.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        os.read(lifeline, 1)
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()


if __name__ == "__main__":
    # Before the slow imports, so that not even a loading worker outlives its front.
    _leave_with_front(sys.stdin.fileno())
    # Service managers send this to every process, and the front needs its worker to drain.
    signal.signal(signal.SIGTERM, lambda *_: None)
    # Imports make no garbage, and looking for it among them takes a second, now and at every full collection.
    gc.disable()
    from engine.parallel.service import serve

    gc.freeze()
    gc.enable()
    serve(Connection(int(sys.argv[1])))
