"""The two ways to read grouped integers: as floats, or as bytes to meet rounded activations."""

from typing import NamedTuple

import numpy as np

from engine.kernels.cpu.codegen import inlined
from engine.kernels.cpu.decoders import Constant, Decoder
from engine.kernels.cpu.panels import ROWS_AHEAD, Panel
from engine.kernels.cpu.pointers import Bytes, Floats, Ints, Stored, Words, prefetch
from engine.kernels.cpu.products import prefetch_range
from engine.kernels.cpu.rounded_panels import multiply_rounded
from engine.kernels.cpu.rounding import UNIT
from engine.kernels.cpu.vector_math import fill
from engine.kernels.cpu.vectors import (
    Vector,
    lane_numbers,
    load,
    pick_lanes,
    reinterpret,
    store,
    to_floats,
    to_integers,
)
from engine.kernels.integers import RUN_WORDS, WORD_BITS

_SIGN = 0x80
_BLOCK_FIELDS = 4  # of eight columns each
_RUNS = [tuple(range(run * RUN_WORDS, (run + 1) * RUN_WORDS)) for run in range(4)]
_TWICE, _EVEN_RUNS, _ODD_RUNS = 2 * _RUNS[0], _RUNS[0] + _RUNS[2], _RUNS[1] + _RUNS[3]


class ExactIntegers(NamedTuple):
    codes: Words
    scales: Stored
    zeros: Bytes
    bits: Constant
    rows: int
    columns: int  # as stored
    num_groups: int
    group_size: int  # 0 if ragged
    groups: Ints

    def decode(self, out: Floats, slot: int, row: int, first: int, count: int) -> None:
        row += slot * self.rows
        scales, zeros = self.scales + row * self.num_groups, self.zeros + row * self.num_groups
        # Counted in fields of eight columns.
        field, end, size = first // RUN_WORDS, -(-(first + count) // RUN_WORDS), self.group_size // RUN_WORDS
        group = field // max(size, 1)
        prefetch(scales + ROWS_AHEAD * self.num_groups + group)
        prefetch(zeros + ROWS_AHEAD * self.num_groups + group)
        while field < end:
            if size:
                stop = min((group + 1) * size, end)
            else:
                group, stop = self.groups[slot * (self.columns // RUN_WORDS) + field], field + 1
            _decode_fields(self, out + -first, row, field, stop, scales[group], zeros[group])
            field, group = stop, group + 1


class RoundedIntegers(NamedTuple):
    codes: Words
    scales: Stored
    zeros: Bytes
    bits: Constant
    rows: int
    columns: int  # as stored
    num_groups: int
    group_spans: int
    span: Constant

    def multiply(self, panel: Panel) -> None:
        multiply_rounded(self, panel)

    def prefetch(self, row: int, unit: int) -> None:
        prefetch(_row_words(self, row) + unit * (UNIT * self.bits // WORD_BITS))

    def read_codes(self, row: int, unit: int) -> tuple[Vector, Vector]:
        words = _row_words(self, row)
        if self.bits == 8:
            first, second = _read_unit(words, unit, 8)
            return first ^ _SIGN, second ^ _SIGN
        if self.bits != 3:
            return _read_unit(words, unit, self.bits)
        low, high = _read_unit(words, unit, 2), _read_unit(words + self.columns // 8, unit, 1)
        return low[0] | high[0] << 2, low[1] | high[1] << 2

    def read_scales(self, scales: Floats, offsets: Floats, row: int, rows: int) -> None:
        given, zeros = self.scales + row * self.num_groups, self.zeros + row * self.num_groups
        spans, count = self.columns // self.span, rows * self.num_groups
        middle = _SIGN if self.bits == 8 else 0  # those codes are made signed
        prefetch_range(given + count, count)
        prefetch_range(zeros + count, count)
        if self.num_groups == spans and self.group_spans == 1:
            for index in range(rows * spans):
                scales[index], offsets[index] = (
                    given[index],
                    given[index] * np.float32(np.int32(middle - zeros[index])),
                )
            return
        for index in range(rows):
            group = index * self.num_groups
            for span in range(0, spans, self.group_spans):
                at, size = index * spans + span, min(self.group_spans, spans - span)
                fill(scales + at, size, given[group])
                fill(offsets + at, size, given[group] * np.float32(middle - zeros[group]))
                group += 1


@inlined
def _row_words(decoder: Decoder, row: int) -> Words:
    return decoder.codes + row * (decoder.columns * decoder.bits // WORD_BITS)


@inlined
def _shifted_run(plane: Words, field: int, width: int) -> tuple[Vector, int]:
    """The run that holds a field, and how far up in its words that is."""
    position = field * width
    return load(plane + (position >> 4) * RUN_WORDS, RUN_WORDS), position & WORD_BITS - 1


@inlined
def _read_field(plane: Words, field: int, width: int) -> Vector:
    words, shift = _shifted_run(plane, field, width)
    return to_integers(words, np.int32) >> shift & (1 << width) - 1


@inlined
def _decode_field(decoder: Decoder, out: Floats, words: Words, field: int, scale: float, zero: int) -> None:
    if decoder.bits == 3:
        codes = _read_field(words, field, 2) | _read_field(words + decoder.columns // 8, field, 1) << 2
    else:
        codes = _read_field(words, field, decoder.bits)
    store(out + field * RUN_WORDS, to_floats(codes - zero) * scale)


@inlined
def _decode_fields(
    decoder: Decoder, out: Floats, row: int, start: int, end: int, scale: float, zero: int
) -> None:
    words, ahead = _row_words(decoder, row), _row_words(decoder, row + ROWS_AHEAD)
    if (start | end) % _BLOCK_FIELDS:
        for field in range(start, end):
            _decode_field(decoder, out, words, field, scale, zero)
        return
    # A whole block unrolls, with constant shifts.
    for block in range(start // _BLOCK_FIELDS, end // _BLOCK_FIELDS):
        prefetch(ahead + block * 2 * decoder.bits)
        for part in range(_BLOCK_FIELDS):
            _decode_field(decoder, out, words, block * _BLOCK_FIELDS + part, scale, zero)


@inlined
def _read_unit(plane: Words, unit: int, width: int) -> tuple[Vector, Vector]:
    if width == 8:
        runs = load(plane + unit * 4 * RUN_WORDS, 32)
        even, odd = pick_lanes(runs, _EVEN_RUNS), pick_lanes(runs, _ODD_RUNS)
        return reinterpret(even & 0xFF | odd << 8, np.uint8), reinterpret(even >> 8 | odd & 0xFF00, np.uint8)
    if width == 4:
        words = load(plane + unit * 2 * RUN_WORDS, 16)
    else:
        # Give each half of the unit a run's words of its own, with two fields at the bottom of each byte.
        run, shift = _shifted_run(plane, unit * 2 * _BLOCK_FIELDS, width)
        shifts = (lane_numbers(8) >> 2) * (_BLOCK_FIELDS * width) + shift
        words = reinterpret(reinterpret(pick_lanes(run, _TWICE), np.int32) >> shifts, np.uint16)
        words &= (1 << _BLOCK_FIELDS * width) - 1
        words |= words << 8 - 2 * width
    mask = (1 << width) - 1
    return reinterpret(words, np.uint8) & mask, reinterpret(words >> width, np.uint8) & mask
