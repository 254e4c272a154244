"""The worker's side, put together."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from engine.plugin import Apply, Batch, Forward, Site, State, Weight, WeightStore
from engine_offload.arrangement import Arrangement
from engine_offload.experts import CachedExperts
from engine_offload.host_memory import HostMemory
from engine_offload.layers import StreamedLayers
from engine_offload.link import link_to
from engine_offload.locking import locker_for


class Store(WeightStore):
    def __init__(self, arrangement: Arrangement) -> None:
        device = arrangement.target.device
        self._arrangement, self._link, self._memory = (
            arrangement,
            link_to(device),
            HostMemory(locker_for(device)),
        )
        # On the device, where graphs can add to it.
        self._streamed_bytes = torch.zeros(1, dtype=torch.int64, device=device)

    def allocate(self, like: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return self._memory.allocate(like)

    def bind(self, sites: Sequence[Site]) -> list[Apply]:
        arrangement, self.setback = self._arrangement, self._memory.setback
        by_name = {outline.name: site for outline, site in zip(arrangement.sites, sites, strict=True)}
        groups = [[by_name[outline.name] for outline in group] for group in arrangement.groups]
        grouped = [site for site in sites if site.kind == "grouped"]
        self._layers = StreamedLayers(groups, self._link, arrangement.target)
        self._experts = CachedExperts(grouped, arrangement.cached_share, self._link, self._memory)
        applies = self._layers.applies | self._experts.applies
        return [self._look_up_in_place(site) if site.kind == "embedding" else applies[site] for site in sites]

    def forward(self, inner: Forward, state: State, batch: Batch) -> State:
        rings = self._layers.ring, self._experts.ring
        sent_before = sum(ring.sent_bytes for ring in rings)
        self._experts.start(self._arrangement.streams_experts(len(state[0])))
        state = inner(state, batch)
        self._streamed_bytes.add_(sum(ring.sent_bytes for ring in rings) - sent_before)
        self._experts.finish()
        self._layers.finish()
        return state

    def materialize(self, weight: Weight) -> Weight:
        return self._memory.map(weight) if self._memory.is_locked(weight) else weight.copy_to_device()

    def recover(self) -> None:
        wait_for_strays = self._link.send(())
        wait_for_strays()
        self._experts.ring.forget()
        self._experts.clear()
        self._layers.ring.forget()
        self._layers.finish()

    def counters(self) -> dict[str, int]:
        hits, misses, fetched_bytes = self._experts.count()
        streamed_bytes = int(self._streamed_bytes) + fetched_bytes
        return {"streamed_bytes": streamed_bytes, "expert_hits": hits, "expert_misses": misses}

    def close(self) -> None:
        self._memory.close()
        vars(self).clear()

    def _look_up_in_place(self, site: Site) -> Apply:
        (weight,), device = site.weights, site.target.device
        if self._memory.is_locked(weight):
            return site.product([self._memory.map(weight)])
        on_host = replace(weight, target=site.target.on_host())
        return lambda token_ids, batch: on_host.lookup(token_ids.cpu()).to(device)
