"""The products in Triton. A program takes a tile of rows, once for each adapter among them.

Ranks are read from the table and worked through in chunks, so one graph serves them all at their own cost.
Where the host has made the tiles, each has one adapter, whose weights are fetched while earlier kernels still
run.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from engine.kernels.gpu.launch import card_of, ceil_div, ceil_power_of_2
from engine.kernels.gpu.routing import pairs_per_expert
from engine.kernels.operands import SortedRouting
from engine_lora.kernels import operands
from engine_lora.kernels.gpu.expand import expand_kernel
from engine_lora.kernels.gpu.shrink import shrink_kernel
from engine_lora.kernels.gpu.tiles import CHUNK
from engine_lora.kernels.operands import Bank, Rows


class _Shrinking(NamedTuple):
    ranks: int
    most_lanes: int
    """Programs among which the ranks are shared out."""
    inputs: int
    most_splits: int
    """Of the inputs, so that few rows still fill the card."""
    warps: int


class _Expanding(NamedTuple):
    outputs: int
    warps: int


# By the rows of a tile.
_BLOCKINGS = {
    1: (_Shrinking(1, 64, 4096, 1, 4), _Expanding(64, 1)),
    16: (_Shrinking(16, 4, 512, 16, 4), _Expanding(128, 2)),
    64: (_Shrinking(16, 4, 64, 8, 4), _Expanding(128, 4)),
}
_EXPERT_BLOCKINGS = {
    1: (_Shrinking(4, 8, 1024, 1, 4), _Expanding(256, 2)),
    16: (_Shrinking(16, 2, 256, 1, 2), _Expanding(256, 2)),
    64: (_Shrinking(16, 2, 128, 1, 4), _Expanding(128, 4)),
}


class _Launch(NamedTuple):
    num_tiles: int
    tile_rows: int
    arguments: tuple[object, ...]
    options: dict[str, object]


def tile_rows(num_rows: int) -> int:
    return 1 if num_rows <= 8 else 16 if num_rows <= 512 else operands.MOST_TILE_ROWS


def adapt(base: Callable[[], Tensor], x: Tensor, bank: Bank, rows: Rows) -> Tensor:
    launch = _plan(bank, rows)
    shrinking, expanding = (_EXPERT_BLOCKINGS if rows.routing else _BLOCKINGS)[launch.tile_rows]
    shrunk, shrink = _prepare_shrink(x, bank, rows.num_rows, launch, shrinking)
    # A small kernel fits beside the base product. Outside a graph, the host would pay more than that saves.
    if launch.tile_rows == 1 and x.is_cuda and torch.cuda.is_current_stream_capturing():
        main, side = torch.cuda.current_stream(), _side_stream(x.device)
        side.wait_stream(main)
        with torch.cuda.stream(side):
            shrink()
        out = base()
        main.wait_stream(side)
    else:
        out = base()
        shrink()
    _expand(out, shrunk, bank, launch, expanding)
    return out


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _plan(bank: Bank, rows: Rows) -> _Launch:
    routing, order = rows.routing, rows.tiles
    if order is not None:
        size = order.shape[1]
    elif isinstance(routing, SortedRouting) and pairs_per_expert(routing) > 8:
        order, size = routing.order, 16 if pairs_per_expert(routing) <= 32 else 64
    else:
        size = 1 if routing else min(tile_rows(rows.num_rows), 16)
    length = rows.num_rows if order is None else order.numel()
    tensors = bank.values, bank.table, rows.slots, rows.tile_slots, order, routing and routing.experts
    options: dict[str, object] = {
        "SLOT_VALUES": bank.values.shape[1],
        "SLOT_ENTRIES": bank.table.shape[1],
        "SEGMENTS": len(bank.widths),
        "MAX_RANK": _padded_rank(bank),
        "TOP_K": routing.experts.shape[1] if routing else 1,
        "ROWS": size,
        **card_of(bank.values.device).options,
    }
    return _Launch(ceil_div(length, size), size, (*tensors, length, bank.first_entry), options)


def _padded_rank(bank: Bank) -> int:
    chunk: int = CHUNK.value
    return ceil_div(bank.max_rank, chunk) * chunk


def _prepare_shrink(
    x: Tensor, bank: Bank, num_rows: int, launch: _Launch, blocking: _Shrinking
) -> tuple[Tensor, Callable[[], object]]:
    """Where each row's products with its `down` matrices will be, split by split, and what computes them."""
    block = min(blocking.inputs * 2 // bank.values.itemsize, max(ceil_power_of_2(bank.inputs), 16))
    steps = ceil_div(ceil_div(bank.inputs, block), blocking.most_splits)
    splits = 1 if x.dim() == 1 else ceil_div(bank.inputs, block * steps)
    lanes, segments = min(ceil_div(bank.max_rank, blocking.ranks), blocking.most_lanes), len(bank.widths)
    shrunk = x.new_empty((num_rows, segments, splits, _padded_rank(bank)), dtype=torch.float32)
    return shrunk, lambda: shrink_kernel[(launch.num_tiles * splits * segments * lanes,)](
        x,
        shrunk,
        *launch.arguments,
        SPLITS=splits,
        INPUTS=bank.inputs,
        ROWS_PER_INPUT=num_rows // len(x),
        RANKS=blocking.ranks,
        LANES=lanes,
        BLOCK=block,
        STEPS=steps,
        num_warps=blocking.warps,
        **launch.options,
    )


def _expand(out: Tensor, shrunk: Tensor, bank: Bank, launch: _Launch, blocking: _Expanding) -> None:
    blocks = sum(ceil_div(width, blocking.outputs) for width in bank.widths)
    expand_kernel[(launch.num_tiles * blocks,)](
        out,
        shrunk,
        *launch.arguments,
        SPLITS=shrunk.shape[2],
        WIDTHS=bank.widths,
        OUTPUTS=out.shape[1],
        BLOCKS=blocks,
        BLOCK=blocking.outputs,
        num_warps=blocking.warps,
        **launch.options,
    )
