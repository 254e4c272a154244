"""The products in Triton. A program takes a tile of rows, once for each adapter among them.

Ranks are read from the table and worked through sixteen at a time, so one graph serves them all at their own
cost. Where the host has made the tiles, each has one adapter, whose weights are fetched while earlier kernels
still run.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.gpu.launch import await_inputs, card_of, ceil_div, ceil_power_of_2, start_next
from engine.kernels.gpu.routing import pairs_per_expert
from engine.kernels.operands import SortedRouting
from engine_lora.kernels import operands
from engine_lora.kernels.operands import Bank, Rows

_RANKS = tl.constexpr(16)
_RANK, _DOWN, _UP = map(tl.constexpr, (operands.RANK, operands.DOWN, operands.UP))
_BIAS, _GAIN, _FIELDS = map(tl.constexpr, (operands.BIAS, operands.GAIN, operands.FIELDS))


class _Blocking(NamedTuple):
    inputs: int
    most_splits: int
    """Of the inputs, so that few rows still fill the card."""
    most_lanes: int
    """Programs among which a high rank is shared out."""
    shrink_warps: int
    outputs: int
    expand_warps: int


# By the rows of a tile.
_BLOCKINGS = {
    1: _Blocking(512, 16, 8, 4, 256, 4),
    16: _Blocking(512, 16, 4, 4, 256, 4),
    64: _Blocking(128, 4, 4, 4, 128, 4),
}
_EXPERT_BLOCKINGS = {
    1: _Blocking(512, 4, 2, 4, 512, 4),
    16: _Blocking(256, 2, 2, 4, 256, 4),
    64: _Blocking(128, 1, 2, 4, 128, 4),
}


class _Launch(NamedTuple):
    num_tiles: int
    blocking: _Blocking
    arguments: tuple[object, ...]
    options: dict[str, object]


def tile_rows(num_rows: int) -> int:
    return 1 if num_rows == 1 else 16 if num_rows <= 512 else 64


def shrink(x: Tensor, bank: Bank, rows: Rows) -> Tensor:
    num_tiles, blocking, arguments, options = _plan(bank, rows)
    block = min(blocking.inputs * 2 // bank.values.itemsize, max(ceil_power_of_2(bank.inputs), 16))
    steps = ceil_div(ceil_div(bank.inputs, block), blocking.most_splits)
    splits = 1 if x.dim() == 1 else ceil_div(bank.inputs, block * steps)
    chunks, segments = ceil_div(bank.max_rank, _RANKS.value), len(bank.widths)
    lanes = min(chunks, blocking.most_lanes)
    shrunk = x.new_empty((rows.num_rows, splits, segments, chunks * _RANKS.value), dtype=torch.float32)
    _shrink_kernel[(num_tiles * splits * segments * lanes,)](
        x,
        shrunk,
        *arguments,
        SPLITS=shrunk.shape[1],
        INPUTS=bank.inputs,
        ROWS_PER_INPUT=rows.num_rows // len(x),
        LANES=lanes,
        BLOCK=block,
        STEPS=steps,
        num_warps=blocking.shrink_warps,
        **options,
    )
    return shrunk


def expand(out: Tensor, shrunk: Tensor, bank: Bank, rows: Rows) -> None:
    num_tiles, blocking, arguments, options = _plan(bank, rows)
    blocks = sum(ceil_div(width, blocking.outputs) for width in bank.widths)
    _expand_kernel[(num_tiles * blocks,)](
        out,
        shrunk,
        *arguments,
        SPLITS=shrunk.shape[1],
        WIDTHS=bank.widths,
        OUTPUTS=out.shape[1],
        BLOCKS=blocks,
        BLOCK=blocking.outputs,
        num_warps=blocking.expand_warps,
        **options,
    )


def _plan(bank: Bank, rows: Rows) -> _Launch:
    routing, order, size = rows.routing, rows.tiles, 16
    if order is not None:
        size = order.shape[1]
    elif isinstance(routing, SortedRouting) and pairs_per_expert(routing) > 8:
        order, size = routing.order, 16 if pairs_per_expert(routing) <= 128 else 64
    elif routing:
        size = 1
    length = rows.num_rows if order is None else order.numel()
    tensors = bank.values, bank.table, rows.slots, rows.tile_slots, order, routing and routing.experts
    options: dict[str, object] = {
        "SLOT_VALUES": bank.values.shape[1],
        "SLOT_ENTRIES": bank.table.shape[1],
        "SEGMENTS": len(bank.widths),
        "MAX_RANK": ceil_div(bank.max_rank, _RANKS.value) * _RANKS.value,
        "TOP_K": routing.experts.shape[1] if routing else 1,
        "ROWS": size,
        **card_of(bank.values.device).options,
    }
    blocking = (_EXPERT_BLOCKINGS if routing else _BLOCKINGS)[size]
    return _Launch(ceil_div(length, size), blocking, (*tensors, length, bank.first_entry), options)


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
    targets = shrunk + (((rows * SPLITS + split) * SEGMENTS + segment) * MAX_RANK)[:, None]
    while key >= 0:
        entry, is_own = table + (key + first_entry + segment) * _FIELDS, (keys == key)[:, None]
        slot = values + (key // SLOT_ENTRIES).to(tl.int64) * SLOT_VALUES
        rank, down = tl.load(entry + _RANK).to(tl.int32), _start(slot, entry + _DOWN)
        for first in range(lane * _RANKS, rank, LANES * _RANKS):
            ranks = first + tl.arange(0, _RANKS)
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
    sums = tl.zeros([_RANKS, BLOCK] if ROWS == 1 else [ROWS, _RANKS], tl.float32)
    # A wait within a longer loop would keep Triton from pipelining it.
    await_inputs(IS_EARLY and STEPS > 1)
    for step in range(STEPS):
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
    inside, ranks = columns < width, tl.arange(0, _RANKS)
    targets = out + rows[:, None] * OUTPUTS + start + columns
    sources = shrunk + (rows * SPLITS * SEGMENTS + segment) * MAX_RANK
    while key >= 0:
        entry, is_own = table + (key + first_entry + segment) * _FIELDS, keys == key
        slot = values + (key // SLOT_ENTRIES).to(tl.int64) * SLOT_VALUES
        rank = tl.load(entry + _RANK).to(tl.int32)
        has_bias, has_gain = tl.load(entry + _BIAS) >= 0, tl.load(entry + _GAIN) >= 0
        weights = _start(slot, entry + _UP) + ranks[:, None].to(tl.int64) * width + columns
        if rank > 0:
            up = tl.load(weights, (ranks < rank)[:, None] & inside, 0.0)
            await_inputs(IS_EARLY)
            base = tl.load(targets, is_own[:, None] & inside, 0.0)
            sums = tl.zeros([ROWS, BLOCK], tl.float32)
            for first in range(0, rank, _RANKS):
                weights += width * _RANKS
                next_up = tl.load(weights, (ranks + first + _RANKS < rank)[:, None] & inside, 0.0)
                sums = _multiply_up(
                    sums, sources + first, is_own, up, SPLITS, SEGMENTS * MAX_RANK, out.dtype.element_ty
                )
                up = next_up
            sums += base
            if has_bias:
                sums += tl.load(_start(slot, entry + _BIAS) + columns, inside, 0.0)
            if has_gain:
                sums += sums * tl.load(_start(slot, entry + _GAIN) + columns, inside, 0.0)
            tl.store(targets, sums, is_own[:, None] & inside)
        keys, key = _next_key(keys, key, tile_slots)
    await_inputs(IS_EARLY)


@triton.jit
def _multiply_up(
    sums: tl.tensor,
    sources: tl.tensor,
    is_own: tl.tensor,
    up: tl.tensor,
    SPLITS: tl.constexpr,
    SPLIT_STRIDE: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """The splits are added in a fixed order, which atomic additions would not keep."""
    places = sources[:, None] + tl.arange(0, _RANKS)[None, :]
    own = tl.zeros(places.shape, tl.float32)
    for split in tl.static_range(SPLITS):
        own += tl.load(places + split * SPLIT_STRIDE, is_own[:, None], 0.0)
    if sums.shape[0] == 1:
        sums += tl.sum(tl.trans(own) * up.to(tl.float32), 0, keep_dims=True)
    else:
        rounded = own.to(DTYPE)
        sums = tl.dot(rounded, up.to(DTYPE), sums, input_precision="ieee")
        # Tensor cores take 16 bits, and have time to spare for the rest.
        if tl.float32 != DTYPE:
            sums = tl.dot((own - rounded).to(DTYPE), up, sums)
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
