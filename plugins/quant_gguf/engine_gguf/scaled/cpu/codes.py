"""Reads codes as bytes, a *unit* of four groups at a time."""

import numpy as np

from engine.kernels.cpu import (
    Bytes,
    Vector,
    inlined,
    join,
    lane_numbers,
    load,
    pick_lanes,
    pointer_to,
    reinterpret,
)

UNIT = 64
_RUN_BYTES = 16
_EACH_BYTE = 0x01010101
_HALVES = 0, 0, 0, 0, 1, 1, 1, 1


@inlined
def read_unit(
    codes: Bytes, high_codes: Bytes, bits: int, start: int, is_whole: bool
) -> tuple[Vector, Vector]:
    """Groups 0 and 2, then groups 1 and 3. `start` counts weights through the whole tensor.

    A unit that is not whole has two groups, which it repeats.
    """
    if bits == 8:
        even = _load_apart(codes + start, 2 * is_whole)
        odd = _load_apart(codes + start + _RUN_BYTES, 2 * is_whole)
    elif bits >= 4:
        runs = _load_apart(codes + (start >> 1), is_whole)
        even, odd = runs & 15 * _EACH_BYTE, runs >> 4 & 15 * _EACH_BYTE
    else:
        runs = _load_apart(codes + (start >> 2), 0) >> (lane_numbers(8) & 4)
        even, odd = runs & 3 * _EACH_BYTE, runs >> 2 & 3 * _EACH_BYTE
    if bits == 6:
        runs = _load_apart(high_codes + (start >> 2), 0) << (4 - (lane_numbers(8) & 4))
        even, odd = even | runs & 0x30 * _EACH_BYTE, odd | runs >> 2 & 0x30 * _EACH_BYTE
    elif bits & 1:
        words, last = pointer_to("int32", high_codes) + (start >> 5), bits - 1
        runs = pick_lanes(join(load(words, 1), load(words + 1 * is_whole, 1)), _HALVES) >> (
            lane_numbers(8) & 3
        )
        even, odd = even | runs << last & _EACH_BYTE << last, odd | runs >> 4 - last & _EACH_BYTE << last
    return reinterpret(even, np.uint8), reinterpret(odd, np.uint8)


@inlined
def _load_apart(first: Bytes, distance: int) -> Vector:
    """Two runs, as int32."""
    runs = join(load(first, _RUN_BYTES), load(first + distance * _RUN_BYTES, _RUN_BYTES))
    return reinterpret(runs, np.int32)
