"""The products in plain torch: what the tests compare with, and what runs with the torch kernels."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from engine_lora.kernels.operands import BIAS, DOWN, GAIN, RANK, UP, Bank, Rows


def tile_rows(num_rows: int) -> int:
    return 1


def shrink(x: Tensor, bank: Bank, rows: Rows) -> Tensor:
    shrunk = x.new_zeros((rows.num_rows, len(bank.widths), bank.max_rank), dtype=torch.float32)
    for own, segment, values, entry in _groups(bank, rows):
        down = values[entry[DOWN] :][: entry[RANK] * bank.inputs].view(-1, bank.inputs)
        chosen = x[own // (rows.num_rows // len(x))]
        product = chosen.float() @ down.float().T if x.dim() == 2 else down.T[chosen].float()
        shrunk[own, segment, : entry[RANK]] = product
    return shrunk


def expand(out: Tensor, shrunk: Tensor, bank: Bank, rows: Rows) -> None:
    parts = out.split(list(bank.widths), 1)
    for own, segment, values, entry in _groups(bank, rows):
        width, rank = bank.widths[segment], entry[RANK]
        up = values[entry[UP] :][: rank * width].view(rank, width)
        result = parts[segment][own] + shrunk[own, segment, :rank] @ up.float()
        if entry[BIAS] >= 0:
            result += values[entry[BIAS] :][:width]
        if entry[GAIN] >= 0:
            result += result * values[entry[GAIN] :][:width]
        parts[segment][own] = result.to(out.dtype)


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
