"""Cuts a dimension among ranks: as evenly as the formats of the weights that use it allow."""

import itertools
import math
from dataclasses import dataclass

from engine.plugin import Dimension, Extent

# Kernels are fastest on round widths, which are worth this much unevenness.
_ROUND_STEPS = (256, 128, 64, 32, 16, 8)
_NEARLY_EVEN = 1.02


@dataclass
class Grain:
    """Where a dimension may be cut. A piece is of whole groups, or lies within one."""

    dimension: Dimension
    step: int = 1
    """In units."""
    reason: str = ""
    """For the step."""

    def respect(self, extent: Extent, start: int, granularity: int, reason: str) -> None:
        """The extent begins at `start` of a matrix that may be cut at multiples of `granularity`."""
        count = granularity // math.gcd(granularity, extent.width)
        step = self.dimension.size if start % granularity else count * extent.units if count > 1 else 1
        if self.step % step:
            self.step, self.reason = math.lcm(self.step, step), reason

    @property
    def most_pieces(self) -> int:
        size, group = self.dimension.size, self.dimension.group
        return -(-size // (math.lcm(self.step, group) if group % self.step else self.step))

    def cut(self, count: int) -> list[range]:
        """In order. There can be up to `most_pieces`."""
        whole, group = range(self.dimension.size), self.dimension.group
        if count > (num_groups := len(whole) // group):
            groups, ranks = _cut_evenly(whole, group, num_groups), _cut_evenly(range(count), 1, num_groups)
            parts = (_cut_evenly(each, self.step, len(own)) for each, own in zip(groups, ranks, strict=True))
            return list(itertools.chain(*parts))
        step = math.lcm(self.step, group)
        rounder = (_cut_evenly(whole, math.lcm(step, each), count) for each in _ROUND_STEPS)
        return next(filter(is_even, rounder), _cut_evenly(whole, step, count))


def is_even(pieces: list[range]) -> bool:
    return all(pieces) and max(map(len, pieces)) * len(pieces) <= _NEARLY_EVEN * sum(map(len, pieces))


def _cut_evenly(span: range, step: int, count: int) -> list[range]:
    num_steps = -(-len(span) // step)
    edges = [num_steps * index // count * step for index in range(count + 1)]
    return [span[start:stop] for start, stop in itertools.pairwise(edges)]
