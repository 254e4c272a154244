"""The two ways to read a matrix: as floats, or as bytes to meet rounded activations."""

from typing import NamedTuple

import numpy as np

from engine.kernels.cpu import (
    CHUNK,
    ROWS_AHEAD,
    UNIT,
    Bytes,
    ColumnOrder,
    Constant,
    Floats,
    Ints,
    Panel,
    Stored,
    Vector,
    inlined,
    load,
    local_floats,
    multiply_coarse,
    pick_lanes,
    pointer_to,
    prefetch,
    prefetch_range,
    reinterpret,
    store,
    to_floats,
)
from engine_gguf.grids.cpu.codes import Grid, read_unit
from engine_gguf.grids.cpu.pickers import BLOCK_UNITS, FACTORS, LANES, OCTETS, pick, pickers_of
from engine_gguf.grids.layout import BLOCK

_GROUP = 16  # columns, the shortest span
_CHUNK_WORDS, _CHUNK_GROUPS = CHUNK // 4, CHUNK // _GROUP
_FIRST_TWO, _FIRST_FOUR, _TWO_TWICE = (0, 1), (0, 1, 2, 3), (0, 0, 1, 1)

# How `read_codes` lays a run out, for either span: the halves of each octet take turns.
COLUMN_ORDERS = dict.fromkeys((16, 32), ColumnOrder(high_byte=4, second_vector=8, upper_words=16))
_IN_TURNS = tuple(octet + column for octet in range(0, UNIT, 8) for column in (0, 4, 1, 5, 2, 6, 3, 7))
_FIRST_VECTOR, _SECOND_VECTOR = tuple(range(32)), tuple(range(32, 64))


class ExactDecoder(NamedTuple):
    """Nothing is compiled in, so one kernel serves all schemes."""

    fields: Bytes
    scales: Stored
    rows: int
    columns: int
    block_bytes: int
    pickers: Ints
    entries: Bytes
    entry_columns: int
    has_signs: int
    parity_signs: int
    gain: float  # of every scale
    bits: int
    zero: int
    span: int

    def decode(self, out: Floats, slot: int, row: int, first: int, count: int) -> None:
        start = ((slot * self.rows + row) * self.columns + first) // UNIT
        codes, scales = pointer_to("uint8", local_floats(_CHUNK_WORDS)), local_floats(_CHUNK_GROUPS)
        # In two passes, so that the look-ups of many units overlap.
        for index in range(count // UNIT):
            unit = start + index
            _prefetch_unit(self, unit + ROWS_AHEAD * self.columns // UNIT)
            store(codes + index * UNIT, _read_unit(self, unit))
            found = _read_factors(self, unit // BLOCK_UNITS, unit) * _read_scale(self, unit // BLOCK_UNITS)
            by_group = (
                pick_lanes(found, _FIRST_FOUR) if self.span == _GROUP else pick_lanes(found, _TWO_TWICE)
            )
            store(scales + index * (UNIT // _GROUP), by_group)
        for at in range(0, count, UNIT):
            for octet in range(LANES):
                column, values = at + OCTETS[octet], reinterpret(load(codes + at + 8 * octet, 8), np.int8)
                store(out + column, to_floats(values) * scales[column // _GROUP])


class RoundedDecoder(ExactDecoder):
    entry_columns: Constant
    has_signs: Constant
    bits: Constant
    span: Constant

    def multiply(self, panel: Panel) -> None:
        multiply_coarse(self, panel)

    def prefetch(self, row: int, unit: int) -> None:
        _prefetch_unit(self, row * (self.columns // UNIT) + unit)

    def read_codes(self, row: int, unit: int) -> tuple[Vector, Vector]:
        # Counted in blocks, so that LLVM sees that a tile's rows share their pickers.
        codes = pick_lanes(_read_unit(self, row * (self.columns // BLOCK) * BLOCK_UNITS + unit), _IN_TURNS)
        if self.bits < 8:
            codes += self.zero
        return pick_lanes(codes, _FIRST_VECTOR), pick_lanes(codes, _SECOND_VECTOR)

    def read_scales(self, scales: Floats, offsets: Floats, row: int, rows: int) -> None:
        first, blocks = row * (self.columns // BLOCK), rows * (self.columns // BLOCK)
        prefetch_range(self.scales + first + blocks, blocks)
        for block in range(blocks):
            scale = _read_scale(self, first + block)
            for unit in range(BLOCK_UNITS):
                found = _read_factors(self, first + block, unit) * scale
                at = (block * BLOCK_UNITS + unit) * (UNIT // self.span)
                if self.span == _GROUP:
                    store(scales + at, pick_lanes(found, _FIRST_FOUR))
                else:
                    store(scales + at, pick_lanes(found, _FIRST_TWO))
        for at in range(blocks * (BLOCK // self.span)):
            offsets[at] = scales[at] * np.float32(-self.zero) if self.bits < 8 else np.float32(0)


@inlined
def _prefetch_unit(decoder: ExactDecoder, unit: int) -> None:
    prefetch(decoder.fields + unit * (decoder.block_bytes // BLOCK_UNITS))


@inlined
def _read_unit(decoder: ExactDecoder, unit: int) -> Vector:
    grid = Grid(decoder.entries, decoder.entry_columns, decoder.has_signs, decoder.parity_signs)
    block = decoder.fields + unit // BLOCK_UNITS * decoder.block_bytes
    return read_unit(grid, block, pickers_of(decoder.pickers, unit))


@inlined
def _read_scale(decoder: ExactDecoder, block: int) -> float:
    scale: float = decoder.scales[block] * decoder.gain
    return scale


@inlined
def _read_factors(decoder: ExactDecoder, block: int, unit: int) -> Vector:
    """`1 + 2 * factor` for each span of the unit, in the first lanes."""
    doubled = pick(decoder.fields + block * decoder.block_bytes, pickers_of(decoder.pickers, unit), FACTORS)
    return to_floats(doubled | 1)
