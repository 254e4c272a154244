"""Reads codes as bytes, four groups at a time: a unit, as the toolkit calls it."""

from typing import NamedTuple

import numpy as np

from engine.kernels.cpu import (
    UNIT,
    Bytes,
    Vector,
    inlined,
    join,
    lane_numbers,
    load,
    look_up_bytes,
    pick_lanes,
    pointer_to,
    prefetch,
    reinterpret,
)

_RUN_BYTES = 16
_EACH_BYTE = 0x01010101
_RUN_OF_LANE = 0, 0, 0, 0, 1, 1, 1, 1


class Codes(NamedTuple):
    """From some column of a row on."""

    low: Bytes
    high: Bytes
    table: Bytes
    bits: int
    has_table: bool


@inlined
def low_bits(bits: int) -> int:
    return 8 if bits == 8 else 4 if bits >= 4 else 2


@inlined
def prefetch_unit(codes: Codes, unit: int) -> None:
    low = low_bits(codes.bits)
    prefetch(codes.low + unit * (UNIT // 8 * low))
    if codes.bits > low:
        prefetch(codes.high + unit * (UNIT // 8 * (codes.bits - low)))


@inlined
def read_unit(codes: Codes, unit: int, is_whole: bool) -> tuple[Vector, Vector]:
    """Groups 0 and 2, then groups 1 and 3. A unit that is not whole has two groups, which it repeats."""
    bits, apart = codes.bits, 1 if is_whole else 0
    if bits == 8:
        start = codes.low + unit * 4 * _RUN_BYTES
        even, odd = _load_runs(start, 2 * apart), _load_runs(start + _RUN_BYTES, 2 * apart)
    elif bits >= 4:
        runs = _load_runs(codes.low + unit * 2 * _RUN_BYTES, apart)
        even, odd = runs & 15 * _EACH_BYTE, runs >> 4 & 15 * _EACH_BYTE
    else:
        runs = _load_runs(codes.low + unit * _RUN_BYTES, 0) >> (lane_numbers(8) & 4)
        even, odd = runs & 3 * _EACH_BYTE, runs >> 2 & 3 * _EACH_BYTE

    if bits == 6:
        runs = _load_runs(codes.high + unit * _RUN_BYTES, 0) << 4 - (lane_numbers(8) & 4)
        even, odd = even | runs & 0x30 * _EACH_BYTE, odd | runs >> 2 & 0x30 * _EACH_BYTE
    elif bits & 1:
        words, last = pointer_to("int32", codes.high) + 2 * unit, bits - 1
        runs = pick_lanes(join(load(words, 1), load(words + apart, 1)), _RUN_OF_LANE) >> (lane_numbers(8) & 3)
        even, odd = even | runs << last & _EACH_BYTE << last, odd | runs >> 4 - last & _EACH_BYTE << last

    first, second = reinterpret(even, np.uint8), reinterpret(odd, np.uint8)
    if codes.has_table:
        table = load(codes.table, 16)
        return look_up_bytes(table, first), look_up_bytes(table, second)
    return first, second


@inlined
def _load_runs(start: Bytes, apart: int) -> Vector:
    return reinterpret(join(load(start, _RUN_BYTES), load(start + apart * _RUN_BYTES, _RUN_BYTES)), np.int32)
