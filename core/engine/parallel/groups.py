"""A replica's ranks as process groups of torch.distributed: NCCL between GPUs, gloo between CPUs."""

import os
import socket
from collections.abc import Callable, Sequence
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import TCPStore
from torch.nn import functional

from engine.errors import WorkerError
from engine.parallel.launch import LOOPBACK, Orders
from engine.plugin import Parallelism, Peers, Plan
from engine.runtime.team import Team

# The front watches every rank. A stream's reader may leave ranks waiting for as long as it likes.
_FOR_EVER = timedelta(days=20)
_WITHOUT_WATCHDOGS = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", "TORCH_NCCL_ENABLE_MONITORING": "0"}
# Its name from torch 2.13 on, and before.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


class MeetingPoint:
    """The front's store, through which ranks exchange their addresses. Dropping it closes it."""

    def __init__(self, host: str) -> None:
        # By itself, the store would listen on every interface.
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        self.address: tuple[str, int] = host, listener.getsockname()[1]
        self._store = TCPStore(
            *self.address, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )


class DistributedTeam(Team):
    """Plans go by way of the front, which can then tell whom the others are waiting for."""

    def __init__(
        self, orders: Orders, layout: Parallelism, host: str, exchange: Callable[[Plan], Sequence[Plan]]
    ) -> None:
        self._orders, self._layout, self._host, self._exchange = orders, layout, host, exchange
        self._rank, self._device = orders.seat.rank, torch.device(orders.seat.device)
        self._number = self._rank.stage * layout.tensor + self._rank.part

    def exchange(self, plan: Plan) -> Sequence[Plan]:
        return self._exchange(plan)

    def join(self) -> None:
        assert self._orders.meeting_point
        layout, stage = self._layout, self._rank.stage
        self._configure_libraries()
        dist.init_process_group(
            "nccl" if self._device.type == "cuda" else "gloo",
            store=TCPStore(*self._orders.meeting_point, timeout=_FOR_EVER),
            rank=self._number,
            world_size=layout.ranks_per_replica,
            timeout=_FOR_EVER,
        )
        # NCCL connects at the first use, and takes memory then, which must be before that is measured.
        greeting = torch.zeros(1, device=self._device)
        if layout.tensor > 1:
            firsts = range(0, layout.ranks_per_replica, layout.tensor)
            groups = [dist.new_group(list(range(n, n + layout.tensor)), _FOR_EVER) for n in firsts]
            self.peers = _GroupPeers(groups[stage], firsts[stage])
            self.peers.sum(greeting)
        if stage > 0:
            self.receive(greeting)
        if stage < layout.pipeline - 1:
            self.send(greeting)
        greeting.item()

    def receive(self, state: Tensor) -> None:
        dist.recv(state, self._number - self._layout.tensor)

    def send(self, state: Tensor) -> None:
        dist.send(state, self._number + self._layout.tensor)

    def _configure_libraries(self) -> None:
        interface = _find_interface(self._host)
        settings = {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}
        if self._host == LOOPBACK:
            os.environ.update(settings, NCCL_IB_DISABLE="1")
        # A cluster's operator may know of a faster network.
        for name, value in (settings | _WITHOUT_WATCHDOGS).items():
            os.environ.setdefault(name, value)
        if self._orders.shares_card:
            # NCCL refuses two ranks on one card, unless it takes them for two machines.
            os.environ["NCCL_HOSTID"] = f"rank{self._number}"


class _GroupPeers(Peers):
    def __init__(self, group: dist.ProcessGroup, first: int) -> None:
        self._group, self._first = group, first

    def sum(self, x: Tensor) -> Tensor:
        dist.all_reduce(x, group=self._group)
        return x

    def concatenate(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        widest = max(widths)
        padded = x.contiguous() if x.shape[1] == widest else functional.pad(x, (0, widest - x.shape[1]))
        gathered = x.new_empty(len(widths) * len(x), widest)
        _all_gather(gathered, padded, group=self._group)
        parts = zip(gathered.split(len(x)), widths, strict=True)
        return torch.cat([part[:, :width] for part, width in parts], 1)

    def follow_first(self, x: Tensor) -> Tensor:
        dist.broadcast(x, self._first, group=self._group)
        return x


def _find_interface(host: str) -> str:
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address.partition("%")[0] == host for each in addresses):
            return name
    raise WorkerError(f"No network interface has the address {host}, by which ranks would reach each other.")
