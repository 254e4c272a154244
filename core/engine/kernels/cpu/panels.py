"""One thread's part of a linear layer: a block of activations times a *panel* of the weight's rows.

Every batch size adds a result's terms in the same order, so a row does not depend on the rest of its batch.
"""

from engine.kernels.cpu.codegen import inlined, routine
from engine.kernels.cpu.pointers import Floats
from engine.kernels.cpu.products import (
    ROW_PADDING,
    TILE_COLUMNS,
    TILE_ROWS,
    Matrix,
    corner,
    multiply_transposed,
)
from engine.kernels.cpu.target import LANES
from engine.kernels.cpu.vector_math import copy

PANEL_COLUMNS = 512  # the most at a time
PRODUCTS_PER_WORKER = 1 << 15
_CHUNK = 1024  # the most depth at a time: a tile's widened weights then fit the first-level cache
_BLOCK_FLOATS = 1 << 16  # of activations at a time, which fit the second
_FEW_ROWS = (TILE_COLUMNS - 1) * TILE_ROWS


def panel_scratch(rows: int) -> int:
    """Floats for a block and a tile's weights, with room for rounding up and padding."""
    return 0 if rows <= _FEW_ROWS else 2 * _BLOCK_FLOATS


@inlined
def _even_share(total: int, most: int, multiple: int) -> int:
    """The size of the fewest equal parts of up to `most`, rounded up to a multiple."""
    parts = -(-total // most)
    return -(-total // (parts * multiple)) * multiple


@inlined
def block_rows(rows: int, depth: int) -> int:
    """How many of the rows to multiply at a time."""
    return _even_share(rows, _BLOCK_FLOATS // _even_share(depth, _CHUNK, LANES), TILE_ROWS)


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


@routine
def multiply_panel(
    out: Matrix, x: Matrix, weight: Matrix, rows: int, columns: int, depth: int, scratch: Floats
) -> None:
    """`out = x @ weight.T`, for up to `block_rows` rows."""
    chunk = _even_share(depth, _CHUNK, LANES)
    if rows <= _FEW_ROWS:
        _stream(out, x, weight, rows, columns, depth, chunk)
    else:
        _reuse(out, x, weight, rows, columns, depth, chunk, scratch)
