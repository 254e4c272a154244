"""The two ways to read grouped integers: as floats, or as bytes to meet rounded activations."""

from typing import NamedTuple

import numpy as np

from engine.kernels.cpu.byte_tiles import BLOCK
from engine.kernels.cpu.codegen import inlined
from engine.kernels.cpu.decoders import Constant, Decoder
from engine.kernels.cpu.panels import ROWS_AHEAD, Panel
from engine.kernels.cpu.pointers import Bytes, Floats, Ints, Stored, Words, prefetch
from engine.kernels.cpu.rounded_panels import multiply_rounded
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

_BLOCK_FIELDS = BLOCK // RUN_WORDS
_WORDS_AHEAD = 1024
# For each column of a block, the byte of a run that holds its code.
_LOW_BYTES, _HIGH_BYTES = tuple(range(0, 2 * RUN_WORDS, 2)), tuple(range(1, 2 * RUN_WORDS, 2))
_BYTES_OF_NIBBLES, _BYTES_OF_NARROWER = 2 * _LOW_BYTES + 2 * _HIGH_BYTES, 4 * _LOW_BYTES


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
    group_steps: int
    steps: int
    step_blocks: Constant

    def multiply(self, panel: Panel) -> None:
        multiply_rounded(self, panel, panel.slot * self.rows + panel.first_row)

    def prefetch(self, row: int, block: int) -> None:
        prefetch(_row_words(self, row) + block * 2 * self.bits + _WORDS_AHEAD)

    def read_codes(self, row: int, block: int) -> Vector:
        words = _row_words(self, row)
        if self.bits != 3:
            return _spread_block(words, block, self.bits)
        return _spread_block(words, block, 2) | _spread_block(words + self.columns // 8, block, 1) << 2

    def read_scales(self, scales: Floats, offsets: Floats, row: int, rows: int) -> None:
        given, zeros = self.scales + row * self.num_groups, self.zeros + row * self.num_groups
        if self.group_steps == 1:
            for index in range(rows * self.steps):
                scales[index], offsets[index] = given[index], -given[index] * np.float32(zeros[index])
            return
        for index in range(rows):
            for step in range(0, self.steps, self.group_steps):
                at, count = index * self.steps + step, min(self.group_steps, self.steps - step)
                group = index * self.num_groups + step // self.group_steps
                fill(scales + at, count, given[group])
                fill(offsets + at, count, -given[group] * np.float32(zeros[group]))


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
def _spread_block(plane: Words, block: int, width: int) -> Vector:
    """A block's fields as bytes, in the order of their columns."""
    words, shift = _shifted_run(plane, block * _BLOCK_FIELDS, width)
    run = reinterpret(words >> shift, np.uint8)
    spread = pick_lanes(run, _BYTES_OF_NIBBLES) if width == 4 else pick_lanes(run, _BYTES_OF_NARROWER)
    shifts = reinterpret((lane_numbers(8) >> 1) * width & 7, np.uint32)
    return reinterpret(reinterpret(spread, np.uint32) >> shifts, np.uint8) & (1 << width) - 1
