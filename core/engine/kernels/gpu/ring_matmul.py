"""Launches a format's CUDA kernel that is built on `ring_matmul.cuh`."""

from functools import cache
from math import ceil
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from engine.kernels.gpu.launch import Card, card_of, ceil_div, ceil_power_of_2
from engine.kernels.gpu.nvrtc import CudaKernel, can_compile
from engine.kernels.gpu.ring_plan import Block, Packing, block_for, shared_limit
from engine.kernels.gpu.routing import most_tiles, pairs_per_expert
from engine.kernels.gpu.splits import new_parts, sum_parts
from engine.kernels.operands import Routing, SortedRouting

__all__ = ["HEADERS", "multiply"]

HEADERS = tuple(
    Path(__file__).with_name(f"{name}.cuh")
    for name in ("staging", "pairs", "ring_readers", "ring_warps", "ring_matmul")
)
# Blocks that run together cover this many large batches, so that they share both operands in the L2 cache.
_BATCHES_ABREAST = 8


class Launch(NamedTuple):
    block: Block
    constants: dict[str, int]


def multiply(
    kernel: CudaKernel,
    x: Tensor,
    packing: Packing,
    weights: tuple[Tensor, ...],
    slots: Tensor | None = None,
    routing: Routing | None = None,
) -> Tensor | None:
    """`linear` or `grouped_linear` of contiguous tensors, or None if the kernel does not serve."""
    if not can_compile(x.device) or any(tensor.data_ptr() % 16 for tensor in (x, *weights)):
        return None
    if not len(x):
        return x.new_empty((0, packing.rows))
    card, rows = card_of(x.device), len(x)
    experts = order = bounds = None
    if routing is None:
        pairs, launch = rows, plan(card, packing, x.dtype, ceil_power_of_2(rows))
    else:
        pairs, experts, tokens = routing.experts.numel(), routing.experts, 1
        if isinstance(routing, SortedRouting):
            order, bounds = routing.order, routing.bounds
            tokens = ceil_power_of_2(max(ceil(2 * pairs_per_expert(routing)), 2))
        launch = plan(card, packing, x.dtype, tokens, routing.num_experts, pairs // rows)
    if launch is None:
        return None
    block, constants = launch
    batches, layers = ceil_div(pairs, block.tokens), block.splits
    if isinstance(routing, SortedRouting):
        batches = most_tiles(routing, block.tokens)
        layers = ceil_div(batches, _BATCHES_ABREAST if block.tokens == 128 else 1)
        batches = ceil_div(batches, layers)
    parts = new_parts(x, block.splits, pairs, packing.rows)
    grid = batches, ceil_div(packing.rows, block.rows), layers
    arguments = x, parts, pairs, slots, experts, order, bounds, *weights
    kernel.launch(constants, grid, block.threads, *arguments, shared_bytes=constants["SHARED_BYTES"])
    return sum_parts(parts, x.dtype)


@cache
def plan(
    card: Card, packing: Packing, dtype: torch.dtype, tokens: int, experts: int = 0, pairs_per_row: int = 1
) -> Launch | None:
    """For a power of two of tokens, in all or for each of `experts`."""
    block = None if dtype == torch.float32 else block_for(card, packing, tokens, experts > 0)
    if block is None:
        return None
    is_sole = not experts and not block.warpgroups
    constants = {
        "ROWS": packing.rows,
        "COLUMNS": packing.columns,
        "BFLOAT16": dtype == torch.bfloat16,
        "EXPERTS": experts,
        "PAIRS_PER_ROW": pairs_per_row,
        "THREADS": block.threads,
        "SHARED_BYTES": shared_limit(card, block) if is_sole else packing.shared_bytes(block),
        **{name.upper(): value for name, value in block._asdict().items()},
    }
    return Launch(block, constants | packing.constants)
