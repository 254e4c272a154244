"""Rounds as bitsandbytes does on a GPU, where adapters are trained, with the same steps in float32."""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from engine_bitsandbytes.tables import TABLES, QuantType

BLOCK_SIZE, NESTED_BLOCK_SIZE = 64, 256
_HOST = torch.device("cpu")
_TINY = 1e-38  # keeps the inverse of a scale finite


def find_scales(weights: Tensor, block_size: int = BLOCK_SIZE) -> Tensor:
    return _blocks(weights, block_size).abs().amax(1).float()


def find_codes(weights: Tensor, scales: Tensor, quant_type: QuantType) -> Tensor:
    """Two to a byte, the first in its high half."""
    values, (bounds, order) = _normalize(weights, scales, BLOCK_SIZE), _bounds_of(quant_type)
    # On a CPU, this is five times as fast as `bucketize`.
    ranks, is_above = torch.zeros_like(values), torch.empty_like(values)
    for bound in bounds:
        ranks += torch.gt(values, bound, out=is_above)
    codes = ranks.byte() if order is None else order.to(ranks.device).index_select(0, ranks.int())
    return codes[::2] << 4 | codes[1::2]


def round_scales(scales: Tensor) -> Tensor:
    """Double quantization, and back: the scales of a whole matrix, less their mean, get 8 bits each."""
    table, bounds = (each.to(scales.device) for each in _nested_table())
    offset = scales.mean()
    nested_scales = find_scales(scales - offset, NESTED_BLOCK_SIZE)
    codes = torch.bucketize(
        _normalize(scales - offset, nested_scales, NESTED_BLOCK_SIZE), bounds, out_int32=True
    )
    return expand_scales(codes, table, nested_scales, offset)


def expand_scales(codes: Tensor, table: Tensor, nested_scales: Tensor, offset: Tensor | float) -> Tensor:
    values = _blocks(table.index_select(0, codes.int()), NESTED_BLOCK_SIZE)
    return values.mul_(nested_scales[:, None]).add_(offset).flatten()[: len(codes)]


def _blocks(values: Tensor, size: int) -> Tensor:
    """The last is filled up with zeros."""
    missing = -values.numel() % size
    return (functional.pad(values.flatten(), (0, missing)) if missing else values).view(-1, size)


def _normalize(values: Tensor, scales: Tensor, block_size: int) -> Tensor:
    inverses = scales.clamp(min=_TINY).reciprocal()
    return (_blocks(values, block_size) * inverses[:, None]).flatten()[: values.numel()]


@cache
def _bounds_of(quant_type: QuantType) -> tuple[list[float], Tensor | None]:
    """The points between the table's values and, if those are not sorted, the code of each."""
    table = torch.tensor(TABLES[quant_type], dtype=torch.float32, device=_HOST)
    values, order = table.sort(stable=True)
    return ((values[:-1] + values[1:]) / 2).tolist(), None if values.equal(table) else order.byte()


@cache
def _nested_table() -> tuple[Tensor, Tensor]:
    """Its 256 values and the points between them. Each of seven decades has twice those of the one below."""
    decades = []
    for decade in range(7):
        edges = torch.linspace(0.1, 1, 2**decade + 1, dtype=torch.float32, device=_HOST)
        decades.append(10 ** (decade - 6) * ((edges[:-1] + edges[1:]) / 2))
    positive = torch.cat(decades)
    table = torch.cat([-positive.flip(0), positive.new_zeros(1), positive, positive.new_ones(1)])
    bounds = (table[:-1] + table[1:]) / 2
    # A tie goes to the even code.
    bounds[1::2] = bounds[1::2].nextafter(table[1:-1:2])
    return table, bounds
