"""The buffers that a choice of sites needs on the device, and what a step then copies."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from engine.plugin import HostWeights, Outline, Placement, Plan, Room, SiteOutline, Target, WeightStore
from engine_offload.options import CPU_STEP_SIZES, OFFLOAD

NUM_SLOTS = 2
"""One is multiplied while the other is filled."""
# Fetching is slower for each byte than streaming, and overlaps nothing.
_MOST_FETCHED_SHARE = 0.9
# Any link carries less in the time of a hand-over to the CPU.
_LEAST_HANDED_BYTES = 2 << 20


@dataclass(frozen=True)
class Arrangement(Placement):
    outline: Outline
    groups: Sequence[Sequence[SiteOutline]]
    """Runs of linear layers that cross the link together. They take the slots in turn."""
    cached_share: float
    """Of the experts on the host."""
    cpu_share: float | Literal["auto"] = 0
    is_cut: bool = False
    """Whether other ranks have parts of the same layers."""

    @property
    def saved_bytes(self) -> int:
        return self.host_bytes - self.buffer_bytes

    def streams_experts(self, num_tokens: int) -> bool:
        """Whether a step would use nearly all of them. Like kernels, this changes only at powers of two."""
        most_tokens = 1 << (num_tokens - 1).bit_length()
        return any(used_share(site, most_tokens) > _MOST_FETCHED_SHARE for site in self._expert_sites)

    def link_bytes(self, num_tokens: int) -> int:
        is_whole = self.streams_experts(num_tokens)
        experts = sum(site.nbytes * (is_whole or used_share(site, num_tokens)) for site in self._expert_sites)
        return round(experts) + sum(site.nbytes for group in self.groups for site in group)

    @cached_property
    def cpu_sites(self) -> list[SiteOutline]:
        """Those that the CPU may be given."""
        sites = [site for site in self.sites if site.kind != "embedding" and self.cpu_share]
        if self.is_cut:
            # Ranks that all compute the same product must get the same bits, or their routers may disagree.
            sites = [site for site in sites if any(each.shard != each.module.whole for each in site.segments)]
        return [
            site for site in sites if self.cpu_share != "auto" or _pays_to_measure(site, self.outline.target)
        ]

    def describe(self, plan: Plan, room: Room) -> HostWeights:
        host_weights = super().describe(plan, room)
        if not self.cpu_sites:
            is_idle = self.cpu_share and self.outline.target.device.type != "cpu"
            return replace(
                host_weights, cpu_remark="none, because no weight is worth handing over" if is_idle else ""
            )
        if self.cpu_share == "auto":
            return replace(host_weights, cpu_remark="to be measured at start-up")
        sizes = [size for size in CPU_STEP_SIZES if self.groups or not self.streams_experts(size)]
        return replace(host_weights, cpu_shares=dict.fromkeys(sizes, self.cpu_share), cpu_remark="as asked")

    def open_store(self) -> WeightStore:
        from engine_offload.store import Store

        return Store(self)

    @cached_property
    def _expert_sites(self) -> list[SiteOutline]:
        return [site for site in self.sites if site.kind == "grouped"]


def arrange(sites: Sequence[SiteOutline], cache_bytes: float, outline: Outline) -> Arrangement:
    groups = _group([site for site in sites if site.kind == "linear"])
    sizes = [sum(site.nbytes for site in group) for group in groups]
    slot_bytes = sum(max(sizes[slot::NUM_SLOTS], default=0) for slot in range(NUM_SLOTS))

    # Sites share pools only if they are alike, expert by expert.
    kinds = Counter((site.nbytes, site.rows, site.segment_bytes) for site in sites if site.kind == "grouped")
    expert_bytes = sum(count * nbytes for (nbytes, *_), count in kinds.items())
    share = min(cache_bytes / expert_bytes, 1) if kinds else 0
    pool_bytes = sum(int(max(share * count, 1) * nbytes) for (nbytes, *_), count in kinds.items())
    return Arrangement(OFFLOAD.name, sites, slot_bytes + pool_bytes, outline, groups, share)


def _group(sites: Sequence[SiteOutline]) -> list[list[SiteOutline]]:
    """Small ones share a slot, so that the link is always about a whole slot ahead."""
    slot_bytes, free_bytes = max((site.nbytes for site in sites), default=0), 0
    groups: list[list[SiteOutline]] = []
    for site in sites:
        if site.nbytes > free_bytes:
            groups.append([])
            free_bytes = slot_bytes
        groups[-1].append(site)
        free_bytes -= site.nbytes
    return groups


def _pays_to_measure(site: SiteOutline, target: Target) -> bool:
    """On a CPU, offload is there for testing, and there is no link to spare."""
    return target.device.type != "cpu" and site.nbytes * used_share(site, 1) >= _LEAST_HANDED_BYTES


def used_share(site: SiteOutline, num_tokens: int) -> float:
    """Of its experts, if tokens choose evenly."""
    return 1 - (1 - site.experts_per_token / site.num_experts) ** num_tokens
