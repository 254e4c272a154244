"""Sending tokens to experts, and mixing what comes back."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.gpu.float_order import to_rank
from engine.kernels.gpu.launch import await_inputs, card_of, ceil_div, ceil_power_of_2
from engine.kernels.layout import TokenLayout
from engine.kernels.operands import Routing, SortedRouting

__all__ = ["pairs_per_expert"]

_SORT_LANES = 2048
_MIX_BLOCK = 1024
_NAN_RANK = tl.constexpr(2**31 - 1)


def pairs_per_expert(routing: Routing) -> float:
    """The mean at the next power of two of tokens, so that those reach every kernel that this selects."""
    tokens, top_k = routing.experts.shape
    return ceil_power_of_2(tokens) * top_k / routing.num_experts


def most_tiles(routing: Routing, size: int) -> int:
    """A tile has up to `size` pairs of one expert, or of none. No routing of as many pairs makes more."""
    pairs = routing.experts.numel()
    return min(pairs, (pairs + (routing.num_experts + 1) * (size - 1)) // size)


def route(logits: Tensor, top_k: int, renormalize: bool, layout: TokenLayout) -> Routing:
    tokens, num_experts = logits.shape
    experts = logits.new_empty((tokens, top_k), dtype=torch.int32)
    shares = logits.new_empty((tokens, top_k), dtype=torch.float32)
    _choose_kernel[(tokens,)](
        logits.contiguous(),
        layout.sequences,
        experts,
        shares,
        EXPERTS=num_experts,
        TOP_K=top_k,
        RENORMALIZE=renormalize,
        num_warps=1,
        **card_of(logits.device).options,
    )
    routing = Routing(experts, shares, num_experts)
    # Pairs that seldom share an expert gain nothing from being multiplied together.
    is_sparse = tokens == 1 or pairs_per_expert(routing) <= 1 / 4
    return routing if is_sparse else sort_pairs(routing)


def sort_pairs(routing: Routing) -> SortedRouting:
    experts, pairs, num_experts = routing.experts, routing.experts.numel(), routing.num_experts
    order, bounds = experts.new_empty(pairs), experts.new_empty(num_experts + 2)
    _sort_kernel[(num_experts + 1,)](
        experts, order, bounds, pairs, _SORT_LANES, num_warps=8, **card_of(experts.device).options
    )
    return SortedRouting(experts, routing.shares, num_experts, order, bounds)


def mix_experts(outputs: Tensor, routing: Routing, gains: Tensor | None = None) -> Tensor:
    (tokens, top_k), width = routing.shares.shape, outputs.shape[1]
    out = outputs.new_empty((tokens, width))
    _mix_kernel[(tokens, ceil_div(width, _MIX_BLOCK))](
        outputs.contiguous(),
        routing.shares,
        routing.experts,
        gains,
        out,
        top_k,
        width,
        _MIX_BLOCK,
        **card_of(out.device).options,
    )
    return out


@triton.jit(do_not_specialize=["sequences"])
def _choose_kernel(
    logits: tl.tensor,
    sequences: tl.tensor,
    experts: tl.tensor,
    shares: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    is_real = tl.load(sequences + token) >= 0
    LANES: tl.constexpr = triton.next_power_of_2(EXPERTS)
    candidates = tl.arange(0, LANES)
    values = tl.load(logits + token * EXPERTS + candidates, candidates < EXPERTS, -float("inf"))
    values = values.to(tl.float32)

    # Integers have a total order, and a warp finds their maximum in one instruction.
    ranks = tl.where(values == values, to_rank(values).to(tl.int32), _NAN_RANK)
    # The lowest bits break ties. Widening a 16-bit float has left 13 of them without meaning.
    if logits.dtype.element_ty == tl.float32 or LANES > 1 << 13:
        ranks = ranks.to(tl.int64) * LANES
    ranks = (ranks | LANES - 1) - candidates
    TAKEN: tl.constexpr = 1 - 2 ** (ranks.dtype.int_bitwidth - 1)
    places = tl.full([LANES], TOP_K, tl.int32)
    for place in tl.range(TOP_K, loop_unroll_factor=8):
        is_best = ranks == tl.max(ranks)
        ranks, places = tl.where(is_best, TAKEN, ranks), tl.where(is_best, place, places)

    is_chosen = places < TOP_K
    weights = tl.exp(values - tl.max(values))
    weights /= tl.sum(tl.where(is_chosen, weights, 0.0) if RENORMALIZE else weights)
    tl.store(experts + token * TOP_K + places, tl.where(is_real, candidates, -1), is_chosen)
    tl.store(shares + token * TOP_K + places, tl.where(is_real, weights, 0.0), is_chosen)


# Loads that are known to be aligned would get another layout than the scattered stores.
@triton.jit(do_not_specialize=["experts", "num_pairs"])
def _sort_kernel(
    experts: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    num_pairs: tl.tensor,
    LANES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A program for each expert counts the pairs of lower experts, then lists its own after them.

    Each lane lists the pairs that it saw in a stretch of its own, so the loops need no exchange among lanes.
    """
    await_inputs(OVERLAP)
    expert = tl.program_id(0) - 1
    lower, own = tl.zeros([LANES], tl.int32), tl.zeros([LANES], tl.int32)
    for start in range(0, num_pairs, LANES):
        pairs = start + tl.arange(0, LANES)
        chosen = tl.load(experts + pairs, pairs < num_pairs, expert + 1)
        lower, own = lower + (chosen < expert), own + (chosen == expert)
    first = tl.sum(lower)
    cursors = order + first + tl.cumsum(own) - own
    for start in range(0, num_pairs, LANES):
        pairs = start + tl.arange(0, LANES)
        is_own = tl.load(experts + pairs, pairs < num_pairs, expert + 1) == expert
        tl.store(cursors, pairs, is_own)
        cursors += is_own.to(tl.int32)
    tl.store(bounds + expert + 1, first)
    tl.store(bounds + expert + 2, num_pairs, tl.program_id(0) == tl.num_programs(0) - 1)


@triton.jit
def _mix_kernel(
    outputs: tl.tensor,
    shares: tl.tensor,
    experts: tl.tensor,
    gains: tl.tensor,
    out: tl.tensor,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    features = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = features < WIDTH
    sums = tl.zeros([BLOCK], tl.float32)
    for place in tl.range(TOP_K, loop_unroll_factor=8):
        pair = token * TOP_K + place
        share = tl.load(shares + pair)
        if gains is not None:
            share *= tl.load(gains + tl.maximum(tl.load(experts + pair), 0))
        sums += tl.load(outputs + pair * WIDTH + features, inside).to(tl.float32) * share
    tl.store(out + token * WIDTH + features, sums, inside)
