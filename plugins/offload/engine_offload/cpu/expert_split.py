"""Finds the quotas of the experts' sites for each size of step."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch

from engine.plugin import Site, SiteOutline
from engine_offload.arrangement import Arrangement, used_share
from engine_offload.cpu.processor import GroupedProduct, Processor
from engine_offload.cpu.quotas import ExpertCosts, fastest_tables, fixed_quotas
from engine_offload.cpu.rates import WORTHWHILE, Stopwatch, Timings, Trial, kind_of, sample
from engine_offload.experts import CachedExperts


class ExpertSplit:
    def __init__(
        self,
        arrangement: Arrangement,
        sites: Mapping[str, Site],
        experts: CachedExperts,
        processor: Processor,
        watch: Stopwatch | None,
    ) -> None:
        self._arrangement, self._experts = arrangement, experts
        self._processor, self._watch = processor, watch
        self._outlines = {sites[each.name]: each for each in arrangement.sites}
        self._allowed = [sites[each.name] for each in arrangement.cpu_sites if each.kind == "grouped"]

    def settle(self, size: int) -> float:
        """Returns the CPU's bytes, if no cache has any."""
        products = {} if self._arrangement.streams_experts(size) else self._record(size)
        if not products:
            return 0
        if self._watch:
            all_quotas = self._find_fastest(
                {site: own[0] for site, own in products.items()}, size, self._watch
            )
        else:
            share = float(self._arrangement.cpu_share)
            all_quotas = {site: fixed_quotas(share, self._outlines[site].num_experts) for site in products}
        cpu_bytes = 0.0
        for site, quotas in all_quotas.items():
            outline, needed = self._outlines[site], _count_needed(self._outlines[site], size)
            if quotas[needed]:
                self._experts.share(size, site, quotas, products[site])
                cpu_bytes += outline.nbytes * used_share(outline, size) * quotas[needed] / needed
        return cpu_bytes

    def _record(self, size: int) -> dict[Site, tuple[GroupedProduct, GroupedProduct]]:
        """Only its first use would show whether a site takes a row for each token or for each pair."""
        products = {}
        for site in self._allowed:
            outline = self._outlines[site]
            record = partial(self._processor.record_grouped, site, outline, size)
            if (by_token := record(size)) and (by_pair := record(size * outline.experts_per_token)):
                products[site] = by_token, by_pair
        return products

    def _find_fastest(
        self, products: Mapping[Site, GroupedProduct], size: int, watch: Stopwatch
    ) -> dict[Site, Sequence[int]]:
        """Of the sites that gain by it."""
        timings = self._measure(products, size, watch)
        found: dict[Site, Sequence[int]] = {}
        for run in self._experts.list_runs():
            outline, held_share = self._outlines[run[0]], self._experts.held_share(run[0])
            costs = tuple(self._costs_of(site, size, timings, site in products) for site in run)
            misses = round(_count_needed(outline, size) * (1 - held_share * self._can_hit(run[0])))
            seconds, tables = fastest_tables(costs, misses, _count_most(outline, size))
            missed_bytes = misses * sum(_expert_bytes(self._outlines[site]) for site in run)
            if seconds < WORTHWHILE * missed_bytes / watch.link_bytes_per_second:
                found.update(zip(run, tables, strict=True))
        return found

    def _costs_of(self, site: Site, size: int, timings: Timings, has_product: bool) -> ExpertCosts:
        outline = self._outlines[site]
        fetch, count = _expert_bytes(outline) / timings.link_bytes_per_second, _count_tried(outline, size)
        if not has_product:
            return ExpertCosts(fetch)
        idle, busy = (timings.cpu_seconds[kind_of(outline), each] for each in (0, count))
        return ExpertCosts(fetch, idle, max(busy - idle, 0) / count, self._can_hit(site))

    def _can_hit(self, site: Site) -> bool:
        return self._experts.held_share(site) >= used_share(self._outlines[site], 1)

    def _measure(self, products: Mapping[Site, GroupedProduct], size: int, watch: Stopwatch) -> Timings:
        """Hand-overs of no expert, and of some."""
        outlines = {site: self._outlines[site] for site in products}
        sampled = sample(outlines, lambda outline: _count_tried(outline, size) * _expert_bytes(outline))
        return watch.time_beside_link(
            [
                self._make_trial(site, products[site], size, count, first=turn)
                for turn, site in enumerate(sampled)
                for count in (0, _count_tried(outlines[site], size))
            ]
        )

    def _make_trial(self, site: Site, product: GroupedProduct, size: int, count: int, first: int) -> Trial:
        outline = self._outlines[site]
        pairs = torch.arange(size * outline.experts_per_token, dtype=torch.int32, device=site.target.device)
        experts = (first + pairs % _count_needed(outline, size)) % outline.num_experts
        rows, x = pairs.new_full((outline.num_experts,), -1), self._processor.make_input(size, outline)
        # A site with one stack has its experts in order.
        rows[experts[:count]] = experts[:count]
        start = partial(product.start, x, experts.view(size, -1), rows)
        return Trial((kind_of(outline), count), count * _expert_bytes(outline), lambda: start()())


def _count_needed(outline: SiteOutline, size: int) -> int:
    return round(outline.num_experts * used_share(outline, size))


def _count_tried(outline: SiteOutline, size: int) -> int:
    return -(-_count_needed(outline, size) // 2)


def _count_most(outline: SiteOutline, size: int) -> int:
    return min(size * outline.experts_per_token, outline.num_experts)


def _expert_bytes(outline: SiteOutline) -> int:
    return outline.nbytes // outline.num_experts
