"""These types for the toolkit's Numba kernels. Activations are never rounded."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.kernels import Routing, Tensors
from engine.kernels.cpu import (
    ROWS_AHEAD,
    Bytes,
    Constant,
    Floats,
    Stored,
    address,
    decoded_grouped_linear,
    decoded_linear,
    decoded_lookup,
    inlined,
    join,
    load,
    prefetch_range,
    reinterpret,
    store,
    to_floats,
)
from engine_gguf.grids.layout import BLOCK, SCHEMES, Field, Layout
from engine_gguf.grids.tables import grid_on, signs_on

_CPU = torch.device("cpu")
_RUN, _LANES, _HALF = 32, 8, 4  # LLVM unrolls a run, so that its shifts become constants
# Compiled code knows a scheme by its number.
_NUMBERS = {scheme: number for number, scheme in enumerate(SCHEMES.values())}
_SIZES = tuple((scheme.block_bytes, scheme.divisor) for scheme in _NUMBERS)
_FIELDS = tuple(scheme.fields for scheme in _NUMBERS)


def linear(x: Tensor, layout: Layout, tensors: Tensors, exact: bool) -> Tensor:
    return decoded_linear(x, _make_decoder(layout, tensors), (layout.rows, layout.columns), torch.float16)


def grouped_linear(
    x: Tensor, layout: Layout, tensors: Tensors, slots: Tensor | None, routing: Routing, exact: bool
) -> Tensor:
    shape = len(tensors["fields"]), layout.rows, layout.columns
    decoder = _make_decoder(layout, tensors, shape[0])
    return decoded_grouped_linear(x, decoder, shape, torch.float16, slots, routing)


def lookup(token_ids: Tensor, layout: Layout, tensors: Tensors, dtype: torch.dtype) -> Tensor:
    shape = layout.rows, layout.columns
    return decoded_lookup(token_ids, _make_decoder(layout, tensors), shape, torch.float16).to(dtype)


class GridDecoder(NamedTuple):
    fields: Bytes
    scales: Stored
    grid: Bytes
    signs: Floats
    rows: int
    blocks: int
    scheme: Constant

    def decode(self, out: Floats, slot: int, row: int, first: int, count: int) -> None:
        (block_bytes, divisor), (low, high, signs, factors, shifts) = (
            _SIZES[self.scheme],
            _FIELDS[self.scheme],
        )
        row_start = (slot * self.rows + row) * self.blocks
        for start in range(0, count, BLOCK):
            block = row_start + (first + start) // BLOCK
            fields, unit = self.fields + block * block_bytes, self.scales[block] / np.float32(divisor)
            prefetch_range(fields + ROWS_AHEAD * self.blocks * block_bytes, block_bytes)
            for run in range(0, BLOCK, _RUN):
                for column in range(run, run + _RUN, _LANES):
                    entry = _entry(self.grid, fields, low, high, column)
                    if low.columns == _LANES:
                        values = load(entry, _LANES)
                    else:
                        second = _entry(self.grid, fields, low, high, column + _HALF)
                        values = join(load(entry, _HALF), load(second, _HALF))
                    weights = to_floats(reinterpret(values, np.int8))
                    if signs.width:
                        weights *= load(self.signs + _read(fields, signs, column) * _LANES, _LANES)
                    if shifts.width:
                        weights += np.float32(1 - 2 * _read(fields, shifts, column)) / np.float32(8)
                    scale = unit * np.float32(1 + 2 * _read(fields, factors, column))
                    store(out + start + column, weights * scale)


@inlined
def _read(block: Bytes, field: Field, column: int) -> int:
    """The item that a column belongs to."""
    item = column // field.columns
    bit = field.first_bit + item * field.stride + item // 4 * field.gap
    found = np.int64(block[bit >> 3])
    if field.width % 2 and field.width > 1:
        found |= np.int64(block[bit + field.width - 1 >> 3]) << 8
    return int(found >> (bit & 7) & (1 << field.width) - 1)


@inlined
def _entry(grid: Bytes, block: Bytes, low: Field, high: Field, column: int) -> Bytes:
    return grid + (_read(block, low, column) | _read(block, high, column) << 8) * low.columns


def _make_decoder(layout: Layout, tensors: Tensors, *stack: int) -> GridDecoder:
    scheme, blocks = layout.scheme, (*stack, layout.rows, layout.columns // BLOCK)
    return GridDecoder(
        fields=address(tensors["fields"], torch.uint8, (*blocks, scheme.block_bytes)),
        scales=address(tensors["scales"], torch.float16, blocks),
        grid=grid_on(_CPU, scheme.grid).data_ptr(),
        signs=signs_on(_CPU, scheme.signs.width).data_ptr(),
        rows=layout.rows,
        blocks=blocks[-1],
        scheme=_NUMBERS[scheme],
    )
