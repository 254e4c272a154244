"""A matrix of 4-bit codes in memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from torch import Tensor

from engine.plugin import Weight
from engine.plugin.tuned import TunedWeight
from engine_bitsandbytes.layout import Layout

_MODULES = {
    "torch": "engine_bitsandbytes.reference",
    "triton": "engine_bitsandbytes.gpu",
    "numba": "engine_bitsandbytes.cpu",
}


@dataclass(frozen=True, eq=False)
class TableWeight(TunedWeight[Layout]):
    kernel_modules = _MODULES

    def lookup(self, token_ids: Tensor) -> Tensor:
        lookup = self.kernels.lookup
        return cast(Tensor, lookup(token_ids, self.layout, self.tensors, self.target.compute_dtype))

    def join(self, others: Sequence[Weight]) -> Weight | None:
        return self.join_alike(others)
