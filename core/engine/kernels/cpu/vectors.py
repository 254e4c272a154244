"""SIMD vectors for Numba, as portable LLVM vectors: of `LANES` lanes, unless a constant says otherwise.

Operators work lane by lane and convert a scalar operand to the vector's type. Comparisons give masks.
"""

import operator
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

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
    fold,
    multiply_add,
    pin,
    repeat,
    shuffle,
)
from engine.kernels.cpu.pointers import read, write
from engine.kernels.cpu.target import HAS_AVX2, LANES

Vector: TypeAlias = Any


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, element: NumbaType, lanes: int = LANES) -> None:
        self.element, self.lanes = element, lanes
        super().__init__(f"{element}x{lanes}")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: VectorType) -> None:
        element = manager.lookup(kind.element).get_value_type()
        super().__init__(manager, kind, ir.VectorType(element, kind.lanes))


FLOATS, MASK = VectorType(types.float32), VectorType(types.boolean)


def _as_vectors(context: Any, builder: Builder, kind: VectorType, kinds: Any, values: Any) -> list[Value]:
    element, lanes = kind.element, kind.lanes
    return [
        value if given == kind else repeat(builder, context.cast(builder, value, given, element), lanes)
        for given, value in zip(kinds, values, strict=True)
    ]


def _common_type(*kinds: NumbaType) -> VectorType | None:
    vectors = {kind for kind in kinds if not isinstance(kind, types.Number)}
    return next((kind for kind in vectors if len(vectors) == 1 and isinstance(kind, VectorType)), None)


def _define(operation: Any, instructions: tuple[str, str, str], comparison: str | None = None) -> None:
    """`instructions` are those for floats, signed integers and unsigned integers or masks."""

    def typer(left: NumbaType, right: NumbaType) -> NumbaType:
        kind = _common_type(left, right)
        return VectorType(types.boolean, kind.lanes) if kind and comparison else kind

    def emit(context: Any, builder: Builder, signature: Any, arguments: Any) -> Value:
        kind = next(kind for kind in signature.args if isinstance(kind, VectorType))
        choice = 0 if kind.element == types.float32 else 1 if getattr(kind.element, "signed", False) else 2
        operands = _as_vectors(context, builder, kind, signature.args, arguments)
        return getattr(builder, instructions[choice])(*([comparison] if comparison else []), *operands)

    type_callable(operation)(lambda context: typer)
    for operands in (VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType):
        lower_builtin(operation, *operands)(emit)


for _name, _instructions in {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "truediv": ("fdiv", "", ""),
    "and": ("", "and_", "and_"),
    "or": ("", "or_", "or_"),
    "xor": ("", "xor", "xor"),
    "lshift": ("", "shl", "shl"),
    "rshift": ("", "ashr", "lshr"),
}.items():
    _define(getattr(operator, f"__{_name}__"), _instructions)
    _define(getattr(operator, f"__i{_name}__"), _instructions)
for _name, _symbol in {"lt": "<", "le": "<=", "eq": "==", "ge": ">=", "gt": ">"}.items():
    _define(getattr(operator, _name), ("fcmp_ordered", "icmp_signed", "icmp_unsigned"), _symbol)


@intrinsic(prefer_literal=True)
def splat(typing: Any, scalar: NumbaType, lanes: NumbaType = None) -> Lowering:
    """A float32 in every lane."""
    kind = VectorType(types.float32, lanes.literal_value if lanes else LANES)

    def emit(context: Any, builder: Builder, signature: Any, arguments: Any) -> Value:
        return repeat(builder, arguments[0], kind.lanes)

    return kind(types.float32, lanes or types.none), emit


@intrinsic(prefer_literal=True)
def lane_numbers(typing: Any, lanes: NumbaType = None) -> Lowering:
    """0, 1, 2... as int32."""
    kind = VectorType(types.int32, lanes.literal_value if lanes else LANES)
    return kind(lanes or types.none), lambda *_: ir.VectorType(I32, kind.lanes)(list(range(kind.lanes)))


@intrinsic(prefer_literal=True)
def load(typing: Any, pointer: NumbaType, lanes: NumbaType = None) -> Lowering:
    kind = VectorType(pointer.element.in_registers, lanes.literal_value if lanes else LANES)

    def emit(context: Any, builder: Builder, signature: Any, arguments: Any) -> Value:
        return read(builder, pointer, arguments[0], kind.lanes)

    return kind(pointer, lanes or types.none), emit


@intrinsic(prefer_literal=True)
def load_spread(typing: Any, floats: NumbaType, count: NumbaType) -> Lowering:
    """Two or four floats, spread over eight lanes in order."""
    size = count.literal_value

    def emit(context: Any, builder: Builder, signature: Any, arguments: Any) -> Value:
        given = read(builder, floats, arguments[0], size)
        # A repeating load and a shuffle within halves, where LLVM would choose a slow one across them.
        repeated = pin(builder, shuffle(builder, given, given, [lane % size for lane in range(8)]))
        return shuffle(builder, repeated, repeated, [lane & 4 | lane * size // 8 for lane in range(8)])

    return VectorType(types.float32, 8)(floats, count), emit


@intrinsic
def store(typing: Any, pointer: NumbaType, vector: NumbaType) -> Lowering:
    def emit(context: Any, builder: Builder, signature: Any, arguments: Any) -> None:
        write(builder, pointer, *arguments)

    return types.none(pointer, VectorType(pointer.element.in_registers, vector.lanes)), emit


@intrinsic
def lane(typing: Any, vector: NumbaType, index: NumbaType) -> Lowering:
    def emit(context: Any, builder: Builder, signature: Any, arguments: Any) -> Value:
        return builder.extract_element(*arguments)

    return vector.element(vector, types.int64), emit


@intrinsic
def with_lane(typing: Any, vector: NumbaType, index: NumbaType, scalar: NumbaType) -> Lowering:
    def emit(context: Any, builder: Builder, signature: Any, arguments: Any) -> Value:
        return builder.insert_element(arguments[0], arguments[2], arguments[1])

    return vector(vector, types.int64, vector.element), emit


@intrinsic(prefer_literal=True)
def pick_lanes(typing: Any, vector: NumbaType, indices: NumbaType) -> Lowering:
    """The lanes that a constant tuple lists."""

    def emit(context: Any, builder: Builder, signature: Any, arguments: Any) -> Value:
        return shuffle(builder, arguments[0], arguments[0], [index.literal_value for index in indices])

    return VectorType(vector.element, len(indices))(vector, indices), emit


@intrinsic
def look_up_floats(typing: Any, table: NumbaType, indices: NumbaType) -> Lowering:
    """In a vector of 16 floats, by the low four bits of 16 int32."""

    def emit(context: Any, builder: Builder, signature: Any, arguments: Any) -> Value:
        entries, places = arguments
        if LANES == 16:
            return call(builder, "llvm.x86.avx512.permvar.sf.512", entries.type, entries, places)
        if HAS_AVX2:
            halves = [list(range(8)), list(range(8, 16))]
            tables, found = [shuffle(builder, entries, entries, half) for half in halves], []
            for own in (shuffle(builder, places, places, half) for half in halves):
                low, high = (call(builder, "llvm.x86.avx2.permps", each.type, each, own) for each in tables)
                is_high = builder.shl(own, constant(own.type, 28))
                found.append(builder.select(builder.icmp_signed("<", is_high, own.type(None)), high, low))
            return shuffle(builder, found[0], found[1], list(range(16)))
        places, picked = builder.and_(places, constant(places.type, 15)), entries
        for index in map(I32, range(16)):
            entry = builder.extract_element(entries, builder.extract_element(places, index))
            picked = builder.insert_element(picked, entry, index)
        return picked

    floats = VectorType(types.float32, 16)
    return floats(floats, VectorType(types.int32, 16)), emit


@intrinsic
def join(typing: Any, first: NumbaType, second: NumbaType) -> Lowering:
    """Two vectors end to end."""
    result = VectorType(first.element, 2 * first.lanes)

    def emit(context: Any, builder: Builder, signature: Any, arguments: Any) -> Value:
        return shuffle(builder, arguments[0], arguments[1], list(range(result.lanes)))

    return result(first, first), emit


@intrinsic
def add_lanes(typing: Any, floats: NumbaType) -> Lowering:
    """Their sum, by halves."""
    return types.float32(floats), lambda context, builder, _, arguments: fold(builder, arguments[0])


@intrinsic
def fma(typing: Any, a: NumbaType, b: NumbaType, c: NumbaType) -> Lowering:
    """`a * b + c`."""
    kind = _common_type(a, b, c) or FLOATS

    def emit(context: Any, builder: Builder, signature: Any, arguments: Any) -> Value:
        return multiply_add(builder, *_as_vectors(context, builder, kind, signature.args, arguments))

    return kind(a, b, c), emit


@intrinsic
def where(typing: Any, mask: NumbaType, chosen: NumbaType, otherwise: NumbaType) -> Lowering:
    kind = _common_type(chosen, otherwise) or FLOATS

    def emit(context: Any, builder: Builder, signature: Any, arguments: Any) -> Value:
        choices = _as_vectors(context, builder, kind, signature.args[1:], arguments[1:])
        return builder.select(arguments[0], *choices)

    return kind(VectorType(types.boolean, kind.lanes), chosen, otherwise), emit


@intrinsic
def mask_bits(typing: Any, mask: NumbaType) -> Lowering:
    """An integer whose bit `i` is lane `i`."""

    def emit(context: Any, builder: Builder, signature: Any, arguments: Any) -> Value:
        return builder.zext(builder.bitcast(arguments[0], ir.IntType(LANES)), I64)

    return types.int64(MASK), emit


@intrinsic
def lowest_bit(typing: Any, bits: NumbaType) -> Lowering:
    def emit(context: Any, builder: Builder, signature: Any, arguments: Any) -> Value:
        return call(builder, "llvm.cttz.i64", I64, arguments[0], I1(0))

    return types.int64(types.int64), emit


@intrinsic
def to_floats(typing: Any, integers: NumbaType) -> Lowering:
    def emit(context: Any, builder: Builder, signature: Any, arguments: Any) -> Value:
        convert = builder.sitofp if integers.element.signed else builder.uitofp
        return convert(arguments[0], context.get_value_type(signature.return_type))

    return VectorType(types.float32, integers.lanes)(integers), emit


@intrinsic
def to_integers(typing: Any, integers: NumbaType, dtype: NumbaType) -> Lowering:
    """Widen or truncate integers to a NumPy scalar type."""
    result = VectorType(dtype.instance_type, integers.lanes)

    def emit(context: Any, builder: Builder, signature: Any, arguments: Any) -> Value:
        widen = builder.sext if integers.element.signed else builder.zext
        convert = widen if result.element.bitwidth > integers.element.bitwidth else builder.trunc
        return convert(arguments[0], context.get_value_type(result))

    return result(integers, dtype), emit


@intrinsic
def reinterpret(typing: Any, value: NumbaType, dtype: NumbaType) -> Lowering:
    """The bits of a vector or a scalar, as a NumPy scalar type."""
    result = dtype.instance_type
    if isinstance(value, VectorType):
        result = VectorType(result, value.lanes * value.element.bitwidth // result.bitwidth)

    def emit(context: Any, builder: Builder, signature: Any, arguments: Any) -> Value:
        return builder.bitcast(arguments[0], context.get_value_type(result))

    return result(value, dtype), emit
