"""The layout in plain torch: what the tests compare with, and what runs with the torch kernels."""

from functools import cache

import torch
from torch import Tensor

from engine.kernels import Routing, Tensors
from engine.kernels.reference import piecewise_linear, slotwise_linear
from engine_bitsandbytes.layout import Layout
from engine_bitsandbytes.tables import TABLES, QuantType


def arrange(pairs: Tensor) -> Tensor:
    """The layout's codes, from rows of bytes in bitsandbytes' order."""
    return _transpose_runs(pairs).view(torch.int32)


def dequantize(layout: Layout, tensors: Tensors, rows: slice | Tensor = slice(None)) -> Tensor:
    """Some rows of the matrix, in float32."""
    pairs, scales = _transpose_runs(tensors["codes"][rows].view(torch.uint8)), tensors["scales"][rows]
    values = _values_of_bytes(layout.quant_type, pairs.device).index_select(0, pairs.flatten().int())
    return values.view(*scales.shape, layout.span).mul_(scales[:, :, None]).flatten(1)


def lookup(token_ids: Tensor, layout: Layout, tensors: Tensors, dtype: torch.dtype) -> Tensor:
    return dequantize(layout, tensors, token_ids).to(dtype)


def linear(x: Tensor, layout: Layout, tensors: Tensors, exact: bool) -> Tensor:
    return piecewise_linear(x, layout.rows, lambda rows: dequantize(layout, tensors, rows))


def grouped_linear(
    x: Tensor, layout: Layout, tensors: Tensors, slots: Tensor | None, routing: Routing, exact: bool
) -> Tensor:
    """Every tensor has a leading axis of slots."""
    return slotwise_linear(
        x, layout.rows, tensors, slots, routing, lambda inputs, own: linear(inputs, layout, own, exact)
    )


def _transpose_runs(pairs: Tensor) -> Tensor:
    return pairs.reshape(len(pairs), pairs.shape[1] // 16, 4, 4).transpose(2, 3).flatten(1)


@cache
def _values_of_bytes(quant_type: QuantType, device: torch.device) -> Tensor:
    table = torch.tensor(TABLES[quant_type], dtype=torch.float32, device=device)
    return torch.cartesian_prod(table, table)
