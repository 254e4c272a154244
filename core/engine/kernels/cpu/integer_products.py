"""Operations on integer vectors, mostly of 32 bytes. Products add neighbours into wider lanes."""

from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from engine.kernels.cpu.codegen import (
    I1,
    I32,
    I64,
    Builder,
    Lowering,
    NumbaType,
    Value,
    call,
    constant,
    shuffle,
)
from engine.kernels.cpu.target import HAS_AVX2
from engine.kernels.cpu.vectors import VectorType

_BYTES, _WORDS = VectorType(types.uint8, 32), VectorType(types.uint16, 16)


def _multiply_pairs(builder: Builder, left: Value, right: Value, instruction: str, is_signed: bool) -> Value:
    """The right side is always signed."""
    lanes, element = left.type.count, ir.IntType(2 * left.type.element.width)
    if HAS_AVX2:
        return call(builder, f"llvm.x86.avx2.{instruction}", ir.VectorType(element, lanes // 2), left, right)
    wide, widen = ir.VectorType(element, lanes), builder.sext if is_signed else builder.zext
    products = builder.mul(widen(left, wide), builder.sext(right, wide))
    return builder.add(*(shuffle(builder, products, products, list(range(at, lanes, 2))) for at in (0, 1)))


emit_byte_products = partial(_multiply_pairs, instruction="pmadd.ub.sw", is_signed=False)
emit_word_products = partial(_multiply_pairs, instruction="pmadd.wd", is_signed=True)


def emit_quad_products(builder: Builder, sums: Value, unsigned: Value, signed: Value) -> Value:
    """Add the products of four bytes to each 32-bit sum. Needs `HAS_VNNI`."""
    sides = (builder.bitcast(side, sums.type) for side in (unsigned, signed))
    return call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * sums.type.count}", sums.type, sums, *sides)


@intrinsic
def multiply_bytes(typing: Any, unsigned: NumbaType, signed: NumbaType) -> Lowering:
    """The sums must fit 16 bits."""
    return _WORDS(_BYTES, _BYTES), lambda context, builder, _, sides: emit_byte_products(builder, *sides)


@intrinsic
def multiply_signed_bytes(typing: Any, signed: NumbaType, also_signed: NumbaType) -> Lowering:
    """The right side must not hold -128."""

    def emit(context: Any, builder: Builder, signature: Any, arguments: Any) -> Value:
        left, right = arguments
        if not HAS_AVX2:
            return emit_byte_products(builder, left, right, is_signed=True)
        # The instruction's left side is unsigned, so its signs move to the right.
        sides = (call(builder, "llvm.x86.avx2.psign.b", left.type, side, left) for side in (left, right))
        return emit_byte_products(builder, *sides)

    return _WORDS(_BYTES, _BYTES), emit


@intrinsic
def multiply_words(typing: Any, signed: NumbaType, also_signed: NumbaType) -> Lowering:
    signature = VectorType(types.int32, 8)(_WORDS, _WORDS)
    return signature, lambda context, builder, _, sides: emit_word_products(builder, *sides)


@intrinsic
def look_up_bytes(typing: Any, table: NumbaType, indices: NumbaType) -> Lowering:
    """In a table of 16 bytes."""

    def emit(context: Any, builder: Builder, signature: Any, arguments: Any) -> Value:
        entries, found = arguments
        if HAS_AVX2:
            twice = shuffle(builder, entries, entries, 2 * list(range(16)))
            return call(builder, "llvm.x86.avx2.pshuf.b", found.type, twice, found)
        for lane in map(I32, range(_BYTES.lanes)):
            entry = builder.extract_element(entries, builder.extract_element(arguments[1], lane))
            found = builder.insert_element(found, entry, lane)
        return found

    return _BYTES(VectorType(types.uint8, 16), _BYTES), emit


@intrinsic
def gather(typing: Any, table: NumbaType, indices: NumbaType) -> Lowering:
    """From a table of integers, by a multiple of four uint16. Processors' own gathers are slower."""
    result = VectorType(table.element.in_registers, indices.lanes)

    def emit(context: Any, builder: Builder, signature: Any, arguments: Any) -> Value:
        fours = builder.bitcast(arguments[1], ir.VectorType(I64, indices.lanes // 4))
        found = context.get_value_type(result)(ir.Undefined)
        for first in range(0, indices.lanes, 4):
            # Hidden from LLVM, which would take each index out of the vector by itself.
            four = builder.extract_element(fours, I32(first // 4))
            four = builder.asm(ir.FunctionType(I64, [I64]), "", "=r,0", [four], side_effect=False)
            for part in range(4):
                index = builder.and_(builder.lshr(four, I64(16 * part)), I64(0xFFFF))
                entry = builder.load(builder.gep(arguments[0], [index]))
                found = builder.insert_element(found, entry, I32(first + part))
        return found

    return result(table, VectorType(types.uint16, indices.lanes)), emit


@intrinsic
def negate_bytes(typing: Any, values: NumbaType, signs: NumbaType) -> Lowering:
    """Of 64 bytes, those whose bit is set."""
    kind = VectorType(types.uint8, 64)

    def emit(context: Any, builder: Builder, signature: Any, arguments: Any) -> Value:
        given, mask = arguments[0], builder.bitcast(arguments[1], ir.VectorType(I1, kind.lanes))
        return builder.select(mask, builder.sub(constant(given.type, 0), given), given)

    return kind(kind, types.int64), emit
