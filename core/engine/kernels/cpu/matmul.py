"""Linear layers over row-major float32, bfloat16 or float16 weights."""

import torch
from torch import Tensor
from torch.nn import functional

from engine.kernels.cpu.launch import Kernel
from engine.kernels.cpu.panels import (
    PANEL_COLUMNS,
    PRODUCTS_PER_WORKER,
    block_rows,
    multiply_panel,
    panel_scratch,
)
from engine.kernels.cpu.pointers import Floats, Stored
from engine.kernels.cpu.products import TILE_COLUMNS, Matrix, corner
from engine.kernels.cpu.target import MULTIPLIES_BFLOAT16
from engine.kernels.cpu.tensors import FLOAT, address
from engine.kernels.cpu.workers import Worker, claim, count_workers

_TASKS_PER_WORKER = 2
_ONEDNN_ROWS = 32
_ONEDNN_IS_FASTER = MULTIPLIES_BFLOAT16 and torch.backends.mkldnn.is_available()


def linear(x: Tensor, weight: Tensor, exact: bool) -> Tensor:
    rows, _ = x.shape
    columns, depth = weight.shape
    stored = weight.dtype
    source, weights = address(x, FLOAT, (rows, depth)), address(weight, stored)
    if not (rows and columns and depth):
        return x.new_zeros(rows, columns)
    if _ONEDNN_IS_FASTER and not exact and stored is torch.bfloat16 and rows >= _ONEDNN_ROWS:
        return functional.linear(x.bfloat16(), weight).float()
    out = x.new_empty(rows, columns)
    workers = count_workers(rows * columns * depth, PRODUCTS_PER_WORKER)
    _multiply(
        workers,
        out.data_ptr(),
        source,
        weights,
        rows,
        columns,
        depth,
        workers,
        stored=stored,
        scratch=panel_scratch(rows),
    )
    return out


@Kernel
def _multiply(
    worker: Worker, out: Floats, x: Floats, weight: Stored, rows: int, columns: int, depth: int, workers: int
) -> None:
    block = block_rows(rows, depth)
    blocks = -(-rows // block)
    # As many panels for each worker, so that equally fast ones finish together.
    panels_each = max(-(-_TASKS_PER_WORKER // blocks), -(-columns // (workers * PANEL_COLUMNS)))
    panel = -(-columns // (workers * panels_each * TILE_COLUMNS)) * TILE_COLUMNS
    panels = -(-columns // panel)
    for task in claim(worker, blocks * panels):
        row, column = task // panels * block, task % panels * panel
        height, width = min(block, rows - row), min(panel, columns - column)
        target = corner(Matrix(out, columns), row, column)
        left, right = corner(Matrix(x, depth), row, 0), corner(Matrix(weight, depth), column, 0)
        multiply_panel(target, left, right, height, width, depth, worker.scratch)
