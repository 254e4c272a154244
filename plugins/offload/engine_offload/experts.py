"""Experts on the host. A small step fetches those that it misses, and a large one streams whole layers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from engine.plugin import Apply, Batch, ExpertStack, Site
from engine_offload.fetching import CachedSite, CpuPart, Fetcher
from engine_offload.host_memory import HostMemory
from engine_offload.kernels import Leave, load_kernels
from engine_offload.link import Link
from engine_offload.pool import CachedStack, Pool
from engine_offload.ring import Load, Ring

if TYPE_CHECKING:
    from engine_offload.cpu.processor import GroupedProduct

# So few leave little work to overlap the first copy with, and a wrapper may skip every site.
_MOST_UNHURRIED_TOKENS = 256


class CachedExperts:
    """The pools are also the ring's slots: one is filled while a site of another kind is multiplied."""

    def __init__(self, sites: Sequence[Site], share: float, link: Link, memory: HostMemory) -> None:
        kinds: dict[Hashable, list[ExpertStack]] = {}
        for site in sites:
            for kind, stack in _stacks_of(site):
                kinds.setdefault(kind, []).append(stack)
        self._pools = {kind: Pool(stacks, share) for kind, stacks in kinds.items()}
        self._streams_whole = self._has_lent = False
        self._cached: dict[Site, CachedSite] = {}
        self._fetcher = Fetcher(link)
        self.applies: dict[Site, Apply] = {}
        self.ring = Ring([load for site in sites for load in self._bind(site, memory)], link, is_cyclic=False)
        for first, second in pairwise(sites):
            if self._can_follow(first, second):
                self._cached[first].follower = self._cached[second]

    def list_runs(self) -> Iterator[list[Site]]:
        """Of the sites that are fetched one straight after the other."""
        run = []
        for site, cached in self._cached.items():
            run.append(site)
            if not cached.follower:
                yield run
                run = []

    def held_share(self, site: Site) -> float:
        return self._cached[site].stacks[0].pool.held_share

    def share(self, size: int, site: Site, quotas: Sequence[int], products: Sequence[GroupedProduct]) -> None:
        """In steps of this size, leave misses to the CPU. Its products take tokens' rows, and pairs'."""
        table = torch.tensor(quotas, dtype=torch.int32, device=site.target.device)
        leave = Leave(table, torch.empty_like(products[0].rows))
        self._cached[site].cpu_parts[size] = CpuPart(leave, *products)

    def start(self, num_tokens: int, streams_whole: bool) -> None:
        self._streams_whole, self._has_lent = streams_whole, False
        if streams_whole and num_tokens > _MOST_UNHURRIED_TOKENS:
            self._lend()

    def finish(self) -> None:
        self._fetcher.join()
        self.ring.join()
        self.ring.forget()

    def clear(self) -> None:
        self._fetcher.forget()
        self.ring.forget()
        for pool in self._pools.values():
            pool.clear()

    def count(self) -> Counter[str]:
        totals: Counter[str] = Counter(expert_hits=0, expert_misses=0)
        for pool in self._pools.values():
            hits, misses, left = pool.directory.totals.tolist()
            totals.update(expert_hits=hits, expert_misses=misses)
            totals.update(
                streamed_bytes=(misses - left) * pool.expert_bytes, cpu_bytes=left * pool.expert_bytes
            )
        return totals

    def _bind(self, site: Site, memory: HostMemory) -> list[Load]:
        cached = []
        for kind, stack in _stacks_of(site):
            is_readable = site.target.device.type == "cpu" or memory.is_locked(stack)
            kernels = load_kernels(site.target.kernel_set if is_readable else "torch")
            cached.append(CachedStack(stack, self._pools[kind], kernels))
        loads = [Load(each.pool, each.copies) for each in cached]
        self._cached[site] = CachedSite(cached, site.product([each.fetched for each in cached]))
        stream = partial(self._stream, loads, site.product([each.whole for each in cached]))
        self.applies[site] = partial(self._apply, self._cached[site], stream)
        return loads

    def _can_follow(self, first: Site, second: Site) -> bool:
        """In a pool of both, the second site's misses could evict what the first is reading."""
        read, filled = ({each.pool for each in self._cached[site].stacks} for site in (first, second))
        return _layer_of(first) == _layer_of(second) and read.isdisjoint(filled)

    def _apply(self, site: CachedSite, stream: Apply, x: Tensor, batch: Batch) -> Tensor:
        if not self._streams_whole:
            return self._fetcher.apply(site, x, batch)
        if not self._has_lent:
            self._lend()
        return stream(x, batch)

    def _lend(self) -> None:
        self._has_lent = True
        for pool in self._pools.values():
            pool.lend_layer()
        self.ring.rewind()

    def _stream(self, loads: Sequence[Load], product: Apply, x: Tensor, batch: Batch) -> Tensor:
        for load in loads:
            self.ring.acquire(load)
        out = product(x, batch)
        for load in loads:
            self.ring.release(load)
        return out


def _layer_of(site: Site) -> str:
    return site.segments[0].module.name.rpartition(".")[0]


def _stacks_of(site: Site) -> Iterator[tuple[Hashable, ExpertStack]]:
    """With their kinds. A site's stacks are used together, so no two are of one kind."""
    for place, stack in enumerate(site.weights):
        assert isinstance(stack, ExpertStack)
        yield (place, *((name, each.shape, each.dtype) for name, each in stack.like.tensors.items())), stack
