"""Register tiles: grids of float32 vectors, as tuples of rows, that the inner loop of a product adds to.

The shape is part of a tile's type, so these operations unroll completely.
"""

from typing import Any, TypeAlias

from numba import types
from numba.core.cgutils import unpack_tuple
from numba.extending import intrinsic

from engine.kernels.cpu.codegen import (
    I64,
    Builder,
    Lowering,
    NumbaType,
    Value,
    multiply_add,
    pin,
    shuffle,
)
from engine.kernels.cpu.pointers import read, write
from engine.kernels.cpu.target import LANES
from engine.kernels.cpu.vectors import FLOATS, VectorType

Tile: TypeAlias = Any
Grid: TypeAlias = list[list[Value]]


def _unpack(builder: Builder, tile: Value) -> Grid:
    return [unpack_tuple(builder, row) for row in unpack_tuple(builder, tile)]


def _pack(context: Any, builder: Builder, kind: NumbaType, grid: Grid) -> Value:
    return context.make_tuple(builder, kind, [context.make_tuple(builder, kind.dtype, row) for row in grid])


def _strided(builder: Builder, first: Value, stride: Value, count: int) -> list[Value]:
    return [builder.gep(first, [builder.mul(stride, I64(index))]) for index in range(count)]


@intrinsic(prefer_literal=True)
def zero_tile(typing: Any, rows: NumbaType, columns: NumbaType) -> Lowering:
    kind = types.UniTuple(types.UniTuple(FLOATS, columns.literal_value), rows.literal_value)
    return kind(rows, columns), lambda context, *_: context.get_constant_null(kind)


def _multiply_into(tile: NumbaType, left: NumbaType, right: NumbaType, left_lanes: int) -> Lowering:
    def emit(context: Any, builder: Builder, signature: Any, arguments: Any) -> Value:
        grid = _unpack(builder, arguments[0])
        # The shorter side stays in registers, and the other passes through one.
        sides = [
            (left, _strided(builder, arguments[1], arguments[2], len(grid)), left_lanes),
            (right, _strided(builder, arguments[3], arguments[4], len(grid[0])), LANES),
        ]
        loaded: dict[tuple[int, int], Value] = {}

        def operand(side: int, index: int) -> Value:
            if (side, index) not in loaded:
                kind, addresses, lanes = sides[side]
                vector = read(builder, kind, addresses[index], lanes)
                loaded[side, index] = (
                    vector if lanes == LANES else shuffle(builder, vector, vector, [0] * LANES)
                )
            return loaded[side, index]

        cells = [(row, column) for row in range(len(grid)) for column in range(len(grid[0]))]
        for row, column in cells if len(grid) > len(grid[0]) else sorted(cells, key=lambda cell: cell[1]):
            total = multiply_add(builder, operand(0, row), operand(1, column), grid[row][column])
            # In the order that LLVM gives them, AVX-512's larger tile does not fit the registers.
            grid[row][column] = pin(builder, total, in_order=True) if LANES == 16 else total
        return _pack(context, builder, tile, grid)

    return tile(tile, left, types.int64, right, types.int64), emit


@intrinsic
def add_products(
    typing: Any, tile: NumbaType, left: NumbaType, left_stride: NumbaType, right: NumbaType, stride: NumbaType
) -> Lowering:
    """`tile[i][j] + load(left + i * left_stride) * load(right + j * stride)`."""
    return _multiply_into(tile, left, right, LANES)


@intrinsic
def add_multiples(
    typing: Any, tile: NumbaType, left: NumbaType, left_stride: NumbaType, right: NumbaType, stride: NumbaType
) -> Lowering:
    """`tile[i][j] + left[i * left_stride] * load(right + j * stride)`."""
    return _multiply_into(tile, left, right, 1)


def _emit_rows(builder: Builder, out: NumbaType, rows: list[list[Value]], arguments: Any) -> None:
    """Write each row's vectors end to end, or add them to what is there."""
    _, first, stride, add = arguments
    lanes = rows[0][0].type.count
    cells = [
        (address, vector)
        for start, row in zip(_strided(builder, first, stride, len(rows)), rows, strict=True)
        for address, vector in zip(_strided(builder, start, I64(lanes), len(row)), row, strict=True)
    ]
    with builder.if_else(add) as (adding, replacing):
        with adding:
            for address, vector in cells:
                write(builder, out, address, builder.fadd(read(builder, out, address, lanes), vector))
        with replacing:
            for address, vector in cells:
                write(builder, out, address, vector)


@intrinsic
def store_tile(typing: Any, tile: NumbaType, out: NumbaType, stride: NumbaType, add: NumbaType) -> Lowering:
    """Write `tile[i][j]` to `out + i * stride + j * LANES`, or add it."""

    def emit(context: Any, builder: Builder, signature: Any, arguments: Any) -> None:
        _emit_rows(builder, out, _unpack(builder, arguments[0]), arguments)

    return types.none(tile, out, types.int64, types.boolean), emit


def _sum_each(builder: Builder, vectors: list[Value]) -> Value:
    """Up to four vectors' sums, as the lanes of one. A sum's order of additions is the same for any count."""

    def add_neighbours(a: Value, b: Value) -> Value:
        # Staying within groups of four lanes keeps the shuffles cheap.
        even = [group + lane for group in range(0, LANES, 4) for lane in (0, 2, LANES, LANES + 2)]
        return builder.fadd(shuffle(builder, a, b, even), shuffle(builder, a, b, [lane + 1 for lane in even]))

    a, b, c, d = vectors + [vectors[-1]] * (4 - len(vectors))
    sums = add_neighbours(add_neighbours(a, b), add_neighbours(c, d))
    while (half := sums.type.count // 2) >= 4:
        low, high = (shuffle(builder, sums, sums, list(range(start, start + half))) for start in (0, half))
        sums = builder.fadd(low, high)
    return shuffle(builder, sums, sums, list(range(len(vectors))))


@intrinsic
def store_sums(typing: Any, tile: NumbaType, out: NumbaType, stride: NumbaType, add: NumbaType) -> Lowering:
    """Write the sum of the lanes of `tile[i][j]` to `out[i * stride + j]`, or add it."""

    def emit(context: Any, builder: Builder, signature: Any, arguments: Any) -> None:
        _emit_rows(
            builder, out, [[_sum_each(builder, row)] for row in _unpack(builder, arguments[0])], arguments
        )

    return types.none(tile, out, types.int64, types.boolean), emit


@intrinsic
def load_transposed(typing: Any, floats: NumbaType, stride: NumbaType) -> Lowering:
    """The columns of a square of eight floats by eight, as a tuple of vectors."""
    result = types.UniTuple(VectorType(types.float32, 8), 8)
    halves = [0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15]
    zipped = [0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15]

    def emit(context: Any, builder: Builder, signature: Any, arguments: Any) -> Value:
        rows = [read(builder, floats, start, 8) for start in _strided(builder, arguments[0], arguments[1], 8)]
        for apart, lanes in (4, halves), (2, zipped), (1, zipped):
            rows = [
                shuffle(builder, rows[i & ~apart], rows[i | apart], lanes[i & apart > 0]) for i in range(8)
            ]
        return context.make_tuple(builder, result, rows)

    return result(floats, types.int64), emit
