"""How each pair of declared components gets along, by the rules that start-up applies."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from engine.plugin.capabilities import Component, find_conflicts

# An engine has exactly one of each of these.
_EXCLUSIVE_KINDS = ("device", "dtype", "model")


@dataclass(frozen=True)
class Cell:
    first: Component
    second: Component
    verdict: Literal["works", "falls back", "refused"]
    reason: str = ""


def build_matrix(components: Iterable[Component]) -> list[Cell]:
    return [
        _judge(first, second)
        for first, second in itertools.combinations(components, 2)
        if first.kind != second.kind or first.kind not in _EXCLUSIVE_KINDS
    ]


def _judge(first: Component, second: Component) -> Cell:
    # What any third component could provide is not held against the pair.
    conflicts = [conflict for conflict in find_conflicts([first, second]) if conflict.lacking]
    if not conflicts:
        return Cell(first, second, "works")
    if conflicts[0].optional_parties:
        return Cell(first, second, "falls back", f"{conflicts[0]}.")
    return Cell(first, second, "refused", conflicts[0].with_fix())
