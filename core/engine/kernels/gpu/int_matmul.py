"""Where `int_matmul.cu` serves, and how it is launched."""

from functools import cache
from itertools import product
from math import ceil, gcd
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from engine.kernels.gpu.launch import Card, card_of, ceil_div, ceil_power_of_2
from engine.kernels.gpu.nvrtc import CudaKernel, can_compile
from engine.kernels.gpu.routing import pairs_per_expert
from engine.kernels.integers import IntLayout
from engine.kernels.operands import Routing, SortedRouting

KERNEL = CudaKernel(Path(__file__).with_suffix(".cu"), "int_matmul")
_UNIT = 128
# Units and stages, best first. Two stages leave the memory idle at times, and one unit reads it in crumbs.
_RINGS = *product((8, 4, 2), (4, 3)), (2, 2), (1, 3), (1, 2)


class Block(NamedTuple):
    """The shape of a thread block's work. `int_matmul.cu` explains the terms."""

    tokens: int
    row_tiles: int
    row_warps: int
    units: int
    stages: int

    @property
    def rows(self) -> int:
        return 16 * self.row_tiles * self.row_warps

    def shared_bytes(self, layout: IntLayout) -> int:
        spans = self.units * _UNIT // _span(layout) | 1
        return self.stages * (
            self.units * (256 * self.tokens + 16 * self.rows * layout.bits) + 8 * self.rows * spans
        )


_EXPERT_BLOCKS = {
    1: Block(tokens=1, row_tiles=1, row_warps=1, units=8, stages=3),
    8: Block(tokens=8, row_tiles=2, row_warps=2, units=2, stages=3),
    16: Block(tokens=16, row_tiles=2, row_warps=2, units=2, stages=3),
    32: Block(tokens=32, row_tiles=2, row_warps=2, units=2, stages=2),
}


class Launch(NamedTuple):
    constants: dict[str, int]
    blocks: int  # of rows
    threads: int


def multiply(
    x: Tensor,
    layout: IntLayout,
    weights: tuple[Tensor, ...],
    slots: Tensor | None = None,
    routing: Routing | None = None,
) -> Tensor | None:
    """`int_linear` or `int_grouped_linear` of contiguous tensors, or None if the kernel does not serve."""
    inputs, columns = x.shape
    if not can_compile(x.device) or columns != layout.stored_columns:
        return None
    pairs = inputs if routing is None else routing.experts.numel()
    experts = order = bounds = None
    if routing is None:
        batches, tokens = 1, inputs
    elif isinstance(routing, SortedRouting):
        order, bounds = routing.order, routing.bounds
        batches, tokens = routing.num_experts + 1, max(ceil(2 * pairs_per_expert(routing)), 2)
    else:
        batches, tokens, experts = pairs, 1, routing.experts
    card = card_of(x.device)
    if tokens > (32 if card.is_large else 16) or any(tensor.data_ptr() % 16 for tensor in (x, *weights)):
        return None
    pairs_per_row = None if routing is None else pairs // inputs
    launch = plan(card, layout, x.dtype, weights[1].dtype, tokens, pairs_per_row)
    if launch is None:
        return None
    constants, blocks, threads = launch
    out = x.new_empty((pairs, layout.rows))
    arguments = x, *weights, out, pairs, slots, experts, order, bounds
    KERNEL.launch(constants, (batches, blocks), threads, *arguments, shared_bytes=constants["SHARED_BYTES"])
    return out


@cache
def plan(
    card: Card,
    layout: IntLayout,
    dtype: torch.dtype,
    scales: torch.dtype,
    tokens: int,
    pairs_per_row: int | None,
) -> Launch | None:
    """For blocks that multiply `tokens` at a time. `pairs_per_row` is None without routing."""
    # Scales and zeros are copied in whole words, which must not overhang a matrix.
    is_regular = layout.rows * layout.num_groups % 4 == 0 and _span(layout) >= 32
    if layout.group_size is None or not is_regular or dtype == torch.float32:
        return None
    tokens = 1 if tokens == 1 else max(ceil_power_of_2(tokens), 8)
    if pairs_per_row is None:
        shared_bytes = 220 << 10 if card.is_large else 99 << 10
        block = _sole_block(layout, tokens, card.multiprocessors, shared_bytes)
    else:
        block = _EXPERT_BLOCKS[tokens]
        shared_bytes = block.shared_bytes(layout)
    constants = {
        "ROWS": layout.rows,
        "COLUMNS": layout.stored_columns,
        "BITS": layout.bits,
        "GROUPS": layout.num_groups,
        "SPAN": _span(layout),
        "GROUP_SPANS": layout.group_size // _span(layout),
        "SCALE_BYTES": scales.itemsize,
        "FLOAT16_SCALES": scales == torch.float16,
        "BFLOAT16": dtype == torch.bfloat16,
        "IS_ROUTED": pairs_per_row is not None,
        "PAIRS_PER_ROW": pairs_per_row or 1,
        "SHARED_BYTES": shared_bytes,
        **{name.upper(): value for name, value in block._asdict().items()},
    }
    return Launch(constants, ceil_div(layout.rows, block.rows), 32 * block.row_warps * block.units)


def _sole_block(layout: IntLayout, tokens: int, multiprocessors: int, shared_bytes: int) -> Block:
    """One that has a multiprocessor to itself, and an even share of the rows.

    Small blocks start wherever the kernel before leaves room, so some multiprocessors would get far more.
    """
    tiles = ceil_div(layout.rows, 16 * multiprocessors)
    row_tiles, waves = 1 if tiles in (1, 3) else 2, ceil_div(tiles, 16)
    row_warps = ceil_div(tiles, row_tiles * waves)
    most_warps = 28 if tokens <= 8 else 16  # as the registers allow
    choices = (
        Block(tokens, row_tiles, row_warps, units, stages)
        for units, stages in _RINGS
        if units * row_warps <= most_warps
    )
    return next(block for block in choices if block.shared_bytes(layout) <= shared_bytes)


def _span(layout: IntLayout) -> int:
    return gcd(layout.group_size or 8, layout.stored_columns, _UNIT)
