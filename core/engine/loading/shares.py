"""Gives each rank its share of a model: some of the layers, and a part of each."""

import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from engine.errors import OptionError
from engine.loading.cuts import is_even
from engine.loading.layouts import check_layout, find_grains
from engine.loading.paging import CacheShape, Paging, group_caches, lay_out_pages, list_rounds
from engine.loading.skeleton import DeclaredSite, DeclaredVector, Skeleton
from engine.loading.stages import divide_layers
from engine.plugin import (
    CoreOptions,
    Dimension,
    Rank,
    Segment,
    Shard,
    SiteOutline,
    Size,
    Target,
)
from engine.plugin.dimensions import count_features, extents_of


@dataclass(frozen=True)
class Share:
    layers: range
    sites: Mapping[DeclaredSite, SiteOutline]
    vectors: Mapping[DeclaredVector, Sequence[range]]
    """With the parts of their first axes."""
    paging: Paging
    states: Mapping[int, Sequence[tuple[int, ...]]]
    """The shapes of each one's tensors."""
    vocabulary_widths: tuple[int, ...]
    """Of every rank of the stage."""

    @property
    def state_bytes(self) -> int:
        return (
            sum(math.prod(each) for shapes in self.states.values() for each in shapes)
            * torch.float32.itemsize
        )

    def count_bytes(self, skeleton: Skeleton, target: Target) -> dict[str, int]:
        """By format."""
        by_format: Counter[str] = Counter()
        for declared, site in self.sites.items():
            for segment, nbytes in zip(site.segments, site.segment_bytes, strict=False):
                by_format[skeleton.spec_of(declared, segment.module).format.name] += nbytes
        num_biases = sum(site.rows for site in self.sites.values() if site.modules[0].has_bias)
        num_floats = sum(
            len(span) * math.prod(vector.info.shape[1:])
            for vector, spans in self.vectors.items()
            for span in spans
        )
        by_format["dense"] += num_biases * target.compute_dtype.itemsize + num_floats * torch.float32.itemsize
        return dict(by_format)


class Division:
    def __init__(self, skeleton: Skeleton, target: Target, options: CoreOptions, max_len: int) -> None:
        self._skeleton, self._target, self._options, self._max_len = skeleton, target, options, max_len
        self._layout = options.parallelism
        self._layer_named = {block.name: layer for layer, block in enumerate(skeleton.blocks)}
        self._grains = find_grains(skeleton)
        check_layout(options, self._grains, skeleton)
        self.whole = {site: self._outline(site, {}, site.tied_to) for site in skeleton.sites}

    def choose_stages(self, capacities: Sequence[int]) -> list[range]:
        """The layers of each, given its room for them."""
        counts = self._options.pipeline_layers
        edges = self._check_edges(counts) if counts else self._balance_edges(capacities)
        return list(itertools.starmap(range, itertools.pairwise(edges)))

    def share_of(self, rank: Rank, stages: Sequence[range]) -> Share:
        skeleton, layers = self._skeleton, stages[rank.stage]
        by_stage = [[cache for cache in skeleton.caches if cache.layer in each] for each in stages]
        groups = group_caches(by_stage, self._options.block_size, self._max_len)
        caches = {index: cache for index, cache in enumerate(skeleton.caches) if cache.layer in layers}
        cuts = self._cut_all(list_rounds(caches, groups)) if self._layout.tensor > 1 else {}
        own = {dimension: pieces[rank.part] for dimension, pieces in cuts.items()}
        sites = self.whole
        if self._layout.ranks_per_replica > 1:
            here = {site.name: site for site in skeleton.sites if self._layer_of(site) in layers}
            # Away from the weight that it is tied to, a site needs a copy.
            sites = {
                site: self._outline(site, own, site.tied_to if site.tied_to in here else None)
                for site in here.values()
            }
        shapes = {
            index: CacheShape(_count_own(cache.heads, own), cache.head_size)
            for index, cache in caches.items()
        }
        vectors = [each for each in skeleton.vectors if self._find_layer(each.info.name) in (None, *layers)]
        states = {
            index: [tuple(_count_own(size, own) for size in shape) for shape in state.shapes]
            for index, state in enumerate(skeleton.states)
            if state.layer in layers
        }
        head = next(site for site in skeleton.sites if site.kind == "head")
        vocabulary = cuts.get(extents_of(head.rows[0])[0].dimension, [head.modules[0].whole.rows])
        return Share(
            layers,
            sites,
            {vector: _own_spans(vector.size, own) for vector in vectors},
            lay_out_pages(caches, shapes, groups),
            states,
            tuple(map(len, vocabulary)),
        )

    def _check_edges(self, counts: Sequence[int]) -> list[int]:
        edges, num_layers = [0, *itertools.accumulate(counts)], len(self._skeleton.blocks)
        if edges[-1] != num_layers:
            raise OptionError(
                f"pipeline_layers adds up to {edges[-1]}, but the model has {num_layers} layers. "
                "Correct it, or leave it unset."
            )
        if parted := self._skeleton.bound_layers.intersection(edges):
            start = max(each for each in self._skeleton.stage_starts if each < min(parted))
            raise OptionError(
                f"pipeline_layers begins a stage at layer {min(parted)}, which would part layers that share "
                f"a KV cache. Begin it at layer {start}, or leave pipeline_layers unset."
            )
        return edges

    def _balance_edges(self, capacities: Sequence[int]) -> list[int]:
        layer_bytes = [0] * len(self._skeleton.blocks)
        nbytes = {site.name: site.nbytes for site in self.whole.values()}
        for site in self._skeleton.sites:
            layer_bytes[self._layer_of(site)] += nbytes[site.tied_to or site.name]
        edges = [*self._skeleton.stage_starts, len(layer_bytes)]
        counts = divide_layers([sum(layer_bytes[a:b]) for a, b in itertools.pairwise(edges)], capacities)
        return [edges[index] for index in itertools.accumulate(counts, initial=0)]

    def _cut_all(self, cache_rounds: Mapping[int, int]) -> dict[Dimension, list[range]]:
        """Ranks take turns at the larger pieces of an uneven cut, so that their memory comes out even."""
        turns = {
            extent.dimension: site.num_earlier_blocks
            for site in self._skeleton.sites
            for extent in extents_of(site.columns)
        }
        # Layers that share a lane of the pool should have as many heads.
        for index, turn in cache_rounds.items():
            turns |= {extent.dimension: turn for extent in extents_of(self._skeleton.caches[index].heads)}
        cuts = {}
        for dimension, grain in self._grains.items():
            pieces = grain.cut(self._layout.tensor)
            turn = 0 if is_even(pieces) else turns.get(dimension, 0) % len(pieces)
            cuts[dimension] = pieces[turn:] + pieces[:turn]
        return cuts

    def _outline(
        self, site: DeclaredSite, own: Mapping[Dimension, range], tied_to: str | None
    ) -> SiteOutline:
        (columns,) = _own_spans(site.columns, own)
        segments: list[Segment] = []
        ends: dict[int | None, int] = {}
        for module, size in zip(site.modules, site.rows, strict=True):
            for rows in _own_spans(size, own):
                segments.append(Segment(module, Shard(rows, columns), ends.get(module.expert, 0)))
                ends[module.expert] = segments[-1].offset + len(rows)
        spec_of = self._skeleton.spec_of
        sizes = () if tied_to else (spec_of(site, s.module).nbytes(s.shard, self._target) for s in segments)
        return SiteOutline(site.kind, tuple(segments), tuple(sizes), site.experts_per_token, tied_to)

    def _layer_of(self, site: DeclaredSite) -> int:
        """A site outside the blocks goes with the first or the last."""
        if (layer := self._find_layer(site.name)) is not None:
            return layer
        is_early = site.kind == "embedding" or (site.kind != "head" and not site.num_earlier_blocks)
        return 0 if is_early else len(self._skeleton.blocks) - 1

    def _find_layer(self, name: str) -> int | None:
        while name and name not in self._layer_named:
            name = name.rpartition(".")[0]
        return self._layer_named.get(name)


def _count_own(size: Size, own: Mapping[Dimension, range]) -> int:
    return sum(map(len, _own_spans(size, own)))


def _own_spans(size: Size, own: Mapping[Dimension, range]) -> list[range]:
    if not own or isinstance(size, int):
        return [range(count_features(size))]
    spans, start = [], 0
    for extent in extents_of(size):
        span = extent.covering(own[extent.dimension])
        spans.append(range(start + span.start, start + span.stop))
        start += extent.size
    return spans
