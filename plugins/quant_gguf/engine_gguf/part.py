"""Rows of one type, and the kernels that each kernel set has for them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from engine.kernels import Routing, Tensors
from engine.kernels.reference import piecewise_linear, slotwise_linear
from engine.plugin import Target
from engine_gguf.block_types import BlockType

GAINS = "gains"
"""Float32 factors for the rows, if a file has a `.scale` beside the blocks, as it does for NVFP4."""
_KERNEL_MODULES = {"triton": "gpu", "numba": "cpu"}


@dataclass(frozen=True)
class Part:
    """Each method is given the part's own tensors."""

    block_type: BlockType
    rows: int
    columns: int

    @cached_property
    def _layout(self) -> Any:
        return self.block_type.layout(self.rows, self.columns)

    def dequantize(self, tensors: Tensors, rows: slice | Tensor = slice(None)) -> Tensor:
        chosen = {name: tensor[rows] for name, tensor in tensors.items()}
        matrix: Tensor = self.block_type.module("reference").dequantize(self._layout, chosen)
        return matrix * chosen[GAINS][:, None] if GAINS in chosen else matrix

    def lookup(self, tensors: Tensors, token_ids: Tensor, target: Target) -> Tensor:
        if GAINS not in tensors and (kernel := self._kernel("lookup", target)):
            return kernel(token_ids, self._layout, tensors, target.compute_dtype)
        return self.dequantize(tensors, token_ids).to(target.compute_dtype)

    def apply(self, tensors: Tensors, x: Tensor, target: Target) -> Tensor:
        if (kernel := self._kernel("linear", target)) is None:
            return piecewise_linear(x, self.rows, lambda rows: self.dequantize(tensors, rows))
        if GAINS not in tensors:
            return kernel(x, self._layout, tensors, target.exact)
        return kernel(_widened(x), self._layout, tensors, target.exact).mul_(tensors[GAINS]).to(x.dtype)

    def apply_stack(
        self, tensors: Tensors, slots: Tensor | None, x: Tensor, routing: Routing, target: Target
    ) -> Tensor:
        if (kernel := self._kernel("grouped_linear", target)) is None:
            return slotwise_linear(
                x, self.rows, tensors, slots, routing, lambda x, own: self.apply(own, x, target)
            )
        if GAINS not in tensors:
            return kernel(x, self._layout, tensors, slots, routing, target.exact)
        # A pair without a slot has a product of zero, whichever gains it picks.
        experts = routing.experts.flatten()
        gains = tensors[GAINS][experts if slots is None else slots[experts]]
        return (
            kernel(_widened(x), self._layout, tensors, slots, routing, target.exact).mul_(gains).to(x.dtype)
        )

    def _kernel(self, name: str, target: Target) -> Callable[..., Tensor] | None:
        module = _KERNEL_MODULES.get(target.kernel_set)
        return getattr(self.block_type.module(module), name) if module else None


def _widened(x: Tensor) -> Tensor:
    """Before their gains, products are thousands of times too large for float16."""
    return x.float() if x.dtype == torch.float16 else x
