"""Turns scales and factors into a float32 scale and offset for each span."""

from typing import NamedTuple

import numpy as np

from engine.kernels.cpu import (
    Bytes,
    Floats,
    inlined,
    load,
    pointer_to,
    prefetch,
    prefetch_range,
    reinterpret,
    routine,
    splat,
    store,
    to_floats,
    to_integers,
)

SCALE_TYPES = "float16", "e8m0", "e4m3"
_FLOAT16, _E8M0, _E4M3 = range(3)
_LANES = 8  # which divides the spans of a block with factors


class Scales(NamedTuple):
    """Nothing here is compiled in, so schemes that differ only in these share their kernels."""

    scales: Bytes
    factors: Bytes
    scale_type: int
    has_offsets: int
    has_factors: int
    block_shift: int  # from a span's index to its block's
    zero: int


class Stretch(NamedTuple):
    """Whole blocks, in spans counted through the tensor."""

    first: int
    size: int
    ahead: int  # how much further on to prefetch


@routine
def read_spans(given: Scales, stretch: Stretch, scales: Floats, offsets: Floats) -> None:
    """Such that a weight is `code * scale + offset`."""
    if not given.block_shift:
        _read_plain(given, stretch, scales, offsets)
    elif not given.has_factors:
        _read_repeated(given, stretch, scales, offsets)
    elif not given.has_offsets:
        _read_factors(given, stretch, scales, offsets)
    elif given.block_shift == 3:
        _read_factor_pairs(given, stretch, scales, offsets)
    else:
        _read_factor_nibbles(given, stretch, scales, offsets)


@inlined
def _read_plain(given: Scales, stretch: Stretch, scales: Floats, offsets: Floats) -> None:
    (first, size, ahead), zero = stretch, np.float32(given.zero)
    if given.has_offsets:
        pairs = pointer_to("float16", given.scales) + 2 * first
        prefetch_range(pairs + 2 * ahead, 2 * size)
        for span in range(size):
            scales[span], offsets[span] = pairs[2 * span], pairs[2 * span + 1]
    elif given.scale_type == _FLOAT16:
        halves = pointer_to("float16", given.scales) + first
        prefetch_range(halves + ahead, size)
        for span in range(size):
            scale = halves[span]
            scales[span], offsets[span] = scale, -zero * scale
    else:
        prefetch_range(given.scales + first + ahead, size)
        for span in range(size):
            byte = given.scales[first + span]
            scale = _widen_e8m0(byte) if given.scale_type == _E8M0 else _widen_e4m3(byte)
            scales[span], offsets[span] = scale, -zero * scale


@inlined
def _read_repeated(given: Scales, stretch: Stretch, scales: Floats, offsets: Floats) -> None:
    """TQ2_0's: one float16 for eight spans."""
    (first, size, ahead), zero = stretch, np.float32(given.zero)
    halves = pointer_to("float16", given.scales) + (first >> 3)
    prefetch_range(halves + (ahead >> 3), size >> 3)
    for block in range(size >> 3):
        scale = splat(halves[block], _LANES)
        store(scales + block * _LANES, scale)
        store(offsets + block * _LANES, scale * -zero)


@inlined
def _from_bits(bits: int) -> np.float32:
    return np.float32(reinterpret(np.int32(bits), np.float32))


@inlined
def _widen_e8m0(byte: int) -> np.float32:
    return _from_bits((byte + 1) << 21 if byte < 2 else (byte - 1) << 23)


@inlined
def _widen_e4m3(byte: int) -> np.float32:
    magnitude = 0 if byte == 0x7F else byte & 0x7F  # ggml reads the NaN as zero
    if magnitude < 8:
        return np.float32(magnitude) * np.float32(2**-10)
    return _from_bits((magnitude << 20) + (119 << 23))


@inlined
def _read_factors(given: Scales, stretch: Stretch, scales: Floats, offsets: Floats) -> None:
    (first, size, ahead), shift, zero = stretch, given.block_shift, np.float32(given.zero)
    factors, halves = given.factors + first, pointer_to("float16", given.scales) + (first >> shift)
    for span in range(0, size, _LANES):
        prefetch(factors + span + ahead)
        prefetch(halves + (span + ahead >> shift))
        scale = to_floats(reinterpret(load(factors + span, _LANES), np.int8)) * halves[span >> shift]
        store(scales + span, scale)
        store(offsets + span, scale * -zero)


@inlined
def _read_factor_pairs(given: Scales, stretch: Stretch, scales: Floats, offsets: Floats) -> None:
    """Eight to a block."""
    first, size, ahead = stretch
    factors, halves = pointer_to("uint16", given.factors) + first, pointer_to("float16", given.scales)
    for block in range(size >> 3):
        span, pair = block * _LANES, halves + 2 * ((first >> 3) + block)
        prefetch(factors + span + ahead)
        prefetch(pair + 2 * (ahead >> 3))
        words = to_integers(reinterpret(load(factors + span, _LANES), np.int16), np.int32)
        scale, offset = to_floats(words << 24 >> 24) * pair[0], to_floats(words >> 8) * pair[1]
        store(scales + span, scale)
        store(offsets + span, offset)


@inlined
def _read_factor_nibbles(given: Scales, stretch: Stretch, scales: Floats, offsets: Floats) -> None:
    """Sixteen pairs to a block."""
    first, size, ahead = stretch
    factors, halves = given.factors + first, pointer_to("float16", given.scales)
    for block in range(size >> 4):
        pair = halves + 2 * ((first >> 4) + block)
        prefetch(factors + 16 * block + ahead)
        prefetch(pair + 2 * (ahead >> 4))
        nibbles = to_integers(load(factors + 16 * block, 16), np.int32)
        scale, offset = to_floats(nibbles & 15) * pair[0], to_floats(nibbles >> 4) * pair[1]
        store(scales + 16 * block, scale)
        store(offsets + 16 * block, offset)
