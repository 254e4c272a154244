"""Products of small matrices on one thread. The left one and the result are float32."""

from typing import NamedTuple

from engine.kernels.cpu.codegen import inlined, routine
from engine.kernels.cpu.pointers import Pointer, element_size, prefetch
from engine.kernels.cpu.target import CACHE_LINE, LANES, REGISTERS
from engine.kernels.cpu.tiles import Tile, add_multiples, add_products, store_sums, store_tile, zero_tile

# The largest tile that leaves registers for its operands.
TILE_ROWS, TILE_COLUMNS = 3 if REGISTERS == 16 else 6, 4
STRIP = TILE_COLUMNS * LANES


class Matrix(NamedTuple):
    start: Pointer
    stride: int


@inlined
def corner(matrix: Matrix, row: int, column: int) -> Matrix:
    """The part from this row and column on."""
    return Matrix(matrix.start + row * matrix.stride + column, matrix.stride)


@inlined
def _dot_tile(
    tile: Tile, out: Matrix, a: Matrix, b: Matrix, depth: int, add: bool, ahead: Pointer, pace: int
) -> None:
    line = CACHE_LINE // element_size(ahead)
    for step in range(depth // LANES):
        for offset in range(0, STRIP, line):
            prefetch(ahead + step * pace + offset)
        tile = add_products(tile, a.start + step * LANES, a.stride, b.start + step * LANES, b.stride)
    store_sums(tile, out.start, out.stride, add)


@routine
def multiply_transposed(
    out: Matrix, a: Matrix, b: Matrix, rows: int, columns: int, depth: int, add: bool, ahead: Pointer
) -> None:
    """`out = a @ b.T`, or `+=`. An element's rounding depends on `depth` alone, not on the other sizes.

    Meanwhile, as many elements as `b` has are prefetched from `ahead` on, evenly over the time it takes.
    """
    passes = rows // TILE_ROWS + (rows % TILE_ROWS + 1) // 2
    pace = -(-STRIP // passes)
    whole_columns = columns - columns % TILE_COLUMNS
    for column in range(0, whole_columns, TILE_COLUMNS):
        right, upcoming, row = corner(b, column, 0), ahead + column * depth, 0
        while row < rows:
            target, left = corner(out, row, column), corner(a, row, 0)
            if rows - row >= TILE_ROWS:
                _dot_tile(zero_tile(TILE_ROWS, TILE_COLUMNS), target, left, right, depth, add, upcoming, pace)
                row += TILE_ROWS
            elif rows - row >= 2:
                _dot_tile(zero_tile(2, TILE_COLUMNS), target, left, right, depth, add, upcoming, pace)
                row += 2
            else:
                _dot_tile(zero_tile(1, TILE_COLUMNS), target, left, right, depth, add, upcoming, pace)
                row += 1
            upcoming += depth // LANES * pace
    for column in range(whole_columns, columns):
        for row in range(rows):
            target, left, right = corner(out, row, column), corner(a, row, 0), corner(b, column, 0)
            _dot_tile(zero_tile(1, 1), target, left, right, depth, add, ahead, 0)
    for k in range(depth - depth % LANES, depth):
        for row in range(rows):
            sums, factor = out.start + row * out.stride, a.start[row * a.stride + k]
            for column in range(columns):
                sums[column] += factor * b.start[column * b.stride + k]


@inlined
def _outer_tile(tile: Tile, out: Matrix, a: Matrix, a_step: int, b: Matrix, depth: int, add: bool) -> None:
    for k in range(depth):
        tile = add_multiples(tile, a.start + k * a_step, a.stride, b.start + k * b.stride, LANES)
    store_tile(tile, out.start, out.stride, add)


@routine
def multiply(
    out: Matrix, a: Matrix, a_step: int, b: Matrix, rows: int, columns: int, depth: int, add: bool
) -> None:
    """`out = a @ b`, or `+=`. The columns of `a` are `a_step` apart, so it may be a transpose."""
    in_strips, in_vectors = columns - columns % STRIP, columns - columns % LANES
    for column in range(0, in_strips, STRIP):
        right, row = corner(b, 0, column), 0
        while row < rows:
            target, left = corner(out, row, column), corner(a, row, 0)
            if rows - row >= TILE_ROWS:
                _outer_tile(zero_tile(TILE_ROWS, TILE_COLUMNS), target, left, a_step, right, depth, add)
                row += TILE_ROWS
            elif rows - row >= 2:
                _outer_tile(zero_tile(2, TILE_COLUMNS), target, left, a_step, right, depth, add)
                row += 2
            else:
                _outer_tile(zero_tile(1, TILE_COLUMNS), target, left, a_step, right, depth, add)
                row += 1
    for column in range(in_strips, in_vectors, LANES):
        for row in range(rows):
            target, left, right = corner(out, row, column), corner(a, row, 0), corner(b, 0, column)
            _outer_tile(zero_tile(1, 1), target, left, a_step, right, depth, add)
    for column in range(in_vectors, columns):
        for row in range(rows):
            total = out.start[row * out.stride + column] if add else 0.0
            for k in range(depth):
                total += a.start[row * a.stride + k * a_step] * b.start[k * b.stride + column]
            out.start[row * out.stride + column] = total
