"""A small step's experts. Those that the cache misses are fetched, or left to the CPU."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from engine.plugin import Apply, Batch
from engine_offload.kernels import Leave
from engine_offload.link import Arrival, Link
from engine_offload.options import cpu_step_size
from engine_offload.pool import CachedStack

if TYPE_CHECKING:
    from engine_offload.cpu.processor import GroupedProduct


class CpuPart(NamedTuple):
    leave: Leave
    by_token: GroupedProduct
    by_pair: GroupedProduct


@dataclass(eq=False)
class CachedSite:
    stacks: Sequence[CachedStack]
    product: Apply
    follower: CachedSite | None = None
    """The layer's next site, which gets the same routing. It has other pools."""
    cpu_parts: dict[int | None, CpuPart] = field(default_factory=dict)
    """By the size of step."""

    def cpu_part(self, experts: Tensor) -> CpuPart | None:
        return self.cpu_parts.get(cpu_step_size(len(experts)))

    def admit(self, experts: Tensor) -> None:
        part = self.cpu_part(experts)
        for stack in self.stacks:
            stack.admit(experts, part.leave if part else None)

    def fetch(self) -> None:
        for stack in self.stacks:
            stack.fetch()


class _HeadStart(NamedTuple):
    site: CachedSite
    experts: Tensor
    wait: Arrival


class Fetcher:
    """The link goes straight on to a layer's second site, while the first one is multiplied."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._head_start: _HeadStart | None = None

    def apply(self, site: CachedSite, x: Tensor, batch: Batch) -> Tensor:
        assert batch.routing, "a grouped site is given the routing"
        experts, ahead = batch.routing.experts, self._head_start
        # A wrapper may have skipped the site that was expected, or routed anew.
        if ahead and ahead.site is site and ahead.experts is experts:
            bring = self.join
        else:
            self.join()
            site.admit(experts)
            bring = site.fetch
        if part := site.cpu_part(experts):
            rest = part.by_token if len(x) == len(experts) else part.by_pair
            wait_for_cpu = rest.start(x, experts, part.leave.rows)
        bring()
        if follower := site.follower:
            follower.admit(experts)
            self._head_start = _HeadStart(follower, experts, self._link.run(follower.fetch))
        out = site.product(x, batch)
        if part:
            wait_for_cpu()
            out.add_(rest.out[: len(out)])
        return out

    def join(self) -> None:
        if self._head_start:
            self._head_start.wait()
        self.forget()

    def forget(self) -> None:
        self._head_start = None
