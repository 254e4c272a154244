"""The cache in plain Python, which waits for the device.

Both are registered with torch, so that a CPU's recording repeats them, and not what they did the first time.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from engine_offload.kernels import Directory, Listing


def admit(experts: Tensor, listing: Listing, directory: Directory) -> None:
    torch.ops.engine_offload.admit(experts, *listing, *directory)


def copy_rows(destinations: Sequence[Tensor], sources: Sequence[Tensor], misses: Tensor) -> None:
    torch.ops.engine_offload.copy_rows(destinations, sources, misses)


def _admit(experts: Tensor, rows: Tensor, slots: Tensor, first_key: int, *directory: Tensor) -> None:
    owners, last_uses, misses, totals = directory
    needed = experts[experts >= 0].unique()
    needed = needed[rows[needed] >= 0]
    is_hit = owners[slots[needed]] == first_key + rows[needed]
    hit, missed, now = needed[is_hit], needed[~is_hit], last_uses.max() + 1
    last_uses[slots[hit]] = now
    victims = last_uses.argsort(stable=True)[: len(missed)].int()
    slots[missed], owners[victims], last_uses[victims] = victims, first_key + rows[missed], now
    misses[0, 0], misses[1 : 1 + len(missed)] = len(missed), torch.stack([rows[missed], victims], 1)
    totals += totals.new_tensor([len(hit), len(missed)])


def _copy_rows(destinations: Sequence[Tensor], sources: Sequence[Tensor], misses: Tensor) -> None:
    (count, _), *listed = misses.tolist()
    for row, slot in listed[:count]:
        for destination, source in zip(destinations, sources, strict=True):
            destination[slot].copy_(source[row], non_blocking=True)


_library = torch.library.Library("engine_offload", "DEF")
_library.define(
    "admit(Tensor experts, Tensor rows, Tensor(a!) slots, int first_key, "
    "Tensor(b!) owners, Tensor(c!) last_uses, Tensor(d!) misses, Tensor(e!) totals) -> ()"
)
_library.define("copy_rows(Tensor(a!)[] destinations, Tensor[] sources, Tensor misses) -> ()")
_library.impl("admit", _admit, "CompositeExplicitAutograd")
_library.impl("copy_rows", _copy_rows, "CompositeExplicitAutograd")
