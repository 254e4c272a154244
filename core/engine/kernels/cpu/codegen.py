"""Shorthand for writing Numba functions and the LLVM IR under them."""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

import numba
from llvmlite import ir
from numba.core import cgutils

from engine.kernels.cpu.fragments import FragmentCompiler
from engine.kernels.cpu.target import HAS_AVX2

NumbaType: TypeAlias = Any
Builder: TypeAlias = Any
Value: TypeAlias = Any  # of LLVM IR
# What a Numba intrinsic returns: its signature and the function that emits it, or None for unfit arguments.
Lowering: TypeAlias = tuple[Any, Callable[..., Value]] | None
Function = TypeVar("Function", bound=Callable[..., Any])

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()

OPTIONS = {
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
    "error_model": "numpy",
    "pipeline_class": FragmentCompiler,
}


def routine(function: Function) -> Function:
    """Compile a function that only compiled code calls."""
    return cast(Function, numba.njit(**OPTIONS)(function))


def inlined(function: Function) -> Function:
    """A `routine` that is always inlined, so that its vectors stay in registers."""
    return cast(Function, numba.njit(forceinline=True, **OPTIONS)(function))


def call(builder: Builder, name: str, result: Any, *arguments: Value) -> Value:
    """Call an LLVM intrinsic."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def shaped_like(value: Value, element: Any) -> Any:
    """The type with as many lanes as `value`, which may be a scalar."""
    return ir.VectorType(element, value.type.count) if isinstance(value.type, ir.VectorType) else element


def constant(kind: Any, number: float) -> Value:
    return kind([number] * kind.count) if isinstance(kind, ir.VectorType) else kind(number)


def shuffle(builder: Builder, first: Value, second: Value, lanes: list[int]) -> Value:
    return builder.shuffle_vector(first, second, ir.VectorType(I32, len(lanes))(lanes))


def repeat(builder: Builder, scalar: Value, lanes: int) -> Value:
    single = builder.insert_element(ir.VectorType(scalar.type, 1)(ir.Undefined), scalar, I32(0))
    return shuffle(builder, single, single, [0] * lanes)


def fold(builder: Builder, floats: Value) -> Value:
    """The sum of the lanes, by halves."""
    while half := floats.type.count // 2:
        low, high = (shuffle(builder, floats, floats, list(range(at, at + half))) for at in (0, half))
        floats = builder.fadd(low, high)
    return builder.extract_element(floats, I32(0))


def multiply_add(builder: Builder, a: Value, b: Value, c: Value) -> Value:
    """`a * b + c`, fused where the processor can."""
    return call(builder, f"llvm.fmuladd.v{a.type.count}f32", a.type, a, b, c)


def pin(builder: Builder, vector: Value, in_order: bool = False) -> Value:
    """The same register, which LLVM cannot merge into what follows. Pins `in_order` also keep their place."""
    if not HAS_AVX2:
        return vector
    return builder.asm(
        ir.FunctionType(vector.type, [vector.type]), "", "=v,0", [vector], side_effect=in_order
    )
