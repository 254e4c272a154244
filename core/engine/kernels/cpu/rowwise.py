"""Norms, activations and gates."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.kernels.cpu.codegen import inlined, routine
from engine.kernels.cpu.launch import Kernel
from engine.kernels.cpu.pointers import Floats
from engine.kernels.cpu.target import LANES
from engine.kernels.cpu.tensors import FLOAT, address, describe_view
from engine.kernels.cpu.vector_math import exp, load_part, store_part, sum_lanes
from engine.kernels.cpu.vectors import Vector, fma, splat
from engine.kernels.cpu.workers import Worker, claim, count_workers
from engine.kernels.interface import Activation

_ROWS_PER_TASK = 4
_VALUES_PER_WORKER = 1 << 14
# Both activations are x * sigmoid(a * x + b * x^3).
_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)
_SIGMOID_TERMS = {"silu": (1.0, 0.0), "gelu_tanh": (_GELU_SLOPE, _GELU_SLOPE * 0.044715)}


class HeadsView(NamedTuple):
    """`[rows, heads, head size]`, as `describe_view` gives it."""

    start: Floats
    row_stride: int
    head_stride: int


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    rows, size = x.shape
    source, gains = address(x, FLOAT), address(weight, FLOAT, (size,))
    out = torch.empty_like(x)
    workers = count_workers(rows * size, _VALUES_PER_WORKER)
    _normalize(workers, out.data_ptr(), 0, source, 0, False, gains, rows, size, eps)
    return out


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    rows, size = shape = x.shape
    source, addend, gains = (
        address(x, FLOAT),
        address(residual, FLOAT, shape),
        address(weight, FLOAT, (size,)),
    )
    out, total = torch.empty_like(x), torch.empty_like(x)
    workers = count_workers(rows * size, _VALUES_PER_WORKER)
    _normalize(workers, out.data_ptr(), total.data_ptr(), source, addend, True, gains, rows, size, eps)
    return out, total


def rms_norm_onto(x: Tensor, weight: Tensor, eps: float, residual: Tensor, scale: Tensor | None) -> Tensor:
    rows, size = shape = x.shape
    source, gains, base = address(x, FLOAT), address(weight, FLOAT, (size,)), address(residual, FLOAT, shape)
    factor, out = 0 if scale is None else address(scale, FLOAT, (1,)), torch.empty_like(x)
    workers = count_workers(rows * size, _VALUES_PER_WORKER)
    _normalize_onto(workers, out.data_ptr(), source, gains, base, factor, scale is not None, rows, size, eps)
    return out


def gated_activation(gate_up: Tensor, activation: Activation) -> Tensor:
    rows, width = gate_up.shape
    size = width // 2
    source = address(gate_up, FLOAT, (rows, 2 * size))
    out = gate_up.new_empty(rows, size)
    workers = count_workers(rows * width, _VALUES_PER_WORKER)
    _activate(workers, out.data_ptr(), source, rows, size, *_SIGMOID_TERMS[activation])
    return out


def sigmoid_gate(x: Tensor, gate: Tensor, base: Tensor | None) -> Tensor:
    rows, width = shape = x.shape
    if is_shared := gate.ndim == 2:
        heads, gates = 1, (*describe_view(gate, (rows, 1)), 0)
    else:
        heads = gate.shape[1]
        gates = describe_view(gate, (rows, heads, width // heads))
    size, out = width // heads, torch.empty_like(x)
    source = address(x, FLOAT, (rows, heads * size))
    addend = 0 if base is None else address(base, FLOAT, shape)
    workers = count_workers(rows * width, _VALUES_PER_WORKER)
    _gate(workers, out.data_ptr(), source, *gates, is_shared, addend, base is not None, rows, heads, size)
    return out


@inlined
def _scale_row(out: Floats, x: Floats, weight: Floats, size: int, squares: Vector, eps: float) -> None:
    factor = np.float32(1 / math.sqrt(sum_lanes(squares) / size + eps))
    for at in range(0, size, LANES):
        values, gains = load_part(x + at, size - at, 0.0), load_part(weight + at, size - at, 0.0)
        store_part(out + at, size - at, values * factor * gains)


@routine
def normalize_row(out: Floats, x: Floats, weight: Floats, size: int, eps: float) -> None:
    squares = splat(0.0)
    for at in range(0, size, LANES):
        values = load_part(x + at, size - at, 0.0)
        squares = fma(values, values, squares)
    _scale_row(out, x, weight, size, squares, eps)


@inlined
def find_head(view: HeadsView, row: int, head: int) -> Floats:
    return view.start + row * view.row_stride + head * view.head_stride


@inlined
def _add_rows(total: Floats, x: Floats, residual: Floats, size: int) -> Vector:
    """Returns the sum's squares by lane, which cost nothing while the loop waits on memory."""
    squares = splat(0.0)
    for at in range(0, size, LANES):
        values = load_part(x + at, size - at, 0.0) + load_part(residual + at, size - at, 0.0)
        store_part(total + at, size - at, values)
        squares = fma(values, values, squares)
    return squares


@Kernel
def _normalize(
    worker: Worker,
    out: Floats,
    total: Floats,
    x: Floats,
    residual: Floats,
    has_residual: int,
    weight: Floats,
    rows: int,
    size: int,
    eps: float,
) -> None:
    for task in claim(worker, -(-rows // _ROWS_PER_TASK)):
        for row in range(task * _ROWS_PER_TASK, min((task + 1) * _ROWS_PER_TASK, rows)):
            start = row * size
            if has_residual:
                squares = _add_rows(total + start, x + start, residual + start, size)
                _scale_row(out + start, total + start, weight, size, squares, eps)
            else:
                normalize_row(out + start, x + start, weight, size, eps)


@Kernel
def _normalize_onto(
    worker: Worker,
    out: Floats,
    x: Floats,
    weight: Floats,
    residual: Floats,
    scale: Floats,
    has_scale: int,
    rows: int,
    size: int,
    eps: float,
) -> None:
    factor = scale[0] if has_scale else np.float32(1)
    for task in claim(worker, -(-rows // _ROWS_PER_TASK)):
        for row in range(task * _ROWS_PER_TASK, min((task + 1) * _ROWS_PER_TASK, rows)):
            start, end = row * size, (row + 1) * size
            normalize_row(out + start, x + start, weight, size, eps)
            for at in range(start, end, LANES):
                total = load_part(out + at, end - at, 0.0) + load_part(residual + at, end - at, 0.0)
                store_part(out + at, end - at, total * factor)


@Kernel
def _activate(worker: Worker, out: Floats, gate_up: Floats, rows: int, size: int, a: float, b: float) -> None:
    for task in claim(worker, -(-rows // _ROWS_PER_TASK)):
        for row in range(task * _ROWS_PER_TASK, min((task + 1) * _ROWS_PER_TASK, rows)):
            gates = gate_up + 2 * row * size
            for at in range(0, size, LANES):
                gate, up = load_part(gates + at, size - at, 0.0), load_part(gates + size + at, size - at, 0.0)
                activated = gate / (1.0 + exp(fma(gate * -b, gate, -a) * gate))
                store_part(out + row * size + at, size - at, activated * up)


@Kernel
def _gate(
    worker: Worker,
    out: Floats,
    x: Floats,
    gates: HeadsView,
    is_shared: int,
    base: Floats,
    has_base: int,
    rows: int,
    heads: int,
    size: int,
) -> None:
    for row in claim(worker, rows):
        for head in range(heads):
            own = find_head(gates, row, head)
            for at in range(0, size, LANES):
                place, count = (row * heads + head) * size + at, size - at
                gate = splat(own[0]) if is_shared else load_part(own + at, count, 0.0)
                result = load_part(x + place, count, 0.0) / (1.0 + exp(0.0 - gate))
                if has_base:
                    result += load_part(base + place, count, 0.0)
                store_part(out + place, count, result)
