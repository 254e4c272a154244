"""How each pair of declared components gets along, by the rules that start-up applies."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from engine.plugin.capabilities import Component, find_conflicts

# An engine has exactly one of each of these.
_EXCLUSIVE_KINDS = ("device", "dtype", "model")
# The checkpoint decides whether these come together, so only a conflict between them is worth a cell.
_GIVEN_TOGETHER = ({"format"}, {"layer"}, {"layer", "model"})


@dataclass(frozen=True)
class Cell:
    first: Component
    second: Component
    verdict: Literal["works", "falls back", "refused"]
    reason: str = ""


def build_matrix(components: Sequence[Component]) -> list[Cell]:
    """A cell for each pair that a user can put together."""
    devices = [part for part in components if part.kind == "device"]
    cells = [
        _judge(first, second)
        for first, second in itertools.combinations(components, 2)
        if first.kind != second.kind or first.kind not in _EXCLUSIVE_KINDS
    ]
    return [cell for cell in cells if cell.verdict != "works" or _can_be_chosen(cell, devices)]


def _can_be_chosen(cell: Cell, devices: Sequence[Component]) -> bool:
    pair = cell.first, cell.second
    share_a_device = (all(_judge(part, device).verdict == "works" for part in pair) for device in devices)
    return {part.kind for part in pair} not in _GIVEN_TOGETHER and (not devices or any(share_a_device))


def _judge(first: Component, second: Component) -> Cell:
    # What any third component could provide is not held against the pair.
    conflicts = [conflict for conflict in find_conflicts([first, second]) if conflict.lacking]
    if not conflicts:
        return Cell(first, second, "works")
    if conflicts[0].optional_parties:
        return Cell(first, second, "falls back", f"{conflicts[0]}.")
    return Cell(first, second, "refused", conflicts[0].with_fix())
