"""How to start an engine's workers, and what each is told."""

import os
import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import torch

from engine.errors import OptionError
from engine.loading.blueprint import Blueprint
from engine.loading.seats import Seat
from engine.parallel.nursery import Nursery
from engine.plugin import Rank
from engine.plugin.discovery import is_importable

_GPU_TIMEOUT_SECONDS, _CPU_TIMEOUT_SECONDS = 120, 900
# Most of what a small model's worker would otherwise do before it is ready.
NUMBA_IMPORTS = ("engine.kernels.cpu.preloading",)


@dataclass(frozen=True)
class Orders:
    values: Mapping[str, object]
    plugins: list[str]
    num_threads: int
    seat: Seat
    shares_card: bool
    meeting_folder: str = ""
    """For a replica's ranks on one machine to make, and to find each other in."""


@dataclass(frozen=True)
class Connecting:
    """Ranks say this to the front just before they connect, which it then allows only so much time."""

    advice: str


class Process(Protocol):
    def read_cpu_seconds(self) -> float: ...

    def read_exit_code(self) -> int | None:
        """None while it runs."""

    def kill(self) -> None: ...


class Venue(Protocol):
    """Where workers run. Several threads may start them at once."""

    def start(self, rank: Rank, keeps_waiting: Callable[[], bool]) -> tuple[socket.socket, Process]: ...

    def close(self) -> None: ...


class ThisMachine:
    def __init__(self, kernels: str) -> None:
        self._nursery = Nursery(os.path.realpath("."), NUMBA_IMPORTS if kernels == "numba" else ())

    def start(self, rank: Rank, keeps_waiting: Callable[[], bool]) -> tuple[socket.socket, Process]:
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                return ours, self._nursery.start(theirs, keeps_waiting)
            except BaseException:
                ours.close()
                raise

    def close(self) -> None:
        self._nursery.close()


class Launch:
    def __init__(self, blueprints: Sequence[Blueprint], plugins: Sequence[object]) -> None:
        first, names = blueprints[0], [plugin for plugin in plugins if isinstance(plugin, str)]
        options, layout, on_cpu = first.settings.core, first.plan.parallelism, first.plan.device == "cpu"
        if len(names) < len(plugins):
            raise OptionError(
                "A worker in its own process builds its own plugins, so plugins= must hold names or import "
                "paths. Pass those, or run one rank with distributed_executor_backend='uni'."
            )
        self.layout = layout
        self.timeout = options.worker_timeout or (_CPU_TIMEOUT_SECONDS if on_cpu else _GPU_TIMEOUT_SECONDS)
        self.names = {each.plan.rank: each.plan.rank_name for each in blueprints}
        # What was chosen from all the devices, or from the hub as it was then, a worker would not find again.
        values = first.settings.as_values() | {
            "revision": first.checkpoint.commit or options.revision,
            "pipeline_layers": [
                each.plan.num_layers for each in blueprints[: layout.ranks_per_replica : layout.tensor]
            ],
        }
        on_ray = options.distributed_executor_backend == "ray"
        num_threads = max(torch.get_num_threads() // options.ranks_per_host, 1)
        self.orders: dict[Rank, Orders] = {}
        for blueprint in blueprints:
            small = blueprint.draft_model
            seat = replace(blueprint.seat, draft_commit=small.checkpoint.commit if small else None)
            devices = [each.plan.device for each in blueprints if each.plan.rank.replica == seat.rank.replica]
            shares_card = not (on_cpu or on_ray) and len(set(devices)) < len(devices)
            self.orders[seat.rank] = Orders(values, names, num_threads, seat, shares_card)
        self.venue: Venue = _join_ray(first, num_threads) if on_ray else ThisMachine(first.plan.kernels)

    def name_replica(self, replica: int) -> str:
        return f"replica {replica}" if self.layout.num_ranks > 1 else "the worker"

    def close(self) -> None:
        self.venue.close()


def _join_ray(blueprint: Blueprint, num_threads: int) -> Venue:
    if not is_importable("ray"):
        raise OptionError("distributed_executor_backend='ray' needs Ray: pip install 'engine[ray]'")
    from engine.parallel.ray_cluster import RayCluster

    return RayCluster(blueprint.settings.core, blueprint.plan.device == "cpu", num_threads)
