"""The products in Triton. A program takes a tile of rows, once for each adapter among them.

Ranks are read from the table and worked through in chunks, so one graph serves them all at their own cost.
Where the host has made the tiles, each has one adapter, whose weights are fetched while earlier kernels still
run.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.gpu.launch import await_inputs, card_of, ceil_div, ceil_power_of_2, prefetch, start_next
from engine.kernels.gpu.routing import pairs_per_expert
from engine.kernels.operands import SortedRouting
from engine_lora.kernels import operands
from engine_lora.kernels.operands import Bank, Rows

# The least that tensor cores take.
_CHUNK = tl.constexpr(16)
_RANK, _DOWN, _UP = map(tl.constexpr, (operands.RANK, operands.DOWN, operands.UP))
_BIAS, _GAIN, _FIELDS = map(tl.constexpr, (operands.BIAS, operands.GAIN, operands.FIELDS))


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
    chunk: int = _CHUNK.value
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
    return shrunk, lambda: _shrink_kernel[(launch.num_tiles * splits * segments * lanes,)](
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
    _expand_kernel[(launch.num_tiles * blocks,)](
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


_UNSPECIALIZED = ["slots", "tile_slots", "order", "experts", "length", "first_entry"]


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def _shrink_kernel(
    x: tl.tensor,
    shrunk: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    slots: tl.tensor,
    tile_slots: tl.tensor,
    order: tl.tensor,
    experts: tl.tensor,
    length: tl.tensor,
    first_entry: tl.tensor,
    SLOT_VALUES: tl.constexpr,
    SLOT_ENTRIES: tl.constexpr,
    SPLITS: tl.constexpr,
    SEGMENTS: tl.constexpr,
    MAX_RANK: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS_PER_INPUT: tl.constexpr,
    TOP_K: tl.constexpr,
    ROWS: tl.constexpr,
    RANKS: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
    STEPS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    IS_EARLY: tl.constexpr = OVERLAP and tile_slots is not None
    # Neighbouring programs read the same part of `x`.
    program = tl.program_id(0)
    lane, segment = program % LANES, program // LANES % SEGMENTS
    split, tile = program // (LANES * SEGMENTS) % SPLITS, program // (LANES * SEGMENTS * SPLITS)
    rows, keys, key = _open_tile(
        tile, slots, tile_slots, order, experts, length, SLOT_ENTRIES, SEGMENTS, TOP_K, ROWS, OVERLAP
    )
    sources = x + (rows // ROWS_PER_INPUT * (1 if x.dtype.element_ty.is_int() else INPUTS))[:, None]
    targets = shrunk + (((rows * SEGMENTS + segment) * SPLITS + split) * MAX_RANK)[:, None]
    while key >= 0:
        entry, is_own = table + (key + first_entry + segment) * _FIELDS, (keys == key)[:, None]
        slot = values + (key // SLOT_ENTRIES).to(tl.int64) * SLOT_VALUES
        rank, down = tl.load(entry + _RANK).to(tl.int32), _start(slot, entry + _DOWN)
        # Pipelining this loop would move its reads of `x` ahead of the wait.
        for first in tl.range(lane * RANKS, rank, LANES * RANKS, num_stages=1):
            ranks = first + tl.arange(0, RANKS)
            weights = down + ranks.to(tl.int64) * INPUTS
            if x.dtype.element_ty.is_int():
                await_inputs(IS_EARLY)
                sums = tl.load(weights[None, :] + tl.load(sources, is_own, 0), (ranks < rank)[None, :], 0.0)
            else:
                sums = _multiply_down(
                    sources, is_own, weights, ranks < rank, split, INPUTS, BLOCK, STEPS, IS_EARLY
                )
            tl.store(targets + ranks[None, :], sums, is_own)
        keys, key = _next_key(keys, key, tile_slots)
    await_inputs(IS_EARLY)


@triton.jit
def _multiply_down(
    sources: tl.tensor,
    is_own: tl.tensor,
    weights: tl.tensor,
    is_in_rank: tl.tensor,
    split: tl.tensor,
    INPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    STEPS: tl.constexpr,
    IS_EARLY: tl.constexpr,
) -> tl.tensor:
    """`[rows, ranks]`, over one split's inputs."""
    ROWS: tl.constexpr = sources.shape[0]
    RANKS: tl.constexpr = weights.shape[0]
    sums = tl.zeros([RANKS, BLOCK] if ROWS == 1 else [ROWS, RANKS], tl.float32)
    # A longer loop is pipelined, so the wait must come before it.
    await_inputs(IS_EARLY and STEPS > 1)
    for step in tl.range(STEPS, loop_unroll_factor=4 if ROWS == 1 else 1):
        inputs = (split * STEPS + step) * BLOCK + tl.arange(0, BLOCK)[None, :]
        inside = (inputs < INPUTS) | (INPUTS % (BLOCK * STEPS) == 0)
        down = tl.load(weights[:, None] + inputs, is_in_rank[:, None] & inside, 0.0)
        await_inputs(IS_EARLY and STEPS == 1)
        own = tl.load(sources + inputs, is_own & inside, 0.0)
        if ROWS == 1:
            sums += down.to(tl.float32) * own.to(tl.float32)
        else:
            sums = tl.dot(own, tl.trans(down.to(own.dtype)), sums, input_precision="ieee")
    if ROWS == 1:
        sums = tl.sum(sums, 1)[None, :]
    return sums


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def _expand_kernel(
    out: tl.tensor,
    shrunk: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    slots: tl.tensor,
    tile_slots: tl.tensor,
    order: tl.tensor,
    experts: tl.tensor,
    length: tl.tensor,
    first_entry: tl.tensor,
    SLOT_VALUES: tl.constexpr,
    SLOT_ENTRIES: tl.constexpr,
    SPLITS: tl.constexpr,
    SEGMENTS: tl.constexpr,
    MAX_RANK: tl.constexpr,
    WIDTHS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TOP_K: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    IS_EARLY: tl.constexpr = OVERLAP and tile_slots is not None
    tile, block = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS
    rows, keys, key = _open_tile(
        tile, slots, tile_slots, order, experts, length, SLOT_ENTRIES, SEGMENTS, TOP_K, ROWS, OVERLAP
    )
    # Selecting among constants lets the compiler see how the segments are aligned.
    segment, start = tl.full([], 0, tl.int32), tl.full([], 0, tl.int32)
    width = tl.full([], WIDTHS[0], tl.int32)
    for number in tl.static_range(1, SEGMENTS):
        is_later = block * BLOCK >= width
        block = tl.where(is_later, block - tl.cdiv(width, BLOCK), block)
        start = tl.where(is_later, start + width, start)
        segment, width = tl.where(is_later, number, segment), tl.where(is_later, WIDTHS[number], width)
    columns = block * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside, targets = columns < width, out + rows[:, None] * OUTPUTS + start + columns
    sources = (rows * SEGMENTS + segment) * (SPLITS * MAX_RANK)
    while key >= 0:
        entry, is_own = table + (key + first_entry + segment) * _FIELDS, keys == key
        slot = values + (key // SLOT_ENTRIES).to(tl.int64) * SLOT_VALUES
        rank, up = tl.load(entry + _RANK).to(tl.int32), _start(slot, entry + _UP)
        has_bias, has_gain = tl.load(entry + _BIAS) >= 0, tl.load(entry + _GAIN) >= 0
        if rank > 0:
            if ROWS == 1:
                tl.static_assert(SPLITS == 1)
                if IS_EARLY:
                    _prefetch_block(up, rank, block * BLOCK, width, BLOCK)
                await_inputs(IS_EARLY)
                sums = tl.load(targets, inside, 0.0).to(tl.float32)
                sums = _add_to_row(sums, shrunk + tl.sum(sources), up + columns, inside, rank, width)
            else:
                ranks = tl.arange(0, _CHUNK)[:, None]
                chunk = tl.load(up + ranks * width + columns, (ranks < rank) & inside, 0.0)
                await_inputs(IS_EARLY)
                base, sums = (
                    tl.load(targets, is_own[:, None] & inside, 0.0),
                    tl.zeros([ROWS, BLOCK], tl.float32),
                )
                sums = _add_to_tile(sums, shrunk + sources, is_own, chunk, SPLITS, MAX_RANK)
                for first in range(_CHUNK, rank if MAX_RANK > _CHUNK else _CHUNK, _CHUNK):
                    later = ranks + first
                    more = tl.load(up + later * width + columns, (later < rank) & inside, 0.0)
                    sums = _add_to_tile(sums, shrunk + sources + first, is_own, more, SPLITS, MAX_RANK)
                sums += base
            if has_bias:
                sums += tl.load(_start(slot, entry + _BIAS) + columns, inside, 0.0)
            if has_gain:
                sums += sums * tl.load(_start(slot, entry + _GAIN) + columns, inside, 0.0)
            tl.store(targets, sums, is_own[:, None] & inside)
        keys, key = _next_key(keys, key, tile_slots)
    await_inputs(IS_EARLY)


@triton.jit
def _prefetch_block(
    up: tl.tensor, rank: tl.tensor, first_column: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr
) -> None:
    # An address in each line of the cache.
    columns = tl.minimum(first_column + 64 * tl.arange(0, BLOCK // 64), width - 1)[None, :]
    for first in range(0, rank, _CHUNK):
        prefetch(up + tl.minimum(first + tl.arange(0, _CHUNK), rank - 1)[:, None] * width + columns)


@triton.jit
def _add_to_row(
    sums: tl.tensor, shrunk: tl.tensor, up: tl.tensor, inside: tl.tensor, rank: tl.tensor, width: tl.tensor
) -> tl.tensor:
    """Rank by rank, so that each thread keeps to its own columns and none waits for another."""
    for first in range(0, rank, _CHUNK):
        for index in tl.static_range(_CHUNK):
            is_in_rank = first + index < rank
            own = tl.load(shrunk + first + index, is_in_rank, 0.0)
            sums += own * tl.load(up + (first + index) * width, inside & is_in_rank, 0.0)
    return sums


@triton.jit
def _add_to_tile(
    sums: tl.tensor,
    sources: tl.tensor,
    is_own: tl.tensor,
    up: tl.tensor,
    SPLITS: tl.constexpr,
    MAX_RANK: tl.constexpr,
) -> tl.tensor:
    """For one chunk of ranks. The splits are added in a fixed order, unlike with atomic additions."""
    splits = tl.arange(0, triton.next_power_of_2(SPLITS))[None, :, None]
    places = sources[:, None, None] + splits * MAX_RANK + tl.arange(0, _CHUNK)[None, None, :]
    own = tl.sum(tl.load(places, is_own[:, None, None] & (splits < SPLITS), 0.0), 1)
    rounded = own.to(up.dtype)
    sums = tl.dot(rounded, up, sums, input_precision="ieee")
    # Tensor cores take 16 bits, and have time to spare for the rest.
    if up.dtype != tl.float32:
        sums = tl.dot((own - rounded).to(up.dtype), up, sums)
    return sums


@triton.jit
def _open_tile(
    tile: tl.tensor,
    slots: tl.tensor,
    tile_slots: tl.tensor,
    order: tl.tensor,
    experts: tl.tensor,
    length: tl.tensor,
    SLOT_ENTRIES: tl.constexpr,
    SEGMENTS: tl.constexpr,
    TOP_K: tl.constexpr,
    ROWS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Its rows, their *keys*, and the first key to work on.

    A key is -1, or counts entries through all slots, from the site's first to the row's.
    """
    rows = tile * ROWS + tl.arange(0, ROWS)
    if tile_slots is not None:
        start_next(OVERLAP)
        key, rows = tl.load(tile_slots + tile) * SLOT_ENTRIES, tl.load(order + rows)
        keys = tl.where(rows >= 0, key, -1)
    else:
        await_inputs(OVERLAP)
        inside = rows < length
        if order is not None:
            rows = tl.load(order + rows, inside, 0)
        keys = tl.load(slots + rows // TOP_K, inside, -1) * SLOT_ENTRIES
        if experts is not None:
            chosen = tl.load(experts + rows, inside, -1)
            keys = tl.where(chosen >= 0, keys + chosen * SEGMENTS, -1)
        key = tl.max(keys)
    return rows.to(tl.int64), keys, key


@triton.jit
def _next_key(keys: tl.tensor, key: tl.tensor, tile_slots: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    if tile_slots is not None or keys.shape[0] == 1:
        key = key * 0 - 1
    else:
        keys = tl.where(keys == key, -1, keys)
        key = tl.max(keys)
    return keys, key


@triton.jit
def _start(slot: tl.tensor, field: tl.tensor) -> tl.tensor:
    """Where the values that an entry's field points to start."""
    return slot + tl.multiple_of(tl.load(field), 64)
