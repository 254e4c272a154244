"""A worker process's side of the conversation: a `LocalWorker` behind a connection."""

import logging
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import torch

from engine.errors import EngineError, WorkerError, first_line
from engine.loading.core_plugin import create_host
from engine.loading.planner import draw_up
from engine.parallel.worker import LocalWorker

_QUESTIONS = ("wait_ready", "collect", "read_counters")


def serve(connection: Connection) -> None:
    """Only questions are answered. After a failure nothing here is trusted, and that is the only answer."""
    # The front has already reported on the plugins.
    logging.getLogger("engine.plugin").setLevel(logging.ERROR)
    service = _Service()
    answer: object = None
    with suppress(EOFError, ConnectionError):
        while True:
            method, argument = connection.recv()
            if not isinstance(answer, EngineError):
                try:
                    answer = service.call(method, argument)
                except Exception as error:
                    answer = _portable(error)
            if method in _QUESTIONS:
                connection.send((argument, answer))


class _Service:
    _worker: LocalWorker

    def call(self, method: str, argument: Any) -> object:
        if method == "configure":
            values, plugins, num_threads = argument
            torch.set_num_threads(num_threads)
            host = create_host(plugins)
            self._worker = LocalWorker(draw_up(host, values))
            return None
        call = getattr(self._worker, method)
        return call() if method in _QUESTIONS else call(argument)


def _portable(error: Exception) -> EngineError:
    """An error that is sure to unpickle in the front."""
    if isinstance(error, EngineError) and type(error).__module__ == EngineError.__module__:
        return error
    portable = WorkerError(f"The worker failed with {type(error).__name__}: {first_line(error)}")
    portable.add_note("".join(traceback.format_exception(error)).rstrip())
    return portable
