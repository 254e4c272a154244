"""Linear layers and experts in FP8: the CUDA kernel where it serves, or else a tile decoder."""

from functools import cache
from math import gcd
from pathlib import Path

from torch import Tensor

from engine.kernels.fp8 import Fp8Layout
from engine.kernels.gpu import ring_matmul
from engine.kernels.gpu.decoded import decoded_linear
from engine.kernels.gpu.fp8_decoder import fp8_decoder
from engine.kernels.gpu.grouped import decoded_grouped_linear
from engine.kernels.gpu.nvrtc import CudaKernel
from engine.kernels.gpu.ring_plan import UNIT, Block, Packing
from engine.kernels.integers import Tensors
from engine.kernels.operands import Routing

KERNEL = CudaKernel(Path(__file__).with_name("fp8_matmul.cu"), "fp8_matmul", ring_matmul.HEADERS)


def linear(x: Tensor, layout: Fp8Layout, tensors: Tensors, exact: bool) -> Tensor:
    x, weights, packing = x.contiguous(), _in_order(tensors), packing_of(layout)
    if packing and (out := ring_matmul.multiply(KERNEL, x, packing, weights)) is not None:
        return out
    return decoded_linear(x, fp8_decoder(layout), weights)


def grouped_linear(
    x: Tensor, layout: Fp8Layout, tensors: Tensors, slots: Tensor | None, routing: Routing, exact: bool
) -> Tensor:
    x, weights, packing = x.contiguous(), _in_order(tensors), packing_of(layout)
    slots = None if slots is None else slots.contiguous()
    if packing and (out := ring_matmul.multiply(KERNEL, x, packing, weights, slots, routing)) is not None:
        return out
    return decoded_grouped_linear(x, fp8_decoder(layout), weights, slots, routing)


@cache
def packing_of(layout: Fp8Layout) -> Packing | None:
    if layout.columns < layout.stored_columns:
        return None
    has_groups = layout.num_groups > 1
    span = gcd(layout.group_columns, UNIT) if has_groups else UNIT
    constants = {
        "GROUPS": layout.num_groups,
        "GROUP_ROWS": layout.group_rows,
        "SPAN": span,
        "GROUP_SPANS": layout.group_columns // span if has_groups else 1,
    }

    def weight_bytes(block: Block) -> int:
        scales = block.stages * (block.units * UNIT // span | 1) if has_groups else 1
        # The ring is padded to whole runs.
        return block.plane_bytes(8, 8, layout.columns) + 4 * scales * block.rows // layout.group_rows + 12

    return Packing(layout.rows, layout.columns, constants, weight_bytes, decodes_in_full=True)


def _in_order(tensors: Tensors) -> tuple[Tensor, ...]:
    return tensors["codes"].contiguous(), tensors["scales"].contiguous()
