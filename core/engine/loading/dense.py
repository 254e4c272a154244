"""Unquantized weights, as one more format."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from engine.kernels import Routing
from engine.loading.capabilities import DENSE
from engine.plugin import Checkpoint, ExpertStack, Module, Shard, Target, Weight, WeightSpec

# Converted whole, a head could take more of the device than everything else that stays there.
_CONVERTED_VALUES = 1 << 26


@dataclass(frozen=True, eq=False)
class DenseWeight(Weight):
    def dequantize(self) -> Tensor:
        return self.tensors["weight"].to(self.target.compute_dtype)

    def apply(self, x: Tensor) -> Tensor:
        return self.target.kernels.linear(x, self.tensors["weight"], self.target.exact)

    def apply_stack(self, stack: ExpertStack, x: Tensor, routing: Routing) -> Tensor:
        target = self.target
        return target.kernels.grouped_linear(x, stack.tensors["weight"], stack.slots, routing, target.exact)

    def lookup(self, token_ids: Tensor) -> Tensor:
        return self.tensors["weight"].index_select(0, token_ids).to(self.target.compute_dtype)

    def join(self, others: Sequence[Weight]) -> Weight | None:
        parts = [weight.tensors["weight"] for weight in (self, *others) if isinstance(weight, DenseWeight)]
        if len(parts) <= len(others) or len({part.dtype for part in parts}) > 1:
            return None
        return self.with_tensors({"weight": self.target.kernels.store_weight(*parts)})


class DenseSpec(WeightSpec):
    format = DENSE

    def __init__(self, module: Module, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._stored = checkpoint.expect(f"{module.name}.weight", (module.rows, module.columns))

    def nbytes(self, shard: Shard, target: Target) -> int:
        return len(shard.rows) * len(shard.columns) * self._dtype(target).itemsize

    def load(self, shard: Shard, target: Target) -> Weight:
        read, dtype = partial(self._checkpoint.read, self._stored.name, target.device), self._dtype(target)
        if dtype == self._stored.dtype:
            return DenseWeight(
                {"weight": target.kernels.store_weight(read(shard.rows, shard.columns))}, target
            )
        matrix = target.allocate((len(shard.rows), len(shard.columns)), dtype)
        step = max(_CONVERTED_VALUES // len(shard.columns), 1)
        for first in range(0, len(matrix), step):
            matrix[first : first + step] = read(shard.rows[first : first + step], shard.columns)
        return DenseWeight({"weight": matrix}, target)

    def _dtype(self, target: Target) -> torch.dtype:
        # CPU kernels widen weights as they read them, so float32 loses nothing by keeping 16 bits.
        keeps_stored = target.device.type == "cpu" and target.exact and self._stored.dtype.itemsize == 2
        return self._stored.dtype if keeps_stored else target.dtype
