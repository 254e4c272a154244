"""Checks the tensors, and makes a decoder for them."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from engine.kernels import Tensors
from engine.kernels.cpu import address
from engine_gguf.cpu_products import STORED
from engine_gguf.grids.cpu.decoders import ExactDecoder
from engine_gguf.grids.cpu.pickers import make_pickers, span_of
from engine_gguf.grids.layout import BLOCK, Layout, Scheme
from engine_gguf.grids.tables import grid_on

_SHIFTS_IN_ONE = 8
_NARROW_BITS = 5
# Never freed or replaced, as a cache's entry may be: decoders and recordings hold only their addresses.
_TABLES: dict[Scheme, tuple[Tensor, Tensor]] = {}


def make_decoder(layout: Layout, tensors: Tensors, *stack: int) -> ExactDecoder:
    if layout.columns % BLOCK:
        raise ValueError(f"{layout.columns} columns are not whole blocks")
    scheme, blocks = layout.scheme, (*stack, layout.rows, layout.columns // BLOCK)
    fields = address(tensors["fields"], torch.uint8, (*blocks, scheme.block_bytes))
    scales = address(tensors["scales"], STORED, blocks)
    return ExactDecoder(fields, scales, layout.rows, layout.columns, **_describe(scheme))


@cache
def _describe(scheme: Scheme) -> dict[str, Any]:
    """A decoder's other fields."""
    pickers, entries = _TABLES.setdefault(scheme, (make_pickers(scheme), _make_entries(scheme)))
    peak = int(entries.abs().max())
    # Narrow codes multiply faster, if they are unsigned.
    bits, zero = (_NARROW_BITS, peak) if 2 * peak < 1 << _NARROW_BITS else (8, 0)
    return {
        "block_bytes": scheme.block_bytes,
        "pickers": pickers.data_ptr(),
        "entries": entries.data_ptr(),
        "entry_columns": scheme.low_indices.columns,
        "has_signs": int(scheme.signs.width > 0),
        "parity_signs": int.from_bytes(b"\x80" * 8, signed=True) if scheme.signs.width == 7 else 0,
        "gain": 1 / scheme.divisor / (_SHIFTS_IN_ONE if scheme.shifts.width else 1),
        "bits": bits,
        "zero": zero,
        "span": span_of(scheme),
    }


def _make_entries(scheme: Scheme) -> Tensor:
    """A shift becomes the highest bit of an index."""
    grid = grid_on(torch.device("cpu"), scheme.grid)
    return torch.cat([_SHIFTS_IN_ONE * grid + 1, _SHIFTS_IN_ONE * grid - 1]) if scheme.shifts.width else grid
