"""How a model says where tensor parallelism may cut it. The planner does the cutting."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias


@dataclass(frozen=True)
class Dimension:
    """Units that can be computed apart, such as heads. It is cut once, for all the weights that use it."""

    name: str
    size: int
    group: int = 1
    """Neighbouring units that have something in common, as heads have a KV head."""

    def each(self, width: int = 1) -> Extent:
        """So many features for each unit."""
        return Extent(self, width, 1)

    def each_group(self, width: int = 1) -> Extent:
        """So many for each group. Ranks that divide a group among them all hold these."""
        return Extent(self, width, self.group)


@dataclass(frozen=True)
class Extent:
    """Rows or columns of a matrix that go with a dimension: `width` of them for every `units`."""

    dimension: Dimension
    width: int
    units: int

    @property
    def size(self) -> int:
        return self.dimension.size // self.units * self.width

    def covering(self, units: range) -> range:
        return range(units.start // self.units * self.width, -(-units.stop // self.units) * self.width)


Size: TypeAlias = int | Extent | tuple[Extent, ...]
"""A plain number is never cut. A tuple is of parts that are stored one after the other."""


def extents_of(size: Size) -> tuple[Extent, ...]:
    return () if isinstance(size, int) else (size,) if isinstance(size, Extent) else size


def count_features(size: Size) -> int:
    return size if isinstance(size, int) else sum(extent.size for extent in extents_of(size))
