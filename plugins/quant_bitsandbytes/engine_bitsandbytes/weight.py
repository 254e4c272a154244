"""A matrix of 4-bit codes in memory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

from torch import Tensor

from engine.plugin import Weight
from engine.plugin.tuned import TunedWeight
from engine_bitsandbytes import reference
from engine_bitsandbytes.layout import Layout

_MODULES = {
    "torch": "engine_bitsandbytes.reference",
    "triton": "engine_bitsandbytes.gpu",
    "numba": "engine_bitsandbytes.cpu",
}


@dataclass(frozen=True, eq=False)
class TableWeight(TunedWeight[Layout]):
    kernel_modules = _MODULES

    def dequantize(self) -> Tensor:
        return reference.dequantize(self.layout, self.tensors).to(self.target.compute_dtype)

    def lookup(self, token_ids: Tensor) -> Tensor:
        lookup = self.kernels.lookup
        return cast(Tensor, lookup(token_ids, self.layout, self.tensors, self.target.compute_dtype))

    def join(self, others: Sequence[Weight]) -> Weight | None:
        layout, store = self.layout, self.target.kernels.store_weight
        for other in others:
            if not isinstance(other, TableWeight) or replace(other.layout, rows=layout.rows) != layout:
                return None
        tensors = {name: store(*(part.tensors[name] for part in (self, *others))) for name in self.tensors}
        return TableWeight(tensors, self.target, replace(layout, rows=len(tensors["codes"])))
