"""Lays the layers' caches out in one pool of equal pages.

The pool is a few *lanes*, each a pair of tensors for keys and values, and a page is the same row of every
lane. With 40 windowed layers and 8 full ones, there are 8 lanes, and a block takes 5 pages or 1.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from engine.plugin import Extent
from engine.scheduling.cache_group import CacheGroup


class CacheShape(NamedTuple):
    num_kv_heads: int
    head_size: int


class DeclaredCache(NamedTuple):
    layer: int
    heads: int | Extent
    head_size: int
    window: int | None
    stale_after: int | None


class Place(NamedTuple):
    lane: int
    table: int
    """Counted through the groups, each of which has as many tables as pages in a block."""


@dataclass(frozen=True)
class Paging:
    """Of one rank."""

    groups: tuple[CacheGroup, ...]
    lanes: tuple[CacheShape, ...]
    places: Mapping[int, Place]
    """By the number of the cache."""

    @property
    def values_per_token(self) -> int:
        """Keys and values, in all groups."""
        per_page = sum(2 * lane.num_kv_heads * lane.head_size for lane in self.lanes)
        return per_page * sum(group.pages_per_block for group in self.groups)


def group_caches(
    stages: Sequence[Iterable[DeclaredCache]], block_size: int, max_len: int
) -> tuple[CacheGroup, ...]:
    """All stages get the same page tables, whose number for each group is chosen to waste the least."""
    # A window that no sequence outgrows frees nothing.
    counts = [
        Counter(cache.window if cache.window and cache.window < max_len else None for cache in caches)
        for caches in stages
    ]
    totals: Counter[int | None] = sum(counts, Counter())
    most = {window: max(own[window] for own in counts) for window in totals}

    def worst_padding(pages: Mapping[int | None, int]) -> float:
        lanes = [max(-(-count // pages[window]) for window, count in own.items()) for own in counts]
        return max(
            num_lanes * sum(pages.values()) / own.total()
            for num_lanes, own in zip(lanes, counts, strict=True)
        )

    fewest_first = range(max(most.values()), 0, -1)
    choices = ({window: -(-count // lanes) for window, count in most.items()} for lanes in fewest_first)
    pages = min(choices, key=worst_padding)
    return tuple(CacheGroup(totals[window], window, block_size, pages[window]) for window in totals)


def list_rounds(caches: Mapping[int, DeclaredCache], groups: Sequence[CacheGroup]) -> dict[int, int]:
    """For each cache, how many before it have the same table. Those of one round can share a lane."""
    return {index: number for index, _, number in _deal(caches, groups)}


def lay_out_pages(
    caches: Mapping[int, DeclaredCache], shapes: Mapping[int, CacheShape], groups: tuple[CacheGroup, ...]
) -> Paging:
    lanes: dict[tuple[CacheShape, int], int] = {}
    places: dict[int, Place] = {}
    taken: Counter[tuple[int, CacheShape]] = Counter()
    for index, table, _ in _deal(caches, groups):
        taken[table, shapes[index]] += 1
        places[index] = Place(
            lanes.setdefault((shapes[index], taken[table, shapes[index]]), len(lanes)), table
        )
    return Paging(groups, tuple(shape for shape, _ in lanes), places)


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
