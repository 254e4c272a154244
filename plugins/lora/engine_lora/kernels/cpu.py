"""The products in Numba. A task takes part of a tile, run by run of the rows that share an adapter."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from engine.kernels.cpu import (
    ROW_PADDING,
    Floats,
    Ints,
    Longs,
    Matrix,
    Stored,
    address,
    corner,
    inlined,
    multiply,
    pointer_to,
)
from engine.kernels.cpu.launch import Kernel
from engine.kernels.cpu.products import STRIP, TILE_COLUMNS, multiply_transposed
from engine.kernels.cpu.target import LANES
from engine.kernels.cpu.vector_math import copy, load_part, store_part
from engine.kernels.cpu.workers import Worker, claim, count_workers
from engine.kernels.operands import SortedRouting
from engine_lora.kernels.operands import BIAS, DOWN, FIELDS, GAIN, RANK, UP, Bank, Rows

_TILE_ROWS = 24
# Columns at a time, so that a tile's copy stays in the cache.
_CHUNK = 512
_STRIDE = _CHUNK + ROW_PADDING
_COLUMNS_PER_WORKER = 1 << 11


class _Site(NamedTuple):
    values: Stored
    slot_values: int
    table: Longs
    slot_entries: int
    first_entry: int
    segments: int
    max_rank: int


class _Tiles(NamedTuple):
    slots: Ints
    order: Ints  # of the rows, if `is_ordered`
    is_ordered: int
    length: int
    size: int
    experts: Ints  # if `top_k`
    top_k: int


class _Run(NamedTuple):
    first: int
    size: int
    entry: Longs
    values: Stored
    rank: int


def tile_rows(num_rows: int) -> int:
    return min(num_rows, _TILE_ROWS)


def adapt(base: Callable[[], Tensor], x: Tensor, bank: Bank, rows: Rows) -> Tensor:
    site, tiles, num_rows, outputs = _site_of(bank), _tiles_of(rows), rows.num_rows, sum(bank.widths)
    is_lookup, num_tiles = x.dim() == 1, -(-num_rows // tiles.size)
    stored, scratch = bank.values.dtype, _TILE_ROWS * _STRIDE
    source = address(x, torch.int32) if is_lookup else address(x, torch.float32, (len(x), bank.inputs))
    shrunk = x.new_empty((tiles.length, site.segments, bank.max_rank), dtype=torch.float32)
    workers = count_workers(site.segments * num_rows * x[0].numel(), _COLUMNS_PER_WORKER)
    parts = -(-workers // (site.segments * num_tiles))
    call = shrunk.data_ptr(), source, is_lookup, bank.inputs, num_rows // len(x), parts
    _shrink(workers, *site, *tiles, *call, stored=stored, scratch=scratch)

    target = address(out := base(), torch.float32, (num_rows, outputs))
    for segment, width in enumerate(bank.widths):
        workers = count_workers(num_rows * width, _COLUMNS_PER_WORKER)
        part = target, outputs, shrunk.data_ptr(), segment, width, -(-workers // num_tiles)
        _expand(workers, *site, *tiles, *part, stored=stored, scratch=scratch)
        target += width * out.itemsize
    return out


def _site_of(bank: Bank) -> _Site:
    values, table = address(bank.values, bank.values.dtype), address(bank.table, torch.int64)
    strides = bank.values.shape[1], bank.table.shape[1]
    return _Site(values, strides[0], table, strides[1], bank.first_entry, len(bank.widths), bank.max_rank)


def _tiles_of(rows: Rows) -> _Tiles:
    slots, routing = address(rows.slots, torch.int32), rows.routing
    if rows.tiles is not None:
        return _Tiles(slots, rows.tiles.data_ptr(), True, rows.tiles.numel(), rows.tiles.shape[1], 0, 0)
    if routing is None:
        return _Tiles(slots, 0, False, rows.num_rows, _TILE_ROWS, 0, 0)
    assert isinstance(routing, SortedRouting), "the routing comes from the Numba kernels"
    order, experts = routing.order.data_ptr(), routing.experts.data_ptr()
    return _Tiles(
        slots, order, True, rows.num_rows, tile_rows(len(rows.slots)), experts, routing.experts.shape[1]
    )


@inlined
def _row_at(tiles: _Tiles, place: int) -> int:
    return tiles.order[place] if tiles.is_ordered else place


@inlined
def _entry_at(site: _Site, tiles: _Tiles, place: int) -> int:
    """That of the row's first segment, counted through all slots; or -1."""
    row = _row_at(tiles, place)
    if row < 0:
        return -1
    slot, expert = tiles.slots[row // max(tiles.top_k, 1)], tiles.experts[row] if tiles.top_k else 0
    entry: int = slot * site.slot_entries + site.first_entry + expert * site.segments
    return entry if slot >= 0 and expert >= 0 else -1


@inlined
def _run_from(site: _Site, tiles: _Tiles, first: int, end: int, segment: int) -> _Run:
    number, last = _entry_at(site, tiles, first), first + 1
    while last < end and _entry_at(site, tiles, last) == number:
        last += 1
    entry = site.table + (number + segment) * FIELDS
    values = site.values + number // site.slot_entries * site.slot_values
    return _Run(first, last - first, entry, values, entry[RANK] if number >= 0 else 0)


@inlined
def _part_of(size: int, unit: int, part: int, parts: int) -> tuple[int, int]:
    units = -(-size // unit)
    return units * part // parts * unit, min(units * (part + 1) // parts * unit, size)


@Kernel
def _shrink(
    worker: Worker,
    site: _Site,
    tiles: _Tiles,
    shrunk: Floats,
    x: Floats,
    is_lookup: int,
    inputs: int,
    rows_per_input: int,
    parts: int,
) -> None:
    """A run's results lie in the tiles' order, so that `_expand` finds them side by side."""
    copies, per_tile = Matrix(worker.scratch, _STRIDE), site.segments * parts
    for task in claim(worker, -(-tiles.length // tiles.size) * per_tile):
        place, segment = task // per_tile * tiles.size, task // parts % site.segments
        end = min(place + tiles.size, tiles.length)
        while place < end:
            run = _run_from(site, tiles, place, end, segment)
            place += run.size
            low, high = _part_of(run.rank, TILE_COLUMNS, task % parts, parts)
            if low >= high:
                continue
            down = corner(Matrix(run.values + run.entry[DOWN], inputs), low, 0)
            stride = site.segments * site.max_rank
            out = Matrix(shrunk + run.first * stride + segment * site.max_rank + low, stride)
            if is_lookup:
                for index in range(run.size):
                    token = pointer_to("int32", x)[_row_at(tiles, run.first + index)]
                    for rank in range(high - low):
                        out.start[index * stride + rank] = down.start[rank * inputs + token]
                continue
            for column in range(0, inputs, _CHUNK):
                depth, right = min(_CHUNK, inputs - column), corner(down, 0, column)
                for index in range(run.size):
                    row = _row_at(tiles, run.first + index) // rows_per_input
                    copy(copies.start + index * _STRIDE, x + row * inputs + column, depth)
                ahead = corner(right, 0, _CHUNK)
                multiply_transposed(out, copies, right, run.size, high - low, depth, column > 0, ahead)


@Kernel
def _expand(
    worker: Worker,
    site: _Site,
    tiles: _Tiles,
    out: Floats,
    outputs: int,
    shrunk: Floats,
    segment: int,
    width: int,
    parts: int,
) -> None:
    updates, stride = Matrix(worker.scratch, _STRIDE), site.segments * site.max_rank
    for task in claim(worker, -(-tiles.length // tiles.size) * parts):
        place, (low, high) = task // parts * tiles.size, _part_of(width, STRIP, task % parts, parts)
        end = min(place + tiles.size, tiles.length)
        while place < end:
            run = _run_from(site, tiles, place, end, segment)
            place += run.size
            left = Matrix(shrunk + run.first * stride + segment * site.max_rank, stride)
            for column in range(low, high if run.rank else low, _CHUNK):
                count, up = min(_CHUNK, high - column), Matrix(run.values + run.entry[UP] + column, width)
                multiply(updates, left, 1, up, run.size, count, run.rank, False, corner(up, 0, _CHUNK))
                for index in range(run.size):
                    row = out + _row_at(tiles, run.first + index) * outputs + column
                    _add(row, updates.start + index * _STRIDE, run, column, count)


@inlined
def _add(out: Floats, update: Floats, run: _Run, column: int, count: int) -> None:
    bias, gain = run.entry[BIAS], run.entry[GAIN]
    for at in range(0, count, LANES):
        total = load_part(out + at, count - at, 0.0) + load_part(update + at, count - at, 0.0)
        if bias >= 0:
            total += load_part(run.values + bias + column + at, count - at, 0.0)
        if gain >= 0:
            total += total * load_part(run.values + gain + column + at, count - at, 0.0)
        store_part(out + at, count - at, total)
