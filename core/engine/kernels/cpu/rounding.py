"""Rounds activations to 8 bits, in the order in which a format's codes come out of their words.

A *unit* is two runs of 32 columns, and a *step* is one unit, or two where 128 columns share a weight's scale.
A rounded value is `byte * multiplier * scale`. The scale is the token's. A 16-bit multiplier belongs to the
columns whose products are added before it applies, four in each unit of a step, so an outlier coarsens few
others. In float32 storage, a token's row holds:

- for each unit, two vectors of signed bytes, in which run `r` has the eight words from byte `16 * r` on;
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
from engine.kernels.cpu.pointers import Bytes, Floats, Words, pointer_to
from engine.kernels.cpu.tensors import FLOAT, address
from engine.kernels.cpu.vector_math import fill, maximum
from engine.kernels.cpu.vectors import (
    Vector,
    add_lanes,
    fma,
    join,
    load,
    pick_lanes,
    reinterpret,
    splat,
    store,
    to_integers,
)
from engine.kernels.cpu.workers import Worker, claim, count_workers

RUN, UNIT = 32, 64
WORDS = 8  # of a run, and floats in a vector
_HALF = WORDS // 2
_LOWER_HALF, _UPPER_HALF = (0, 1, 2, 3), (4, 5, 6, 7)
_OTHER_WORD, _OTHER_PAIR, _OTHER_HALF = (tuple(word ^ bit for word in range(WORDS)) for bit in (1, 2, 4))
_VALUES_PER_WORKER = 1 << 14
_LARGEST_BYTE, _LARGEST_MULTIPLIER = 127, (1 << 15) - 2
_TINY = 1e-30  # keeps the inverse of a scale finite
_ROUNDER = 1.5 * 2**23  # adding it rounds a float32 to an integer, which it leaves in the lowest bits
_MAGNITUDE = 0x7FFFFFFF


class ColumnOrder(NamedTuple):
    """A run's first four words start with its first four columns. The rest lie this many columns further on.

    The words of a span must be neighbours, so `upper_words` is 16 where that is the span.
    """

    high_byte: int
    second_vector: int
    upper_words: int


class RoundedRow(NamedTuple):
    values: Bytes
    multipliers: Words
    sums: Floats
    scale: Floats


class _Format(NamedTuple):
    span: int
    is_coarse: int
    order: ColumnOrder


def round_activations(x: Tensor, span: int, order: ColumnOrder, is_coarse: bool = False) -> Tensor:
    """`x` must have whole steps. A token with NaN or infinity gets a scale that is not finite.

    `is_coarse` gives all words of a span in a run the same multiplier.
    """
    (tokens, columns), step = x.shape, max(span, UNIT)
    steps, spans = columns // step, columns // span
    source = address(x, FLOAT, (tokens, steps * step))
    width = columns // 4 + steps * WORDS + spans + -spans % WORDS + WORDS
    out = x.new_empty(tokens, width)
    workers = count_workers((tokens - 1) * columns, _VALUES_PER_WORKER)
    _round(workers, out.data_ptr(), width, source, tokens, columns, span, is_coarse, *order)
    return out


@inlined
def rounded_row(start: Floats, width: int, columns: int, span: int) -> RoundedRow:
    multipliers = start + columns // 4
    sums = multipliers + columns // max(span, UNIT) * WORDS
    return RoundedRow(
        pointer_to("uint8", start), pointer_to("uint16", multipliers), sums, start + (width - WORDS)
    )


@inlined
def _load_by_word(x: Floats, order: ColumnOrder) -> Vector:
    return join(load(x, _HALF), load(x + order.upper_words, _HALF))


@inlined
def _round_run(out: Words, x: Floats, order: ColumnOrder, inverse: Vector) -> Vector:
    """Returns the sum of each word's values."""
    total = splat(0.0, WORDS)
    for vector in range(2):
        first = x + vector * order.second_vector
        low = fma(_load_by_word(first, order), inverse, _ROUNDER)
        high = fma(_load_by_word(first + order.high_byte, order), inverse, _ROUNDER)
        words = reinterpret(low, np.int32) & 0xFF | reinterpret(high, np.int32) << 8
        store(out + vector * 2 * WORDS, to_integers(words, np.uint16))
        total += (low - _ROUNDER) + (high - _ROUNDER)
    return total


@inlined
def _magnitudes(x: Floats, order: ColumnOrder) -> Vector:
    """As integers, they keep their order and NaN comes last."""
    return reinterpret(_load_by_word(x, order), np.int32) & _MAGNITUDE


@inlined
def _word_peaks(x: Floats, order: ColumnOrder) -> Vector:
    second = x + order.second_vector
    low = maximum(_magnitudes(x, order), _magnitudes(second, order))
    high = maximum(_magnitudes(x + order.high_byte, order), _magnitudes(second + order.high_byte, order))
    return maximum(low, high)


@inlined
def _round_token(out: RoundedRow, x: Floats, columns: int, form: _Format) -> None:
    bits, peak, (span, is_coarse, order) = pointer_to("int32", x), np.int32(0), form
    for column in range(columns):
        peak = max(peak, np.int32(bits[column] & _MAGNITUDE))
    grain = np.float32((reinterpret(peak, np.float32) + _TINY) / _LARGEST_MULTIPLIER)
    out.scale[0], per_grain = grain / _LARGEST_BYTE, np.float32(1) / grain

    size, spans = max(span, UNIT), columns // span
    fill(out.sums, spans + -spans % WORDS, 0.0)
    for step in range(columns // size):
        for run in range(2):
            first, sums = x + step * size + run * RUN, splat(0.0, WORDS)
            peaks = _word_peaks(first, order)
            if size > UNIT:
                peaks = maximum(peaks, _word_peaks(first + UNIT, order))
            if is_coarse:
                peaks = maximum(peaks, pick_lanes(peaks, _OTHER_WORD))
                peaks = maximum(peaks, pick_lanes(peaks, _OTHER_PAIR))
                if span >= RUN:
                    peaks = maximum(peaks, pick_lanes(peaks, _OTHER_HALF))
            multipliers = fma(reinterpret(peaks, np.float32), per_grain, _ROUNDER + 1)
            words = to_integers(reinterpret(multipliers, np.int32), np.uint16)
            store(out.multipliers + (2 * step + run) * WORDS, words)
            multipliers -= _ROUNDER
            inverse = per_grain * _LARGEST_BYTE / multipliers
            for unit in range(size // UNIT):
                values = pointer_to("uint16", out.values + step * size + unit * UNIT) + run * WORDS
                sums += _round_run(values, first + unit * UNIT, order, inverse)
            sums *= multipliers
            if span < RUN:
                out.sums[4 * step + 2 * run] = add_lanes(pick_lanes(sums, _LOWER_HALF))
                out.sums[4 * step + 2 * run + 1] = add_lanes(pick_lanes(sums, _UPPER_HALF))
            else:
                out.sums[2 * step + run if span == RUN else step] += add_lanes(sums)


@Kernel
def _round(
    worker: Worker, out: Floats, width: int, x: Floats, tokens: int, columns: int, form: _Format
) -> None:
    for token in claim(worker, tokens):
        row = rounded_row(out + token * width, width, columns, form.span)
        _round_token(row, x + token * columns, columns, form)
