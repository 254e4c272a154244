"""An AQLM matrix in memory, and the kernels that each kernel set has for it."""

import importlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from types import ModuleType
from typing import cast

from torch import Tensor

from engine.kernels import Routing
from engine.plugin import ExpertStack, Weight
from engine_aqlm import reference
from engine_aqlm.layout import Layout

_MODULES = {"torch": "reference", "triton": "gpu", "numba": "cpu"}


@cache
def _kernels(kernel_set: str) -> ModuleType:
    return importlib.import_module(f"engine_aqlm.{_MODULES[kernel_set]}")


@dataclass(frozen=True, eq=False)
class AqlmWeight(Weight):
    layout: Layout

    def dequantize(self) -> Tensor:
        return reference.dequantize(self.layout, self.tensors).to(self.target.compute_dtype)

    def lookup(self, token_ids: Tensor) -> Tensor:
        return reference.dequantize(self.layout, self.tensors, token_ids).to(self.target.compute_dtype)

    def apply(self, x: Tensor) -> Tensor:
        linear = _kernels(self.target.kernel_set).linear
        return cast(Tensor, linear(x, self.layout, self.tensors, self.target.exact))

    def apply_stack(self, stack: ExpertStack, x: Tensor, routing: Routing) -> Tensor:
        linear = _kernels(self.target.kernel_set).grouped_linear
        return cast(Tensor, linear(x, self.layout, stack.tensors, stack.slots, routing, self.target.exact))

    def join(self, others: Sequence[Weight]) -> Weight | None:
        ends = list(self.layout.part_ends)
        for other in others:
            if not (
                isinstance(other, AqlmWeight)
                and replace(other.layout, part_ends=self.layout.part_ends) == self.layout
                and other.tensors["codebooks"].dtype == self.tensors["codebooks"].dtype
            ):
                return None
            ends += [ends[-1] + end for end in other.layout.part_ends]
        store = self.target.kernels.store_weight
        tensors = {name: store(*(part.tensors[name] for part in (self, *others))) for name in self.tensors}
        return AqlmWeight(tensors, self.target, replace(self.layout, part_ends=tuple(ends)))
