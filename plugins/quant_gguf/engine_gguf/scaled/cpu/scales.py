"""Turns scales and factors into a float32 scale and offset for each span."""

from typing import NamedTuple

import numpy as np

from engine.kernels.cpu import (
    Bytes,
    Floats,
    Vector,
    inlined,
    load,
    pointer_to,
    prefetch_range,
    reinterpret,
    routine,
    store,
    to_floats,
    to_integers,
)

SCALE_TYPES = "float16", "e8m0", "e4m3"
_FLOAT16, _E8M0, _E4M3 = range(3)
_LANES = 8


class Scales(NamedTuple):
    """Nothing here is compiled in, so that schemes which differ only in these share their kernels."""

    scales: Bytes
    factors: Bytes  # null if there are none
    scale_type: int
    has_offsets: int
    block_spans: int  # 1 if there are no factors
    zero: int


@routine
def read_spans(given: Scales, scales: Floats, offsets: Floats, first: int, count: int, ahead: int) -> None:
    """Whole blocks, such that a weight is `code * scale + offset`. Prefetches those `ahead` spans on."""
    halves, zero = pointer_to("float16", given.scales), np.float32(given.zero)
    if given.block_spans > 1:
        _read_factored(given, scales, offsets, first, count, ahead)
    elif given.has_offsets:
        prefetch_range(halves + 2 * (first + ahead), 2 * count)
        for span in range(count):
            scales[span], offsets[span] = halves[2 * (first + span)], halves[2 * (first + span) + 1]
    elif given.scale_type == _FLOAT16:
        prefetch_range(halves + first + ahead, count)
        for span in range(count):
            scale = halves[first + span]
            scales[span], offsets[span] = scale, -zero * scale
    else:
        prefetch_range(given.scales + first + ahead, count)
        for span in range(count):
            byte = given.scales[first + span]
            scale = _widen_e8m0(byte) if given.scale_type == _E8M0 else _widen_e4m3(byte)
            scales[span], offsets[span] = scale, -zero * scale


@inlined
def _widen_e8m0(byte: int) -> float:
    scale: float = reinterpret(np.int32(1 << byte + 21 if byte < 2 else byte - 1 << 23), np.float32)
    return scale


@inlined
def _widen_e4m3(byte: int) -> np.float32:
    magnitude = 0 if byte == 0x7F else byte & 0x7F
    if magnitude < 8:
        return np.float32(magnitude) * np.float32(2**-10)
    return np.float32(reinterpret(np.int32(magnitude + (119 << 3) << 20), np.float32))


@inlined
def _read_factored(
    given: Scales, scales: Floats, offsets: Floats, first: int, count: int, ahead: int
) -> None:
    halves, zero = pointer_to("float16", given.scales), np.float32(given.zero)
    for span in range(0, count, _LANES):
        block = (first + span) // given.block_spans
        if not given.has_offsets:
            scale = _signed(load(given.factors + first + span, _LANES)) * halves[block]
            offset = scale * -zero
        elif given.block_spans == 16:
            pairs = to_integers(load(given.factors + first + span, _LANES), np.int32)
            scale, offset = (
                to_floats(pairs & 15) * halves[2 * block],
                to_floats(pairs >> 4) * halves[2 * block + 1],
            )
        else:
            pairs = to_integers(load(pointer_to("uint16", given.factors) + first + span, _LANES), np.int32)
            scale, offset = (
                to_floats(pairs << 24 >> 24) * halves[2 * block],
                to_floats(pairs << 16 >> 24) * halves[2 * block + 1],
            )
        store(scales + span, scale)
        store(offsets + span, offset)


@inlined
def _signed(factors: Vector) -> Vector:
    return to_floats(reinterpret(factors, np.int8))
