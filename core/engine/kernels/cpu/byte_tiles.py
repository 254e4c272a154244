"""Register tiles for products of bytes: tuples of one 32-byte vector for each token."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core.cgutils import unpack_tuple
from numba.extending import intrinsic

from engine.kernels.cpu.codegen import (
    F32,
    I8,
    I16,
    I32,
    Builder,
    Lowering,
    NumbaType,
    Value,
    call,
    constant,
    fold,
    multiply_add,
    repeat,
    shaped_like,
    shuffle,
)
from engine.kernels.cpu.pointers import read
from engine.kernels.cpu.target import HAS_AVX2
from engine.kernels.cpu.tiles import strided
from engine.kernels.cpu.vectors import VectorType

BLOCK = 32  # bytes in a vector
SUMS = BLOCK // 4  # float32 lanes in one


def _add_neighbours(builder: Builder, vector: Value) -> Value:
    even, odd = (shuffle(builder, vector, vector, list(range(at, vector.type.count, 2))) for at in (0, 1))
    return builder.add(even, odd)


def _multiply_bytes(builder: Builder, unsigned: Value, signed: Value) -> Value:
    """The int16 sums of neighbouring products."""
    if HAS_AVX2:
        return call(builder, "llvm.x86.avx2.pmadd.ub.sw", ir.VectorType(I16, BLOCK // 2), unsigned, signed)
    words = shaped_like(signed, I16)
    return _add_neighbours(builder, builder.mul(builder.zext(unsigned, words), builder.sext(signed, words)))


def _add_words(builder: Builder, words: Value) -> Value:
    """The int32 sums of neighbours."""
    if HAS_AVX2:
        return call(
            builder, "llvm.x86.avx2.pmadd.wd", ir.VectorType(I32, SUMS), words, constant(words.type, 1)
        )
    return _add_neighbours(builder, builder.sext(words, shaped_like(words, I32)))


def _with_addresses(builder: Builder, tile: Value, first: Value, stride: Value) -> list[tuple[Value, Value]]:
    vectors = unpack_tuple(builder, tile)
    return list(zip(vectors, strided(builder, first, stride, len(vectors)), strict=True))


@intrinsic(prefer_literal=True)
def zeros(typing: Any, tokens: NumbaType, dtype: NumbaType) -> Lowering:
    element = dtype.instance_type
    kind = types.UniTuple(VectorType(element, 8 * BLOCK // element.bitwidth), tokens.literal_value)
    return kind(tokens, dtype), lambda context, *_: context.get_constant_null(kind)


@intrinsic
def add_byte_products(
    typing: Any, tile: NumbaType, codes: NumbaType, x: NumbaType, stride: NumbaType
) -> Lowering:
    """Each int16 of `tile[i]` gains two products of unsigned `codes` and signed bytes at `x + i * stride`."""

    def emit(context: Any, builder: Builder, signature: Any, arguments: Any) -> Value:
        totals = []
        for total, address in _with_addresses(builder, arguments[0], *arguments[2:]):
            signed = builder.load(builder.bitcast(address, ir.VectorType(I8, BLOCK).as_pointer()), align=1)
            totals.append(builder.add(total, _multiply_bytes(builder, arguments[1], signed)))
        return context.make_tuple(builder, tile, totals)

    return tile(tile, codes, x, types.int64), emit


@intrinsic
def add_scaled(
    typing: Any, tile: NumbaType, products: NumbaType, scale: NumbaType, x: NumbaType, stride: NumbaType
) -> Lowering:
    """`tile[i] + (the sums of neighbours in products[i]) * scale * load(x + i * stride)`."""

    def emit(context: Any, builder: Builder, signature: Any, arguments: Any) -> Value:
        totals, scales = [], repeat(builder, arguments[2], SUMS)
        for index, (total, address) in enumerate(_with_addresses(builder, arguments[0], *arguments[3:])):
            sums = _add_words(builder, builder.extract_value(arguments[1], index))
            factors = builder.fmul(scales, read(builder, x, address, SUMS))
            totals.append(multiply_add(builder, builder.sitofp(sums, shaped_like(sums, F32)), factors, total))
        return context.make_tuple(builder, tile, totals)

    return tile(tile, products, types.float32, x, types.int64), emit


@intrinsic
def add_float_products(
    typing: Any, tile: NumbaType, factors: NumbaType, x: NumbaType, stride: NumbaType
) -> Lowering:
    """`tile[i] + factors * load(x + i * stride)`."""

    def emit(context: Any, builder: Builder, signature: Any, arguments: Any) -> Value:
        totals = [
            multiply_add(builder, arguments[1], read(builder, x, address, SUMS), total)
            for total, address in _with_addresses(builder, arguments[0], *arguments[2:])
        ]
        return context.make_tuple(builder, tile, totals)

    return tile(tile, factors, x, types.int64), emit


@intrinsic
def store_totals(typing: Any, tile: NumbaType, out: NumbaType, stride: NumbaType, add: NumbaType) -> Lowering:
    """Write the sum of the lanes of `tile[i]` to `out[i * stride]`, or add it."""

    def emit(context: Any, builder: Builder, signature: Any, arguments: Any) -> None:
        for vector, address in _with_addresses(builder, *arguments[:3]):
            earlier = builder.select(arguments[3], builder.load(address), F32(0))
            builder.store(builder.fadd(earlier, fold(builder, vector)), address)

    return types.none(tile, out, types.int64, types.boolean), emit
