"""How many of the experts that a site misses are left to the CPU, while the rest are fetched."""

import itertools
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

_AGES = 1e9


class ExpertCosts(NamedTuple):
    """Of a site, in seconds. By default the CPU has no part in it."""

    fetch: float
    handover: float = 0
    """Which a graph pays even where nothing is missed."""
    on_cpu: float = _AGES
    can_hit: bool = False
    """Such a cache always gets a miss, or it would never learn which experts are wanted."""


def predict(run: Sequence[ExpertCosts], num_misses: int, quotas: Sequence[Any]) -> Any:
    """The link fetches for one site after another, but the CPU needs each site's output for the next.

    A quota may be an array of candidates.
    """
    fetched = done = 0.0
    for costs, quota in zip(run, quotas, strict=True):
        fetched = fetched + (num_misses - quota) * costs.fetch
        done = np.maximum(done + costs.handover + quota * costs.on_cpu, fetched)
    return done


def fixed_quotas(share: float, most_misses: int) -> list[int]:
    return [round(share * num_misses) for num_misses in range(most_misses + 1)]


def fastest_quotas(run: Sequence[ExpertCosts], num_misses: int) -> tuple[int, ...]:
    """For each site."""
    seconds = predict(
        run, num_misses, np.ix_(*(range(max(num_misses - each.can_hit, 0) + 1) for each in run))
    )
    return tuple(map(int, np.unravel_index(seconds.argmin(), seconds.shape)))


@lru_cache
def fastest_tables(
    run: tuple[ExpertCosts, ...], usual_misses: int, most_misses: int
) -> tuple[float, list[tuple[int, ...]]]:
    """The usual time, and each site's quotas by its misses. One may do best with no hand-over at all."""
    variants = itertools.product(*((ExpertCosts(each.fetch), each) for each in run))
    seconds, best = min(
        (predict(each, usual_misses, fastest_quotas(each, usual_misses)), each) for each in variants
    )
    return seconds, list(zip(*(fastest_quotas(best, count) for count in range(most_misses + 1)), strict=True))
