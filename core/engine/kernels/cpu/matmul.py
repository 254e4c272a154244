"""Linear layers over row-major float32, bfloat16 or float16 weights."""

import torch
from torch import Tensor

from engine.kernels.cpu.launch import Kernel
from engine.kernels.cpu.pointers import Floats, Stored
from engine.kernels.cpu.products import TILE_COLUMNS, Matrix, corner, multiply_transposed
from engine.kernels.cpu.tensors import FLOAT, address
from engine.kernels.cpu.workers import Worker, claim, count_workers

_HUGE_PAGE = 2 << 20


def store_weight(weight: Tensor) -> Tensor:
    return weight.clone(memory_format=torch.contiguous_format)


def linear(x: Tensor, weight: Tensor, exact: bool) -> Tensor:
    rows, _ = x.shape
    columns, depth = weight.shape
    stored = weight.dtype
    sources = address(x, FLOAT, (rows, depth)), address(weight, stored)
    out = x.new_empty(rows, columns)
    workers = count_workers(rows * columns * depth, 1 << 15)
    _multiply(workers, out.data_ptr(), *sources, rows, columns, depth, stored=stored)
    return out


@Kernel
def _multiply(
    worker: Worker, out: Floats, x: Floats, weight: Stored, rows: int, columns: int, depth: int
) -> None:
    panels = -(-columns // 64)
    for task in claim(worker, panels * -(-rows // 48)):
        row, first = task // panels * 48, task % panels * 64
        ahead = weight + (first + TILE_COLUMNS) * depth
        left, right = corner(Matrix(x, depth), row, 0), corner(Matrix(weight, depth), first, 0)
        target = corner(Matrix(out, columns), row, first)
        multiply_transposed(
            target, left, right, min(48, rows - row), min(64, columns - first), depth, False, ahead
        )
