"""The second product: what the first gave times the `up` matrices, added to the base product."""

import triton
import triton.language as tl

from engine.kernels.gpu.launch import await_inputs, prefetch
from engine_lora.kernels.gpu.tiles import (
    BIAS,
    CHUNK,
    FIELDS,
    GAIN,
    RANK,
    UNSPECIALIZED,
    UP,
    next_key,
    open_tile,
    start_of,
)


@triton.jit(do_not_specialize=UNSPECIALIZED)
def expand_kernel(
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
    rows, keys, key = open_tile(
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
        entry, is_own = table + (key + first_entry + segment) * FIELDS, keys == key
        slot = values + (key // SLOT_ENTRIES).to(tl.int64) * SLOT_VALUES
        rank, up = tl.load(entry + RANK).to(tl.int32), start_of(slot, entry + UP)
        has_bias, has_gain = tl.load(entry + BIAS) >= 0, tl.load(entry + GAIN) >= 0
        if rank > 0:
            if ROWS == 1:
                tl.static_assert(SPLITS == 1)
                if IS_EARLY:
                    _prefetch_block(up, rank, block * BLOCK, width, BLOCK)
                await_inputs(IS_EARLY)
                sums = tl.load(targets, inside, 0.0).to(tl.float32)
                sums = _add_to_row(sums, shrunk + tl.sum(sources), up + columns, inside, rank, width)
            else:
                ranks = tl.arange(0, CHUNK)[:, None]
                chunk = tl.load(up + ranks * width + columns, (ranks < rank) & inside, 0.0)
                await_inputs(IS_EARLY)
                base, sums = (
                    tl.load(targets, is_own[:, None] & inside, 0.0),
                    tl.zeros([ROWS, BLOCK], tl.float32),
                )
                sums = _add_to_tile(sums, shrunk + sources, is_own, chunk, SPLITS, MAX_RANK)
                for first in range(CHUNK, rank if MAX_RANK > CHUNK else CHUNK, CHUNK):
                    later = ranks + first
                    more = tl.load(up + later * width + columns, (later < rank) & inside, 0.0)
                    sums = _add_to_tile(sums, shrunk + sources + first, is_own, more, SPLITS, MAX_RANK)
                sums += base
            if has_bias:
                sums += tl.load(start_of(slot, entry + BIAS) + columns, inside, 0.0)
            if has_gain:
                sums += sums * tl.load(start_of(slot, entry + GAIN) + columns, inside, 0.0)
            tl.store(targets, sums, is_own[:, None] & inside)
        keys, key = next_key(keys, key, tile_slots)
    await_inputs(IS_EARLY)


@triton.jit
def _prefetch_block(
    up: tl.tensor, rank: tl.tensor, first_column: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr
) -> None:
    # An address in each line of the cache.
    columns = tl.minimum(first_column + 64 * tl.arange(0, BLOCK // 64), width - 1)[None, :]
    for first in range(0, rank, CHUNK):
        prefetch(up + tl.minimum(first + tl.arange(0, CHUNK), rank - 1)[:, None] * width + columns)


@triton.jit
def _add_to_row(
    sums: tl.tensor, shrunk: tl.tensor, up: tl.tensor, inside: tl.tensor, rank: tl.tensor, width: tl.tensor
) -> tl.tensor:
    """Rank by rank, so that each thread keeps to its own columns and none waits for another."""
    for first in range(0, rank, CHUNK):
        for index in tl.static_range(CHUNK):
            is_in_rank = first + index < rank
            own = tl.load(shrunk + first + index, is_in_rank, 0.0)
            # Triton 3.9's interpreter makes an integer of this `&`.
            sums += own * tl.load(up + (first + index) * width, (inside & is_in_rank) != 0, 0.0)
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
    places = sources[:, None, None] + splits * MAX_RANK + tl.arange(0, CHUNK)[None, None, :]
    own = tl.sum(tl.load(places, is_own[:, None, None] & (splits < SPLITS), 0.0), 1)
    rounded = own.to(up.dtype)
    sums = tl.dot(rounded, up, sums, input_precision="ieee")
    # Tensor cores take 16 bits, and have time to spare for the rest.
    if up.dtype != tl.float32:
        sums = tl.dot((own - rounded).to(up.dtype), up, sums)
    return sums
