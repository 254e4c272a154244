"""The scaled types on the GPU: the CUDA kernel where it serves, or else a tile decoder."""

import torch
from torch import Tensor

from engine.kernels import Routing, Tensors
from engine.kernels.gpu import decoded_grouped_linear, decoded_linear, decoded_lookup
from engine.kernels.gpu.ring_matmul import multiply
from engine_gguf.scaled.gpu.decoder import decoder_of
from engine_gguf.scaled.gpu.matmul import KERNEL, packing_of
from engine_gguf.scaled.layout import Layout


def linear(x: Tensor, layout: Layout, tensors: Tensors, exact: bool) -> Tensor:
    x, weights = x.contiguous(), _in_order(tensors)
    if (out := multiply(KERNEL, x, packing_of(layout), weights)) is not None:
        return out
    return decoded_linear(x, decoder_of(layout, x.dtype), weights)


def grouped_linear(
    x: Tensor, layout: Layout, tensors: Tensors, slots: Tensor | None, routing: Routing, exact: bool
) -> Tensor:
    """Every tensor has a leading axis of slots."""
    x, weights, slots = x.contiguous(), _in_order(tensors), None if slots is None else slots.contiguous()
    if (out := multiply(KERNEL, x, packing_of(layout), weights, slots, routing)) is not None:
        return out
    return decoded_grouped_linear(x, decoder_of(layout, x.dtype), weights, slots, routing)


def lookup(token_ids: Tensor, layout: Layout, tensors: Tensors, dtype: torch.dtype) -> Tensor:
    """Rows of the matrix, each rounded once."""
    decoder = decoder_of(layout, torch.float32)
    return decoded_lookup(token_ids, decoder, _in_order(tensors), layout.columns, dtype)


def _in_order(tensors: Tensors) -> tuple[Tensor, ...]:
    """The codes stand in for any tensor that the scheme lacks."""
    names = "codes", "high_codes", "scales", "factors"
    return tuple([tensors.get(name, tensors["codes"]).contiguous() for name in names])
