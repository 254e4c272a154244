"""An AQLM matrix in memory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from engine.plugin import Weight
from engine.plugin.tuned import TunedWeight
from engine_aqlm.layout import Layout

_MODULES = {"torch": "engine_aqlm.reference", "triton": "engine_aqlm.gpu", "numba": "engine_aqlm.cpu"}


@dataclass(frozen=True, eq=False)
class AqlmWeight(TunedWeight[Layout]):
    kernel_modules = _MODULES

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
