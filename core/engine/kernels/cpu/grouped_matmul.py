"""The linear layers of all experts in one launch, over the weights of any format.

Only the kernel looks at the routing, so a recording follows whatever routing it is replayed with. The rows
of all experts are laid end to end and cut into tasks of equal cost, however unevenly the pairs are spread.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from engine.kernels.cpu.codegen import inlined
from engine.kernels.cpu.decoders import Decoder
from engine.kernels.cpu.launch import Kernel
from engine.kernels.cpu.panels import PANEL_ROWS, PRODUCTS_PER_WORKER, Panel, block_tokens, panel_scratch
from engine.kernels.cpu.pointers import Floats, Ints
from engine.kernels.cpu.products import ROW_PADDING, TILE_COLUMNS, Matrix
from engine.kernels.cpu.tensors import FLOAT, INT, address
from engine.kernels.cpu.vector_math import copy, fill
from engine.kernels.cpu.workers import Worker, claim, count_workers, reject
from engine.kernels.operands import Routing, SortedRouting

_TASKS_PER_WORKER = 8  # with panels of the usual height
_READING_COST = 3  # of a weight from memory, in products with it
_MOST_PAIRS = 96  # at a time, which bounds the scratch


class _Call(NamedTuple):
    out: Floats
    x: Floats
    order: Ints
    bounds: Ints
    slots: Ints
    has_slots: int
    num_experts: int
    pairs_per_input: int
    num_slots: int
    rows: int
    columns: int
    panel_rows: int


class _Group(NamedTuple):
    """The pairs of one expert."""

    pairs: Ints
    size: int
    slot: int


def decoded_grouped_linear(
    x: Tensor,
    decoder: Decoder,
    shape: tuple[int, int, int],
    stored: torch.dtype,
    slots: Tensor | None,
    routing: Routing,
    panel_rows: int = PANEL_ROWS,
) -> Tensor:
    """`grouped_linear` with a stack of this shape. The rest is as in `decoded_linear`."""
    if not isinstance(routing, SortedRouting):
        raise ValueError("the routing must come from this kernel set's route")
    (tokens, top_k), num_experts = routing.experts.shape, routing.num_experts
    pairs, (_, rows, columns) = tokens * top_k, shape
    pairs_per_input = 1 if x.shape[0] == pairs else top_k
    source = address(x, FLOAT, (pairs // pairs_per_input, columns))
    index = address(routing.order, INT, (pairs,)), address(routing.bounds, INT, (num_experts + 2,))
    slot_table = (0, False) if slots is None else (address(slots, INT, (num_experts,)), True)
    if not (pairs and rows and columns):
        return x.new_zeros(pairs, rows)
    out = x.new_empty(pairs, rows)
    call = out.data_ptr(), source, *index, *slot_table, num_experts, pairs_per_input, *shape, panel_rows
    workers = count_workers(pairs * rows * columns, PRODUCTS_PER_WORKER)
    tasks = workers * -(-_TASKS_PER_WORKER * PANEL_ROWS // panel_rows)
    scratch = panel_scratch(columns) + min(tokens, _MOST_PAIRS) * (panel_rows + columns + 3 * ROW_PADDING)
    _multiply_groups(workers, *call, tasks, decoder=decoder, stored=stored, scratch=scratch)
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


@inlined
def _multiply_group(call: _Call, decoder: Decoder, group: _Group, start: int, end: int, own: Floats) -> None:
    """The rows from `start` to `end`. The pairs lie apart in `x` and `out`, so they pass through scratch."""
    block = min(block_tokens(group.size, call.columns), _MOST_PAIRS, group.size)
    results = Matrix(own, call.panel_rows + ROW_PADDING)
    inputs = Matrix(own + block * results.stride, call.columns + -call.columns % ROW_PADDING + ROW_PADDING)
    scratch = inputs.start + block * inputs.stride
    for first in range(0, group.size, block):
        pairs, count = group.pairs + first, min(block, group.size - first)
        for index in range(count):
            source = call.x + pairs[index] // call.pairs_per_input * call.columns
            copy(inputs.start + index * inputs.stride, source, call.columns)
        for row in range(start, end, call.panel_rows):
            height = min(call.panel_rows, end - row)
            decoder.multiply(Panel(results, inputs, count, call.columns, group.slot, row, height, scratch))
            for index in range(count):
                copy(call.out + pairs[index] * call.rows + row, own + index * results.stride, height)


@Kernel
def _multiply_groups(worker: Worker, call: _Call, tasks: int, decoder: Decoder) -> None:
    tiles, total_cost = -(-call.rows // TILE_COLUMNS), 0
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
                start, end = max(low // cost * TILE_COLUMNS, 0), min(high // cost * TILE_COLUMNS, call.rows)
                if group.slot == -1:
                    for index in range(group.size):
                        fill(call.out + group.pairs[index] * call.rows + start, end - start, 0.0)
                else:
                    _multiply_group(call, decoder, group, start, end, worker.scratch)
            low, high = low - tiles * cost, high - tiles * cost
