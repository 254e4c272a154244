"""Attention for a few queries, which is bound by reading the cache: keys and values are used where they lie.

A context may be split among tasks. Each leaves a *record* per query: the weighted sum of its values, then its
largest score and the sum of its weights.
"""

import math

from engine.kernels.cpu.codegen import inlined, routine
from engine.kernels.cpu.launch import Kernel
from engine.kernels.cpu.paging import locate
from engine.kernels.cpu.pointers import Floats, Ints, Stored, element_size, unless_bytes
from engine.kernels.cpu.products import Matrix, multiply, multiply_transposed, prefetch_range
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
from engine.kernels.cpu.vector_math import copy, exp, fill, max_lanes, maximum, rescale, sum_lanes
from engine.kernels.cpu.vectors import lane_numbers, load, splat, store, where
from engine.kernels.cpu.workers import Worker, claim, finish, reject
from engine.kernels.layout import SHORT_TILE_TOKENS

_CHUNK = 64  # keys per softmax update
_RECORD_EXTRA = 2
_WIDENED_AT_ONCE = 2 * LANES  # FP8 passes through 16 bits, so this fills a register


def scratch_sizes(group: int, head_size: int) -> tuple[int, int]:
    """The floats that a worker needs, and those of one task's records."""
    queries = SHORT_TILE_TOKENS * group
    records = queries * (head_size + _RECORD_EXTRA)
    return _CHUNK * head_size + queries * (_CHUNK + head_size) + records, records


@inlined
def _open_block(stored: Stored, rows: int, size: int, widened: Floats) -> Matrix:
    """FP8 is widened first: that takes too long to be repeated for each register tile of queries."""
    if element_size(stored) == 1:
        steps, rest = divmod(rows * size, _WIDENED_AT_ONCE)
        for step in range(steps):
            store(widened + step * _WIDENED_AT_ONCE, load(stored + step * _WIDENED_AT_ONCE, _WIDENED_AT_ONCE))
        copy(widened + steps * _WIDENED_AT_ONCE, stored + steps * _WIDENED_AT_ONCE, rest)
    return Matrix(unless_bytes(stored, widened), size)


@routine
def _weigh(call: Call, scores: Floats, count: int, own_key: int, record: Floats) -> None:
    """Turn one query's scores into weights, and bring its record to their scale."""
    size = call.pages.head_size
    oldest, newest = max(own_key - call.window + 1, 0), min(own_key, count - 1)
    peaks = splat(record[size])
    for at in range(0, count, LANES):
        keys = lane_numbers() + at
        visible = where(
            (keys >= oldest) & (keys <= newest), capped(load(scores + at), call.soft_cap), -math.inf
        )
        store(scores + at, visible)
        peaks = maximum(visible, peaks)
    peak, sums = max_lanes(peaks), splat(0.0)
    for at in range(0, count, LANES):
        weights = exp(load(scores + at) - peak)
        store(scores + at, weights)
        sums += weights
    decay = math.exp(record[size] - peak)
    rescale(record, record, size, decay)
    record[size], record[size + 1] = peak, record[size + 1] * decay + sum_lanes(sums)


@routine
def _attend(call: Call, queries: Queries, start: int, end: int, records: Floats, scratch: Floats) -> None:
    pages, size, count = call.pages, call.pages.head_size, queries.rows * call.group
    widened, scores = scratch, scratch + _CHUNK * size
    scaled, stride = Matrix(scores + count * _CHUNK, size), size + _RECORD_EXTRA
    sequence, kv_head = queries.sequence, queries.kv_head
    fill(records, count * stride, 0.0)
    for query in range(count):
        rescale(scaled.start + query * size, call.q + query_offset(call, queries, query), size, call.scale)
        records[query * stride + size] = LOWEST_SCORE

    # Blocks are too scattered for the processor's prefetcher. Scoring a chunk fetches its values, and summing
    # those fetches the next chunk's keys.
    for position in range(start, min(start + _CHUNK, end)):
        prefetch_range(pages.keys + locate(pages, sequence, kv_head, position)[0], size)
    for first in range(start, end, _CHUNK):
        keys, done = min(_CHUNK, end - first), 0
        while done < keys:
            offset, run = locate(pages, sequence, kv_head, first + done)
            run = min(run, keys - done)
            block = _open_block(pages.keys + offset, run, size, widened)
            ahead = Matrix(pages.values + offset, size)
            multiply_transposed(Matrix(scores + done, _CHUNK), scaled, block, count, run, size, False, ahead)
            done += run
        for query in range(count):
            own_key = queries.first_position + query // call.group - first
            _weigh(call, scores + query * _CHUNK, keys, own_key, records + query * stride)
        done = 0
        while done < keys:
            offset, run = locate(pages, sequence, kv_head, first + done)
            upcoming, _ = locate(pages, sequence, kv_head, min(first + done + _CHUNK, end - 1))
            run = min(run, keys - done)
            block = _open_block(pages.values + offset, run, size, widened)
            ahead = Matrix(pages.keys + upcoming, size)
            multiply(
                Matrix(records, stride),
                Matrix(scores + done, _CHUNK),
                1,
                block,
                count,
                size,
                run,
                True,
                ahead,
            )
            done += run


@routine
def _merge(call: Call, queries: Queries, records: Floats, splits: int, split_stride: int) -> None:
    size = call.pages.head_size
    for query in range(queries.rows * call.group):
        out, first = call.out + query_offset(call, queries, query), records + query * (size + _RECORD_EXTRA)
        fill(out, size, 0.0)
        if queries.sequence < 0:
            continue
        peak, total = first[size], 0.0
        for split in range(1, splits):
            peak = max(peak, first[split * split_stride + size])
        for split in range(splits):
            record = first + split * split_stride
            decay = math.exp(record[size] - peak)
            total += decay * record[size + 1]
            for index in range(size):
                out[index] += decay * record[index]
        rescale(out, out, size, 1 / total)


@Kernel
def attend_short(worker: Worker, call: Call, tiles: Ints, num_tiles: int, splits: int) -> None:
    size, most_queries = call.pages.head_size, SHORT_TILE_TOKENS * call.group
    split_stride, tasks = most_queries * (size + _RECORD_EXTRA), num_tiles * call.pages.kv_heads * splits
    own_records = worker.scratch + _CHUNK * size + most_queries * (_CHUNK + size)
    for task in claim(worker, tasks):
        queries = find_queries(call, tiles, task // splits)
        if is_in_bounds(call, queries, SHORT_TILE_TOKENS):
            records = own_records if splits == 1 else worker.shared_scratch + task * split_stride
            if queries.sequence >= 0:
                end = queries.first_position + queries.rows
                share = -((queries.first_key - end) // (splits * _CHUNK)) * _CHUNK
                start = queries.first_key + task % splits * share
                _attend(call, queries, start, min(start + share, end), records, worker.scratch)
            if splits == 1:
                _merge(call, queries, records, splits, split_stride)
        elif queries.rows:
            reject(worker)

        # Contexts are split only when they are few, so one thread merges them sooner than a second launch.
        if splits > 1 and finish(worker) == tasks:
            for first in range(0, tasks, splits):
                queries = find_queries(call, tiles, first // splits)
                if is_in_bounds(call, queries, SHORT_TILE_TOKENS):
                    _merge(call, queries, worker.shared_scratch + first * split_stride, splits, split_stride)
