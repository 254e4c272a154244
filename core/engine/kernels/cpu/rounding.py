"""Rounds activations to 8 bits, in the order in which 4-bit codes come out of their words.

A *unit* is two runs of 32 columns, and a *step* is one unit, or two where 128 columns share a weight's scale.
A rounded value is `byte * multiplier * scale`. The scale is the token's. A 16-bit multiplier belongs to the
columns whose products are added before it applies, four in each unit of a step, so an outlier coarsens few
others. In float32 storage, a token's row holds:

- for each unit, two vectors of signed bytes, in which run `r` has bytes `16 * r` on. Word `i` of a run has
  columns `i` and `16 + i` in the first vector, and `8 + i` and `24 + i` in the second;
- for each step, the multiplier of each word;
- for each *span* of columns that share a weight's scale, the sum of `byte * multiplier`; then zeros, up to
  a whole vector;
- the scale, at the start of a last vector.
"""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from engine.kernels.cpu.codegen import inlined
from engine.kernels.cpu.launch import Kernel
from engine.kernels.cpu.pointers import Bytes, Floats, Ints, Words, pointer_to
from engine.kernels.cpu.tensors import FLOAT, address
from engine.kernels.cpu.vector_math import fill, maximum
from engine.kernels.cpu.vectors import Vector, add_lanes, fma, load, reinterpret, splat, store, to_integers
from engine.kernels.cpu.workers import Worker, claim, count_workers

RUN, UNIT = 32, 64
WORDS = 8  # of a run, and floats in a vector
SPANS = 128, 64, 32
_VALUES_PER_WORKER = 1 << 14
_LARGEST_BYTE, _LARGEST_MULTIPLIER = 127, (1 << 15) - 2
_TINY = 1e-30  # keeps the inverse of a scale finite
_ROUNDER = 1.5 * 2**23  # adding it rounds a float32 to an integer, which it leaves in the lowest bits
_MAGNITUDE = 0x7FFFFFFF


class RoundedRow(NamedTuple):
    values: Bytes
    multipliers: Words
    sums: Floats
    scale: Floats


def round_activations(x: Tensor, span: int) -> Tensor:
    """`x` must have whole steps. A token with NaN or infinity gets a scale that is not finite."""
    (tokens, columns), step = x.shape, max(span, UNIT)
    steps, spans = columns // step, columns // span
    source = address(x, FLOAT, (tokens, steps * step))
    width = columns // 4 + steps * WORDS + spans + -spans % WORDS + WORDS
    out = x.new_empty(tokens, width)
    workers = count_workers((tokens - 1) * columns, _VALUES_PER_WORKER)
    _round(workers, out.data_ptr(), width, source, tokens, columns, span)
    return out


@inlined
def rounded_row(start: Floats, width: int, columns: int, span: int) -> RoundedRow:
    multipliers = start + columns // 4
    sums = multipliers + columns // max(span, UNIT) * WORDS
    return RoundedRow(
        pointer_to("uint8", start), pointer_to("uint16", multipliers), sums, start + (width - WORDS)
    )


@inlined
def _round_run(out: Words, x: Floats, inverse: Vector) -> Vector:
    """Returns the sum of each word's values."""
    total = splat(0.0, WORDS)
    for vector in range(2):
        low = fma(load(x + vector * WORDS, WORDS), inverse, _ROUNDER)
        high = fma(load(x + (vector + 2) * WORDS, WORDS), inverse, _ROUNDER)
        words = reinterpret(low, np.int32) & 0xFF | reinterpret(high, np.int32) << 8
        store(out + vector * 2 * WORDS, to_integers(words, np.uint16))
        total += (low - _ROUNDER) + (high - _ROUNDER)
    return total


@inlined
def _word_peaks(bits: Ints) -> Vector:
    """As integers, magnitudes keep their order and NaN comes last."""
    peaks = load(bits, WORDS) & _MAGNITUDE
    for field in range(1, RUN // WORDS):
        peaks = maximum(peaks, load(bits + field * WORDS, WORDS) & _MAGNITUDE)
    return peaks


@inlined
def _round_token(out: RoundedRow, x: Floats, columns: int, span: int) -> None:
    bits, peak = pointer_to("int32", x), np.int32(0)
    for column in range(columns):
        peak = max(peak, np.int32(bits[column] & _MAGNITUDE))
    grain = np.float32((reinterpret(peak, np.float32) + _TINY) / _LARGEST_MULTIPLIER)
    out.scale[0], per_grain = grain / _LARGEST_BYTE, np.float32(1) / grain

    size, spans = max(span, UNIT), columns // span
    fill(out.sums, spans + -spans % WORDS, 0.0)
    for step in range(columns // size):
        for run in range(2):
            first, sums = step * size + run * RUN, splat(0.0, WORDS)
            peaks = maximum(_word_peaks(bits + first), _word_peaks(bits + first + (size - UNIT)))
            multipliers = fma(reinterpret(peaks, np.float32), per_grain, _ROUNDER + 1)
            words = to_integers(reinterpret(multipliers, np.int32), np.uint16)
            store(out.multipliers + (2 * step + run) * WORDS, words)
            multipliers -= _ROUNDER
            inverse = per_grain * _LARGEST_BYTE / multipliers
            for unit in range(size // UNIT):
                values = pointer_to("uint16", out.values + step * size + unit * UNIT) + run * WORDS
                sums += _round_run(values, x + first + unit * UNIT, inverse)
            out.sums[2 * step + run if span == RUN else step] += add_lanes(sums * multipliers)


@Kernel
def _round(worker: Worker, out: Floats, width: int, x: Floats, tokens: int, columns: int, span: int) -> None:
    for token in claim(worker, tokens):
        _round_token(
            rounded_row(out + token * width, width, columns, span), x + token * columns, columns, span
        )
