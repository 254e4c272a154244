"""Divides the weights of each small step between the CPU and the link, as asked or as measured."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from engine.plugin import Site
from engine_offload.arrangement import Arrangement
from engine_offload.cpu.expert_split import ExpertSplit
from engine_offload.cpu.layer_split import LayerSplit
from engine_offload.cpu.processor import Processor
from engine_offload.cpu.rates import Stopwatch
from engine_offload.experts import CachedExperts
from engine_offload.layers import StreamedLayers
from engine_offload.link import Link
from engine_offload.options import CPU_STEP_SIZES
from engine_offload.parcels import parcel_of


class Division(NamedTuple):
    """As `HostWeights` has them."""

    shares: dict[int, float]
    remark: str


def divide(
    arrangement: Arrangement,
    sites: Mapping[str, Site],
    layers: StreamedLayers,
    experts: CachedExperts,
    processor: Processor,
    link: Link,
) -> Division:
    """Gives the layers and the experts their ways of using the processor. Sites go by their names."""
    watch = None
    if arrangement.cpu_share == "auto":
        weights = [each for outline in arrangement.cpu_sites for each in sites[outline.name].weights]
        watch = Stopwatch([parcel_of(each.tensors) for each in weights], link, weights[0].target.device)
    layer_split = LayerSplit(arrangement, layers, processor, watch)
    expert_split = ExpertSplit(arrangement, sites, experts, processor, watch)
    shares, layer_bytes = {}, math.inf
    for size in CPU_STEP_SIZES:
        # Of a layer, more tokens cost the CPU more, and the link no more.
        layer_bytes = layer_bytes and layer_split.settle(size)
        shares[size] = min((layer_bytes + expert_split.settle(size)) / arrangement.link_bytes(size), 1)
    while shares and not shares[max(shares)]:
        shares.popitem()
    return Division(shares, _explain(bool(shares), processor, watch))


def _explain(has_share: bool, processor: Processor, watch: Stopwatch | None) -> str:
    threads = f"{processor.squad.size} threads" if processor.squad.size > 1 else "1 thread"
    if not (watch and watch.history):
        return f"on {threads}" if has_share else f"none, because {processor.obstacle}"
    cpu, link = watch.history[0].cpu_bytes_per_second / 1e9, watch.history[0].link_bytes_per_second / 1e9
    rates = f"for one token, {cpu:.0f} GB/s on {threads} beside the link's {link:.0f}"
    return rates if has_share else f"none, because it would gain too little: {rates}"
