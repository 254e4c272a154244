"""The first product: each row times its adapter's `down` matrices."""

import triton
import triton.language as tl

from engine.kernels.gpu.launch import await_inputs
from engine_lora.kernels.gpu.tiles import (
    DOWN,
    FIELDS,
    RANK,
    UNSPECIALIZED,
    next_key,
    open_tile,
    start_of,
)


@triton.jit(do_not_specialize=UNSPECIALIZED)
def shrink_kernel(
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
    rows, keys, key = open_tile(
        tile, slots, tile_slots, order, experts, length, SLOT_ENTRIES, SEGMENTS, TOP_K, ROWS, OVERLAP
    )
    sources = x + (rows // ROWS_PER_INPUT * (1 if x.dtype.element_ty.is_int() else INPUTS))[:, None]
    targets = shrunk + (((rows * SEGMENTS + segment) * SPLITS + split) * MAX_RANK)[:, None]
    while key >= 0:
        entry, is_own = table + (key + first_entry + segment) * FIELDS, (keys == key)[:, None]
        slot = values + (key // SLOT_ENTRIES).to(tl.int64) * SLOT_VALUES
        rank, down = tl.load(entry + RANK).to(tl.int32), start_of(slot, entry + DOWN)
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
        keys, key = next_key(keys, key, tile_slots)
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
