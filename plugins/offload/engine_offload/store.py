"""The worker's side, put together."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from engine.plugin import Apply, Batch, Forward, HostWeights, Site, State, Weight, WeightStore
from engine_offload.arrangement import Arrangement
from engine_offload.experts import CachedExperts
from engine_offload.host_memory import HostMemory
from engine_offload.layers import StreamedLayers
from engine_offload.link import link_to
from engine_offload.locking import LockError, locker_for

if TYPE_CHECKING:
    from engine_offload.cpu.processor import Processor


class Store(WeightStore):
    def __init__(self, arrangement: Arrangement) -> None:
        device = arrangement.outline.target.device
        self._arrangement, self._link, self._locker = arrangement, link_to(device), locker_for(device)
        self._memory = HostMemory(self._locker)
        self._processor: Processor | None = None
        self._cpu_shares: Mapping[int, float] = {}
        self._cpu_remark = ""
        # On the device, where graphs can add to them.
        self._streamed_bytes, self._cpu_bytes = torch.zeros(2, 1, dtype=torch.int64, device=device)

    def allocate(self, like: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return self._memory.allocate(like)

    def bind(self, sites: Sequence[Site]) -> list[Apply]:
        arrangement, self.setback = self._arrangement, self._memory.setback
        by_name = {outline.name: site for outline, site in zip(arrangement.sites, sites, strict=True)}
        groups = [[by_name[outline.name] for outline in group] for group in arrangement.groups]
        grouped = [site for site in sites if site.kind == "grouped"]
        self._layers = StreamedLayers(groups, self._link, arrangement.outline.target)
        self._experts = CachedExperts(grouped, arrangement.cached_share, self._link, self._memory)
        if arrangement.cpu_sites:
            self._share_with_cpu(by_name)
        applies = self._layers.applies | self._experts.applies
        return [self._look_up_in_place(site) if site.kind == "embedding" else applies[site] for site in sites]

    def revise(self, host_weights: HostWeights) -> HostWeights:
        return replace(
            host_weights, cpu_shares=self._cpu_shares, cpu_remark=self._cpu_remark or host_weights.cpu_remark
        )

    def forward(self, inner: Forward, state: State, batch: Batch) -> State:
        rings = self._layers.ring, self._experts.ring
        sent_before = sum(ring.sent_bytes for ring in rings)
        num_tokens = len(state[0])
        self._layers.start(num_tokens)
        self._experts.start(num_tokens, self._arrangement.streams_experts(num_tokens))
        state = inner(state, batch)
        self._streamed_bytes.add_(sum(ring.sent_bytes for ring in rings) - sent_before)
        if self._layers.cpu_bytes:
            self._cpu_bytes.add_(self._layers.cpu_bytes)
        self._experts.finish()
        self._layers.finish()
        return state

    def materialize(self, weight: Weight) -> Weight:
        return self._memory.map(weight) if self._memory.is_locked(weight) else weight.copy_to_device()

    def recover(self) -> None:
        wait_for_strays = self._link.send(())
        wait_for_strays()
        if self._processor:
            self._processor.handover.join()
        self._experts.clear()
        self._layers.ring.forget()
        self._layers.finish()

    def counters(self) -> dict[str, int]:
        totals = Counter(streamed_bytes=int(self._streamed_bytes), cpu_bytes=int(self._cpu_bytes))
        totals.update(self._experts.count())
        return dict(totals)

    def close(self) -> None:
        if self._processor:
            self._processor.close()
        self._memory.close()
        vars(self).clear()

    def _share_with_cpu(self, sites: Mapping[str, Site]) -> None:
        from engine_offload.cpu.handover import HandoverError
        from engine_offload.cpu.processor import Processor
        from engine_offload.cpu.sharing import divide

        arrangement = self._arrangement
        try:
            self._processor = processor = Processor(
                arrangement.outline.target, arrangement.cpu_sites, self._locker
            )
        except (HandoverError, LockError) as error:
            self._cpu_remark = f"none, because {error}"
            return
        division = divide(arrangement, sites, self._layers, self._experts, processor, self._link)
        self._cpu_shares, self._cpu_remark = division
        if not division.shares:
            self._processor = None
            processor.close()

    def _look_up_in_place(self, site: Site) -> Apply:
        (weight,), device = site.weights, site.target.device
        if self._memory.is_locked(weight):
            return site.product([self._memory.map(weight)])
        on_host = replace(weight, target=site.target.on_host())
        return lambda token_ids, batch: on_host.lookup(token_ids.cpu()).to(device)
