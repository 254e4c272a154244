"""Random codes, which are far quicker to make than by quantizing random weights."""

import torch

from engine.plugin import Checkpoint, Module, Shard, Target, Weight
from engine_bitsandbytes.quantizer import BLOCK_SIZE
from engine_bitsandbytes.spec import TableSpec
from engine_bitsandbytes.tables import QuantType


class DummySpec(TableSpec):
    def __init__(self, module: Module, checkpoint: Checkpoint, quant_type: QuantType) -> None:
        super().__init__(module, checkpoint, quant_type, BLOCK_SIZE)
        name, num_blocks = f"{module.name}.weight", -(-module.rows * module.columns // BLOCK_SIZE)
        self._codes = checkpoint.expect(name, (module.rows, module.columns // 2), torch.uint8)
        self._scales = checkpoint.expect(f"{name}.absmax", (num_blocks,))

    def load(self, shard: Shard, target: Target) -> Weight:
        codes, read = self.allocate_codes(shard, target), self.checkpoint.read
        self.store_codes(codes, shard, shard.rows, read(self._codes.name, target.device, shard.rows))
        return self.assemble(codes, read(self._scales.name, target.device), shard, target)
