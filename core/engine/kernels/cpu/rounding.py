"""Rounds activations to 8 bits.

A *step* is one, two or four blocks of 32 columns over which a weight's scale does not change. Within a step,
the columns that a product adds into one lane share a scale: four neighbours from each block. So an outlier
coarsens at most 15 other values. A rounded row holds, in float32 storage:

- a signed byte for each column;
- the scales of each step's eight lanes;
- the sum of each step's rounded values, then zeros up to a whole vector.
"""

import numpy as np
from torch import Tensor

from engine.kernels.cpu.byte_tiles import BLOCK, SUMS
from engine.kernels.cpu.codegen import inlined
from engine.kernels.cpu.launch import Kernel
from engine.kernels.cpu.pointers import Bytes, Floats, pointer_to
from engine.kernels.cpu.tensors import FLOAT, address
from engine.kernels.cpu.vector_math import fill, maximum
from engine.kernels.cpu.vectors import (
    add_lanes,
    fma,
    load,
    pick_lanes,
    reinterpret,
    splat,
    store,
    to_integers,
)
from engine.kernels.cpu.workers import Worker, claim, count_workers

_VALUES_PER_WORKER = 1 << 14
_LARGEST = 127
_TINY = 1e-36  # whose inverse, times the largest byte, is still finite
_ROUNDER = 1.5 * 2**23  # adding it rounds a float32 to an integer, which it leaves in the lowest bits
_MAGNITUDE = 0x7FFFFFFF
_FIRSTS, _SECONDS, _THIRDS, _FOURTHS = (tuple(range(start, BLOCK, 4)) for start in range(4))
_FOUR_OF_EACH = tuple(column // 4 for column in range(BLOCK))


def round_activations(x: Tensor, step_blocks: int) -> Tensor:
    """`x` must have whole steps. NaN or infinity makes its lane's scale so, and with it every product."""
    tokens, columns = x.shape
    steps = columns // (step_blocks * BLOCK)
    source = address(x, FLOAT, (tokens, steps * step_blocks * BLOCK))
    width = columns // 4 + steps * SUMS + steps + -steps % SUMS
    out = x.new_empty(tokens, width)
    workers = count_workers(tokens * columns, _VALUES_PER_WORKER) if tokens > 1 else 1
    _round(workers, out.data_ptr(), width, source, tokens, steps, step_blocks)
    return out


@inlined
def split_row(row: Floats, steps: int, step_blocks: int) -> tuple[Floats, Floats]:
    """Where a rounded row's scales and sums are."""
    scales = row + steps * step_blocks * SUMS
    return scales, scales + steps * SUMS


@inlined
def _round_step(out: Bytes, scales: Floats, x: Floats, step_blocks: int) -> float:
    # As integers, magnitudes keep their order and NaN comes last.
    bits = pointer_to("int32", x)
    peaks = load(bits, BLOCK) & _MAGNITUDE
    for block in range(1, step_blocks):
        peaks = maximum(peaks, load(bits + block * BLOCK, BLOCK) & _MAGNITUDE)
    halves = maximum(pick_lanes(peaks, _FIRSTS), pick_lanes(peaks, _SECONDS))
    others = maximum(pick_lanes(peaks, _THIRDS), pick_lanes(peaks, _FOURTHS))
    peak = reinterpret(maximum(halves, others), np.float32)
    scale, inverse = peak * (1 / _LARGEST), pick_lanes(_LARGEST / (peak + _TINY), _FOUR_OF_EACH)
    store(scales, scale)

    totals = splat(0.0, BLOCK)
    for block in range(step_blocks):
        rounded = fma(load(x + block * BLOCK, BLOCK), inverse, _ROUNDER)
        store(out + block * BLOCK, to_integers(reinterpret(rounded, np.int32), np.uint8))
        totals += rounded - _ROUNDER
    total: float = add_lanes(totals * pick_lanes(scale, _FOUR_OF_EACH))
    return total


@Kernel
def _round(worker: Worker, out: Floats, width: int, x: Floats, tokens: int, steps: int, blocks: int) -> None:
    for token in claim(worker, tokens):
        row, source = out + token * width, x + token * steps * blocks * BLOCK
        scales, sums = split_row(row, steps, blocks)
        for step in range(steps):
            at = step * blocks * BLOCK
            sums[step] = _round_step(pointer_to("uint8", row) + at, scales + step * SUMS, source + at, blocks)
        fill(sums + steps, -steps % SUMS, 0.0)
