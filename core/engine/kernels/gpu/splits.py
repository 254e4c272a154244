"""A matmul with too few outputs to fill the card is split along its inputs, and its parts are then summed."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.gpu.launch import await_inputs, card_of, ceil_div

__all__ = ["new_parts", "sum_parts"]

_SUM_BLOCK = tl.constexpr(512)


def new_parts(x: Tensor, splits: int, rows: int, outputs: int) -> Tensor:
    """Where the splits write. A single one writes the result itself."""
    if splits == 1:
        return x.new_empty((rows, outputs))
    return x.new_empty((splits, rows, outputs), dtype=torch.float32)


def sum_parts(parts: Tensor, dtype: torch.dtype) -> Tensor:
    if parts.ndim == 2:
        return parts
    splits, rows, outputs = parts.shape
    out = parts.new_empty((rows, outputs), dtype=dtype)
    grid = rows, ceil_div(outputs, _SUM_BLOCK.value)
    _sum_kernel[grid](parts, out, outputs, splits, **card_of(out.device).options)
    return out


@triton.jit
def _sum_kernel(
    parts: tl.tensor, out: tl.tensor, OUTPUTS: tl.constexpr, SPLITS: tl.constexpr, OVERLAP: tl.constexpr
) -> None:
    """In a fixed order, which atomic additions would not keep."""
    await_inputs(OVERLAP)
    outputs = tl.program_id(1) * _SUM_BLOCK + tl.arange(0, _SUM_BLOCK)
    places, sums = tl.program_id(0) * OUTPUTS + outputs, tl.zeros([_SUM_BLOCK], tl.float32)
    for split in tl.static_range(SPLITS):
        sums += tl.load(parts + split * tl.num_programs(0) * OUTPUTS + places, outputs < OUTPUTS)
    tl.store(out + places, sums, outputs < OUTPUTS)
