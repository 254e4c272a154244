"""Lays the layers' caches out in one pool of equal pages.

The pool is a few *lanes*, each a pair of tensors for keys and values, and a page is the same row of every
lane. With 40 windowed layers and 8 full ones, there are 8 lanes, and a block takes 5 pages or 1.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from engine.scheduling.cache_group import CacheGroup


class CacheShape(NamedTuple):
    num_kv_heads: int
    head_size: int


class DeclaredCache(NamedTuple):
    shape: CacheShape
    window: int | None
    stale_after: int | None


class Place(NamedTuple):
    lane: int
    table: int
    """Counted through the groups, each of which has as many tables as pages in a block."""


@dataclass(frozen=True)
class Paging:
    groups: tuple[CacheGroup, ...]
    lanes: tuple[CacheShape, ...]
    places: tuple[Place, ...]
    """One for each declared cache."""

    @property
    def values_per_token(self) -> int:
        """Keys and values, in all groups."""
        per_page = sum(2 * lane.num_kv_heads * lane.head_size for lane in self.lanes)
        return per_page * sum(group.pages_per_block for group in self.groups)


def lay_out_pages(caches: Sequence[DeclaredCache], block_size: int, max_len: int) -> Paging:
    # A window that no sequence outgrows frees nothing.
    windows = [cache.window if cache.window and cache.window < max_len else None for cache in caches]
    layers_per_page = math.gcd(*Counter(windows).values())
    groups: list[CacheGroup] = []
    tables: list[list[int]] = []
    for window in dict.fromkeys(windows):
        members = [index for index, each in enumerate(windows) if each == window]
        pages_per_block = len(members) // layers_per_page
        groups.append(CacheGroup(len(members), window, block_size, pages_per_block))
        tables += [members[page::pages_per_block] for page in range(pages_per_block)]

    lanes: dict[tuple[CacheShape, int], int] = {}
    places: dict[int, Place] = {}
    for table, members in enumerate(tables):
        taken: Counter[CacheShape] = Counter()
        for index in members:
            taken[shape := caches[index].shape] += 1
            places[index] = Place(lanes.setdefault((shape, taken[shape]), len(lanes)), table)
    in_order = tuple(places[index] for index in range(len(caches)))
    return Paging(tuple(groups), tuple(shape for shape, _ in lanes), in_order)
