"""Attention for many queries, which is bound by arithmetic.

Queries lie along the lanes, in *strips* as wide as a register tile, so that neither the products nor the
softmax sum across lanes. Keys and values are widened a chunk at a time, once for all strips.
"""

import math
from typing import NamedTuple

from engine.kernels.cpu.codegen import inlined, routine
from engine.kernels.cpu.launch import Kernel
from engine.kernels.cpu.paging import locate
from engine.kernels.cpu.pointers import Floats, Ints, pointer_to
from engine.kernels.cpu.products import ROW_PADDING, STRIP, Matrix, corner, multiply
from engine.kernels.cpu.queries import (
    LOWEST_SCORE,
    Call,
    Queries,
    capped,
    find_queries,
    is_in_bounds,
    query_offset,
)
from engine.kernels.cpu.target import LANES
from engine.kernels.cpu.vector_math import copy, exp, fill, maximum
from engine.kernels.cpu.vectors import load, splat, store, where
from engine.kernels.cpu.workers import Worker, claim, reject
from engine.kernels.layout import LONG_TILE_TOKENS

_CHUNK = 96  # keys per softmax update


class _Strip(NamedTuple):
    q: Floats  # [head size, STRIP]
    sums: Floats  # [head size, STRIP]: the weighted values so far
    peaks: Floats
    totals: Floats  # of the weights
    positions: Ints


def scratch_size(group: int, head_size: int) -> int:
    strips = -(-LONG_TILE_TOKENS * group // STRIP)
    return _CHUNK * (STRIP + 2 * (head_size + ROW_PADDING)) + strips * STRIP * (2 * head_size + 3)


@inlined
def _find_strip(strips: Floats, first_query: int, size: int) -> _Strip:
    q = strips + first_query * (2 * size + 3)
    peaks = q + 2 * size * STRIP
    return _Strip(q, q + size * STRIP, peaks, peaks + STRIP, pointer_to("int32", peaks + 2 * STRIP))


@routine
def _begin_strip(call: Call, queries: Queries, strip: _Strip, first_query: int) -> None:
    for column in range(STRIP):
        # Spare columns repeat the last query.
        query = min(first_query + column, queries.rows * call.group - 1)
        source = call.q + query_offset(call, queries, query)
        for index in range(call.pages.head_size):
            strip.q[index * STRIP + column] = source[index] * call.scale
        strip.peaks[column], strip.totals[column] = LOWEST_SCORE, 0.0
        strip.positions[column] = queries.first_position + query // call.group
    fill(strip.sums, call.pages.head_size * STRIP, 0.0)


@routine
def _weigh(call: Call, strip: _Strip, scores: Floats, first_key: int, keys: int) -> None:
    """Turn `[keys, STRIP]` scores into weights, and bring the strip's sums to their scale."""
    if call.soft_cap:
        for at in range(0, keys * STRIP, LANES):
            store(scores + at, capped(load(scores + at), call.soft_cap))
    if first_key + keys - 1 > strip.positions[0] or first_key <= strip.positions[STRIP - 1] - call.window:
        for key in range(keys):
            for column in range(0, STRIP, LANES):
                distances, row = load(strip.positions + column) - (first_key + key), scores + key * STRIP
                visible = (distances >= 0) & (distances < call.window)
                store(row + column, where(visible, load(row + column), -math.inf))

    for column in range(0, STRIP, LANES):
        peaks = earlier = load(strip.peaks + column)
        for key in range(keys):
            peaks = maximum(load(scores + key * STRIP + column), peaks)
        totals, decay = splat(0.0), exp(earlier - peaks)
        for key in range(keys):
            weights = exp(load(scores + key * STRIP + column) - peaks)
            store(scores + key * STRIP + column, weights)
            totals += weights
        store(strip.peaks + column, peaks)
        store(strip.totals + column, load(strip.totals + column) * decay + totals)
        for index in range(call.pages.head_size):
            sums = strip.sums + index * STRIP + column
            store(sums, load(sums) * decay)


@routine
def _widen(call: Call, queries: Queries, start: int, count: int, keys: Matrix, values: Matrix) -> None:
    pages, size, done = call.pages, call.pages.head_size, 0
    while done < count:
        offset, run = locate(pages, queries.sequence, queries.kv_head, start + done)
        for row in range(min(run, count - done)):
            copy(keys.start + (done + row) * keys.stride, pages.keys + offset + row * size, size)
            copy(values.start + (done + row) * values.stride, pages.values + offset + row * size, size)
        done += run


@routine
def _attend(call: Call, queries: Queries, first_query: int, end_query: int, scratch: Floats) -> None:
    size, stride = call.pages.head_size, call.pages.head_size + ROW_PADDING
    scores, keys = Matrix(scratch, STRIP), Matrix(scratch + _CHUNK * STRIP, stride)
    values, strips = corner(keys, _CHUNK, 0), keys.start + 2 * _CHUNK * stride
    for query in range(first_query, end_query, STRIP):
        _begin_strip(call, queries, _find_strip(strips, query, size), query)

    end_key = queries.first_position + (end_query - 1) // call.group + 1
    for chunk in range(queries.first_key, end_key, _CHUNK):
        _widen(call, queries, chunk, min(_CHUNK, end_key - chunk), keys, values)
        for query in range(first_query, end_query, STRIP):
            strip = _find_strip(strips, query, size)
            skipped = max(0, strip.positions[0] - call.window + 1 - chunk)
            count = min(_CHUNK, strip.positions[STRIP - 1] + 1 - chunk) - skipped
            if count > 0:
                seen, q = corner(keys, skipped, 0), Matrix(strip.q, STRIP)
                multiply(scores, seen, 1, q, count, STRIP, size, False, None)
                _weigh(call, strip, scores.start, chunk + skipped, count)
                transposed, sums = Matrix(values.start + skipped * stride, 1), Matrix(strip.sums, STRIP)
                multiply(sums, transposed, stride, scores, size, STRIP, count, True, None)

    for query in range(first_query, end_query):
        column, out = query % STRIP, call.out + query_offset(call, queries, query)
        strip = _find_strip(strips, query - column, size)
        factor = 1 / strip.totals[column]
        for index in range(size):
            out[index] = strip.sums[index * STRIP + column] * factor


@Kernel
def attend_long(worker: Worker, call: Call, tiles: Ints, num_tiles: int, splits: int) -> None:
    """`splits` tasks share the queries of a tile and KV head."""
    for task in claim(worker, num_tiles * call.pages.kv_heads * splits):
        queries = find_queries(call, tiles, task // splits)
        if not is_in_bounds(call, queries, LONG_TILE_TOKENS):
            if queries.rows:
                reject(worker)
            continue
        count = queries.rows * call.group
        share = -(-count // (splits * STRIP)) * STRIP
        start = task % splits * share
        end = min(start + share, count)
        if queries.sequence < 0:
            for query in range(start, end):
                fill(call.out + query_offset(call, queries, query), call.pages.head_size, 0.0)
        elif start < end:
            _attend(call, queries, start, end, worker.scratch)
