"""Sends tokens to their experts, and mixes what comes back."""

import math

from torch import Tensor

from engine.kernels.cpu.codegen import inlined, routine
from engine.kernels.cpu.launch import Kernel
from engine.kernels.cpu.pointers import Floats, Ints
from engine.kernels.cpu.target import LANES
from engine.kernels.cpu.tensors import FLOAT, INT, address
from engine.kernels.cpu.vector_math import exp, fill, load_part, store_part, sum_lanes
from engine.kernels.cpu.vectors import fma, splat
from engine.kernels.cpu.workers import Worker, claim, count_workers, finish
from engine.kernels.layout import TokenLayout
from engine.kernels.operands import Routing, SortedRouting

__all__ = ["sort_pairs"]

_TOKENS_PER_TASK = 16
_LOGITS_PER_WORKER = 1 << 12
_VALUES_PER_WORKER = 1 << 14


def route(logits: Tensor, top_k: int, renormalize: bool, layout: TokenLayout) -> SortedRouting:
    tokens, num_experts = logits.shape
    if not 0 < top_k <= num_experts:
        raise ValueError(f"cannot choose {top_k} of {num_experts} experts")
    sources = address(logits, FLOAT), address(layout.sequences, INT, (tokens,))
    experts, shares = logits.new_empty(tokens, top_k, dtype=INT), logits.new_empty(tokens, top_k)
    order, bounds = experts.new_empty(tokens * top_k), experts.new_empty(num_experts + 2)
    results = experts.data_ptr(), shares.data_ptr(), order.data_ptr(), bounds.data_ptr()
    workers = count_workers(tokens * num_experts, _LOGITS_PER_WORKER)
    _route(workers, *results, *sources, tokens, num_experts, top_k, renormalize)
    return SortedRouting(experts, shares, num_experts, order, bounds)


def sort_pairs(routing: Routing) -> SortedRouting:
    """Makes a routing from another device fit for this kernel set."""
    experts, pairs, num_experts = routing.experts, routing.experts.numel(), routing.num_experts
    order, bounds = experts.new_empty(pairs), experts.new_empty(num_experts + 2)
    _sort(1, order.data_ptr(), bounds.data_ptr(), address(experts, INT), pairs, num_experts)
    return SortedRouting(experts, routing.shares, num_experts, order, bounds)


def mix_experts(outputs: Tensor, routing: Routing, gains: Tensor | None = None) -> Tensor:
    (tokens, top_k), (_, size) = routing.shares.shape, outputs.shape
    sources = address(outputs, FLOAT, (tokens * top_k, size)), address(routing.shares, FLOAT)
    out = outputs.new_empty(tokens, size)
    workers = min(count_workers(outputs.numel(), _VALUES_PER_WORKER), tokens or 1)
    factors = 0 if gains is None else address(gains, FLOAT, (routing.num_experts,))
    experts = address(routing.experts, INT, (tokens, top_k))
    _mix(workers, out.data_ptr(), *sources, experts, factors, gains is not None, tokens, top_k, size)
    return out


@inlined
def _outranks(logit: float, other: float) -> bool:
    """NaN ranks highest, as in torch's sort, so that it reaches the shares and is noticed."""
    return not (logit <= other or math.isnan(other))


@routine
def _choose(experts: Ints, chosen_logits: Floats, top_k: int, logits: Floats, num_experts: int) -> None:
    """An insertion sort that keeps only the first `top_k`."""
    for expert in range(num_experts):
        logit = logits[expert]
        if expert >= top_k and not _outranks(logit, chosen_logits[top_k - 1]):
            continue
        rank = min(expert, top_k - 1)
        while rank > 0 and _outranks(logit, chosen_logits[rank - 1]):
            experts[rank], chosen_logits[rank] = experts[rank - 1], chosen_logits[rank - 1]
            rank -= 1
        experts[rank], chosen_logits[rank] = expert, logit


@routine
def _softmax(chosen_logits: Floats, top_k: int, rivals: Floats, num_rivals: int) -> None:
    """In place, with the sum taken over `rivals`."""
    peak, sums = chosen_logits[0], splat(0.0)
    for at in range(0, num_rivals, LANES):
        sums += exp(load_part(rivals + at, num_rivals - at, -math.inf) - peak)
    total = sum_lanes(sums)
    for at in range(0, top_k, LANES):
        weights = exp(load_part(chosen_logits + at, top_k - at, -math.inf) - peak)
        store_part(chosen_logits + at, top_k - at, weights / total)


@routine
def _sort_pairs(order: Ints, bounds: Ints, experts: Ints, pairs: int, num_experts: int) -> None:
    """A counting sort: each bound starts at the end of its expert's pairs, and moves down as they arrive."""
    fill(bounds, num_experts + 2, 0)
    for pair in range(pairs):
        bounds[experts[pair] + 1] += 1
    for index in range(num_experts + 1):
        bounds[index + 1] += bounds[index]
    for pair in range(pairs - 1, -1, -1):
        bounds[experts[pair] + 1] -= 1
        order[bounds[experts[pair] + 1]] = pair


@Kernel
def _sort(worker: Worker, order: Ints, bounds: Ints, experts: Ints, pairs: int, num_experts: int) -> None:
    _sort_pairs(order, bounds, experts, pairs, num_experts)


@Kernel
def _route(
    worker: Worker,
    experts: Ints,
    shares: Floats,
    order: Ints,
    bounds: Ints,
    logits: Floats,
    sequences: Ints,
    tokens: int,
    num_experts: int,
    top_k: int,
    renormalize: int,
) -> None:
    tasks = -(-tokens // _TOKENS_PER_TASK)
    for task in claim(worker, tasks):
        for token in range(task * _TOKENS_PER_TASK, min((task + 1) * _TOKENS_PER_TASK, tokens)):
            row, chosen, own_shares = (
                logits + token * num_experts,
                experts + token * top_k,
                shares + token * top_k,
            )
            if sequences[token] < 0:
                fill(chosen, top_k, -1)
                fill(own_shares, top_k, 0.0)
            else:
                _choose(chosen, own_shares, top_k, row, num_experts)
                rivals, num_rivals = (own_shares, top_k) if renormalize else (row, num_experts)
                _softmax(own_shares, top_k, rivals, num_rivals)
        if finish(worker) == tasks:
            _sort_pairs(order, bounds, experts, tokens * top_k, num_experts)


@Kernel
def _mix(
    worker: Worker,
    out: Floats,
    outputs: Floats,
    shares: Floats,
    experts: Ints,
    gains: Floats,
    has_gains: int,
    tokens: int,
    top_k: int,
    size: int,
) -> None:
    for token in claim(worker, tokens):
        for at in range(0, size, LANES):
            total = splat(0.0)
            for pair in range(token * top_k, (token + 1) * top_k):
                share = shares[pair] * gains[max(experts[pair], 0)] if has_gains else shares[pair]
                total = fma(load_part(outputs + pair * size + at, size - at, 0.0), share, total)
            store_part(out + token * size + at, size - at, total)
