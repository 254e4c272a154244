"""C-style pointers for Numba: `p + n` and `p[i]`, with 64-bit offsets.

Smaller floats are widened to float32 when read, and rounded to nearest even when written.
"""

import operator
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, TypeAlias

from llvmlite import ir
from numba import types
from numba.core.cgutils import alloca_once
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from engine.kernels.cpu import halves
from engine.kernels.cpu.codegen import F32, F64, I8, I16, I32, I64, Builder, Lowering, NumbaType, Value, call

Floats: TypeAlias = Annotated[Any, "float32"]
Bytes: TypeAlias = Annotated[Any, "uint8"]
Words: TypeAlias = Annotated[Any, "uint16"]
Ints: TypeAlias = Annotated[Any, "int32"]
Longs: TypeAlias = Annotated[Any, "int64"]
Stored: TypeAlias = Annotated[Any, "stored"]  # floats in the dtype that the kernel is compiled for
Pointer: TypeAlias = Any


def _unchanged(builder: Builder, value: Value) -> Value:
    return value


class Element(NamedTuple):
    size: int
    in_memory: Any
    in_registers: NumbaType
    widen: Callable[[Builder, Value], Value] = _unchanged
    narrow: Callable[[Builder, Value], Value] = _unchanged


_ELEMENTS = {
    "bfloat16": Element(2, I16, types.float32, halves.widen_bfloat16, halves.narrow_bfloat16),
    "float16": Element(2, I16, types.float32, halves.widen_float16, halves.narrow_float16),
    "float8_e4m3fn": Element(1, I8, types.float32, halves.widen_e4m3, halves.narrow_e4m3),
    "float8_e5m2": Element(1, I8, types.float32, halves.widen_e5m2, halves.narrow_e5m2),
    "float32": Element(4, F32, types.float32),
    "float64": Element(8, F64, types.float64),
    "uint8": Element(1, I8, types.uint8),
    "uint16": Element(2, I16, types.uint16),
    "int32": Element(4, I32, types.int32),
    "int64": Element(8, I64, types.int64),
}


class PointerType(types.Type):  # type: ignore[misc]
    def __init__(self, element_name: str) -> None:
        self.element_name = element_name
        super().__init__(f"{element_name}_pointer")

    @property
    def element(self) -> Element:
        return _ELEMENTS[self.element_name]


@register_model(PointerType)
class _PointerModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: PointerType) -> None:
        super().__init__(manager, kind, kind.element.in_memory.as_pointer())


def read(builder: Builder, kind: PointerType, address: Value, lanes: int) -> Value:
    """IR that loads and widens a vector."""
    address = builder.bitcast(address, ir.VectorType(kind.element.in_memory, lanes).as_pointer())
    return kind.element.widen(builder, builder.load(address, align=kind.element.size))


def write(builder: Builder, kind: PointerType, address: Value, vector: Value) -> None:
    """IR that narrows and stores a vector."""
    vector = kind.element.narrow(builder, vector)
    builder.store(vector, builder.bitcast(address, vector.type.as_pointer()), align=kind.element.size)


def _type_indexing(operation: Any, result: Callable[[PointerType], NumbaType]) -> None:
    def typer(pointer: NumbaType, index: NumbaType) -> NumbaType:
        fits = isinstance(pointer, PointerType) and isinstance(index, types.Integer)
        return result(pointer)(pointer, types.int64) if fits else None

    type_callable(operation)(lambda context: typer)


_type_indexing(operator.add, lambda pointer: pointer)
_type_indexing(operator.iadd, lambda pointer: pointer)
_type_indexing(operator.getitem, lambda pointer: pointer.element.in_registers)


@type_callable(operator.setitem)
def _type_setitem(context: Any) -> Any:
    def typer(pointer: NumbaType, index: NumbaType, value: NumbaType) -> NumbaType:
        fits = isinstance(pointer, PointerType) and isinstance(index, types.Integer)
        return types.none(pointer, types.int64, pointer.element.in_registers) if fits else None

    return typer


@lower_builtin(operator.add, PointerType, types.int64)
@lower_builtin(operator.iadd, PointerType, types.int64)
def _advance(context: Any, builder: Builder, signature: Any, arguments: Any) -> Value:
    return builder.gep(arguments[0], [arguments[1]])


@lower_builtin(operator.getitem, PointerType, types.int64)
def _getitem(context: Any, builder: Builder, signature: Any, arguments: Any) -> Value:
    return signature.args[0].element.widen(builder, builder.load(builder.gep(arguments[0], [arguments[1]])))


@lower_builtin(operator.setitem, PointerType, types.int64, types.Number)
def _setitem(context: Any, builder: Builder, signature: Any, arguments: Any) -> Value:
    address, index, value = arguments
    builder.store(signature.args[0].element.narrow(builder, value), builder.gep(address, [index]))
    return context.get_dummy_value()


@intrinsic(prefer_literal=True)
def pointer_to(typing: Any, element_name: NumbaType, pointer: NumbaType) -> Lowering:
    """The same address, with elements of another type."""
    result = PointerType(element_name.literal_value)

    def emit(context: Any, builder: Builder, signature: Any, arguments: Any) -> Value:
        return builder.bitcast(arguments[1], context.get_value_type(result))

    return result(element_name, pointer), emit


@intrinsic
def longs_at(typing: Any, address: NumbaType) -> Lowering:
    def emit(context: Any, builder: Builder, signature: Any, arguments: Any) -> Value:
        return builder.inttoptr(arguments[0], I64.as_pointer())

    return PointerType("int64")(types.int64), emit


@intrinsic(prefer_literal=True)
def local_floats(typing: Any, count: NumbaType) -> Lowering:
    """Room for a constant number of floats, until the calling function returns."""

    def emit(context: Any, builder: Builder, signature: Any, arguments: Any) -> Value:
        return alloca_once(builder, F32, size=count.literal_value)

    return PointerType("float32")(count), emit


@intrinsic
def element_size(typing: Any, pointer: NumbaType) -> Lowering:
    return types.int64(pointer), lambda *_: I64(pointer.element.size)


@intrinsic
def unless_bytes(typing: Any, pointer: NumbaType, otherwise: NumbaType) -> Lowering:
    """`pointer`, or `otherwise` if its elements are single bytes. The two may differ in type."""
    choice = int(pointer.element.size == 1)
    signature = (pointer, otherwise)[choice](pointer, otherwise)
    return signature, lambda context, builder, _, arguments: arguments[choice]


@intrinsic
def prefetch(typing: Any, pointer: NumbaType) -> Lowering:
    """Start loading a cache line. Any address will do: a prefetch never faults."""

    def emit(context: Any, builder: Builder, signature: Any, arguments: Any) -> None:
        address = builder.bitcast(arguments[0], I8.as_pointer())
        # The first-level cache can wait for too few lines at once to keep memory busy.
        for_reading, second_level, as_data = I32(0), I32(2), I32(1)
        call(builder, "llvm.prefetch.p0", ir.VoidType(), address, for_reading, second_level, as_data)

    return types.none(pointer), emit
