"""LLVM IR that converts scalars or vectors between float32 and the bits of 16-bit floats."""

from functools import partial

from engine.kernels.cpu.codegen import F16, F32, I16, I32, Builder, Value, constant, shaped_like
from engine.kernels.cpu.target import CONVERTS_FLOAT16

_EXPONENT_SHIFT = 127 - 15  # between the biases of float32 and float16
_INFINITY = 0x7F800000


def widen_bfloat16(builder: Builder, bits: Value) -> Value:
    wide = builder.zext(bits, shaped_like(bits, I32))
    return builder.bitcast(builder.shl(wide, constant(wide.type, 16)), shaped_like(bits, F32))


def narrow_bfloat16(builder: Builder, value: Value) -> Value:
    bits = builder.bitcast(value, shaped_like(value, I32))
    rounded = _shift_to_nearest_even(builder, bits, 16)
    result = builder.select(builder.fcmp_unordered("uno", value, value), constant(bits.type, 0x7FC0), rounded)
    return builder.trunc(result, shaped_like(value, I16))


def widen_float16(builder: Builder, bits: Value) -> Value:
    floats, words = shaped_like(bits, F32), shaped_like(bits, I32)
    if CONVERTS_FLOAT16:
        return builder.fpext(builder.bitcast(bits, shaped_like(bits, F16)), floats)

    # LLVM would call a runtime library here, which Numba does not link.
    word = partial(constant, words)
    wide = builder.zext(bits, words)
    magnitude = builder.and_(wide, word(0x7FFF))
    normal = builder.add(builder.shl(magnitude, word(13)), word(_EXPONENT_SHIFT << 23))
    subnormal = builder.fmul(builder.sitofp(magnitude, floats), constant(floats, 2.0**-24))
    result = builder.select(
        builder.icmp_signed("<", magnitude, word(0x400)), builder.bitcast(subnormal, words), normal
    )
    result = builder.select(
        builder.icmp_signed("<", magnitude, word(0x7C00)), result, builder.or_(normal, word(_INFINITY))
    )
    return builder.bitcast(builder.or_(result, builder.shl(builder.xor(wide, magnitude), word(16))), floats)


def narrow_float16(builder: Builder, value: Value) -> Value:
    words = shaped_like(value, I32)
    if CONVERTS_FLOAT16:
        return builder.bitcast(builder.fptrunc(value, shaped_like(value, F16)), shaped_like(value, I16))

    word = partial(constant, words)
    bits = builder.bitcast(value, words)
    magnitude = builder.and_(bits, word(0x7FFFFFFF))
    result = _shift_to_nearest_even(builder, builder.sub(magnitude, word(_EXPONENT_SHIFT << 23)), 13)
    # Beside 0.5, a float32 is spaced as float16's subnormals are, so the addition does the rounding.
    aligned = builder.fadd(builder.bitcast(magnitude, value.type), constant(value.type, 0.5))
    subnormal = builder.and_(builder.bitcast(aligned, words), word(0x7FF))
    for comparison, bound, special in (
        ("<", (127 - 14) << 23, subnormal),
        (">=", (127 + 16) << 23, word(0x7C00)),
        (">", _INFINITY, word(0x7E00)),
    ):
        result = builder.select(builder.icmp_signed(comparison, magnitude, word(bound)), special, result)
    sign = builder.lshr(builder.xor(bits, magnitude), word(16))
    return builder.trunc(builder.or_(result, sign), shaped_like(value, I16))


def _shift_to_nearest_even(builder: Builder, bits: Value, places: int) -> Value:
    word = partial(constant, bits.type)
    odd = builder.and_(builder.lshr(bits, word(places)), word(1))
    return builder.lshr(builder.add(builder.add(bits, word((1 << places - 1) - 1)), odd), word(places))
