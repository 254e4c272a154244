"""The inner loop of `interleaved_panels.py`, written in LLVM IR so that it unrolls completely.

A *quad* is four columns of a row or a token: the 32 bits whose products end up in one lane. VNNI adds them
there in one instruction. Without it, they pass through two 16-bit sums, which wide codes would overflow.
"""

from itertools import product
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core.cgutils import unpack_tuple
from numba.extending import intrinsic

from engine.kernels.cpu.codegen import (
    F32,
    I8,
    I16,
    I32,
    I64,
    Builder,
    Lowering,
    NumbaType,
    Value,
    constant,
    multiply_add,
    pin,
    repeat,
)
from engine.kernels.cpu.integer_products import emit_byte_products, emit_quad_products, emit_word_products
from engine.kernels.cpu.pointers import Bytes, Floats
from engine.kernels.cpu.rounding import RUN, WORDS, RoundedRow
from engine.kernels.cpu.target import HAS_VNNI, LANES

QUAD = 4
WIDEST_CODE = 8 if HAS_VNNI else 6  # in bits
_VECTORS, _LANES = 2, LANES if HAS_VNNI else WORDS
STRIP_ROWS = _VECTORS * _LANES
_BYTES, _FLOATS = ir.VectorType(I8, QUAD * _LANES), ir.VectorType(F32, _LANES)
_SUMS = ir.VectorType(I32, _LANES) if HAS_VNNI else ir.VectorType(I16, 2 * _LANES)


class Interleaved(NamedTuple):
    """Some spans of a strip of rows. Every element is followed by the same one of the other rows."""

    codes: Bytes  # quads, from the two vectors of a unit in turn; if too wide, low nibbles and then high ones
    scales: Floats
    offsets: Floats


def _vectors_at(builder: Builder, pointer: Value, line: int, kind: Any) -> list[Value]:
    """The addresses of those that hold one element of every row."""
    first = builder.bitcast(pointer, kind.as_pointer())
    return [builder.gep(first, [I64(line * _VECTORS + vector)]) for vector in range(_VECTORS)]


def _load_line(builder: Builder, pointer: Value, line: int, kind: Any) -> list[Value]:
    return [builder.load(address, align=QUAD) for address in _vectors_at(builder, pointer, line, kind)]


def _broadcast(builder: Builder, pointer: Value, kind: Any) -> Value:
    quad = builder.load(builder.bitcast(pointer, F32.as_pointer()), align=QUAD)
    return builder.bitcast(repeat(builder, quad, _LANES), kind)


def _add_products(builder: Builder, sums: Value, codes: Value, values: Value) -> Value:
    if HAS_VNNI:
        sums = emit_quad_products(builder, sums, codes, values)
    else:
        sums = builder.add(sums, emit_byte_products(builder, codes, values))
    # In the order that LLVM would give them, these chains do not fit the registers.
    return pin(builder, sums, in_order=True)


def _times_multiplier(builder: Builder, sums: Value, twice: Value) -> Value:
    """As floats. Each lane of `twice` has the multiplier in both halves."""
    if not HAS_VNNI:
        return builder.sitofp(emit_word_products(builder, sums, twice), _FLOATS)
    multiplier = builder.lshr(twice, constant(_SUMS, 16))
    return builder.fmul(builder.sitofp(sums, _FLOATS), builder.sitofp(multiplier, _FLOATS))


def _multiply_quads(
    builder: Builder, codes: Value, lines: dict[int, int], tokens: list[RoundedRow]
) -> list[list[Value]]:
    """Sums by token. `lines` says where in `codes` each quad is."""
    sums = [[constant(_SUMS, 0)] * _VECTORS for _ in tokens]
    for quad, line in lines.items():
        rows = _load_line(builder, codes, line, _BYTES)
        for token, own in zip(tokens, sums, strict=True):
            address = builder.gep(token.values, [I64(quad // 2 * QUAD + quad % 2 * RUN)])
            values = _broadcast(builder, address, _BYTES)
            for vector, row in enumerate(rows):
                own[vector] = _add_products(builder, own[vector], row, values)
    return sums


@intrinsic(prefer_literal=True)
def add_span(
    typing: Any, sums: NumbaType, strip: NumbaType, tokens: NumbaType, bits: NumbaType, span: NumbaType
) -> Lowering:
    """Add the first span of a strip, times that of each `RoundedRow` in a tuple, to a line of `sums` each."""
    planes, code_bits = (2, 4) if bits.literal_value > WIDEST_CODE else (1, bits.literal_value)
    quads = span.literal_value // QUAD
    at_once = quads if HAS_VNNI else min(quads, 128 >> code_bits)  # as many as the sums can hold

    def emit(context: Any, builder: Builder, signature: Any, arguments: Any) -> None:
        weights = Interleaved(*unpack_tuple(builder, arguments[1]))
        rows = [RoundedRow(*unpack_tuple(builder, each)) for each in unpack_tuple(builder, arguments[2])]
        for plane, first in product(range(planes), range(0, quads, at_once)):
            lines = {quad: quad * planes + plane for quad in range(first, first + at_once)}
            integers = _multiply_quads(builder, weights.codes, lines, rows)
            scales, offsets = (_load_line(builder, each, 0, _FLOATS) for each in weights[1:])
            scales = [builder.fmul(scale, constant(_FLOATS, 16.0**plane)) for scale in scales]
            for line, token in enumerate(rows):
                multipliers = _broadcast(builder, token.multipliers, _SUMS)
                token_sum = _broadcast(builder, token.sums, _FLOATS)
                for vector, address in enumerate(_vectors_at(builder, arguments[0], line, _FLOATS)):
                    total = builder.load(address, align=QUAD)
                    if plane == first == 0:
                        total = multiply_add(builder, offsets[vector], token_sum, total)
                    products = _times_multiplier(builder, integers[line][vector], multipliers)
                    builder.store(multiply_add(builder, products, scales[vector], total), address, align=QUAD)

    return types.none(sums, strip, tokens, bits, span), emit
