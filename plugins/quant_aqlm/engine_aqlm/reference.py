"""AQLM in plain torch: what the tests compare with, and what runs with the torch kernels."""

import torch
from torch import Tensor

from engine.kernels import Routing, Tensors
from engine.kernels.reference import piecewise_linear, slotwise_linear
from engine_aqlm.layout import Layout


def dequantize(layout: Layout, tensors: Tensors, rows: slice | Tensor = slice(None)) -> Tensor:
    """Some rows of the matrix, in float32."""
    scheme, codes = layout.scheme, tensors["codes"][rows]
    numbers = torch.arange(layout.rows, device=codes.device)[rows]
    parts = sum((numbers >= end for end in layout.part_ends[:-1]), torch.zeros_like(numbers))
    books = parts[:, None, None] * scheme.num_codebooks + torch.arange(codes.shape[2], device=codes.device)
    entries = tensors["codebooks"].flatten(0, 2)[books << scheme.code_bits | codes.int() & 0xFFFF]
    return entries.sum(2, dtype=torch.float32).flatten(1) * tensors["scales"][rows, None]


def linear(x: Tensor, layout: Layout, tensors: Tensors, exact: bool) -> Tensor:
    return piecewise_linear(x, layout.rows, lambda rows: dequantize(layout, tensors, rows))


def grouped_linear(
    x: Tensor, layout: Layout, tensors: Tensors, slots: Tensor | None, routing: Routing, exact: bool
) -> Tensor:
    """Every tensor has a leading axis of slots."""

    def multiply(inputs: Tensor, own: Tensors) -> Tensor:
        return linear(inputs, layout, own, exact)

    return slotwise_linear(x, layout.rows, tensors, slots, routing, multiply)
