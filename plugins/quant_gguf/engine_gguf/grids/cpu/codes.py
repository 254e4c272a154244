"""Looks a unit's weights up in the grid, as signed bytes."""

from typing import NamedTuple

import numpy as np

from engine.kernels.cpu import (
    Bytes,
    Ints,
    Vector,
    gather,
    inlined,
    lane,
    negate_bytes,
    pointer_to,
    reinterpret,
    to_integers,
)
from engine_gguf.grids.cpu.pickers import HIGH, LOW, SECOND_HIGH, SECOND_LOW, SIGNS_OR_SHIFTS, pick


class Grid(NamedTuple):
    entries: Bytes
    entry_columns: int
    has_signs: int
    parity_signs: int  # the bits of a unit's signs that are not stored


@inlined
def read_unit(grid: Grid, block: Bytes, pickers: Ints) -> Vector:
    """64 bytes, in the order of `OCTETS`."""
    indices = pick(block, pickers, LOW) | pick(block, pickers, HIGH)
    if not grid.has_signs:
        return _look_up_octets(grid, indices | pick(block, pickers, SIGNS_OR_SHIFTS))
    if grid.entry_columns == 8:
        magnitudes = _look_up_octets(grid, indices)
    else:
        seconds = pick(block, pickers, SECOND_LOW) | pick(block, pickers, SECOND_HIGH)
        quads = gather(pointer_to("int32", grid.entries), reinterpret(indices | seconds << 16, np.uint16))
        magnitudes = reinterpret(quads, np.uint8)
    signs = lane(reinterpret(to_integers(pick(block, pickers, SIGNS_OR_SHIFTS), np.uint8), np.int64), 0)
    return negate_bytes(magnitudes, signs | _parities(signs) & grid.parity_signs)


@inlined
def _look_up_octets(grid: Grid, indices: Vector) -> Vector:
    return reinterpret(gather(pointer_to("int64", grid.entries), to_integers(indices, np.uint16)), np.uint8)


@inlined
def _parities(bits: int) -> int:
    """That of each byte, in its highest bit."""
    bits ^= bits << 4
    bits ^= bits << 2
    return bits ^ bits << 1
