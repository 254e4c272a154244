"""What `matmul.cu` is compiled from."""

from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from engine.kernels import Routing
from engine.kernels.gpu import ring_matmul
from engine.kernels.gpu.launch import Card, card_of
from engine.kernels.gpu.nvrtc import CudaKernel
from engine.kernels.gpu.ring_plan import Block, Packing
from engine_bitsandbytes.gpu.byte_tables import byte_tables
from engine_bitsandbytes.layout import Layout

KERNEL = CudaKernel(Path(__file__).with_suffix(".cu"), "table_matmul", ring_matmul.HEADERS)
_PAIR_TABLE_BYTES = 32 << 10
_LONG_ROW = 2048


def multiply(
    x: Tensor,
    layout: Layout,
    weights: tuple[Tensor, ...],
    slots: Tensor | None = None,
    routing: Routing | None = None,
) -> Tensor | None:
    """None if the kernel does not serve."""
    if x.dtype == torch.float32 or not x.is_cuda:
        return None
    packing = packing_of(layout, x.dtype, has_pair_table(card_of(x.device), layout, routing is not None))
    return ring_matmul.multiply(KERNEL, x, packing, weights, slots, routing)


def has_pair_table(card: Card, layout: Layout, is_routed: bool) -> bool:
    """Smaller cards lack the room. Experts have small blocks, which repay filling it only with long rows."""
    return card.is_large and (not is_routed or layout.columns >= _LONG_ROW)


@cache
def packing_of(layout: Layout, dtype: torch.dtype, with_pair_table: bool) -> Packing:
    constants = {f"TABLE_{index}": word for index, word in enumerate(byte_tables(layout.quant_type, dtype))}
    constants |= {"SPAN": layout.span, "HAS_PAIR_TABLE": with_pair_table}

    def weight_bytes(block: Block) -> int:
        planes = block.plane_bytes(4, 8, layout.columns) + block.plane_bytes(4, layout.span, layout.columns)
        return planes + _PAIR_TABLE_BYTES * with_pair_table

    return Packing(layout.rows, layout.columns, constants, weight_bytes, decodes_in_full=True)
