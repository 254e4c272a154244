"""Places workers on a Ray cluster. An actor holds each stage's devices, and has a nursery on their node.

Steps do not pass through Ray: a worker gets a connection to the front, as it does on one machine.
"""

import hmac
import math
import os
import secrets
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError

from engine.errors import OptionError, WorkerError, first_line
from engine.parallel.launch import Process
from engine.parallel.nursery import UNKNOWN_CODE
from engine.parallel.ray_node import Node
from engine.plugin import CoreOptions, Rank

_WATCH_SECONDS, _CALL_SECONDS, _ANSWER_SECONDS, _PLACING_SECONDS = 0.25, 2, 15, 120
_TOKEN_BYTES = 32


class RayCluster:
    def __init__(self, options: CoreOptions, on_cpu: bool, num_threads: int) -> None:
        if not ray.is_initialized():
            _connect()
        layout = options.parallelism
        self._kind, self._amount = ("CPU", layout.tensor * num_threads) if on_cpu else ("GPU", layout.tensor)
        self._address: str = ray.util.get_node_ip_address()
        self._folder = os.path.realpath(".")
        self._actors: dict[tuple[int, int], Any] = {}
        if on_cpu and options.device == "auto" and ray.cluster_resources().get("GPU"):
            raise OptionError(
                "The Ray cluster has GPUs, but this machine has none to plan by. Start the engine on a node "
                "with a GPU, or pass device='cpu'."
            )
        amounts = sorted(int(node["Resources"].get(self._kind, 0)) for node in ray.nodes() if node["Alive"])
        if (room := sum(each // self._amount for each in amounts)) < layout.pipeline * layout.data:
            raise OptionError(
                f"{layout.as_flags() or '-tp 1'} needs {layout.pipeline * layout.data} times {self._amount} "
                f"{self._kind}s on one node, but the Ray cluster's nodes have {amounts}, which is room for "
                f"{room}. Add nodes, or change the sizes: only a pipeline can span nodes."
            )

    def start(self, rank: Rank, keeps_waiting: Callable[[], bool]) -> tuple[socket.socket, Process]:
        actor, token = self._find_actor(rank, keeps_waiting), secrets.token_bytes(_TOKEN_BYTES)
        family = socket.AF_INET6 if ":" in self._address else socket.AF_INET
        with socket.create_server((self._address, 0), family=family) as listener:
            pid = _wait(actor.start.remote(listener.getsockname()[:2], token), keeps_waiting)
            return _accept(listener, token), _RemoteProcess(actor, pid)

    def close(self) -> None:
        while self._actors and ray.is_initialized():
            ray.kill(self._actors.popitem()[1])

    def _find_actor(self, rank: Rank, keeps_waiting: Callable[[], bool]) -> Any:
        """One that has gone, perhaps with its node, is placed anew."""
        if actor := self._actors.get(key := (rank.replica, rank.stage)):
            with suppress(WorkerError):
                _wait(actor.__ray_ready__.remote(), keeps_waiting, _ANSWER_SECONDS)
                return actor
            ray.kill(actor)
        needs = {"num_cpus": 0, f"num_{self._kind.lower()}s": self._amount}
        self._actors[key] = ray.remote(Node).options(**needs).remote(self._folder)
        try:
            _wait(self._actors[key].__ray_ready__.remote(), keeps_waiting, _PLACING_SECONDS)
        except WorkerError as error:
            raise WorkerError(
                f"No node of the Ray cluster took a stage of {self._amount} {self._kind}s. {error} "
                "Check `ray status`, and that every node has this package."
            ) from None
        return self._actors[key]


class _RemoteProcess:
    def __init__(self, actor: Any, pid: int) -> None:
        self._actor, self.pid = actor, pid

    def read_cpu_seconds(self) -> float:
        return float(self._call("read_cpu_seconds", 0))

    def read_exit_code(self) -> int | None:
        code: int | None = self._call("read_exit_code", UNKNOWN_CODE)
        return code

    def kill(self) -> None:
        if ray.is_initialized():
            self._actor.call.remote(self.pid, "kill")

    def _call(self, method: str, without_node: Any) -> Any:
        if ray.is_initialized():
            with suppress(RayError):
                return ray.get(self._actor.call.remote(self.pid, method), timeout=_CALL_SECONDS)
        return without_node


def _connect() -> None:
    try:
        # Without an address, Ray would start a cluster of its own, which listens on the network.
        ray.init(address="auto")
    except ConnectionError as error:
        raise OptionError(
            f"No Ray cluster was found ({first_line(error).split('. ')[0]}). "
            "Run `ray start` on this machine, or leave distributed_executor_backend unset."
        ) from None


def _wait(reference: Any, keeps_waiting: Callable[[], bool], seconds: float = math.inf) -> Any:
    deadline = time.monotonic() + seconds
    while keeps_waiting() and time.monotonic() < deadline:
        try:
            return ray.get(reference, timeout=_WATCH_SECONDS)
        except GetTimeoutError:
            pass
        except RayError as error:
            raise WorkerError(f"Ray reports: {first_line(getattr(error, 'cause', None) or error)}") from None
    raise WorkerError("Ray did not answer in time.")


def _accept(listener: socket.socket, token: bytes) -> socket.socket:
    """The worker has connected by now. Pickles will follow, so anyone else who has is turned away."""
    listener.settimeout(_CALL_SECONDS)
    while True:
        connection, _ = listener.accept()
        connection.settimeout(_CALL_SECONDS)
        with suppress(OSError):
            if hmac.compare_digest(connection.recv(len(token), socket.MSG_WAITALL), token):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
                return connection
        connection.close()
