"""On the GPU: the CUDA kernel where it serves, or else a tile decoder. `reference` has the same functions."""

import torch
from torch import Tensor

from engine.kernels import Routing, Tensors
from engine.kernels.gpu import decoded_grouped_linear, decoded_linear, decoded_lookup
from engine_bitsandbytes.gpu.decoder import decoder_of
from engine_bitsandbytes.gpu.matmul import multiply
from engine_bitsandbytes.layout import TENSOR_NAMES, Layout


def linear(x: Tensor, layout: Layout, tensors: Tensors, exact: bool) -> Tensor:
    x, weights = x.contiguous(), _in_order(tensors)
    out = multiply(x, layout, weights)
    return decoded_linear(x, decoder_of(layout, x.dtype), weights) if out is None else out


def grouped_linear(
    x: Tensor, layout: Layout, tensors: Tensors, slots: Tensor | None, routing: Routing, exact: bool
) -> Tensor:
    x, weights, slots = x.contiguous(), _in_order(tensors), None if slots is None else slots.contiguous()
    out = multiply(x, layout, weights, slots, routing)
    return (
        decoded_grouped_linear(x, decoder_of(layout, x.dtype), weights, slots, routing)
        if out is None
        else out
    )


def lookup(token_ids: Tensor, layout: Layout, tensors: Tensors, dtype: torch.dtype) -> Tensor:
    decoder = decoder_of(layout, torch.float32)
    return decoded_lookup(token_ids, decoder, _in_order(tensors), layout.columns, dtype)


def _in_order(tensors: Tensors) -> tuple[Tensor, ...]:
    return tuple([tensors[name].contiguous() for name in TENSOR_NAMES])
