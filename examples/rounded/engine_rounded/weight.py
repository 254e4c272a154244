from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from engine.plugin import Checkpoint, Module, Shard, Target, Weight, WeightSpec
from engine_rounded import ROUNDED

if TYPE_CHECKING:
    from engine.kernels.gpu import TileDecoder


@dataclass(frozen=True, eq=False)
class RoundedWeight(Weight):
    def dequantize(self) -> torch.Tensor:
        return (self.tensors["codes"] * self.tensors["scales"]).to(self.target.compute_dtype)

    def tile_decoder(self) -> "TileDecoder":
        from engine_rounded.decoder import make_decoder

        return make_decoder(*self.tensors["codes"].shape)


class RoundedSpec(WeightSpec):
    format = ROUNDED

    def __init__(self, module: Module, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.name = checkpoint.expect(f"{module.name}.weight", (module.rows, module.columns)).name

    def nbytes(self, shard: Shard, target: Target) -> int:
        return len(shard.rows) * (len(shard.columns) + 4)

    def load(self, shard: Shard, target: Target) -> Weight:
        # Whole rows, so that every shard finds the same scales.
        rows = self.checkpoint.read(self.name, target.device, shard.rows).float()
        scales = rows.abs().amax(1, keepdim=True).clamp(min=1e-8) / 127
        codes = (rows[:, shard.columns.start : shard.columns.stop] / scales).round().to(torch.int8)
        return RoundedWeight({"codes": codes, "scales": scales}, target)
