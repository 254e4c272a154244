"""A weight whose format has kernels of its own for each kernel set."""

import importlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from types import ModuleType
from typing import ClassVar, Generic, TypeVar, cast

from torch import Tensor

from engine.kernels import Routing
from engine.plugin.weights import ExpertStack, Weight

LayoutT = TypeVar("LayoutT")
_import = cache(importlib.import_module)


@dataclass(frozen=True, eq=False)
class TunedWeight(Weight, Generic[LayoutT]):
    layout: LayoutT
    """All that the kernels need to know besides the tensors."""
    kernel_modules: ClassVar[Mapping[str, str]]
    """By kernel set, the name of a module that is imported at its first use.

    Each has `linear(x, layout, tensors, exact)` and `grouped_linear(x, layout, tensors, slots, routing,
    exact)`, whose tensors have a leading axis of slots.
    """

    @property
    def kernels(self) -> ModuleType:
        return _import(self.kernel_modules[self.target.kernel_set])

    def apply(self, x: Tensor) -> Tensor:
        return cast(Tensor, self.kernels.linear(x, self.layout, self.tensors, self.target.exact))

    def apply_stack(self, stack: ExpertStack, x: Tensor, routing: Routing) -> Tensor:
        linear = self.kernels.grouped_linear
        return cast(Tensor, linear(x, self.layout, stack.tensors, stack.slots, routing, self.target.exact))
