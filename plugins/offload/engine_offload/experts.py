"""Experts on the host. A small step fetches those that it misses, and a large one streams whole layers."""

from collections.abc import Hashable, Iterator, Sequence
from functools import partial

from torch import Tensor

from engine.plugin import Apply, Batch, ExpertStack, Site
from engine_offload.host_memory import HostMemory
from engine_offload.kernels import load_kernels
from engine_offload.link import Link
from engine_offload.pool import CachedStack, Pool
from engine_offload.ring import Load, Ring


class CachedExperts:
    """The pools are also the ring's slots: one is filled while a site of another kind is multiplied."""

    def __init__(self, sites: Sequence[Site], share: float, link: Link, memory: HostMemory) -> None:
        kinds: dict[Hashable, list[ExpertStack]] = {}
        for site in sites:
            for kind, stack in _stacks_of(site):
                kinds.setdefault(kind, []).append(stack)
        self._pools = {kind: Pool(stacks, share) for kind, stacks in kinds.items()}
        self._streams_whole = False
        self.applies: dict[Site, Apply] = {}
        self.ring = Ring([load for site in sites for load in self._bind(site, memory)], link, is_cyclic=False)

    def start(self, streams_whole: bool) -> None:
        self._streams_whole = streams_whole
        if streams_whole:
            for pool in self._pools.values():
                pool.lend_layer()
            self.ring.rewind()

    def finish(self) -> None:
        self.ring.join()
        self.ring.forget()

    def clear(self) -> None:
        for pool in self._pools.values():
            pool.clear()

    def count(self) -> tuple[int, int, int]:
        """Hits, misses, and the bytes that those took."""
        hits = misses = nbytes = 0
        for pool in self._pools.values():
            found, missed = pool.directory.totals.tolist()
            hits, misses, nbytes = hits + found, misses + missed, nbytes + missed * pool.expert_bytes
        return hits, misses, nbytes

    def _bind(self, site: Site, memory: HostMemory) -> list[Load]:
        cached = []
        for kind, stack in _stacks_of(site):
            is_readable = site.target.device.type == "cpu" or memory.is_locked(stack)
            kernels = load_kernels(site.target.kernel_set if is_readable else "torch")
            cached.append(CachedStack(stack, self._pools[kind], kernels))
        loads = [Load(each.pool, each.copies) for each in cached]
        fetch = partial(_fetch, cached, site.product([each.fetched for each in cached]))
        stream = partial(self._stream, loads, site.product([each.whole for each in cached]))
        self.applies[site] = lambda x, batch: (stream if self._streams_whole else fetch)(x, batch)
        return loads

    def _stream(self, loads: Sequence[Load], product: Apply, x: Tensor, batch: Batch) -> Tensor:
        for load in loads:
            self.ring.acquire(load)
        out = product(x, batch)
        for load in loads:
            self.ring.release(load)
        return out


def _fetch(stacks: Sequence[CachedStack], product: Apply, x: Tensor, batch: Batch) -> Tensor:
    assert batch.routing, "a grouped site is given the routing"
    for stack in stacks:
        stack.fetch(batch.routing.experts)
    return product(x, batch)


def _stacks_of(site: Site) -> Iterator[tuple[Hashable, ExpertStack]]:
    """With their kinds. A site's stacks are used together, so no two are of one kind."""
    for place, stack in enumerate(site.weights):
        assert isinstance(stack, ExpertStack)
        yield (place, *((name, each.shape, each.dtype) for name, each in stack.like.tensors.items())), stack
