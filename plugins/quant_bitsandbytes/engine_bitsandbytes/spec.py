"""What the two sources of weights share: a checkpoint of 4-bit codes, and a dense one to be quantized."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from engine.plugin import Checkpoint, Module, Shard, Target, UnsupportedError, Weight, WeightSpec
from engine_bitsandbytes.config import BITSANDBYTES
from engine_bitsandbytes.layout import RUN, WIDEST_SPAN, Layout
from engine_bitsandbytes.reference import arrange
from engine_bitsandbytes.tables import QuantType
from engine_bitsandbytes.weight import TableWeight

_WEIGHTS_AT_ONCE = {"cpu": 1 << 18, "cuda": 1 << 23}


class TableSpec(WeightSpec):
    """bitsandbytes takes a matrix as one long row, and cuts that into blocks that share a scale."""

    format = BITSANDBYTES
    # A cut through a block only repeats its scale.
    granularity = 1, RUN

    def __init__(
        self, module: Module, checkpoint: Checkpoint, quant_type: QuantType, block_size: int
    ) -> None:
        if module.columns % RUN:
            raise UnsupportedError(
                f"The bitsandbytes format needs a multiple of {RUN} inputs, and {module.name} of "
                f"{checkpoint.name} has {module.columns}. Use the model unquantized, or in another format."
            )
        self.module, self.checkpoint = module, checkpoint
        self.quant_type, self.block_size = quant_type, block_size

    def nbytes(self, shard: Shard, target: Target) -> int:
        size = len(shard.rows) * len(shard.columns)
        return size // 2 + size // self._span_in(shard) * torch.float32.itemsize

    def pieces(self, rows: range, device: torch.device) -> Iterator[range]:
        """A few of the rows at a time. If they start with a block, so does each piece."""
        multiple = self.block_size // math.gcd(self.module.columns, self.block_size)
        step = max(_WEIGHTS_AT_ONCE[device.type] // self.module.columns // multiple, 1) * multiple
        return (rows[first : first + step] for first in range(0, len(rows), step))

    def allocate_codes(self, shard: Shard, target: Target) -> Tensor:
        return target.allocate((len(shard.rows), len(shard.columns) // 8), torch.int32)

    def store_codes(self, codes: Tensor, shard: Shard, rows: range, pairs: Tensor) -> None:
        """Fills in what the shard has of some rows, which come as bitsandbytes' bytes."""
        first, end = max(rows.start, shard.rows.start), min(rows.stop, shard.rows.stop)
        own = pairs.view(len(rows), -1)[first - rows.start : end - rows.start]
        own = own[:, shard.columns.start // 2 : shard.columns.stop // 2]
        codes[first - shard.rows.start : end - shard.rows.start] = arrange(own)

    def assemble(self, codes: Tensor, block_scales: Tensor, shard: Shard, target: Target) -> Weight:
        """`block_scales` are those of the whole matrix."""
        rows, columns, span = shard.rows, shard.columns, self._span_in(shard)
        spans = block_scales[:, None].expand(-1, self.block_size // span).flatten()
        spans = spans[: self.module.rows * self.module.columns // span].view(self.module.rows, -1)
        scales = target.allocate((len(rows), len(columns) // span), torch.float32)
        scales.copy_(spans[rows.start : rows.stop, columns.start // span : columns.stop // span])
        layout = Layout(self.quant_type, len(rows), len(columns), span)
        return TableWeight({"codes": codes, "scales": scales}, target, layout)

    def _span_in(self, shard: Shard) -> int:
        edges = shard.columns.start, shard.columns.stop, self.module.columns
        return math.gcd(*edges, self.block_size, WIDEST_SPAN)
