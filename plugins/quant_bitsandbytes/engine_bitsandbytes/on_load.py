"""Quantizes a dense checkpoint as it is read."""

import torch

from engine.plugin import Checkpoint, CheckpointError, Module, Shard, Target, Weight
from engine_bitsandbytes.quantizer import BLOCK_SIZE, Quantizer, find_scales
from engine_bitsandbytes.spec import TableSpec
from engine_bitsandbytes.tables import QuantType


class QuantizingSpec(TableSpec):
    def __init__(
        self, module: Module, checkpoint: Checkpoint, quant_type: QuantType, is_nested: bool
    ) -> None:
        super().__init__(module, checkpoint, quant_type, BLOCK_SIZE)
        self._name = checkpoint.expect(f"{module.name}.weight", (module.rows, module.columns)).name
        self._is_nested = is_nested

    def load(self, shard: Shard, target: Target) -> Weight:
        """Every shard reads the whole matrix, since double quantization needs the mean of all its scales."""
        codes, quantizer, pieces = self.allocate_codes(shard, target), Quantizer.of(target), []
        for rows in self.pieces(self.module.whole.rows, target.device):
            # transformers also casts the weights before it quantizes them.
            weights = self.checkpoint.read(self._name, target.device, rows).to(target.dtype)
            pieces.append(find_scales(weights))
            if rows.start < shard.rows.stop and shard.rows.start < rows.stop:
                pairs = quantizer.find_codes(weights, pieces[-1], self.quant_type)
                self.store_codes(codes, shard, rows, pairs)
        scales = torch.cat(pieces)
        if not scales.isfinite().all():
            raise CheckpointError(
                f"Tensor {self._name} of {self.checkpoint.name} cannot be quantized, as it is not finite in "
                f"{target.dtype}. Use another dtype, or download the model again."
            )
        if self._is_nested:
            scales = quantizer.round_scales(scales)
        return self.assemble(codes, scales, shard, target)
