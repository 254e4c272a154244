"""Finds where a model's formats let it be cut, and refuses a layout that asks for more."""

import itertools
from collections.abc import Iterator, Mapping

from engine.errors import UnsupportedError
from engine.loading.cuts import Grain
from engine.loading.skeleton import Skeleton
from engine.plugin import CoreOptions, Dimension, Module, Parallelism
from engine.plugin.dimensions import extents_of


def find_grains(skeleton: Skeleton) -> dict[Dimension, Grain]:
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


def check_layout(options: CoreOptions, grains: Mapping[Dimension, Grain], skeleton: Skeleton) -> None:
    layout, most_stages = options.parallelism, len(skeleton.stage_starts)
    coarsest = min(grains.values(), key=lambda grain: grain.most_pieces)
    problems, most = [], coarsest.most_pieces
    if layout.tensor > most:
        dimension, because = coarsest.dimension, f", and {coarsest.reason}" if coarsest.reason else ""
        groups = f" in groups of {dimension.group}" if dimension.group > 1 else ""
        problems.append(
            f"tensor_parallel_size={layout.tensor} is too many: {dimension.name} is {dimension.size} "
            f"wide{groups}{because}. {_name_sizes(most)}"
        )
    if layout.pipeline > most_stages:
        bound = ", and those that share a KV cache stay together" if skeleton.bound_layers else ""
        problems.append(
            f"pipeline_parallel_size={layout.pipeline} is too many: the model has {len(skeleton.blocks)} "
            f"layers{bound}. {_name_sizes(most_stages)}"
        )
    if problems:
        other = next(
            each for each in _regroup(layout) if each.tensor <= most and each.pipeline <= most_stages
        )
        without = (
            " without pipeline_layers"
            if options.pipeline_layers and other.pipeline != layout.pipeline
            else ""
        )
        raise UnsupportedError(
            " ".join([*problems, f"For {layout.num_ranks} ranks, use `{other.as_flags()}`{without}."])
        )


def _name_sizes(most: int) -> str:
    return "Only 1 works." if most == 1 else f"Sizes from 1 to {most} work."


def _regroup(layout: Parallelism) -> Iterator[Parallelism]:
    """As many ranks: first those with the fewest copies of the model, then with the fewest stages."""
    size = layout.ranks_per_replica
    divisors = [count for count in range(1, size + 1) if size % count == 0]
    for copies, stages in itertools.product(divisors, divisors):
        if size % (copies * stages) == 0:
            yield Parallelism(size // copies // stages, stages, layout.data * copies)
