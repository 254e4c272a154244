"""Linear layers over row-major float32, bfloat16 or float16 weights.

Every batch size adds a result's terms in the same order, so a row does not depend on the rest of its batch.
"""

import torch
from torch import Tensor
from torch.nn import functional

from engine.kernels.cpu.codegen import inlined, routine
from engine.kernels.cpu.launch import Kernel
from engine.kernels.cpu.pointers import Floats, Stored
from engine.kernels.cpu.products import (
    ROW_PADDING,
    TILE_COLUMNS,
    TILE_ROWS,
    Matrix,
    corner,
    multiply_transposed,
)
from engine.kernels.cpu.target import LANES, MULTIPLIES_BFLOAT16
from engine.kernels.cpu.tensors import FLOAT, address
from engine.kernels.cpu.vector_math import copy
from engine.kernels.cpu.workers import Worker, claim, count_workers

_CHUNK = 1024  # the most depth at a time: a tile's widened weights then fit the first-level cache
_BLOCK_FLOATS = 1 << 16  # of activations at a time, which fit the second
_SCRATCH = 2 * _BLOCK_FLOATS  # a block and a tile's weights, with room for rounding up and padding
_PANEL_COLUMNS = 512  # the most in a task
_TASKS_PER_WORKER = 2
_PRODUCTS_PER_WORKER = 1 << 15
_FEW_ROWS = (TILE_COLUMNS - 1) * TILE_ROWS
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
    workers = count_workers(rows * columns * depth, _PRODUCTS_PER_WORKER)
    scratch = 0 if rows <= _FEW_ROWS else _SCRATCH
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
        scratch=scratch,
    )
    return out


@inlined
def _even_share(total: int, most: int, multiple: int) -> int:
    """The size of the fewest equal parts of up to `most`, rounded up to a multiple."""
    parts = -(-total // most)
    return -(-total // (parts * multiple)) * multiple


@routine
def _stream(out: Matrix, x: Matrix, weight: Matrix, rows: int, columns: int, depth: int, chunk: int) -> None:
    """Few rows wait on memory: read the weights once, in order, and widen them in registers."""
    for column in range(0, columns, TILE_COLUMNS):
        width, next_tile = min(TILE_COLUMNS, columns - column), corner(weight, column + TILE_COLUMNS, 0)
        for k in range(0, depth, chunk):
            size = min(chunk, depth - k)
            target, left, right = corner(out, 0, column), corner(x, 0, k), corner(weight, column, k)
            ahead = Matrix(next_tile.start + k * TILE_COLUMNS, size)
            multiply_transposed(target, left, right, rows, width, size, k > 0, ahead)


@routine
def _reuse(
    out: Matrix, x: Matrix, weight: Matrix, rows: int, columns: int, depth: int, chunk: int, scratch: Floats
) -> None:
    """Many rows wait on arithmetic: widen a tile's weights once for all of them."""
    for k in range(0, depth, chunk):
        size = min(chunk, depth - k)
        left, wide = corner(x, 0, k), Matrix(scratch, _CHUNK + ROW_PADDING)
        if depth > chunk:
            # Pieces of long rows would evict each other from the cache.
            left = Matrix(corner(wide, TILE_COLUMNS, 0).start, chunk + ROW_PADDING)
            for row in range(rows):
                copy(corner(left, row, 0).start, corner(x, row, k).start, size)
        for column in range(0, columns, TILE_COLUMNS):
            width = min(TILE_COLUMNS, columns - column)
            for index in range(width):
                copy(corner(wide, index, 0).start, corner(weight, column + index, k).start, size)
            ahead = corner(weight, column + TILE_COLUMNS, k)
            multiply_transposed(corner(out, 0, column), left, wide, rows, width, size, k > 0, ahead)


@Kernel
def _multiply(
    worker: Worker, out: Floats, x: Floats, weight: Stored, rows: int, columns: int, depth: int, workers: int
) -> None:
    chunk = _even_share(depth, _CHUNK, LANES)
    block = _even_share(rows, _BLOCK_FLOATS // chunk, TILE_ROWS)
    blocks = -(-rows // block)
    # As many panels for each worker, so that equally fast ones finish together.
    panels_each = max(-(-_TASKS_PER_WORKER // blocks), -(-columns // (workers * _PANEL_COLUMNS)))
    panel = -(-columns // (workers * panels_each * TILE_COLUMNS)) * TILE_COLUMNS
    panels = -(-columns // panel)
    for task in claim(worker, blocks * panels):
        row, column = task // panels * block, task % panels * panel
        height, width = min(block, rows - row), min(panel, columns - column)
        target = corner(Matrix(out, columns), row, column)
        left, right = corner(Matrix(x, depth), row, 0), corner(Matrix(weight, depth), column, 0)
        if rows <= _FEW_ROWS:
            _stream(target, left, right, height, width, depth, chunk)
        else:
            _reuse(target, left, right, height, width, depth, chunk, worker.scratch)
