"""The program that a `ProcessWorker` starts. Its argument is the descriptor of its end of a socket pair."""

import os
import sys
import threading
from multiprocessing.connection import Connection


def _leave_with_front() -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    os._exit(0)


if __name__ == "__main__":
    # Watching starts before the slow imports, so that not even a loading worker outlives its front.
    threading.Thread(target=_leave_with_front, daemon=True).start()
    from engine.parallel.service import serve

    serve(Connection(int(sys.argv[1])))
