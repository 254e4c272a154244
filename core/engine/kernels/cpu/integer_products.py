"""Operations on 32-byte integer vectors. Products add neighbours into lanes twice as wide."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from engine.kernels.cpu.codegen import I32, Builder, Lowering, NumbaType, Value, call, shuffle
from engine.kernels.cpu.target import HAS_AVX2
from engine.kernels.cpu.vectors import VectorType


def _multiply_pairs(operand: VectorType, result: VectorType, instruction: str, is_signed: bool) -> Lowering:
    """The right side is always signed."""

    def emit(context: Any, builder: Builder, signature: Any, arguments: Any) -> Value:
        sums = context.get_value_type(result)
        if HAS_AVX2:
            return call(builder, f"llvm.x86.avx2.{instruction}", sums, *arguments)
        wide, widen = ir.VectorType(sums.element, operand.lanes), builder.sext if is_signed else builder.zext
        products = builder.mul(widen(arguments[0], wide), builder.sext(arguments[1], wide))
        halves = (shuffle(builder, products, products, list(range(at, operand.lanes, 2))) for at in (0, 1))
        return builder.add(*halves)

    return result(operand, operand), emit


@intrinsic
def multiply_bytes(typing: Any, unsigned: NumbaType, signed: NumbaType) -> Lowering:
    """The sums must fit 16 bits."""
    return _multiply_pairs(VectorType(types.uint8, 32), VectorType(types.uint16, 16), "pmadd.ub.sw", False)


@intrinsic
def multiply_words(typing: Any, signed: NumbaType, also_signed: NumbaType) -> Lowering:
    return _multiply_pairs(VectorType(types.uint16, 16), VectorType(types.int32, 8), "pmadd.wd", True)


@intrinsic
def look_up_bytes(typing: Any, table: NumbaType, indices: NumbaType) -> Lowering:
    """In a table of 16 bytes."""
    result = VectorType(types.uint8, 32)

    def emit(context: Any, builder: Builder, signature: Any, arguments: Any) -> Value:
        entries, found = arguments
        if HAS_AVX2:
            twice = shuffle(builder, entries, entries, 2 * list(range(16)))
            return call(builder, "llvm.x86.avx2.pshuf.b", found.type, twice, found)
        for lane in map(I32, range(result.lanes)):
            entry = builder.extract_element(entries, builder.extract_element(arguments[1], lane))
            found = builder.insert_element(found, entry, lane)
        return found

    return result(VectorType(types.uint8, 16), result), emit
