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
    Panel,
    Vector,
    fma,
    inlined,
    join,
    local_floats,
    multiply_coarse,
    pick_lanes,
    reinterpret,
    store,
    to_floats,
    to_integers,
)
from engine_gguf.scaled.cpu.codes import Codes, low_bits, prefetch_unit, read_unit
from engine_gguf.scaled.cpu.scales import Scales, Stretch, read_spans

_GROUP = 16
_MOST_SPANS = CHUNK // _GROUP
_LOWER_WORDS, _UPPER_WORDS = tuple(range(8)), tuple(range(8, 16))
_FIRST_HALVES, _SECOND_HALVES = (0, 4, 2, 6), (1, 5, 3, 7)  # of each group, in a unit's 64-bit lanes

# How `read_codes` lays a run out, by span.
COLUMN_ORDERS = {
    32: ColumnOrder(high_byte=8, second_vector=16, upper_words=4),
    16: ColumnOrder(high_byte=8, second_vector=4, upper_words=16),
}


class ExactDecoder(NamedTuple):
    """Nothing is compiled in, so one kernel serves all schemes."""

    codes: Bytes
    high_codes: Bytes
    scales: Bytes
    factors: Bytes
    rows: int
    columns: int
    table: Bytes
    stored_bits: int
    bits: int  # after any table, which always widens them
    zero: int
    span: int
    block_shift: int
    scale_type: int
    has_offsets: int
    has_factors: int

    def decode(self, out: Floats, slot: int, row: int, first: int, count: int) -> None:
        start, ahead = (slot * self.rows + row) * self.columns + first, ROWS_AHEAD * self.columns
        shift = 4 if self.span == _GROUP else 5
        scales, offsets = local_floats(_MOST_SPANS), local_floats(_MOST_SPANS)
        stretch = Stretch(start >> shift, count >> shift, ahead >> shift)
        read_spans(_scales_of(self, 0), stretch, scales, offsets)
        codes = _codes_from(self, start)
        for unit in range(-(-count // UNIT)):
            prefetch_unit(codes, unit + ahead // UNIT)
            column = unit * UNIT
            even, odd = read_unit(codes, unit, column + UNIT <= count)
            even, odd = reinterpret(even - self.zero, np.int16), reinterpret(odd - self.zero, np.int16)
            _store_group(out, scales, offsets, column, shift, pick_lanes(even, _LOWER_WORDS))
            _store_group(out, scales, offsets, column + _GROUP, shift, pick_lanes(odd, _LOWER_WORDS))
            _store_group(out, scales, offsets, column + 2 * _GROUP, shift, pick_lanes(even, _UPPER_WORDS))
            _store_group(out, scales, offsets, column + 3 * _GROUP, shift, pick_lanes(odd, _UPPER_WORDS))


class RoundedDecoder(ExactDecoder):
    """For rows of whole units, and activations rounded coarsely."""

    stored_bits: Constant
    bits: Constant
    span: Constant

    def multiply(self, panel: Panel) -> None:
        multiply_coarse(self, panel)

    def prefetch(self, row: int, unit: int) -> None:
        prefetch_unit(_codes_from(self, row * self.columns), unit)

    def read_codes(self, row: int, unit: int) -> tuple[Vector, Vector]:
        even, odd = read_unit(_codes_from(self, row * self.columns), unit, True)
        if self.span > _GROUP:
            return even, odd
        # The two vectors' products are added lane by lane, so they must be of the same groups.
        halves = reinterpret(join(even, odd), np.int64)
        first, second = pick_lanes(halves, _FIRST_HALVES), pick_lanes(halves, _SECOND_HALVES)
        return reinterpret(first, np.uint8), reinterpret(second, np.uint8)

    def read_scales(self, scales: Floats, offsets: Floats, row: int, rows: int) -> None:
        spans = self.columns // self.span
        stretch = Stretch(row * spans, rows * spans, ahead=rows * spans)
        read_spans(_scales_of(self, self.zero), stretch, scales, offsets)


@inlined
def _codes_from(decoder: ExactDecoder, weight: int) -> Codes:
    bits = decoder.stored_bits + 0  # a plain integer, so that Numba compiles the readers once
    low, octet = low_bits(bits), weight >> 3
    low_codes, high_codes = decoder.codes + octet * low, decoder.high_codes + octet * (bits - low)
    return Codes(low_codes, high_codes, decoder.table, bits, decoder.bits > bits)


@inlined
def _scales_of(decoder: ExactDecoder, zero: int) -> Scales:
    form = decoder.scale_type, decoder.has_offsets, decoder.has_factors, decoder.block_shift, zero
    return Scales(decoder.scales, decoder.factors, *form)


@inlined
def _store_group(
    out: Floats, scales: Floats, offsets: Floats, column: int, shift: int, words: Vector
) -> None:
    scale, offset, pairs = scales[column >> shift], offsets[column >> shift], to_integers(words, np.int32)
    store(out + column, fma(to_floats(pairs << 24 >> 24), scale, offset))
    store(out + column + _GROUP // 2, fma(to_floats(pairs >> 8), scale, offset))
