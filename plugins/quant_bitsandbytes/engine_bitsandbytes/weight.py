"""A matrix of 4-bit codes in memory, and the kernels that each kernel set has for it."""

import importlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from types import ModuleType
from typing import cast

from torch import Tensor

from engine.kernels import Routing
from engine.plugin import ExpertStack, Weight
from engine_bitsandbytes import reference
from engine_bitsandbytes.layout import Layout

_MODULES = {"torch": "reference", "triton": "gpu", "numba": "cpu"}


@cache
def _kernels(kernel_set: str) -> ModuleType:
    return importlib.import_module(f"engine_bitsandbytes.{_MODULES[kernel_set]}")


@dataclass(frozen=True, eq=False)
class TableWeight(Weight):
    layout: Layout

    def dequantize(self) -> Tensor:
        return reference.dequantize(self.layout, self.tensors).to(self.target.compute_dtype)

    def lookup(self, token_ids: Tensor) -> Tensor:
        lookup = _kernels(self.target.kernel_set).lookup
        return cast(Tensor, lookup(token_ids, self.layout, self.tensors, self.target.compute_dtype))

    def apply(self, x: Tensor) -> Tensor:
        linear = _kernels(self.target.kernel_set).linear
        return cast(Tensor, linear(x, self.layout, self.tensors, self.target.exact))

    def apply_stack(self, stack: ExpertStack, x: Tensor, routing: Routing) -> Tensor:
        linear = _kernels(self.target.kernel_set).grouped_linear
        return cast(Tensor, linear(x, self.layout, stack.tensors, stack.slots, routing, self.target.exact))

    def join(self, others: Sequence[Weight]) -> Weight | None:
        layout, store = self.layout, self.target.kernels.store_weight
        for other in others:
            if not isinstance(other, TableWeight) or replace(other.layout, rows=layout.rows) != layout:
                return None
        tensors = {name: store(*(part.tensors[name] for part in (self, *others))) for name in self.tensors}
        return TableWeight(tensors, self.target, replace(layout, rows=len(tensors["codes"])))
