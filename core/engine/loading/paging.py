"""Lays the layers' caches out in one pool of equal pages.

The pool is a few *lanes*, each a pair of tensors for keys and values, and a page is the same row of every
lane. With 40 windowed layers and 8 full ones, there are 8 lanes, and a block takes 5 pages or 1. Layers with
fewer values than others lie side by side in a lane.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from engine.plugin import Extent
from engine.plugin.dimensions import count_features
from engine.scheduling.cache_group import CacheGroup


class CacheShape(NamedTuple):
    num_kv_heads: int
    head_size: int

    @property
    def width(self) -> int:
        return self.num_kv_heads * self.head_size


class DeclaredCache(NamedTuple):
    layer: int
    heads: int | Extent
    head_size: int
    window: int | None
    stale_after: int | None

    @property
    def whole_shape(self) -> CacheShape:
        return CacheShape(count_features(self.heads), self.head_size)


class Place(NamedTuple):
    lane: int
    table: int
    """Counted through the groups, each of which has as many tables as pages in a block."""
    offset: int
    """Within the lane's width."""
    shape: CacheShape


@dataclass(frozen=True)
class Paging:
    """Of one rank."""

    groups: tuple[CacheGroup, ...]
    lanes: tuple[int, ...]
    """Their widths, in keys for each token."""
    places: Mapping[int, Place]
    """By the number of the cache."""

    @property
    def values_per_token(self) -> int:
        """Keys and values, in all groups."""
        return 2 * sum(self.lanes) * sum(group.pages_per_block for group in self.groups)


def group_caches(
    stages: Sequence[Iterable[DeclaredCache]], block_size: int, max_len: int
) -> tuple[CacheGroup, ...]:
    """All stages get the same page tables, whose number for each group is chosen to waste the least."""
    filled = [caches for each in stages if (caches := dict(enumerate(each)))]
    counts: Counter[int | None] = Counter()
    most: Counter[int | None] = Counter()
    for caches in filled:
        widths: Counter[int | None] = Counter()
        for cache in caches.values():
            # A window that no sequence outgrows frees nothing.
            window = cache.window if cache.window and cache.window < max_len else None
            counts[window] += 1
            widths[window] += cache.whole_shape.width
        most |= widths
    widest = max(cache.whole_shape.width for caches in filled for cache in caches.values())

    def group_for(num_lanes: int) -> tuple[CacheGroup, ...]:
        pages = {window: -(-width // (num_lanes * widest)) for window, width in most.items()}
        return tuple(CacheGroup(counts[window], window, block_size, pages[window]) for window in counts)

    def padding(caches: Mapping[int, DeclaredCache], groups: tuple[CacheGroup, ...]) -> float:
        shapes = {index: cache.whole_shape for index, cache in caches.items()}
        return lay_out_pages(caches, shapes, groups).values_per_token / sum(s.width for s in shapes.values())

    fewest_first = dict.fromkeys(map(group_for, range(max(counts.values()), 0, -1)))
    return min(fewest_first, key=lambda groups: max(padding(caches, groups) for caches in filled))


def list_rounds(caches: Mapping[int, DeclaredCache], groups: Sequence[CacheGroup]) -> dict[int, int]:
    """For each cache, how many before it have the same table. Those of one round can share a lane."""
    return {index: number for index, _, number in _deal(caches, groups)}


def lay_out_pages(
    caches: Mapping[int, DeclaredCache], shapes: Mapping[int, CacheShape], groups: tuple[CacheGroup, ...]
) -> Paging:
    lanes: list[int] = []
    places: dict[int, Place] = {}
    taken: Counter[tuple[int, int]] = Counter()
    for index, table, _ in sorted(_deal(caches, groups), key=lambda dealt: -shapes[dealt[0]].width):
        width = shapes[index].width
        lane = next((i for i, room in enumerate(lanes) if taken[table, i] + width <= room), len(lanes))
        if lane == len(lanes):
            lanes.append(width)
        places[index] = Place(lane, table, taken[table, lane], shapes[index])
        taken[table, lane] += width
    return Paging(groups, tuple(lanes), places)


def _deal(
    caches: Mapping[int, DeclaredCache], groups: Sequence[CacheGroup]
) -> Iterator[tuple[int, int, int]]:
    """Each cache's number, table and round. A group's caches take its tables in turn."""
    windows, first_table = [group.window for group in groups], 0
    for group in groups:
        members = [
            index
            for index, cache in caches.items()
            if (cache.window if cache.window in windows else None) == group.window
        ]
        for count, index in enumerate(members):
            yield index, first_table + count % group.pages_per_block, count // group.pages_per_block
        first_table += group.pages_per_block
