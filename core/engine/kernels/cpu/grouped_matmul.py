"""The linear layers of all experts in one launch.

Only the kernel looks at the routing, so a recording follows whatever routing it is replayed with. The columns
of all experts are laid end to end and cut into tasks of equal cost, however unevenly the pairs are spread.
"""

from typing import NamedTuple

from torch import Tensor

from engine.kernels.cpu.codegen import inlined, routine
from engine.kernels.cpu.launch import Kernel
from engine.kernels.cpu.panels import (
    PANEL_COLUMNS,
    PRODUCTS_PER_WORKER,
    block_rows,
    multiply_panel,
    panel_scratch,
)
from engine.kernels.cpu.pointers import Floats, Ints, Stored
from engine.kernels.cpu.products import ROW_PADDING, TILE_COLUMNS, Matrix, corner
from engine.kernels.cpu.tensors import FLOAT, INT, address
from engine.kernels.cpu.vector_math import copy, fill
from engine.kernels.cpu.workers import Worker, claim, count_workers, reject
from engine.kernels.operands import Routing, SortedRouting

_TASKS_PER_WORKER = 8
_READING_COST = 3  # of a weight from memory, in products with it
_MOST_ROWS = 96  # at a time, which bounds the scratch


class _Call(NamedTuple):
    out: Floats
    x: Floats
    weights: Stored
    order: Ints
    bounds: Ints
    slots: Ints
    has_slots: int
    num_experts: int
    num_slots: int
    pairs_per_row: int  # of x
    columns: int
    depth: int


class _Group(NamedTuple):
    """The pairs of one expert."""

    pairs: Ints
    size: int
    slot: int


def grouped_linear(x: Tensor, weights: Tensor, slots: Tensor | None, routing: Routing, exact: bool) -> Tensor:
    """Always exact: handing an expert's rows to oneDNN would take Python that reads the routing."""
    if not isinstance(routing, SortedRouting):
        raise ValueError("the routing must come from this kernel set's route")
    (tokens, top_k), num_experts = routing.experts.shape, routing.num_experts
    num_slots, columns, depth = weights.shape
    pairs, stored = tokens * top_k, weights.dtype
    pairs_per_row = 1 if x.shape[0] == pairs else top_k
    sources = address(x, FLOAT, (pairs // pairs_per_row, depth)), address(weights, stored)
    index = address(routing.order, INT, (pairs,)), address(routing.bounds, INT, (num_experts + 2,))
    slot_table = (0, False) if slots is None else (address(slots, INT, (num_experts,)), True)
    if not (pairs and columns and depth):
        return x.new_zeros(pairs, columns)
    out = x.new_empty(pairs, columns)
    call = (
        out.data_ptr(),
        *sources,
        *index,
        *slot_table,
        num_experts,
        num_slots,
        pairs_per_row,
        columns,
        depth,
    )
    workers = count_workers(pairs * columns * depth, PRODUCTS_PER_WORKER)
    most_rows = min(tokens, _MOST_ROWS)
    scratch = most_rows * (PANEL_COLUMNS + depth + 2 * ROW_PADDING) + panel_scratch(most_rows)
    _multiply_groups(workers, *call, workers * _TASKS_PER_WORKER, stored=stored, scratch=scratch)
    return out


@inlined
def _find_group(call: _Call, expert: int) -> _Group:
    start, end = call.bounds[expert + 1], call.bounds[expert + 2]
    slot = call.slots[expert] if call.has_slots and expert >= 0 else expert
    return _Group(call.order + start, end - start, slot)


@inlined
def _tile_cost(group: _Group) -> int:
    if group.size == 0:
        return 0
    return 1 if group.slot == -1 else _READING_COST + group.size


@routine
def _multiply_block(
    call: _Call, pairs: Ints, rows: int, panel: Matrix, column: int, width: int, scratch: Floats
) -> None:
    """The pairs' rows lie apart in `x` and in `out`, so they pass through the scratch."""
    results = Matrix(scratch, PANEL_COLUMNS + ROW_PADDING)
    block = Matrix(corner(results, rows, 0).start, call.depth + ROW_PADDING)
    for row in range(rows):
        copy(corner(block, row, 0).start, call.x + pairs[row] // call.pairs_per_row * call.depth, call.depth)
    multiply_panel(results, block, panel, rows, width, call.depth, corner(block, rows, 0).start)
    for row in range(rows):
        copy(call.out + pairs[row] * call.columns + column, corner(results, row, 0).start, width)


@routine
def _multiply_group(call: _Call, group: _Group, start: int, end: int, scratch: Floats) -> None:
    """The columns from `start` to `end`. A panel meets all the pairs while it is in the cache."""
    if group.slot == -1:
        for row in range(group.size):
            fill(call.out + group.pairs[row] * call.columns + start, end - start, 0.0)
        return
    weight = Matrix(call.weights + group.slot * call.columns * call.depth, call.depth)
    height = min(block_rows(group.size, call.depth), _MOST_ROWS)
    for column in range(start, end, PANEL_COLUMNS):
        panel, width = corner(weight, column, 0), min(PANEL_COLUMNS, end - column)
        for row in range(0, group.size, height):
            _multiply_block(
                call, group.pairs + row, min(height, group.size - row), panel, column, width, scratch
            )


@Kernel
def _multiply_groups(worker: Worker, call: _Call, tasks: int) -> None:
    tiles, total_cost = -(-call.columns // TILE_COLUMNS), 0
    for expert in range(-1, call.num_experts):
        group = _find_group(call, expert)
        if group.size and not -1 <= group.slot < call.num_slots:
            reject(worker)
            return
        total_cost += tiles * _tile_cost(group)
    for task in claim(worker, tasks):
        # The task's stretch of the total cost, counted from the first tile of the expert at hand.
        low, high = total_cost * task // tasks, total_cost * (task + 1) // tasks
        for expert in range(-1, call.num_experts):
            group = _find_group(call, expert)
            cost = _tile_cost(group)
            if cost and low < tiles * cost and high > 0:
                start, end = (
                    max(low // cost * TILE_COLUMNS, 0),
                    min(high // cost * TILE_COLUMNS, call.columns),
                )
                _multiply_group(call, group, start, end, worker.scratch)
            low, high = low - tiles * cost, high - tiles * cost
