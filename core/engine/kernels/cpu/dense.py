"""Row-major float32, bfloat16 or float16 weights."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from engine.kernels.cpu.codegen import inlined
from engine.kernels.cpu.grouped_matmul import decoded_grouped_linear
from engine.kernels.cpu.matmul import decoded_linear
from engine.kernels.cpu.panels import Panel, chunk_columns, multiply_prefetching
from engine.kernels.cpu.pointers import Floats, Stored
from engine.kernels.cpu.products import TILE_COLUMNS, TILE_ROWS, Matrix, corner, multiply_transposed
from engine.kernels.cpu.target import MULTIPLIES_BFLOAT16
from engine.kernels.cpu.tensors import FLOAT, address
from engine.kernels.cpu.vector_math import copy
from engine.kernels.operands import Routing

_FEW_TOKENS = (TILE_COLUMNS - 1) * TILE_ROWS
_ONEDNN_TOKENS = 32


def linear(x: Tensor, weight: Tensor, exact: bool) -> Tensor:
    (rows, columns), stored = weight.shape, weight.dtype
    decoder = _Dense(address(weight, stored), rows, columns)
    if MULTIPLIES_BFLOAT16 and not exact and stored is torch.bfloat16 and len(x) >= _ONEDNN_TOKENS:
        address(x, FLOAT, (len(x), columns))
        return functional.linear(x.bfloat16(), weight).float()
    return decoded_linear(x, decoder, (rows, columns), stored)


def grouped_linear(x: Tensor, weights: Tensor, slots: Tensor | None, routing: Routing, exact: bool) -> Tensor:
    """Always exact: handing an expert's rows to oneDNN would take Python that reads the routing."""
    (num_slots, rows, columns), stored = weights.shape, weights.dtype
    decoder = _Dense(address(weights, stored), rows, columns)
    return decoded_grouped_linear(x, decoder, (num_slots, rows, columns), stored, slots, routing)


class _Dense(NamedTuple):
    weights: Stored
    rows: int
    columns: int

    def decode(self, out: Floats, slot: int, row: int, first: int, count: int) -> None:
        copy(out, self.weights + (slot * self.rows + row) * self.columns + first, count)

    def multiply(self, panel: Panel) -> None:
        weight = corner(Matrix(self.weights, self.columns), panel.slot * self.rows + panel.first_row, 0)
        if panel.tokens <= _FEW_TOKENS:
            _stream(panel, weight)
        else:
            multiply_prefetching(self, panel, weight)


@inlined
def _stream(panel: Panel, weight: Matrix) -> None:
    """Few tokens wait on memory: read the weights once, in order, and widen them in registers."""
    chunk = chunk_columns(panel.columns)
    for row in range(0, panel.rows, TILE_COLUMNS):
        height, next_tile = min(TILE_COLUMNS, panel.rows - row), corner(weight, row + TILE_COLUMNS, 0)
        for first in range(0, panel.columns, chunk):
            count = min(chunk, panel.columns - first)
            out, left, right = (
                corner(panel.out, 0, row),
                corner(panel.x, 0, first),
                corner(weight, row, first),
            )
            ahead = Matrix(next_tile.start + first * TILE_COLUMNS, count)
            multiply_transposed(out, left, right, panel.tokens, height, count, first > 0, ahead)
