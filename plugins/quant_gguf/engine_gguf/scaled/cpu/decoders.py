"""Turns codes into weights."""

from typing import NamedTuple

import numpy as np

from engine.kernels.cpu import (
    CHUNK,
    ROWS_AHEAD,
    Bytes,
    Floats,
    Vector,
    fma,
    inlined,
    load,
    local_floats,
    look_up_bytes,
    pick_lanes,
    prefetch,
    reinterpret,
    store,
    to_floats,
    to_integers,
)
from engine_gguf.scaled.cpu.codes import UNIT, read_unit
from engine_gguf.scaled.cpu.scales import Scales, read_spans

_GROUP = 16
_MOST_SPANS = CHUNK // _GROUP
_LOWER, _UPPER = tuple(range(8)), tuple(range(8, 16))


class ExactDecoder(NamedTuple):
    """One compilation serves all schemes."""

    codes: Bytes
    high_codes: Bytes
    table: Bytes
    scales: Bytes
    factors: Bytes
    scale_type: int
    has_offsets: int
    block_spans: int
    zero: int
    rows: int
    columns: int
    bits: int
    span_shift: int
    has_table: int

    def decode(self, out: Floats, slot: int, row: int, first: int, count: int) -> None:
        start, shift = (slot * self.rows + row) * self.columns + first, self.span_shift
        scales, offsets, ahead = (
            local_floats(_MOST_SPANS),
            local_floats(_MOST_SPANS),
            ROWS_AHEAD * self.columns,
        )
        given = Scales(self.scales, self.factors, self.scale_type, self.has_offsets, self.block_spans, 0)
        read_spans(given, scales, offsets, start >> shift, count >> shift, ahead >> shift)
        low_bits = 8 if self.bits == 8 else 4 if self.bits >= 4 else 2
        for column in range(0, count, UNIT):
            prefetch(self.codes + ((start + column + ahead) * low_bits >> 3))
            even, odd = read_unit(
                self.codes, self.high_codes, self.bits, start + column, column + UNIT <= count
            )
            if self.has_table:
                even, odd = (
                    look_up_bytes(load(self.table, 16), even),
                    look_up_bytes(load(self.table, 16), odd),
                )
            even, odd = reinterpret(even - self.zero, np.int16), reinterpret(odd - self.zero, np.int16)
            _store_group(out, scales, offsets, column, shift, pick_lanes(even, _LOWER))
            _store_group(out, scales, offsets, column + _GROUP, shift, pick_lanes(odd, _LOWER))
            _store_group(out, scales, offsets, column + 2 * _GROUP, shift, pick_lanes(even, _UPPER))
            _store_group(out, scales, offsets, column + 3 * _GROUP, shift, pick_lanes(odd, _UPPER))


@inlined
def _store_group(
    out: Floats, scales: Floats, offsets: Floats, column: int, shift: int, words: Vector
) -> None:
    scale, offset, pairs = scales[column >> shift], offsets[column >> shift], to_integers(words, np.int32)
    store(out + column, fma(to_floats(pairs << 24 >> 24), scale, offset))
    store(out + column + _GROUP // 2, fma(to_floats(pairs >> 8), scale, offset))
