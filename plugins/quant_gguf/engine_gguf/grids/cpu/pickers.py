"""Reads eight items of a field at once: a shuffle brings each one's bytes to its lane, and a shift its bits.

Which bytes and bits is data, a *picker*, so that all types share their compiled kernels.
"""

import numpy as np
import torch
from torch import Tensor

from engine.kernels.cpu import UNIT, Bytes, Ints, Vector, inlined, load, look_up_bytes, reinterpret
from engine_gguf.grids.layout import BLOCK, Field, Scheme

LANES, BLOCK_UNITS = 8, BLOCK // UNIT
# Each lane's first column. The toolkit takes the first four as one vector, and the rest as another.
OCTETS = 0, 16, 32, 48, 8, 24, 40, 56
# A unit's pickers. The last two are for the second entry of an octet, where entries have four columns.
LOW, HIGH, SIGNS_OR_SHIFTS, FACTORS, SECOND_LOW, SECOND_HIGH = range(_PICKERS := 6)
# A picker's vectors.
_START, _BYTES, _SHIFTS, _MASKS = range(_VECTORS := 4)
_WINDOW = 16  # bytes, which hold a unit's items of any field


def span_of(scheme: Scheme) -> int:
    """The columns that get one scale, which the toolkit limits to 32."""
    return min(scheme.factors.columns, 32)


def make_pickers(scheme: Scheme) -> Tensor:
    """int32 `[units, pickers, vectors, lanes]`. The parts of an index arrive at their places in it."""
    low, high, signs, factors, shifts = scheme.fields
    octets, spans = np.array(OCTETS), np.arange(LANES) * span_of(scheme) % UNIT
    wanted = [
        (low, octets, 0),
        (high, octets, low.width),
        (signs, octets, 0) if signs.width else (shifts, octets, low.width + high.width),
        (factors, spans, 1),  # doubled
        (low, octets + 4, 0),
        (high, octets + 4, low.width),
    ]
    pickers = [
        [_make_picker(scheme, field, first + columns, place) for field, columns, place in wanted]
        for first in range(0, BLOCK, UNIT)
    ]
    return torch.tensor(np.array(pickers), dtype=torch.int32, device="cpu")


def _make_picker(scheme: Scheme, field: Field, columns: np.ndarray, place: int) -> list[np.ndarray]:
    bits = field.first_bits(columns // field.columns)
    start = min(bits[0] // 8, scheme.block_bytes - _WINDOW)  # never past the tensor's end
    first, last = bits // 8 - start, (bits + max(field.width - 1, 0)) // 8 - start
    # The two bytes go to the top of the lane, so that every place is a shift to the right.
    vectors = start, first << 16 | last << 24, 16 + bits % 8 - place, (1 << field.width) - 1 << place
    return list(np.broadcast_arrays(*vectors))


@inlined
def pickers_of(pickers: Ints, unit: int) -> Ints:
    return pickers + unit % BLOCK_UNITS * (_PICKERS * _VECTORS * LANES)


@inlined
def pick(block: Bytes, pickers: Ints, which: int) -> Vector:
    picker = pickers + which * (_VECTORS * LANES)
    window, places = load(block + picker[_START], _WINDOW), load(picker + _BYTES * LANES, LANES)
    found = reinterpret(look_up_bytes(window, reinterpret(places, np.uint8)), np.int32)
    return found >> load(picker + _SHIFTS * LANES, LANES) & load(picker + _MASKS * LANES, LANES)
