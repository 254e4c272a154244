"""Functions built from the vector primitives."""

import numpy as np

from engine.kernels.cpu.codegen import inlined, routine
from engine.kernels.cpu.pointers import Floats, Pointer
from engine.kernels.cpu.target import LANES
from engine.kernels.cpu.vectors import Vector, fma, lane, load, reinterpret, splat, store, where, with_lane

__all__ = ["copy", "load_part", "store_part"]

_LOG2_E = 1.4426950408889634
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.1219444005469057e-4  # the first times any exponent is exact
# Adding this rounds a float32 to an integer and leaves it, with the exponent bias, in the lowest bits.
_ROUNDER = 1.5 * 2**23 + 127
_EXP_MIN, _EXP_MAX = -80.0, 88.0


@inlined
def load_part(source: Pointer, count: int, filler: float) -> Vector:
    """Up to `count` floats, for the loop that may be at the end of a row."""
    if count >= LANES:
        return load(source)
    vector = splat(filler)
    for index in range(LANES - 1):  # a constant bound unrolls, and takes no registers from the caller
        if index < count:
            vector = with_lane(vector, index, source[index])
    return vector


@inlined
def store_part(target: Pointer, count: int, vector: Vector) -> None:
    if count >= LANES:
        store(target, vector)
    else:
        for index in range(LANES - 1):
            if index < count:
                target[index] = lane(vector, index)


@routine
def copy(target: Pointer, source: Pointer, count: int) -> None:
    """Converts between float formats on the way."""
    for step in range(count // LANES):
        store(target + step * LANES, load(source + step * LANES))
    for index in range(count - count % LANES, count):
        target[index] = source[index]


@inlined
def fill(target: Pointer, count: int, value: float) -> None:
    for index in range(count):
        target[index] = value


@inlined
def rescale(target: Floats, source: Floats, count: int, factor: float) -> None:
    for start in range(0, count, LANES):
        store_part(target + start, count - start, load_part(source + start, count - start, 0.0) * factor)


@inlined
def maximum(a: Vector, b: Vector) -> Vector:
    """Gives `b` where either is NaN."""
    return where(a > b, a, b)


@inlined
def minimum(a: Vector, b: Vector) -> Vector:
    """Gives `b` where either is NaN."""
    return where(a < b, a, b)


@inlined
def sum_lanes(vector: Vector) -> float:
    total: float = lane(vector, 0)
    for index in range(1, LANES):
        total += lane(vector, index)
    return total


@inlined
def max_lanes(vector: Vector) -> float:
    largest: float = lane(vector, 0)
    for index in range(1, LANES):
        largest = max(largest, lane(vector, index))
    return largest


@inlined
def _exp_parts(x: Vector) -> tuple[Vector, Vector]:
    """A power of two and a small `excess`, such that `exp(x) = power * (1 + excess)`."""
    x = minimum(splat(_EXP_MAX), maximum(splat(_EXP_MIN), x))
    rounded = fma(x, _LOG2_E, _ROUNDER)
    exponent = rounded - _ROUNDER
    rest = fma(exponent, -_LN2_LOW, fma(exponent, -_LN2_HIGH, x))
    series = fma(
        fma(fma(fma(fma(rest, 1 / 5040, 1 / 720), rest, 1 / 120), rest, 1 / 24), rest, 1 / 6), rest, 0.5
    )
    return reinterpret(reinterpret(rounded, np.int32) << 23, np.float32), fma(series, rest * rest, rest)


@inlined
def exp(x: Vector) -> Vector:
    """Saturates near 1e38, and is zero under 1e-35, short of the subnormals that slow processors down."""
    power, excess = _exp_parts(x)
    return where(x < _EXP_MIN, 0.0, fma(power, excess, power))


@inlined
def tanh(x: Vector) -> Vector:
    power, excess = _exp_parts(x + x)
    exp_minus_one = fma(power, excess, power - 1.0)
    return exp_minus_one / (exp_minus_one + 2.0)
