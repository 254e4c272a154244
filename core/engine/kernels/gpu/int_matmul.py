"""Where `int_matmul.cu` serves, and what it is compiled from."""

from functools import cache
from math import gcd
from pathlib import Path

import torch
from torch import Tensor

from engine.kernels.gpu import ring_matmul
from engine.kernels.gpu.nvrtc import CudaKernel
from engine.kernels.gpu.ring_plan import UNIT, Block, Packing
from engine.kernels.integers import IntLayout
from engine.kernels.operands import Routing

KERNEL = CudaKernel(Path(__file__).with_suffix(".cu"), "int_matmul", ring_matmul.HEADERS)


def multiply(
    x: Tensor,
    layout: IntLayout,
    weights: tuple[Tensor, ...],
    slots: Tensor | None = None,
    routing: Routing | None = None,
) -> Tensor | None:
    """`int_linear` or `int_grouped_linear` of contiguous tensors, or None if the kernel does not serve."""
    packing = packing_of(layout, weights[1].dtype)
    if packing is None or x.shape[1] != packing.columns:
        return None
    return ring_matmul.multiply(KERNEL, x, packing, weights, slots, routing)


@cache
def packing_of(layout: IntLayout, scales: torch.dtype) -> Packing | None:
    columns, span = layout.stored_columns, gcd(layout.group_size or 8, layout.stored_columns, UNIT)
    # Scales and zeros are copied in whole words, which must not overhang a matrix.
    if layout.group_size is None or layout.rows * layout.num_groups % 4 or span < 32:
        return None
    constants = {
        "BITS": layout.bits,
        "GROUPS": layout.num_groups,
        "SPAN": span,
        "GROUP_SPANS": layout.group_size // span,
        "SCALE_BYTES": scales.itemsize,
        "FLOAT16_SCALES": scales == torch.float16,
    }
    planes = (2, 1) if layout.bits == 3 else (layout.bits, 0)

    def weight_bytes(block: Block) -> int:
        groups = block.stages * block.rows * (block.units * UNIT // span | 1)
        return 8 * groups + sum(block.plane_bytes(bits, 8, columns) for bits in planes)

    return Packing(layout.rows, columns, constants, weight_bytes)
