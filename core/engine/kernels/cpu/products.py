"""Products of small matrices on one thread. The left one and the result are float32.

Both take `ahead`, a matrix shaped like `b` that they prefetch bit by bit, so that memory is busy meanwhile.
"""

from typing import NamedTuple

from engine.kernels.cpu.codegen import inlined, routine
from engine.kernels.cpu.pointers import Pointer, element_size, prefetch
from engine.kernels.cpu.target import CACHE_LINE, LANES, REGISTERS
from engine.kernels.cpu.tiles import Tile, add_multiples, add_products, store_sums, store_tile, zero_tile

__all__ = ["STRIP", "TILE_COLUMNS", "multiply_transposed"]

# The largest tile that leaves registers for its operands.
TILE_ROWS, TILE_COLUMNS = 3 if REGISTERS == 16 else 6, 4
STRIP = TILE_COLUMNS * LANES
# Floats between the rows of a scratch matrix, which keep a column from falling into a few cache sets.
ROW_PADDING = CACHE_LINE // 4


class Matrix(NamedTuple):
    start: Pointer
    stride: int


@inlined
def corner(matrix: Matrix, row: int, column: int) -> Matrix:
    """The part from this row and column on."""
    return Matrix(matrix.start + row * matrix.stride + column, matrix.stride)


@inlined
def prefetch_range(start: Pointer, count: int) -> None:
    for offset in range(0, count, CACHE_LINE // element_size(start)):
        prefetch(start + offset)


@inlined
def _dot_tile(tile: Tile, out: Matrix, a: Matrix, b: Matrix, depth: int, add: bool, ahead: Matrix) -> None:
    for step in range(depth // LANES):
        prefetch_range(ahead.start + step * ahead.stride, STRIP)
        tile = add_products(tile, a.start + step * LANES, a.stride, b.start + step * LANES, b.stride)
    store_sums(tile, out.start, out.stride, add)


@routine
def multiply_transposed(
    out: Matrix, a: Matrix, b: Matrix, rows: int, columns: int, depth: int, add: bool, ahead: Matrix
) -> None:
    """`out = a @ b.T`, or `+=`. An element's rounding depends on `depth` alone, not on the other sizes."""
    # Each pass over a tile's columns prefetches its share of `ahead`; given enough passes, within one row.
    passes = rows // TILE_ROWS + (rows % TILE_ROWS + 1) // 2
    passes_per_row = passes // TILE_COLUMNS
    pace = -(-LANES // passes_per_row) if passes_per_row else -(-STRIP // passes)
    share = depth // LANES * pace
    whole_columns = columns - columns % TILE_COLUMNS
    for column in range(0, whole_columns, TILE_COLUMNS):
        right, row, done = corner(b, column, 0), 0, 0
        while row < rows:
            target, left = corner(out, row, column), corner(a, row, 0)
            if passes_per_row:
                offset = min(done // TILE_COLUMNS, passes_per_row - 1) * share
                upcoming = Matrix(corner(ahead, column + done % TILE_COLUMNS, offset).start, pace)
            else:
                upcoming = Matrix(corner(ahead, column, done * share).start, pace)
            # Four rows go as two pairs: a lone row has too few sums to hide the latency of an addition.
            if rows - row >= TILE_ROWS and rows - row != 4:
                _dot_tile(zero_tile(TILE_ROWS, TILE_COLUMNS), target, left, right, depth, add, upcoming)
                row += TILE_ROWS
            elif rows - row >= 2:
                _dot_tile(zero_tile(2, TILE_COLUMNS), target, left, right, depth, add, upcoming)
                row += 2
            else:
                _dot_tile(zero_tile(1, TILE_COLUMNS), target, left, right, depth, add, upcoming)
                row += 1
            done += 1
    for column in range(whole_columns, columns):
        for row in range(rows):
            target, left, right = corner(out, row, column), corner(a, row, 0), corner(b, column, 0)
            _dot_tile(zero_tile(1, 1), target, left, right, depth, add, Matrix(ahead.start, 0))
    for k in range(depth - depth % LANES, depth):
        for row in range(rows):
            sums, factor = out.start + row * out.stride, a.start[row * a.stride + k]
            for column in range(columns):
                sums[column] += factor * b.start[column * b.stride + k]


@inlined
def _outer_tile(
    tile: Tile,
    out: Matrix,
    a: Matrix,
    a_step: int,
    b: Matrix,
    depth: int,
    add: bool,
    ahead: Matrix | None,
    column: int,
) -> None:
    for k in range(depth):
        if ahead is not None:
            prefetch_range(corner(ahead, k, column).start, STRIP)
        tile = add_multiples(tile, a.start + k * a_step, a.stride, b.start + k * b.stride + column, LANES)
    store_tile(tile, out.start + column, out.stride, add)


@routine
def multiply(
    out: Matrix,
    a: Matrix,
    a_step: int,
    b: Matrix,
    rows: int,
    columns: int,
    depth: int,
    add: bool,
    ahead: Matrix | None,
) -> None:
    """`out = a @ b`, or `+=`. The columns of `a` are `a_step` apart, so it may be a transpose."""
    in_strips, in_vectors = columns - columns % STRIP, columns - columns % LANES
    for column in range(0, in_strips, STRIP):
        row = 0
        while row < rows:
            target, left = corner(out, row, 0), corner(a, row, 0)
            if rows - row >= TILE_ROWS:
                _outer_tile(
                    zero_tile(TILE_ROWS, TILE_COLUMNS), target, left, a_step, b, depth, add, ahead, column
                )
                row += TILE_ROWS
            elif rows - row >= 2:
                _outer_tile(zero_tile(2, TILE_COLUMNS), target, left, a_step, b, depth, add, ahead, column)
                row += 2
            else:
                _outer_tile(zero_tile(1, TILE_COLUMNS), target, left, a_step, b, depth, add, ahead, column)
                row += 1
    for column in range(in_strips, in_vectors, LANES):
        for row in range(rows):
            _outer_tile(
                zero_tile(1, 1), corner(out, row, 0), corner(a, row, 0), a_step, b, depth, add, ahead, column
            )
    for column in range(in_vectors, columns):
        for row in range(rows):
            total = out.start[row * out.stride + column] if add else 0.0
            for k in range(depth):
                total += a.start[row * a.stride + k * a_step] * b.start[k * b.stride + column]
            out.start[row * out.stride + column] = total
