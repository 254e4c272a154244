"""Puts activations in the order in which a weight stores its columns."""

from torch import Tensor

from engine.kernels.cpu.codegen import inlined
from engine.kernels.cpu.launch import Kernel
from engine.kernels.cpu.pointers import Floats, Ints
from engine.kernels.cpu.tensors import FLOAT, INT, address
from engine.kernels.cpu.vector_math import fill
from engine.kernels.cpu.workers import Worker, claim, count_workers
from engine.kernels.operands import Routing

_VALUES_PER_WORKER = 1 << 13


def reorder(x: Tensor, order: Tensor) -> Tensor:
    """`x[:, order]`, with zeros for padding."""
    (tokens, columns), (size,) = x.shape, order.shape
    out = x.new_empty(tokens, size)
    call = out.data_ptr(), address(x, FLOAT), columns, address(order, INT), size, tokens
    _reorder(count_workers(tokens * size, _VALUES_PER_WORKER), *call, 1, 1, 0, False, 0, False)
    return out


def reorder_pairs(x: Tensor, orders: Tensor, slots: Tensor | None, routing: Routing) -> Tensor:
    """A row for each pair, in the order of its expert's slot."""
    (tokens, top_k), (num_slots, size), (inputs, columns) = routing.experts.shape, orders.shape, x.shape
    pairs = tokens * top_k
    pairs_per_input = 1 if inputs == pairs else top_k
    source = address(x, FLOAT, (pairs // pairs_per_input, columns))
    slot_table = (0, False) if slots is None else (address(slots, INT, (routing.num_experts,)), True)
    out = x.new_empty(pairs, size)
    call = out.data_ptr(), source, columns, address(orders, INT), size, pairs, pairs_per_input, num_slots
    workers = count_workers(pairs * size, _VALUES_PER_WORKER)
    _reorder(workers, *call, address(routing.experts, INT), True, *slot_table)
    return out


@inlined
def _gather(out: Floats, x: Floats, columns: int, order: Ints, size: int) -> None:
    for index in range(size):
        column = order[index]
        out[index] = x[column] if 0 <= column < columns else 0


@Kernel
def _reorder(
    worker: Worker,
    out: Floats,
    x: Floats,
    columns: int,
    orders: Ints,
    size: int,
    pairs: int,
    pairs_per_input: int,
    num_slots: int,
    experts: Ints,
    has_experts: int,
    slots: Ints,
    has_slots: int,
) -> None:
    for pair in claim(worker, pairs):
        expert = experts[pair] if has_experts else 0
        slot = slots[expert] if has_slots and expert >= 0 else expert
        if 0 <= slot < num_slots:
            _gather(
                out + pair * size, x + pair // pairs_per_input * columns, columns, orders + slot * size, size
            )
        else:
            fill(out + pair * size, size, 0.0)
