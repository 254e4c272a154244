"""The program of a `Nursery`. Its arguments are its end of a socket pair, and further modules to import."""

import fcntl
import gc
import os
import signal
import socket
import sys
import threading
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress

from engine.parallel.nursery import FORK, RECORD, STILL_RUNNING


def _arm(lifeline: int) -> None:
    """The front never writes to this pipe, which closes however the front ends."""
    if sys.platform == "linux":
        # The kernel then signals the whole group itself, which ends even a worker that is stopped or stuck.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def _leave_with_front(lifeline: int) -> None:
    os.read(lifeline, 1)
    os._exit(0)


def _import_worker() -> Callable[[socket.socket], None]:
    # Libraries look for a GPU as they are imported, and once CUDA itself has answered, no fork can use it.
    usual = os.environ.get(switch := "PYTORCH_NVML_BASED_CUDA_CHECK", "0")
    os.environ[switch] = "1"
    # Imports make no garbage, and looking for it among them takes a second, now and at every full collection.
    gc.disable()
    from engine.parallel.service import preload, serve

    preload(*sys.argv[2:])
    gc.freeze()
    gc.enable()
    os.environ[switch] = usual
    return serve


def _fork(serve: Callable[[socket.socket], None], control: socket.socket, descriptor: int) -> int:
    with socket.socket(fileno=descriptor) as connection:
        # The other threads are the idle ones of NumPy's BLAS, which looks after them itself.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            pid = os.fork()
        if pid:
            return pid
        try:
            control.close()
            threading.Thread(target=_leave_with_front, args=[sys.stdin.fileno()], daemon=True).start()
            serve(connection)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)


def _reap(pid: int) -> int:
    reaped, status = os.waitpid(pid, os.WNOHANG)
    return os.waitstatus_to_exitcode(status) if reaped else STILL_RUNNING


def _obey(control: socket.socket) -> None:
    serve = _import_worker()
    with suppress(ConnectionError):
        while (request := socket.recv_fds(control, RECORD.size, 1))[0]:
            (pid,), descriptors = RECORD.unpack(request[0]), request[1]
            control.sendall(RECORD.pack(_fork(serve, control, *descriptors) if pid == FORK else _reap(pid)))


if __name__ == "__main__":
    # Before the slow imports, so that nothing outlives its front.
    _arm(sys.stdin.fileno())
    # Service managers send this to every process, and the front needs its workers to drain.
    signal.signal(signal.SIGTERM, lambda *_: None)
    # If the front ignores this signal, its children would be reaped before their status is read.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _obey(socket.socket(fileno=int(sys.argv[1])))
