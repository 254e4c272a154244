"""Gives each rank its share of a model: some of the layers, and a part of each."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from engine.errors import OptionError, UnsupportedError
from engine.loading.cuts import Grain, is_even
from engine.loading.paging import CacheShape, DeclaredCache, Paging, group_caches, lay_out_pages, list_rounds
from engine.loading.skeleton import DeclaredSite, DeclaredVector, Skeleton
from engine.loading.stages import divide_layers
from engine.plugin import (
    CoreOptions,
    Dimension,
    Module,
    Parallelism,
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
    vectors: Sequence[DeclaredVector]
    paging: Paging
    vocabulary_widths: tuple[int, ...]
    """Of every rank of the stage."""

    def count_bytes(self, skeleton: Skeleton, target: Target) -> dict[str, int]:
        """By format."""
        by_format: dict[str, int] = {}
        for declared, site in self.sites.items():
            for segment, nbytes in zip(site.segments, site.segment_bytes, strict=False):
                name = skeleton.spec_of(declared, segment.module).format.name
                by_format[name] = by_format.get(name, 0) + nbytes
        num_biases = sum(site.rows for site in self.sites.values() if site.modules[0].has_bias)
        vector_bytes = sum(vector.info.shape[0] for vector in self.vectors) * torch.float32.itemsize
        small_bytes = num_biases * target.compute_dtype.itemsize + vector_bytes
        return by_format | {"dense": by_format.get("dense", 0) + small_bytes}


class Division:
    """Refuses a layout that the model does not allow. `capacities` are the memory of each stage's devices."""

    def __init__(
        self,
        skeleton: Skeleton,
        target: Target,
        options: CoreOptions,
        capacities: Sequence[int],
        max_len: int,
    ) -> None:
        self._skeleton, self._target, self._layout = skeleton, target, options.parallelism
        self._layer_named = {block.name: layer for layer, block in enumerate(skeleton.blocks)}
        self._grains = _find_grains(skeleton)
        _check_layout(self._layout, self._grains, len(skeleton.blocks))
        self.whole = {site: self._outline(site, {}, site.tied_to) for site in skeleton.sites}
        edges = itertools.accumulate(self._count_layers(options, capacities), initial=0)
        self._stages = list(itertools.starmap(range, itertools.pairwise(edges)))
        self._caches = [
            {index: cache for index, cache in enumerate(skeleton.caches) if cache.layer in layers}
            for layers in self._stages
        ]
        self.groups = group_caches([own.values() for own in self._caches], options.block_size, max_len)

    def share_of(self, rank: Rank) -> Share:
        skeleton, layers, caches = self._skeleton, self._stages[rank.stage], self._caches[rank.stage]
        cuts = self._cut_all(caches) if self._layout.tensor > 1 else {}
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
            index: CacheShape(sum(map(len, _own_spans(cache.heads, own))), cache.head_size)
            for index, cache in caches.items()
        }
        head = next(site for site in skeleton.sites if site.kind == "head")
        vocabulary = cuts.get(extents_of(head.rows[0])[0].dimension, [head.modules[0].whole.rows])
        return Share(
            layers,
            sites,
            [each for each in skeleton.vectors if self._find_layer(each.info.name) in (None, *layers)],
            lay_out_pages(caches, shapes, self.groups),
            tuple(map(len, vocabulary)),
        )

    def _count_layers(self, options: CoreOptions, capacities: Sequence[int]) -> Sequence[int]:
        num_layers = len(self._skeleton.blocks)
        if counts := options.pipeline_layers:
            if sum(counts) != num_layers:
                raise OptionError(
                    f"pipeline_layers adds up to {sum(counts)}, but the model has {num_layers} layers. "
                    "Correct it, or leave it unset."
                )
            return counts
        layer_bytes = [0] * num_layers
        nbytes = {site.name: site.nbytes for site in self.whole.values()}
        for site in self._skeleton.sites:
            layer_bytes[self._layer_of(site)] += nbytes[site.tied_to or site.name]
        return divide_layers(layer_bytes, capacities)

    def _cut_all(self, caches: Mapping[int, DeclaredCache]) -> dict[Dimension, list[range]]:
        """Ranks take turns at the larger pieces of an uneven cut, so that their memory comes out even."""
        turns = {
            extent.dimension: site.num_earlier_blocks
            for site in self._skeleton.sites
            for extent in extents_of(site.columns)
        }
        # Layers that share a lane of the pool should have as many heads.
        for index, turn in list_rounds(caches, self.groups).items():
            turns |= {extent.dimension: turn for extent in extents_of(caches[index].heads)}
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


def _own_spans(size: Size, own: Mapping[Dimension, range]) -> list[range]:
    if not own or isinstance(size, int):
        return [range(count_features(size))]
    spans, start = [], 0
    for extent in extents_of(size):
        span = extent.covering(own[extent.dimension])
        spans.append(range(start + span.start, start + span.stop))
        start += extent.size
    return spans


def _find_grains(skeleton: Skeleton) -> dict[Dimension, Grain]:
    grains: dict[Dimension, Grain] = {}
    for site in skeleton.sites:
        for module, rows in zip(site.modules, site.rows, strict=True):
            spec = skeleton.spec_of(site, module)
            for size, granularity in zip((rows, site.columns), spec.granularity, strict=True):
                start, reason = 0, _explain_grain(spec.format.name, module, granularity)
                for extent in extents_of(size):
                    grain = grains.setdefault(extent.dimension, Grain(extent.dimension))
                    grain.respect(extent, start, granularity, reason)
                    start += extent.size
    return grains


def _explain_grain(format_name: str, module: Module, granularity: int) -> str:
    return f"{format_name} keeps {module.name.rpartition('.')[2]} in runs of {granularity}"


def _check_layout(layout: Parallelism, grains: Mapping[Dimension, Grain], num_layers: int) -> None:
    coarsest = min(grains.values(), key=lambda grain: grain.most_pieces)
    problems, most = [], coarsest.most_pieces
    if layout.tensor > most:
        dimension, because = coarsest.dimension, f", and {coarsest.reason}" if coarsest.reason else ""
        groups = f" in groups of {dimension.group}" if dimension.group > 1 else ""
        problems.append(
            f"tensor_parallel_size={layout.tensor} is too many: {dimension.name} is {dimension.size} "
            f"wide{groups}{because}. {_name_sizes(most)}"
        )
    if layout.pipeline > num_layers:
        problems.append(
            f"pipeline_parallel_size={layout.pipeline} is too many: the model has {num_layers} layers. "
            f"{_name_sizes(num_layers)}"
        )
    if problems:
        others = [
            each.as_flags()
            for each in _regroup(layout)
            if each.tensor <= most and each.pipeline <= num_layers
        ]
        advice = [f"For {layout.num_ranks} ranks, use `{others[0]}`."]
        raise UnsupportedError(" ".join(problems + advice))


def _name_sizes(most: int) -> str:
    return "Only 1 works." if most == 1 else f"Sizes from 1 to {most} work."


def _regroup(layout: Parallelism) -> Iterator[Parallelism]:
    """As many ranks: first those with the fewest copies of the model, then with the fewest stages."""
    size = layout.ranks_per_replica
    divisors = [count for count in range(1, size + 1) if size % count == 0]
    for copies, stages in itertools.product(divisors, divisors):
        if size % (copies * stages) == 0:
            yield Parallelism(size // copies // stages, stages, layout.data * copies)
