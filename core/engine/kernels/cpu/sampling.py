"""Sampling filters and the draw itself, a row of logits per task."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from engine.kernels.cpu.codegen import inlined, routine
from engine.kernels.cpu.launch import Kernel
from engine.kernels.cpu.pointers import Floats, Ints, Pointer, pointer_to
from engine.kernels.cpu.target import LANES
from engine.kernels.cpu.tensors import FLOAT, INT, address
from engine.kernels.cpu.vector_math import exp, fill, load_part, max_lanes, maximum, minimum
from engine.kernels.cpu.vectors import (
    Vector,
    lane,
    lane_numbers,
    lowest_bit,
    mask_bits,
    reinterpret,
    splat,
    to_floats,
)
from engine.kernels.cpu.workers import Worker, claim, count_workers
from engine.kernels.reference import LARGEST_UNIFORM, MIX_FIRST, MIX_SECOND, TOKEN_STRIDE

_BUCKETS = 2048
_BY_COUNT: Any = np.float32(0)  # in place of a temperature
_EVERY_LANE = (1 << LANES) - 1


def mask_logits(logits: Tensor, masks: Tensor, mask_of: Tensor) -> None:
    (rows, size), words = logits.shape, masks.shape[1]
    sources = address(masks, INT, (len(masks), -(-size // 32))), address(mask_of, INT, (rows,))
    _mask(count_workers(rows, 1), address(logits, FLOAT), *sources, rows, size, words)


def cutoffs(
    logits: Tensor, temperature: Tensor, min_p: Tensor, top_k: Tensor | None, top_p: Tensor | None
) -> Tensor:
    rows, size = logits.shape
    sources = address(logits, FLOAT), address(temperature, FLOAT, (rows,)), address(min_p, FLOAT, (rows,))
    counts = 0 if top_k is None else address(top_k, INT, (rows,))
    shares = 0 if top_p is None else address(top_p, FLOAT, (rows,))
    out = logits.new_empty(rows)
    filters = counts, top_k is not None, shares, top_p is not None
    _find_cutoffs(
        count_workers(rows, 1), out.data_ptr(), *sources, *filters, rows, size, scratch=2 * _BUCKETS
    )
    return out


def draw(logits: Tensor, temperature: Tensor, cutoffs: Tensor, noise_keys: Tensor) -> Tensor:
    rows, size = logits.shape
    sources = address(logits, FLOAT), address(temperature, FLOAT, (rows,)), address(cutoffs, FLOAT, (rows,))
    keys = address(noise_keys, INT, (rows, 2))
    out = noise_keys.new_empty(rows)
    _draw(count_workers(rows, 1), out.data_ptr(), *sources, keys, rows, size)
    return out


@Kernel
def _mask(
    worker: Worker, all_logits: Floats, masks: Ints, mask_of: Ints, rows: int, size: int, words: int
) -> None:
    for row in claim(worker, rows):
        logits, mask = all_logits + row * size, masks + mask_of[row] * words
        for word in range(words):
            banned = ~mask[word] & ((1 << min(32, size - 32 * word)) - 1)
            while banned:
                logits[32 * word + lowest_bit(banned)] = -math.inf
                banned &= banned - 1


@routine
def _peak(logits: Floats, size: int) -> float:
    """The largest logit, or infinity if any is NaN."""
    peaks, are_numbers = splat(-math.inf), _EVERY_LANE
    for at in range(0, size, LANES):
        values = load_part(logits + at, size - at, -math.inf)
        peaks = maximum(values, peaks)
        are_numbers &= mask_bits(values == values)
    return max_lanes(peaks if are_numbers == _EVERY_LANE else splat(math.inf))


@inlined
def _rank(value: float) -> int:
    """Numbers the float32 values in order, with one number for both zeros."""
    bits: int = reinterpret(np.float32(value), np.int32)
    return -(bits & 0x7FFFFFFF) if bits < 0 else bits


@inlined
def _unrank(rank: int) -> float:
    value: float = reinterpret(np.uint32(-rank | 0x80000000 if rank < 0 else rank), np.float32)
    return value


@routine
def _select(
    logits: Floats, size: int, floor: float, peak: float, temperature: float, goal: float, masses: Pointer
) -> float:
    """The highest bound from `floor` up that keeps `goal` tokens or, at a temperature, that share of mass.

    A radix selection: each pass cuts the remaining range into buckets and keeps the one that meets the goal.
    """
    low, high, is_first_pass = _rank(floor), _rank(peak), True
    while low < high:
        shift = 0
        while (high - low) >> shift >= _BUCKETS:
            shift += 1
        fill(masses, _BUCKETS, 0.0)
        bottom, top, total = _unrank(low), _unrank(high), 0.0
        for at in range(0, size, LANES):
            values = load_part(logits + at, size - at, math.nan)
            inside = mask_bits((values >= bottom) & (values <= top))
            if inside:
                weights = exp((values - peak) / temperature) if temperature else splat(1.0)
                while inside:
                    index, inside = lowest_bit(inside), inside & (inside - 1)
                    # The mask matters only where subnormals compare as zero.
                    masses[((_rank(logits[at + index]) - low) >> shift) & (_BUCKETS - 1)] += lane(
                        weights, index
                    )
        if is_first_pass:
            for bucket in range(_BUCKETS):
                total += masses[bucket]
            if temperature:
                goal *= total
            elif total < goal:
                return floor
            is_first_pass = False

        # Rounding may leave the goal just out of reach, and then the last bucket with any mass stands.
        chosen, missing = 0, goal
        for bucket in range(_BUCKETS - 1, -1, -1):
            if masses[bucket]:
                chosen, goal = bucket, missing
                missing -= masses[bucket]
                if missing <= 0:
                    break
        low += chosen << shift
        high = min(high, low + (1 << shift) - 1)
    return _unrank(low)


@Kernel
def _find_cutoffs(
    worker: Worker,
    out: Floats,
    all_logits: Floats,
    temperatures: Floats,
    min_p: Floats,
    top_k: Ints,
    has_top_k: int,
    top_p: Floats,
    has_top_p: int,
    rows: int,
    size: int,
) -> None:
    masses = pointer_to("float64", worker.scratch)
    for row in claim(worker, rows):
        logits, temperature = all_logits + row * size, temperatures[row]
        count, share = top_k[row] if has_top_k else 0, top_p[row] if has_top_p else 1.0
        out[row] = -math.inf
        if temperature == 0 or (min_p[row] == 0 and count <= 0 and share >= 1):
            continue
        peak = _peak(logits, size)
        if not math.isfinite(peak):
            continue
        cutoff = peak + temperature * np.log(min_p[row])
        if count > 0:
            cutoff = _select(logits, size, cutoff, peak, _BY_COUNT, np.float64(min(count, size)), masses)
        if share < 1:
            cutoff = _select(logits, size, cutoff, peak, temperature, np.float64(share), masses)
        out[row] = cutoff


@inlined
def _mix(bits: Vector) -> Vector:
    bits = (bits ^ (bits >> 16)) * MIX_FIRST
    bits = (bits ^ (bits >> 13)) * MIX_SECOND
    return bits ^ (bits >> 16)


@routine
def _first_with(logits: Floats, size: int, value: float) -> int:
    for at in range(0, size, LANES):
        found = mask_bits(load_part(logits + at, size - at, math.nan) == value)
        if found:
            token: int = at + lowest_bit(found)
            return token
    return 0


@routine
def _noisy_argmax(logits: Floats, size: int, temperature: float, cutoff: float, key: Ints) -> int:
    winner, best, bar = 0, -math.inf, -math.inf
    for at in range(0, size, LANES):
        values = load_part(logits + at, size - at, math.nan)
        rivals = mask_bits(values >= cutoff)
        if not rivals:
            continue
        tokens = reinterpret(lane_numbers() + at, np.uint32)
        bits = _mix(_mix(tokens * TOKEN_STRIDE + key[0]) ^ key[1])
        uniforms = minimum((to_floats(bits) + 0.5) * 2.0**-32, splat(LARGEST_UNIFORM))
        scaled = values / temperature
        # The noise is under -log(uniform), which rules out nearly every token without taking logarithms.
        rivals &= mask_bits(uniforms <= exp(scaled - bar))
        while rivals:
            index, rivals = lowest_bit(rivals), rivals & (rivals - 1)
            score = lane(scaled, index) - np.log(-np.log1p(-lane(uniforms, index)))
            if score > best:
                winner, best = at + index, score
                bar = best - 1e-3 - 1e-6 * abs(best)  # leaves room for rounding
    return winner


@Kernel
def _draw(
    worker: Worker,
    out: Ints,
    all_logits: Floats,
    temperatures: Floats,
    cutoffs: Floats,
    noise_keys: Ints,
    rows: int,
    size: int,
) -> None:
    for row in claim(worker, rows):
        logits = all_logits + row * size
        peak = _peak(logits, size)
        if not math.isfinite(peak):
            out[row] = -1
        elif temperatures[row] == 0:
            out[row] = _first_with(logits, size, peak)
        else:
            out[row] = _noisy_argmax(logits, size, temperatures[row], cutoffs[row], noise_keys + 2 * row)
