"""A replica's ranks as process groups of torch.distributed: NCCL between GPUs, gloo between CPUs."""

import os
import shutil
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import FileStore, Store, TCPStore
from torch.nn import functional

from engine.errors import WorkerError
from engine.parallel.launch import Connecting, Orders
from engine.parallel.library_settings import choose_settings
from engine.plugin import Parallelism, Peers, Plan
from engine.runtime.team import Team

Gather: TypeAlias = Callable[[Any], Sequence[Any]]
# The front watches every rank. A stream's reader may leave ranks waiting for as long as it likes.
_FOR_EVER = timedelta(days=20)
# Enough for NCCL to move them as it does a large step's.
_GREETING_FLOATS = 2**18
_NCCL_ADVICE = (
    " Some boards break direct transfers between cards: try NCCL_P2P_DISABLE=1. In a container, give "
    "/dev/shm more room (--shm-size=2g). NCCL_DEBUG=INFO shows more."
)
# Up to this size, gloo's own sum loses more time in its rounds than gathering does in its bytes.
_MOST_GATHERED_BYTES = 256 * 2**10
# Its name from torch 2.13 on, and before.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


class DistributedTeam(Team):
    """`gather` gives every rank's value. It goes by way of the front, which can then tell who is late."""

    def __init__(self, orders: Orders, layout: Parallelism, host: str | None, gather: Gather) -> None:
        """`host` is this node's address, if the ranks may be on several."""
        self._orders, self._layout, self._host, self._gather = orders, layout, host, gather
        self._rank, self._device = orders.seat.rank, torch.device(orders.seat.device)
        self._number = layout.number_of(self._rank) % layout.ranks_per_replica

    def exchange(self, plan: Plan) -> Sequence[Plan]:
        return self._gather(plan)

    def join(self) -> None:
        os.environ.update(choose_settings(os.environ, self._host))
        if self._orders.shares_card:
            # NCCL refuses two ranks on one card, unless it takes them for two machines.
            os.environ["NCCL_HOSTID"] = f"rank{self._number}"
        advice = _NCCL_ADVICE if self._device.type == "cuda" else ""
        with self._meet_on_network(self._host) if self._host else self._meet_in_file() as open_store:
            self._gather(Connecting(advice))
            try:
                self._form_groups(open_store())
                is_intact = self._greet()
            except dist.DistError as error:
                # NCCL's reason is in the last of several lines.
                reason = " ".join(str(error).split()).rstrip(".")
                raise WorkerError(f"The ranks could not connect: {reason}.{advice}") from None
            if not is_intact:
                raise WorkerError(f"What the ranks sent each other as a test arrived changed.{advice}")
            self._gather(None)

    def receive(self, state: Tensor) -> None:
        sender = self._number - self._layout.tensor
        dist.recv(state, sender, self._links[sender])

    def send(self, state: Tensor) -> None:
        dist.send(state, self._number + self._layout.tensor, self._links[self._number])

    def _form_groups(self, store: Store) -> None:
        size, tensor = self._layout.ranks_per_replica, self._layout.tensor
        backend = "nccl" if self._device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=self._number, world_size=size, timeout=_FOR_EVER)
        if tensor > 1:
            firsts = range(0, size, tensor)
            groups = [dist.new_group(list(range(n, n + tensor)), _FOR_EVER) for n in firsts]
            self.peers = _GroupPeers(groups[self._rank.stage], firsts[self._rank.stage])
        self._links = [dist.new_group([n, n + tensor], _FOR_EVER) for n in range(size - tensor)]

    def _greet(self) -> bool:
        """NCCL connects at the first use. That needs the store, and takes memory that must be measured."""
        greeting = torch.arange(_GREETING_FLOATS, dtype=torch.float32, device=self._device)
        total, relayed = self.peers.sum(greeting.clone()), greeting
        if self._rank.stage > 0:
            self.receive(relayed := torch.zeros_like(greeting))
        if self._rank.stage < self._layout.pipeline - 1:
            self.send(greeting)
        return torch.equal(total, greeting * self._layout.tensor) and torch.equal(relayed, greeting)

    @contextmanager
    def _meet_in_file(self) -> Iterator[Callable[[], Store]]:
        """It is there only while the ranks connect, so that even a killed engine leaves nothing behind."""
        folder = Path(self._orders.meeting_folder)
        if not self._number:
            folder.mkdir(mode=0o700)
        self._gather(None)
        yield partial(FileStore, str(folder / "ranks"), self._layout.ranks_per_replica)
        if not self._number:
            shutil.rmtree(folder)

    @contextmanager
    def _meet_on_network(self, host: str) -> Iterator[Callable[[], Store]]:
        """The store is opened later, under the deadline, because a firewall may block its port."""
        if self._number:
            first_host, port = self._gather(None)[0]
            yield partial(TCPStore, first_host, port, timeout=_FOR_EVER)
            return
        # By itself, the store would listen on every interface.
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        _, port = self._gather((host, listener.getsockname()[1]))[0]
        yield partial(
            TCPStore,
            host,
            port,
            timeout=_FOR_EVER,
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )


class _GroupPeers(Peers):
    def __init__(self, group: dist.ProcessGroup, first: int) -> None:
        self._group, self._first = group, first

    def sum(self, x: Tensor) -> Tensor:
        if x.is_cpu and x.nbytes <= _MOST_GATHERED_BYTES:
            return torch.sum(self._gather(x), 0, out=x)
        dist.all_reduce(x, group=self._group)
        return x

    def concatenate(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        widest = max(widths)
        padded = x.contiguous() if x.shape[1] == widest else functional.pad(x, (0, widest - x.shape[1]))
        parts = zip(self._gather(padded), widths, strict=True)
        return torch.cat([part[:, :width] for part, width in parts], 1)

    def follow_first(self, x: Tensor) -> Tensor:
        dist.broadcast(x, self._first, group=self._group)
        return x

    def _gather(self, x: Tensor) -> Tensor:
        gathered = x.new_empty(self._group.size(), *x.shape)
        _all_gather(gathered.flatten(0, 1), x, group=self._group)
        return gathered
