"""Where FP8 weights come from: a checkpoint's tensors, or rounding its dense ones."""

import torch
from torch import Tensor

from engine.plugin import Checkpoint, Module, Settings, Shard
from engine.plugin.fp8 import BaseFp8Spec, Fp8Spec, ScaleBlock
from engine.plugin.quantization import quantizes_on_load
from engine_fp8.config import FP8, Fp8Config

# Despite its name, it multiplies as the other does.
_INVERSE = "_scale_inv"


class StoredSpec(Fp8Spec):
    format = FP8

    def __init__(self, module: Module, checkpoint: Checkpoint, config: Fp8Config) -> None:
        source, _ = checkpoint.origin(f"{module.name}.weight")
        suffix = "_scale" if f"{source}_scale" in checkpoint.tensors else _INVERSE
        block = ScaleBlock(*config.weight_block_size) if config.weight_block_size else None
        super().__init__(module, checkpoint, block, suffix)


class QuantizingSpec(BaseFp8Spec):
    """A scale for each row costs no more than one for the matrix, and is the same on any number of ranks."""

    format = FP8

    def __init__(self, module: Module, checkpoint: Checkpoint) -> None:
        super().__init__(module, ScaleBlock(rows=1, columns=-1))
        self._checkpoint = checkpoint
        self._dense = checkpoint.expect(f"{module.name}.weight", (module.rows, module.columns))

    def read(self, shard: Shard, device: torch.device) -> tuple[Tensor, Tensor]:
        rows = self._checkpoint.read(self._dense.name, device, shard.rows).float()
        largest = rows.abs().amax(1, keepdim=True)
        # A GPU would multiply by the reciprocal of a plain number, and so round otherwise than a CPU.
        scales = largest / torch.full_like(largest, torch.finfo(torch.float8_e4m3fn).max)
        scales.clamp_(min=torch.finfo(torch.float32).tiny)
        return (rows[:, shard.columns.start : shard.columns.stop] / scales).to(torch.float8_e4m3fn), scales


def is_to_be_quantized(module: Module, checkpoint: Checkpoint, settings: Settings) -> bool:
    """What an FP8 checkpoint has left dense stays so."""
    stored = checkpoint.tensors.get(f"{module.name}.weight")
    return (
        quantizes_on_load(FP8, checkpoint, settings)
        # Its aliases name ways to store it.
        and str(settings.core.quantization).lower() == FP8.name
        and module.kind == "linear"
        and stored is not None
        and stored.dtype.is_floating_point
    )
