"""The min-p, top-k and top-p cutoffs, without sorting.

Top-k and top-p both ask for the largest bound such that the logits that reach it weigh enough: each logit
weighs 1, or its probability. One program per row narrows a bracket round that bound, to an eighth with each
pass over the row, until the logits left inside fit in registers. Sums have a fixed order, so results repeat.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.gpu.float_order import from_rank, to_rank
from engine.kernels.gpu.launch import ceil_power_of_2

_MAX_LANES = 2048
_LANES_PER_WARP = 256
_STAGES = tl.constexpr(6)
_PIVOTS = tl.constexpr(8)
# Evenly spaced pivots suit real logits. Later passes space them by rank, which ends the search on any input.
_EVEN_PASSES = tl.constexpr(4)
_USUAL_SPREAD = tl.constexpr(24.0)
_LOG2_E = tl.constexpr(math.log2(math.e))


def cutoffs(
    logits: Tensor, temperature: Tensor, min_p: Tensor, top_k: Tensor | None, top_p: Tensor | None
) -> Tensor:
    rows, vocab_size = logits.shape
    out = logits.new_empty(rows)
    lanes = min(max(ceil_power_of_2(vocab_size), _LANES_PER_WARP), _MAX_LANES)
    _cutoff_kernel[(rows,)](
        logits.contiguous(),
        temperature.contiguous(),
        min_p.contiguous(),
        None if top_k is None else top_k.contiguous(),
        None if top_p is None else top_p.contiguous(),
        out,
        VOCAB_SIZE=vocab_size,
        LANES=lanes,
        num_warps=lanes // _LANES_PER_WARP,
        enable_fp_fusion=True,
    )
    return out


@triton.jit(do_not_specialize=["temperatures", "min_ps", "top_ks", "top_ps"])
def _cutoff_kernel(
    logits: tl.tensor,
    temperatures: tl.tensor,
    min_ps: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    out: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    logits += row.to(tl.int64) * VOCAB_SIZE
    temperature, min_p = tl.load(temperatures + row), tl.load(min_ps + row)
    top_k = 0 if top_ks is None else tl.load(top_ks + row)
    top_p = 1.0 if top_ps is None else tl.load(top_ps + row)
    cutoff = tl.full([], -float("inf"), tl.float32)
    if (temperature != 0) & ((min_p > 0) | (top_k > 0) | (top_p < 1)):
        peaks = tl.full([1, LANES], -float("inf"), tl.float32)
        for start in tl.range(0, VOCAB_SIZE, LANES, num_stages=_STAGES):
            peaks = tl.maximum(peaks, _load_logits(logits, start, VOCAB_SIZE, LANES))
        peak = tl.max(peaks)
        if tl.abs(peak) < float("inf"):
            cutoff = peak + temperature * tl.log(min_p)
            if top_ks is not None and top_k > 0:
                cutoff = _search(logits, cutoff, peak, tl.cast(top_k, tl.float32), None, VOCAB_SIZE, LANES)
            if top_ps is not None and top_p < 1:
                sharpness = _LOG2_E / tl.maximum(temperature, 1e-37)
                cutoff = _search(logits, cutoff, peak, top_p, sharpness, VOCAB_SIZE, LANES)
    tl.store(out + row, cutoff)


@triton.jit
def _search(
    logits: tl.tensor,
    floor: tl.tensor,
    peak: tl.tensor,
    wanted: tl.tensor,
    sharpness: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    """The largest bound from `floor` up that keeps `wanted` logits or, given a sharpness, share of mass."""
    # The bound's rank is in [low, high), and the logits from `high` up weigh `above`.
    low, high = to_rank(floor), to_rank(peak) + 1
    above, goal = tl.zeros([], tl.float32), wanted
    held_1 = tl.full([1, LANES], -float("inf"), tl.float32)
    held_2, held_3, held_4 = held_1, held_1, held_1
    passes, overflowed = 0, True
    while overflowed & (high - low > 1):
        pivots = _pivots(low, high, passes)
        tallies = tl.zeros([_PIVOTS, LANES], tl.float32)
        for start in tl.range(0, VOCAB_SIZE, LANES, num_stages=_STAGES):
            tallies += _tally(_load_logits(logits, start, VOCAB_SIZE, LANES), pivots, peak, sharpness)
        weights = tl.sum(tallies, 1, keep_dims=True)
        if sharpness is not None:
            goal = tl.where(passes == 0, wanted * tl.max(weights), goal)
        low, high = _narrow(low, high, pivots, weights >= goal)
        above = tl.max(tl.where(pivots >= high, weights, above))
        inside = tl.max(tl.where(pivots >= low, weights, above)) - above
        # Every logit inside weighs at least as much as one at `low`, which bounds their number.
        if inside <= _weigh(from_rank(low), peak, sharpness) * (LANES // 4):
            held_1, held_2, held_3, held_4, overflowed = _collect(logits, low, high, VOCAB_SIZE, LANES)
        passes += 1

    while high - low > 1:
        pivots = _pivots(low, high, passes + _EVEN_PASSES)
        tallies = _tally(held_1, pivots, peak, sharpness) + _tally(held_2, pivots, peak, sharpness)
        tallies += _tally(held_3, pivots, peak, sharpness) + _tally(held_4, pivots, peak, sharpness)
        low, high = _narrow(low, high, pivots, above + tl.sum(tallies, 1, keep_dims=True) >= goal)
    return from_rank(low)


@triton.jit
def _pivots(low: tl.tensor, high: tl.tensor, passes: tl.tensor) -> tl.tensor:
    """A column of ranks inside the bracket, rising from `low`."""
    steps = tl.arange(0, _PIVOTS)[:, None]
    top = from_rank(high - 1)
    even = to_rank(top - tl.minimum(top - from_rank(low), _USUAL_SPREAD) * (1 - steps / _PIVOTS))
    pivots = tl.where(passes < _EVEN_PASSES, even, low + (high - low) * steps // _PIVOTS)
    return tl.where(steps == 0, low, tl.minimum(tl.maximum(pivots, low), high - 1))


@triton.jit
def _narrow(
    low: tl.tensor, high: tl.tensor, pivots: tl.tensor, keeps_enough: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    return tl.max(tl.where(keeps_enough, pivots, low)), tl.min(tl.where(keeps_enough, high, pivots))


@triton.jit
def _collect(
    logits: tl.tensor, low: tl.tensor, high: tl.tensor, VOCAB_SIZE: tl.constexpr, LANES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The last four logits strictly inside the bracket that each lane saw, and whether any saw more."""
    bottom, top = from_rank(low), from_rank(high)
    dropped = tl.full([1, LANES], -float("inf"), tl.float32)
    held_1, held_2, held_3, held_4 = dropped, dropped, dropped, dropped
    for start in tl.range(0, VOCAB_SIZE, LANES, num_stages=_STAGES):
        values = _load_logits(logits, start, VOCAB_SIZE, LANES)
        is_inside = (values > bottom) & (values < top)
        dropped = tl.where(is_inside, held_4, dropped)
        held_4 = tl.where(is_inside, held_3, held_4)
        held_3 = tl.where(is_inside, held_2, held_3)
        held_2 = tl.where(is_inside, held_1, held_2)
        held_1 = tl.where(is_inside, values, held_1)
    return held_1, held_2, held_3, held_4, tl.max(dropped) > -float("inf")


@triton.jit
def _load_logits(
    logits: tl.tensor, start: tl.tensor, VOCAB_SIZE: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    tokens = start + tl.arange(0, LANES)[None, :]
    return tl.load(logits + tokens, tokens < VOCAB_SIZE, -float("inf"))


@triton.jit
def _tally(values: tl.tensor, pivots: tl.tensor, peak: tl.tensor, sharpness: tl.tensor) -> tl.tensor:
    # A product rather than a selection, which runs at half the rate.
    return (values >= from_rank(pivots)).to(tl.float32) * _weigh(values, peak, sharpness)


@triton.jit
def _weigh(values: tl.tensor, peak: tl.tensor, sharpness: tl.tensor) -> tl.tensor:
    return 1.0 if sharpness is None else tl.exp2((values - peak) * sharpness)
