"""The layout of `layout.py`, read in plain torch."""

import torch
from torch import Tensor

from engine.kernels import Tensors
from engine_gguf.grids.layout import BLOCK, Field, Layout
from engine_gguf.grids.tables import grid_on, signs_on


def dequantize(layout: Layout, tensors: Tensors) -> Tensor:
    """The float32 matrix of these tensors, which may hold any number of rows."""
    scheme, blocks = layout.scheme, tensors["fields"]
    indices = _read(blocks, scheme.low_indices) | _read(blocks, scheme.high_indices) << 8
    values = grid_on(blocks.device, scheme.grid)[indices].flatten(-2).float()
    if scheme.signs.width:
        values *= signs_on(blocks.device, scheme.signs.width)[_read(blocks, scheme.signs)].flatten(-2)
    if scheme.shifts.width:
        shifts = (1 - 2 * _read(blocks, scheme.shifts).float()) / 8
        values.unflatten(-1, (-1, scheme.shifts.columns)).add_(shifts[..., None])
    scales = tensors["scales"].float()[..., None] * (1 + 2 * _read(blocks, scheme.factors)) / scheme.divisor
    return torch.unflatten(values, -1, (-1, scheme.factors.columns)).mul_(scales[..., None]).flatten(1)


def _read(blocks: Tensor, field: Field) -> Tensor:
    """int32 `[rows, blocks, items]`. A missing field has one item, of zero."""
    items = torch.arange(BLOCK // field.columns, dtype=torch.int32, device=blocks.device)
    bits: Tensor = field.first_bits(items)
    first, last = bits // 8, (bits + max(field.width - 1, 0)) // 8
    return (blocks[..., first].int() | blocks[..., last].int() << 8) >> bits % 8 & (1 << field.width) - 1
