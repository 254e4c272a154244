"""A Gated DeltaNet layer, token by token: a processor has no arithmetic to spare for a method with matrices.

A task is one key head of one run, with the value heads that share it, so no two tasks share any state. It
takes the run's rows a *stretch* at a time, and each memory a *strip* of columns at a time, which then stays
in the first-level cache throughout the stretch.
"""

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

from engine.kernels.cpu.codegen import inlined, routine
from engine.kernels.cpu.launch import Kernel
from engine.kernels.cpu.pointers import Floats, Ints, local_floats
from engine.kernels.cpu.products import prefetch_range
from engine.kernels.cpu.rowwise import normalize_row
from engine.kernels.cpu.target import LANES
from engine.kernels.cpu.tensors import FLOAT, INT, address
from engine.kernels.cpu.vector_math import copy, exp, fill, load_part, store_part
from engine.kernels.cpu.vectors import Vector, add_lanes, fma, lane, load, splat, store
from engine.kernels.cpu.workers import Worker, claim, count_workers, reject
from engine.kernels.layout import TokenLayout
from engine.kernels.recurrence import L2_NORM_EPS, RUN_FIELDS, DeltaRule, DeltaSizes, StateCache

_STRETCH, _STRIP = 32, 32
_CELLS_PER_WORKER = 1 << 15


class _Layer(NamedTuple):
    convolution: Floats
    log_decay_rates: Floats
    step_biases: Floats
    norm: Floats
    eps: float
    recent_inputs: Floats
    memories: Floats
    sizes: DeltaSizes
    pitch: int
    """Between the rows of one head in scratch, which are padded with zeros to whole strips."""


class _Stretch(NamedTuple):
    """Its own rows of the step's tensors, and the slots that it starts from and leaves."""

    out: Floats
    qkvz: Floats
    ba: Floats
    length: int
    source: int
    target: int


def delta_rule(qkvz: Tensor, ba: Tensor, rule: DeltaRule, cache: StateCache, layout: TokenLayout) -> Tensor:
    sizes, (recent_inputs, memories), rows = DeltaSizes.of(rule, cache), cache.tensors, len(qkvz)
    key_heads, heads, key_size, value_size, taps, channels, width = sizes
    out = qkvz.new_empty(rows, heads * value_size)
    pitch = -(-max(key_size, value_size) // _STRIP) * _STRIP
    _advance(
        min(count_workers(rows * heads * key_size * value_size, _CELLS_PER_WORKER), key_heads * rows or 1),
        out.data_ptr(),
        address(qkvz, FLOAT, (rows, width)),
        address(ba, FLOAT, (rows, 2 * heads)),
        address(layout.sequences, INT, (rows,)),
        rows,
        address(cache.runs, INT, (len(cache.runs), RUN_FIELDS)),
        len(cache.runs),
        len(memories),
        address(rule.convolution, FLOAT, (2 * key_heads * key_size + heads * value_size, taps)),
        address(rule.log_decay_rates, FLOAT, (heads,)),
        address(rule.step_biases, FLOAT, (heads,)),
        address(rule.norm, FLOAT, (value_size,)),
        rule.eps,
        address(recent_inputs, FLOAT, (len(memories), taps - 1, channels)),
        address(memories, FLOAT),
        *sizes,
        pitch,
        # A stretch's q, k and v, and then either the convolution's inputs and weights, or a strip.
        scratch=(3 * _STRETCH + max(2 * taps + _STRETCH, _STRIP)) * pitch,
    )
    return out


@inlined
def _silu(x: Vector) -> Vector:
    return x / (1.0 + exp(0.0 - x))


@routine
def _convolve(out: Floats, layer: _Layer, stretch: _Stretch, channel: int, size: int, spare: Floats) -> None:
    """One head's channels, with the activation. Leaves their last inputs in the target."""
    taps, channels, pitch = layer.sizes.taps, layer.sizes.channels, layer.pitch
    kept, weights, inputs = taps - 1, spare, spare + taps * pitch
    fill(spare, (taps + kept + stretch.length) * pitch, 0.0)
    for tap in range(taps):
        for index in range(size):
            weights[tap * pitch + index] = layer.convolution[(channel + index) * taps + tap]
    recent = layer.recent_inputs + channel
    for row in range(kept if stretch.source >= 0 else 0):
        copy(inputs + row * pitch, recent + (stretch.source * kept + row) * channels, size)
    for row in range(stretch.length):
        copy(inputs + (kept + row) * pitch, stretch.qkvz + row * layer.sizes.width + channel, size)
    for row in range(kept):
        copy(recent + (stretch.target * kept + row) * channels, inputs + (stretch.length + row) * pitch, size)
    for row in range(stretch.length):
        for at in range(0, pitch, LANES):
            sums = splat(0.0)
            for tap in range(taps):
                sums = fma(load(inputs + (row + tap) * pitch + at), load(weights + tap * pitch + at), sums)
            store(out + row * pitch + at, _silu(sums))


@routine
def _scale_to_length(rows: Floats, count: int, pitch: int, length: float) -> None:
    for start in range(0, count * pitch, pitch):
        squares = splat(0.0)
        for at in range(start, start + pitch, LANES):
            squares = fma(load(rows + at), load(rows + at), squares)
        factor = length / math.sqrt(add_lanes(squares) + L2_NORM_EPS)
        for at in range(start, start + pitch, LANES):
            store(rows + at, load(rows + at) * factor)


@inlined
def _find_gates(rates: Floats, decays: Floats, layer: _Layer, stretch: _Stretch, head: int) -> None:
    heads, decay_rate = layer.sizes.value_heads, np.exp(layer.log_decay_rates[head])
    for row in range(stretch.length):
        own = stretch.ba + 2 * heads * row + head
        a = own[heads] + layer.step_biases[head]
        softplus = max(a, 0.0) + np.log1p(np.exp(-abs(a)))
        rates[row], decays[row] = 1 / (1 + np.exp(-own[0])), lane(exp(splat(-decay_rate * softplus)), 0)


@inlined
def _copy_strip(target: Floats, target_pitch: int, source: Floats, pitch: int, rows: int, width: int) -> None:
    for row in range(rows):
        if width == _STRIP:
            store(target + row * target_pitch, load(source + row * pitch, _STRIP))
        else:
            copy(target + row * target_pitch, source + row * pitch, width)


@routine
def _scan_strip(
    strip: Floats, q: Floats, k: Floats, v: Floats, rates: Floats, decays: Floats, count: int, layer: _Layer
) -> None:
    """Replaces `v` with what the queries read. One pass over the strip also recalls for the next key."""
    recalled = splat(0.0, _STRIP)
    for feature in range(layer.sizes.key_size):
        recalled = fma(load(strip + feature * _STRIP, _STRIP), k[feature], recalled)
    for row in range(count):
        at, following, decay = row * layer.pitch, min(row + 1, count - 1) * layer.pitch, decays[row]
        update = (load(v + at, _STRIP) - recalled * decay) * rates[row]
        read = recalled = splat(0.0, _STRIP)
        for feature in range(layer.sizes.key_size):
            cells = fma(update, k[at + feature], load(strip + feature * _STRIP, _STRIP) * decay)
            store(strip + feature * _STRIP, cells)
            read, recalled = fma(cells, q[at + feature], read), fma(cells, k[following + feature], recalled)
        store(v + at, read)


@inlined
def _advance_head(
    layer: _Layer, stretch: _Stretch, head: int, q: Floats, k: Floats, v: Floats, spare: Floats
) -> None:
    key_heads, heads, key_size, size, _, channels, width = layer.sizes
    source = layer.memories + (stretch.source * heads + head) * key_size * size
    target = layer.memories + (stretch.target * heads + head) * key_size * size
    prefetch_range(source, key_size * size if stretch.source >= 0 else 0)
    _convolve(v, layer, stretch, 2 * key_heads * key_size + head * size, size, spare)
    rates, decays = local_floats(_STRETCH), local_floats(_STRETCH)
    _find_gates(rates, decays, layer, stretch, head)
    for column in range(0, size, _STRIP):
        columns = min(size - column, _STRIP)
        if stretch.source < 0 or columns < _STRIP:
            fill(spare, key_size * _STRIP, 0.0)
        if stretch.source >= 0:
            _copy_strip(spare, _STRIP, source + column, size, key_size, columns)
        _scan_strip(spare, q, k, v + column, rates, decays, stretch.length, layer)
        _copy_strip(target + column, size, spare, _STRIP, key_size, columns)
    for row in range(stretch.length):
        read, z = v + row * layer.pitch, stretch.qkvz + row * width + channels + head * size
        normalize_row(read, read, layer.norm, size, layer.eps)
        for at in range(0, size, LANES):
            gated = load(read + at) * _silu(load_part(z + at, size - at, 0.0))
            store_part(stretch.out + (row * heads + head) * size + at, size - at, gated)


@inlined
def _advance_key_head(layer: _Layer, stretch: _Stretch, key_head: int, scratch: Floats) -> None:
    sizes, each = layer.sizes, _STRETCH * layer.pitch
    q, k, v, spare = scratch, scratch + each, scratch + 2 * each, scratch + 3 * each
    _convolve(q, layer, stretch, key_head * sizes.key_size, sizes.key_size, spare)
    _convolve(k, layer, stretch, (sizes.key_heads + key_head) * sizes.key_size, sizes.key_size, spare)
    _scale_to_length(q, stretch.length, layer.pitch, 1 / math.sqrt(sizes.key_size))
    _scale_to_length(k, stretch.length, layer.pitch, 1.0)
    group = sizes.value_heads // sizes.key_heads
    for head in range(key_head * group, (key_head + 1) * group):
        _advance_head(layer, stretch, head, q, k, v, spare)


@Kernel
def _advance(
    worker: Worker,
    out: Floats,
    qkvz: Floats,
    ba: Floats,
    sequences: Ints,
    rows: int,
    runs: Ints,
    num_runs: int,
    slots: int,
    layer: _Layer,
) -> None:
    key_heads, heads, _, value_size, _, _, width = layer.sizes
    for task in claim(worker, num_runs * key_heads + 1):
        if task == num_runs * key_heads:
            for row in range(rows):
                fill(out + row * heads * value_size, heads * value_size if sequences[row] < 0 else 0, 0.0)
            continue
        run = runs + task // key_heads * RUN_FIELDS
        first, end, source, target = run[0], run[0] + run[1], run[2], run[3]
        if first < end and not (first >= 0 and end <= rows and source < slots and 0 <= target < slots):
            reject(worker)
            continue
        for row in range(first, end, _STRETCH):
            own = out + row * heads * value_size, qkvz + row * width, ba + row * 2 * heads
            stretch = _Stretch(*own, min(end - row, _STRETCH), source, target)
            _advance_key_head(layer, stretch, task % key_heads, worker.scratch)
            source = target
