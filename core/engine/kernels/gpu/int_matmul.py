"""Where `int_matmul.cu` serves, and how it is launched."""

from functools import cache
from math import gcd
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
_UNIT, _MOST_STAGES = 128, 4


class _Block(NamedTuple):
    row_tiles: int
    row_warps: int
    most_units: int
    shared_bytes: int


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
    if not can_compile(x.device) or x.shape[1] != layout.stored_columns:
        return None
    experts = order = bounds = None
    if routing is None:
        pairs, batches, tokens = x.shape[0], 1, ceil_power_of_2(x.shape[0])
    elif isinstance(routing, SortedRouting):
        pairs, batches, order, bounds = (
            routing.experts.numel(),
            routing.num_experts + 1,
            routing.order,
            routing.bounds,
        )
        tokens = ceil_power_of_2(max(int(2 * pairs_per_expert(routing)), 2))
    else:
        pairs, batches, tokens, experts = routing.experts.numel(), routing.experts.numel(), 1, routing.experts
    pairs_per_row = None if routing is None else pairs // x.shape[0]
    launch = plan(card_of(x.device), layout, x.dtype, weights[1].dtype, tokens, pairs_per_row)
    if launch is None or any(tensor.data_ptr() % 16 for tensor in (x, *weights)):
        return None
    out = x.new_empty((pairs, layout.rows))
    arguments = x, *weights, out, pairs, slots, experts, order, bounds
    constants, blocks, threads = launch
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
    """For blocks that multiply a power of two of `tokens`. `pairs_per_row` is None without routing."""
    group_size, columns = layout.group_size, layout.stored_columns
    # Copies take whole words, which must not overhang a matrix.
    if not group_size or group_size % 32 or layout.rows * layout.num_groups % 4 or dtype == torch.float32:
        return None
    if tokens > (32 if card.is_large else 16):
        return None
    tokens = tokens if tokens == 1 else max(tokens, 8)
    if card.is_large and pairs_per_row is None:
        block = _sole_block(card, layout.rows, tokens)
    else:
        block = _Block(1 if tokens == 1 else 2, 1 if tokens <= 8 else 2, 8, 40 << 10)

    rows, span = 16 * block.row_tiles * block.row_warps, gcd(group_size, columns, _UNIT)

    def stage_bytes(units: int) -> int:
        return units * (256 * tokens + 16 * rows * layout.bits) + 8 * rows * (units * _UNIT // span | 1)

    units = min(block.most_units, ceil_power_of_2(ceil_div(columns, _UNIT)))
    while units > 2 and 2 * stage_bytes(units) > block.shared_bytes:
        units //= 2
    stages = min(max(block.shared_bytes // stage_bytes(units), 2), _MOST_STAGES)
    constants = {
        "ROWS": layout.rows,
        "COLUMNS": columns,
        "BITS": layout.bits,
        "GROUPS": layout.num_groups,
        "SPAN": span,
        "GROUP_SPANS": group_size // span,
        "SCALE_BYTES": scales.itemsize,
        "FLOAT16_SCALES": scales == torch.float16,
        "BFLOAT16": dtype == torch.bfloat16,
        "IS_ROUTED": pairs_per_row is not None,
        "PAIRS_PER_ROW": pairs_per_row or 1,
        "TOKENS": tokens,
        "ROW_TILES": block.row_tiles,
        "ROW_WARPS": block.row_warps,
        "UNITS": units,
        "STAGES": stages,
        "SHARED_BYTES": max(stages * stage_bytes(units), block.shared_bytes),
    }
    return Launch(constants, ceil_div(layout.rows, rows), 32 * block.row_warps * units)


def _sole_block(card: Card, rows: int, tokens: int) -> _Block:
    """One that takes a multiprocessor for itself, and an even share of the rows.

    Small blocks start wherever the kernel before leaves room, so some multiprocessors would get far more.
    """
    tiles = ceil_div(rows, 16 * card.multiprocessors)
    row_tiles = min(tiles, 2)
    row_warps = ceil_div(tiles, row_tiles * ceil_div(tiles, 16))
    most_warps = 28 if tokens <= 8 else 16  # as the registers allow
    return _Block(row_tiles, row_warps, min(ceil_power_of_2(most_warps // row_warps + 1) // 2, 8), 220 << 10)
