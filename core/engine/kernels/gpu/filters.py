"""The min-p, top-k and top-p cutoffs, without sorting.

Top-k and top-p both ask for the largest bound such that the logits that reach it weigh enough: each logit
weighs 1, or its probability. One program per row narrows a bracket round that bound, a quarter for each pass
over the row, until the logits left inside fit in registers. Sums have a fixed order, so results repeat.
"""

import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.gpu.launch import ceil_power_of_2

_MAX_LANES = 4096
# Evenly spaced pivots suit real logits. Later passes space them by rank, which ends the search on any input.
_EVEN_PASSES = tl.constexpr(6)
_USUAL_SPREAD = tl.constexpr(24.0)


def cutoffs(
    logits: Tensor, temperature: Tensor, min_p: Tensor, top_k: Tensor | None, top_p: Tensor | None
) -> Tensor:
    rows, vocab_size = logits.shape
    out = logits.new_empty(rows)
    lanes = min(max(ceil_power_of_2(vocab_size), 128), _MAX_LANES)
    _cutoff_kernel[(rows,)](
        logits.contiguous(),
        temperature.contiguous(),
        min_p.contiguous(),
        None if top_k is None else top_k.contiguous(),
        None if top_p is None else top_p.contiguous(),
        out,
        VOCAB_SIZE=vocab_size,
        LANES=lanes,
        num_warps=max(lanes // 256, 1),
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
        peaks = tl.full([LANES], -float("inf"), tl.float32)
        for start in tl.range(0, VOCAB_SIZE, LANES, num_stages=4):
            peaks = tl.maximum(peaks, _load_logits(logits, start, VOCAB_SIZE, LANES))
        peak = tl.max(peaks)
        if tl.abs(peak) < float("inf"):
            cutoff = peak + temperature * tl.log(min_p)
            if top_ks is not None and top_k > 0:
                cutoff = _search(logits, cutoff, peak, top_k.to(tl.float32), None, VOCAB_SIZE, LANES)
            if top_ps is not None and top_p < 1:
                cutoff = _search(logits, cutoff, peak, top_p, 1 / temperature, VOCAB_SIZE, LANES)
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
    """The largest bound from `floor` up that keeps `wanted` logits, or with a sharpness that share of mass."""
    # The bound's rank is in [low, high), and the logits from `high` up weigh `above`.
    low, high = _rank(floor), _rank(peak) + 1
    above, goal = tl.zeros([], tl.float32), wanted
    # Each lane holds the last four logits that it saw inside the bracket.
    held_1 = tl.full([LANES], -float("inf"), tl.float32)
    held_2, held_3, held_4 = held_1, held_1, held_1
    passes, overflowed = 0, True
    while overflowed & (high - low > 1):
        bottom, top = _unrank(low), _unrank(high)
        pivot_1 = _pivot(low, high, 1, passes)
        pivot_2 = _pivot(low, high, 2, passes)
        pivot_3 = _pivot(low, high, 3, passes)
        total = tl.zeros([LANES], tl.float32)
        tally_1, tally_2, tally_3 = total, total, total
        held_1 = tl.full([LANES], -float("inf"), tl.float32)
        held_2, held_3, held_4, dropped = held_1, held_1, held_1, held_1
        for start in tl.range(0, VOCAB_SIZE, LANES, num_stages=4):
            values = _load_logits(logits, start, VOCAB_SIZE, LANES)
            weights = _weigh(values, peak, sharpness)
            total += tl.where(values >= floor, weights, 0.0)
            tally_1 += tl.where(values >= _unrank(pivot_1), weights, 0.0)
            tally_2 += tl.where(values >= _unrank(pivot_2), weights, 0.0)
            tally_3 += tl.where(values >= _unrank(pivot_3), weights, 0.0)
            is_inside = (values > bottom) & (values < top)
            dropped = tl.where(is_inside, held_4, dropped)
            held_4 = tl.where(is_inside, held_3, held_4)
            held_3 = tl.where(is_inside, held_2, held_3)
            held_2 = tl.where(is_inside, held_1, held_2)
            held_1 = tl.where(is_inside, values, held_1)
        if sharpness is not None:
            goal = wanted * tl.sum(total)
        low, high, above = _narrow(low, high, above, pivot_1, tl.sum(tally_1), goal)
        low, high, above = _narrow(low, high, above, pivot_2, tl.sum(tally_2), goal)
        low, high, above = _narrow(low, high, above, pivot_3, tl.sum(tally_3), goal)
        passes, overflowed = passes + 1, tl.max(dropped) > -float("inf")

    held = tl.join(tl.join(held_1, held_2), tl.join(held_3, held_4))
    held_weights = tl.where(held < _unrank(high), _weigh(held, peak, sharpness), 0.0)
    while high - low > 1:
        middle = (low + high) >> 1
        weight = above + tl.sum(tl.sum(tl.sum(tl.where(held >= _unrank(middle), held_weights, 0.0), 2), 1))
        low, high, _ = _narrow(low, high, above, middle, weight, goal)
    return _unrank(low)


@triton.jit
def _pivot(low: tl.tensor, high: tl.tensor, QUARTERS: tl.constexpr, passes: tl.tensor) -> tl.tensor:
    top = _unrank(high - 1)
    even = _rank(top - tl.minimum(top - _unrank(low), _USUAL_SPREAD) * (1 - QUARTERS / 4))
    pivot = tl.where(passes < _EVEN_PASSES, even, low + (high - low) * QUARTERS // 4)
    return tl.minimum(tl.maximum(pivot, low + 1), high - 1)


@triton.jit
def _narrow(
    low: tl.tensor, high: tl.tensor, above: tl.tensor, pivot: tl.tensor, weight: tl.tensor, goal: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The bracket after learning that the logits from `pivot` up have this weight."""
    raises, lowers = (pivot < high) & (weight >= goal), (pivot < high) & (weight < goal)
    return tl.where(raises, pivot, low), tl.where(lowers, pivot, high), tl.where(lowers, weight, above)


@triton.jit
def _load_logits(
    logits: tl.tensor, start: tl.tensor, VOCAB_SIZE: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    tokens = start + tl.arange(0, LANES)
    return tl.load(logits + tokens, tokens < VOCAB_SIZE, -float("inf"))


@triton.jit
def _weigh(values: tl.tensor, peak: tl.tensor, sharpness: tl.tensor) -> tl.tensor:
    return 1.0 if sharpness is None else tl.exp((values - peak) * sharpness)


@triton.jit
def _rank(value: tl.tensor) -> tl.tensor:
    """Numbers the float32 values consecutively, with both zeros at 0."""
    bits = value.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits).to(tl.int64)


@triton.jit
def _unrank(rank: tl.tensor) -> tl.tensor:
    magnitude = tl.abs(rank).to(tl.int32).to(tl.float32, bitcast=True)
    return tl.where(rank < 0, -magnitude, magnitude)
