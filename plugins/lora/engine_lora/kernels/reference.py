"""The products in plain torch: what the tests compare with, and what runs with the torch kernels."""

import itertools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from engine_lora.kernels.operands import BIAS, DOWN, GAIN, RANK, UP, Bank, Rows


def tile_rows(num_rows: int) -> int:
    return 1


def adapt(base: Callable[[], Tensor], x: Tensor, bank: Bank, rows: Rows) -> Tensor:
    out = base()
    parts = out.split(list(bank.widths), 1)
    for own, segment, values, entry in _groups(bank, rows):
        width, rank, chosen = bank.widths[segment], entry[RANK], x[own // (rows.num_rows // len(x))]
        down = values[entry[DOWN] :][: rank * bank.inputs].view(rank, bank.inputs).float()
        up = values[entry[UP] :][: rank * width].view(rank, width).float()
        result = parts[segment][own] + (chosen.float() @ down.T if x.dim() == 2 else down.T[chosen]) @ up
        if entry[BIAS] >= 0:
            result += values[entry[BIAS] :][:width]
        if entry[GAIN] >= 0:
            result += result * values[entry[GAIN] :][:width]
        parts[segment][own] = result.to(out.dtype)
    return out


def _groups(bank: Bank, rows: Rows) -> Iterator[tuple[Tensor, int, Tensor, list[int]]]:
    """For each module in use: its rows, its segment, its slot's values and its entry."""
    slots, segments = rows.slots, range(len(bank.widths))
    experts = torch.zeros_like(slots) if rows.routing is None else rows.routing.experts.flatten()
    slots = slots.repeat_interleave(len(experts) // len(slots))
    in_use = sorted(set(zip(slots.tolist(), experts.tolist(), strict=True)))
    for (slot, expert), segment in itertools.product(in_use, segments):
        entry = bank.table[slot, bank.first_entry + expert * len(segments) + segment].tolist()
        if min(slot, expert) >= 0 and entry[RANK]:
            yield ((slots == slot) & (experts == expert)).nonzero()[:, 0], segment, bank.values[slot], entry
