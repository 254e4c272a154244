"""Each pair of a token and an expert, times that expert's matrix.

A program takes a block of one expert's outputs, for a single pair or for a *tile* of that expert's sorted
pairs. There are programs for the most tiles that any routing gives; those left over exit at once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.gpu.block_product import (
    FLOAT32_BLOCKING,
    PACKED_BLOCKINGS,
    Blocking,
    blocking_for,
    launch_within_shared_memory,
    multiply_block,
    one_row_blocking,
)
from engine.kernels.gpu.launch import await_inputs, card_of, ceil_div
from engine.kernels.gpu.routing import most_tiles, pairs_per_expert
from engine.kernels.gpu.tile_decoder import TileDecoder, decode_dense
from engine.kernels.operands import Routing, SortedRouting

_DENSE_BLOCKINGS = (
    Blocking(16, 64, 128, 4, 4),
    Blocking(64, 64, 128, 4, 3),
    Blocking(128, 128, 64, 8, 3, False),
)
_DENSE_BLOCKINGS_LARGE = *_DENSE_BLOCKINGS[:-1], Blocking(128, 256, 64, 8, 4, False)
# Programs that run together cover this many tiles, so that they share both operands in the L2 cache.
_TILES_ABREAST = tl.constexpr(16)


def grouped_linear(x: Tensor, weights: Tensor, slots: Tensor | None, routing: Routing, exact: bool) -> Tensor:
    _, outputs, inputs = weights.shape
    decoder = TileDecoder(decode_dense, outputs, (outputs * inputs, inputs))
    blockings = _DENSE_BLOCKINGS_LARGE if card_of(x.device).is_large else _DENSE_BLOCKINGS
    return decoded_grouped_linear(x, decoder, (weights,), slots, routing, blockings)


def decoded_grouped_linear(
    x: Tensor,
    decoder: TileDecoder,
    tensors: tuple[Tensor, ...],
    slots: Tensor | None,
    routing: Routing,
    blockings: tuple[Blocking, ...] = PACKED_BLOCKINGS,
) -> Tensor:
    """`grouped_linear` with the matrices that `decoder` reads from `tensors`.

    Sorted pairs of 16-bit types get the first of `blockings` with rows for twice an expert's mean number.
    """
    pairs, blocking = routing.experts.numel(), _blocking(x, routing, blockings)
    order, bounds = (routing.order, routing.bounds) if isinstance(routing, SortedRouting) else (None, None)
    out = x.new_empty((pairs, decoder.num_rows))
    if not pairs:
        return out
    launch_within_shared_memory(
        _grouped_kernel[(most_tiles(routing, blocking.rows) * ceil_div(decoder.num_rows, blocking.outputs),)],
        x.contiguous(),
        tuple(tensor.contiguous() for tensor in tensors),
        out,
        None if slots is None else slots.contiguous(),
        routing.experts,
        order,
        bounds,
        DECODE=decoder.decode,
        constants=tuple(map(tl.constexpr, decoder.constants)),
        EXPERTS=routing.num_experts,
        PAIRS_PER_ROW=pairs // x.shape[0],
        OUTPUTS=decoder.num_rows,
        INPUTS=x.shape[1],
        **blocking.options,
        **card_of(x.device).options,
    )
    return out


def _blocking(x: Tensor, routing: Routing, blockings: tuple[Blocking, ...]) -> Blocking:
    if not isinstance(routing, SortedRouting):
        return one_row_blocking(x.shape[1])
    if x.dtype == torch.float32:
        return FLOAT32_BLOCKING
    return blocking_for(2 * pairs_per_expert(routing), blockings)


@triton.jit(do_not_specialize=["slots"])
def _grouped_kernel(
    x: tl.tensor,
    tensors: tl.tuple,
    out: tl.tensor,
    slots: tl.tensor,
    experts: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    DECODE: tl.constexpr,
    constants: tl.tuple,
    EXPERTS: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    WEIGHT_LEADS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    BLOCKS: tl.constexpr = (OUTPUTS + BLOCK_OUTPUTS - 1) // BLOCK_OUTPUTS
    if order is None:
        # The pairs run abreast, so that those of one expert share its weights in the L2 cache.
        num_pairs = tl.num_programs(0) // BLOCKS
        pair, block = tl.program_id(0) % num_pairs, tl.program_id(0) // num_pairs
        expert, pairs, is_live = tl.load(experts + pair), pair + tl.arange(0, 1), tl.full([1], True, tl.int1)
    else:
        expert, block, first, end = _find_tile(bounds, EXPERTS, BLOCKS, BLOCK_ROWS)
        if first >= end:
            return
        places = first + tl.arange(0, BLOCK_ROWS)
        is_live = places < end
        pairs = tl.load(order + places, is_live, 0)

    slot = (expert if slots is None else tl.load(slots + expert, expert >= 0, -1)).to(tl.int64)
    outputs = block.to(tl.int64) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)[:, None]
    sums = tl.zeros([BLOCK_OUTPUTS, BLOCK_ROWS], tl.float32)
    if slot >= 0:
        rows = (pairs // PAIRS_PER_ROW).to(tl.int64)
        read = outputs if OUTPUTS % BLOCK_OUTPUTS == 0 else tl.minimum(outputs, OUTPUTS - 1)
        sums = multiply_block(
            x, rows, is_live, tensors, slot, read, DECODE, constants, INPUTS, BLOCK_INPUTS, WEIGHT_LEADS
        )
    tl.store(
        out + pairs.to(tl.int64)[None, :] * OUTPUTS + outputs, sums, (outputs < OUTPUTS) & is_live[None, :]
    )


@triton.jit
def _find_tile(
    bounds: tl.tensor, EXPERTS: tl.constexpr, BLOCKS: tl.constexpr, BLOCK_ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's expert and block of outputs, where its tile starts, and where the expert's pairs end."""
    groups = tl.arange(0, triton.next_power_of_2(EXPERTS + 1))
    starts = tl.load(bounds + groups, groups <= EXPERTS, 0)
    tiles = tl.cdiv(tl.load(bounds + groups + 1, groups <= EXPERTS, 0) - starts, BLOCK_ROWS)
    is_before = (tl.cumsum(tiles) * BLOCKS <= tl.program_id(0)) & (groups < EXPERTS)
    group = tl.sum(is_before.to(tl.int32))
    program = tl.program_id(0) - tl.sum(tl.where(is_before, tiles, 0)) * BLOCKS

    start, end = tl.load(bounds + group), tl.load(bounds + group + 1)
    first_tile = program // (_TILES_ABREAST * BLOCKS) * _TILES_ABREAST
    abreast = tl.maximum(tl.minimum(tl.cdiv(end - start, BLOCK_ROWS) - first_tile, _TILES_ABREAST), 1)
    program -= first_tile * BLOCKS
    block = program // abreast
    first = tl.where(block < BLOCKS, start + (first_tile + program % abreast) * BLOCK_ROWS, end)
    return group - 1, block, first, end
