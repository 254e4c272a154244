"""What threads that wait for one another need in compiled code. All threads see these in one order."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from engine.kernels.cpu.codegen import I32, Builder, Lowering, NumbaType, Value, call
from engine.kernels.cpu.target import IS_ARM, IS_X86

# Some milliseconds, which outlast the gaps within a step and between two.
PAUSES_BEFORE_SLEEP = 1 << 18


@intrinsic
def peek(typing: Any, cell: NumbaType) -> Lowering:
    def emit(context: Any, builder: Builder, signature: Any, arguments: Any) -> Value:
        return builder.load_atomic(arguments[0], "seq_cst", 8)

    return types.int64(cell), emit


def _updating(operation: str) -> Any:
    @intrinsic
    def update(typing: Any, cell: NumbaType, value: NumbaType) -> Lowering:
        """Returns what the cell held."""

        def emit(context: Any, builder: Builder, signature: Any, arguments: Any) -> Value:
            return builder.atomic_rmw(operation, *arguments, "seq_cst")

        return types.int64(cell, types.int64), emit

    return update


add, swap = _updating("add"), _updating("xchg")


@intrinsic
def pause(typing: Any) -> Lowering:
    """Leave the core to its other thread for some dozens of cycles."""

    def emit(context: Any, builder: Builder, signature: Any, arguments: Any) -> None:
        if IS_X86:
            call(builder, "llvm.x86.sse2.pause", ir.VoidType())
        elif IS_ARM:
            whole_system = I32(15)
            call(builder, "llvm.aarch64.isb", ir.VoidType(), whole_system)

    return types.none(), emit


@intrinsic
def call_c(typing: Any, function: NumbaType, values: NumbaType) -> Lowering:
    """Call the C function at an address with a tuple of integers and pointers.

    The result is the function's `int`, and means nothing if it returns none.
    """

    def emit(context: Any, builder: Builder, signature: Any, arguments: Any) -> Value:
        given = [builder.extract_value(arguments[1], index) for index in range(len(values))]
        kind = ir.FunctionType(I32, [each.type for each in given])
        return builder.call(builder.inttoptr(arguments[0], kind.as_pointer()), given)

    return types.int32(types.int64, values), emit
