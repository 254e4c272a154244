"""Hands the CPU's toolkit a decoder of either kind of type, and the activations as that takes them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from engine.kernels import Routing, Tensors
from engine.kernels.cpu import (
    UNIT,
    ColumnOrder,
    address,
    decoded_grouped_linear,
    decoded_linear,
    decoded_lookup,
    round_activations,
)

STORED = torch.float16


@dataclass(frozen=True)
class Products:
    make_exact: Callable[..., Any]
    """Gives a decoder for a layout, its tensors and, if they are a stack, its number of slots."""
    make_rounded: Callable[..., Any]
    """Gives a faster one from that one's fields."""
    column_orders: Mapping[int, ColumnOrder]
    """The faster one's, by span."""

    def linear(self, x: Tensor, layout: Any, tensors: Tensors, exact: bool) -> Tensor:
        x, decoder = self._prepare(x, self.make_exact(layout, tensors), exact)
        return decoded_linear(x, decoder, (layout.rows, x.shape[1]), STORED)

    def grouped_linear(
        self, x: Tensor, layout: Any, tensors: Tensors, slots: Tensor | None, routing: Routing, exact: bool
    ) -> Tensor:
        """Every tensor has a leading axis of slots."""
        num_slots = tensors["scales"].shape[0]
        x, decoder = self._prepare(x, self.make_exact(layout, tensors, num_slots), exact)
        shape = num_slots, layout.rows, x.shape[1]
        return decoded_grouped_linear(x, decoder, shape, STORED, slots, routing)

    def lookup(self, token_ids: Tensor, layout: Any, tensors: Tensors, dtype: torch.dtype) -> Tensor:
        shape = layout.rows, layout.columns
        return decoded_lookup(token_ids, self.make_exact(layout, tensors), shape, STORED).to(dtype)

    def _prepare(self, x: Tensor, decoder: Any, exact: bool) -> tuple[Tensor, Any]:
        """The fastest decoder that will do, and the activations as it takes them."""
        address(x, torch.float32, (x.shape[0], decoder.columns))
        if exact or decoder.columns % UNIT:
            return x, decoder
        order = self.column_orders[decoder.span]
        return round_activations(x, decoder.span, order, is_coarse=True), self.make_rounded(*decoder)
