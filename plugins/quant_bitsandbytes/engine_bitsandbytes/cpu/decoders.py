"""The two ways to read a matrix: as floats, or as bytes to meet rounded activations."""

from typing import NamedTuple

import numpy as np

from engine.kernels.cpu import (
    ROWS_AHEAD,
    UNIT,
    Bytes,
    ColumnOrder,
    Constant,
    Floats,
    Ints,
    Panel,
    Vector,
    lane_numbers,
    load,
    look_up_bytes,
    look_up_floats,
    multiply_coarse,
    pick_lanes,
    prefetch,
    reinterpret,
    store,
)
from engine_bitsandbytes.layout import RUN

COLUMN_ORDER = ColumnOrder(high_byte=8, second_vector=16, upper_words=4)
"""How `read_codes` lays a run out."""
_WORD_COLUMNS = 8
_WORD_OF_COLUMN = (0, 0, 1, 1, 2, 2, 3, 3) * 2
_TWO_CODES = 0x0F0F


class ExactDecoder(NamedTuple):
    codes: Ints
    scales: Floats
    table: Floats
    rows: int
    columns: int
    span_shift: int  # a scale serves `1 << span_shift` runs

    def decode(self, out: Floats, slot: int, row: int, first: int, count: int) -> None:
        start, ahead = ((slot * self.rows + row) * self.columns + first) // RUN, ROWS_AHEAD * self.columns
        table, lanes = load(self.table, 16), lane_numbers(16)
        shifts = lanes & 8 | (lanes & 1 ^ 1) << 2
        for run in range(count // RUN):
            codes, scale = self.codes + (start + run) * 4, self.scales[start + run >> self.span_shift]
            prefetch(codes + ahead // _WORD_COLUMNS)
            places = pick_lanes(load(codes, 4), _WORD_OF_COLUMN) >> shifts
            store(out + run * RUN, look_up_floats(table, places) * scale)
            store(out + run * RUN + 16, look_up_floats(table, places >> 16) * scale)


class RoundedDecoder(NamedTuple):
    """For rows of whole units, and activations rounded coarsely. The table is rounded to bytes as well."""

    codes: Ints
    scales: Floats
    table: Bytes
    rows: int
    columns: int
    span_shift: int
    grain: float  # what a byte's last bit is worth
    bits: Constant = 8
    span: Constant = RUN

    def multiply(self, panel: Panel) -> None:
        multiply_coarse(self, panel)

    def prefetch(self, row: int, unit: int) -> None:
        prefetch(self.codes + (row * self.columns + unit * UNIT >> 3))
        prefetch(self.codes + (row * self.columns + unit * UNIT >> 3) + 16)

    def read_codes(self, row: int, unit: int) -> tuple[Vector, Vector]:
        words, table = load(self.codes + (row * self.columns + unit * UNIT >> 3), 8), load(self.table, 16)
        first = words >> 4 & _TWO_CODES | words << 16 & _TWO_CODES << 16
        second = words >> 20 & _TWO_CODES | words & _TWO_CODES << 16
        first, second = reinterpret(first, np.uint8), reinterpret(second, np.uint8)
        return look_up_bytes(table, first), look_up_bytes(table, second)

    def read_scales(self, scales: Floats, offsets: Floats, row: int, rows: int) -> None:
        runs, grain = self.columns // RUN, np.float32(self.grain)
        stored, count = self.scales + (row * runs >> self.span_shift), rows * runs >> self.span_shift
        for ahead in range(count, 2 * count, 16):
            prefetch(stored + ahead)
        if self.span_shift:
            for span in range(count):
                scales[2 * span] = scales[2 * span + 1] = stored[span] * grain
        else:
            for run in range(count):
                scales[run] = stored[run] * grain
        for run in range(rows * runs):
            offsets[run] = 0
