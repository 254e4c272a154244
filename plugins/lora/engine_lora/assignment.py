"""Tells the kernels which rows belong to which slot, in a buffer of fixed address."""

import numpy as np
import torch

from engine.kernels.layout import Ints
from engine_lora.kernels.operands import MOST_TILE_ROWS, Rows


class Assignment:
    def __init__(self, max_rows: int, num_slots: int, device: torch.device) -> None:
        self._num_slots = num_slots
        self._buffer = torch.empty(self.size(max_rows, num_slots), dtype=torch.int32, device=device)

    @staticmethod
    def size(max_rows: int, num_slots: int) -> int:
        """For a slot by row, a slot by tile, and the tiles, of which each slot may leave one nearly empty."""
        return 3 * max_rows + MOST_TILE_ROWS * num_slots

    def fill(self, slots: Ints, tile_rows: int) -> Rows:
        """The shapes depend only on the number of rows, so a graph serves any mix of adapters."""
        num_rows = len(slots)
        num_tiles = (num_rows + min(self._num_slots, num_rows) * (tile_rows - 1)) // tile_rows
        sizes = [num_rows, num_tiles, num_tiles * tile_rows]
        host = torch.empty(sum(sizes), dtype=torch.int32, device="cpu", pin_memory=self._buffer.is_cuda)
        row_slots, tile_slots, tiles = np.split(host.numpy(), [num_rows, num_rows + num_tiles])
        row_slots[:], tile_slots[:], tiles[:] = slots, -1, -1

        counts = np.bincount(slots + 1, minlength=self._num_slots + 1)
        rows, counts = slots.argsort(kind="stable")[counts[0] :], counts[1:]
        padding = -counts % tile_rows
        places = np.arange(len(rows)) + (padding.cumsum() - padding).repeat(counts)
        tiles[places], tile_slots[places // tile_rows] = rows, slots[rows]

        on_device = self._buffer[: len(host)].copy_(host, non_blocking=True).split(sizes)
        return Rows(on_device[0], on_device[1], on_device[2].view(num_tiles, tile_rows))
