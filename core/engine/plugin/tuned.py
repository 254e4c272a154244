"""A weight whose format has kernels of its own for each kernel set."""

import importlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from types import ModuleType
from typing import Any, ClassVar, Generic, TypeVar, cast

from torch import Tensor

from engine.kernels import Routing
from engine.plugin.weights import ExpertStack, Weight

__all__ = ["TunedWeight"]

LayoutT = TypeVar("LayoutT")
_import = cache(importlib.import_module)


@dataclass(frozen=True, eq=False)
class TunedWeight(Weight, Generic[LayoutT]):
    layout: LayoutT
    """All that the kernels need to know besides the tensors."""
    kernel_modules: ClassVar[Mapping[str, str]]
    """By kernel set, the name of a module that is imported at its first use.

    Each has `linear(x, layout, tensors, exact)` and `grouped_linear(x, layout, tensors, slots, routing,
    exact)`, whose tensors have a leading axis of slots. That of "torch" also has `dequantize(layout,
    tensors, rows)`, which gives those rows, a slice or a tensor of indices, in float32.
    """

    @property
    def kernels(self) -> ModuleType:
        return _import(self.kernel_modules[self.target.kernel_set])

    @property
    def exact(self) -> bool:
        """Whether the kernels must not round activations."""
        return self.target.exact

    def dequantize(self) -> Tensor:
        return self._dequantize(slice(None))

    def lookup(self, token_ids: Tensor) -> Tensor:
        return self._dequantize(token_ids)

    def apply(self, x: Tensor) -> Tensor:
        return cast(Tensor, self.kernels.linear(x, self.layout, self.tensors, self.exact))

    def apply_stack(self, stack: ExpertStack, x: Tensor, routing: Routing) -> Tensor:
        linear = self.kernels.grouped_linear
        return cast(Tensor, linear(x, self.layout, stack.tensors, stack.slots, routing, self.exact))

    def join_alike(self, others: Sequence[Weight]) -> Weight | None:
        """`join`, if the layout is a dataclass with `rows`, and the tensors' first axes go with those."""
        layouts: list[Any] = [each.layout for each in (self, *others) if isinstance(each, type(self))]
        if len(layouts) <= len(others) or len({replace(each, rows=0) for each in layouts}) > 1:
            return None
        store = self.target.kernels.store_weight
        tensors = {name: store(*(part.tensors[name] for part in (self, *others))) for name in self.tensors}
        layout = replace(layouts[0], rows=sum(each.rows for each in layouts))
        return replace(self, tensors=tensors, layout=layout)

    def _dequantize(self, rows: slice | Tensor) -> Tensor:
        matrix: Tensor = _import(self.kernel_modules["torch"]).dequantize(self.layout, self.tensors, rows)
        return matrix.to(self.target.compute_dtype)
