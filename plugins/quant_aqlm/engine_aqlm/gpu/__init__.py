"""AQLM on the GPU. The functions mean the same as those of `engine_aqlm.reference`."""

from torch import Tensor

from engine.kernels import Routing, Tensors
from engine.kernels.gpu import decoded_grouped_linear, decoded_linear
from engine.kernels.gpu.routing import pairs_per_expert
from engine_aqlm.gpu.decoder import decoder_of
from engine_aqlm.gpu.lookup import multiply, plan_for
from engine_aqlm.layout import Layout


def linear(x: Tensor, layout: Layout, tensors: Tensors, exact: bool) -> Tensor:
    x, stored = x.contiguous(), _in_order(tensors)
    if plan := plan_for(layout, x, len(x)):
        return multiply(x, plan, stored)
    return decoded_linear(x, decoder_of(layout), stored)


def grouped_linear(
    x: Tensor, layout: Layout, tensors: Tensors, slots: Tensor | None, routing: Routing, exact: bool
) -> Tensor:
    x, stored = x.contiguous(), _in_order(tensors)
    # While few pairs share an expert, each is multiplied on its own.
    if pairs_per_expert(routing) <= 1 and (plan := plan_for(layout, x, 1)):
        return multiply(x, plan, stored, routing.experts, None if slots is None else slots.contiguous())
    return decoded_grouped_linear(x, decoder_of(layout), stored, slots, routing)


def _in_order(tensors: Tensors) -> tuple[Tensor, ...]:
    return tuple(tensors[name].contiguous() for name in ("codes", "codebooks", "scales"))
