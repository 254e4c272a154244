"""LLVM IR that converts scalars or vectors between float32 and the bits of 16-bit and 8-bit floats."""

from functools import partial

from engine.kernels.cpu.codegen import F16, F32, I8, I16, I32, Builder, Value, constant, shaped_like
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
    result = _round_magnitude(builder, magnitude, mantissa_bits=10, bias=15)
    for comparison, bound, special in (">=", (127 + 16) << 23, 0x7C00), (">", _INFINITY, 0x7E00):
        result = builder.select(
            builder.icmp_signed(comparison, magnitude, word(bound)), word(special), result
        )
    sign = builder.lshr(builder.xor(bits, magnitude), word(16))
    return builder.trunc(builder.or_(result, sign), shaped_like(value, I16))


def widen_e5m2(builder: Builder, bits: Value) -> Value:
    codes = builder.zext(bits, shaped_like(bits, I16))
    return widen_float16(builder, builder.shl(codes, constant(codes.type, 8)))


def widen_e4m3(builder: Builder, bits: Value) -> Value:
    """By way of a float16, whose exponent has one more bit.

    Adding the sign bit moves it up and leaves a zero there. Taken from `code + 1`, it differs for NaN alone.
    """
    codes = builder.zext(bits, shaped_like(bits, I16))
    half = partial(constant, codes.type)
    spread = builder.add(codes, builder.and_(builder.add(codes, half(1)), half(0x80)))
    shrunk = widen_float16(builder, builder.shl(spread, half(7)))
    return builder.fmul(shrunk, constant(shrunk.type, 2.0 ** (15 - 7)))


def narrow_e5m2(builder: Builder, value: Value) -> Value:
    return _narrow_to_byte(builder, value, mantissa_bits=2, bias=15, largest_code=0x7B)


def narrow_e4m3(builder: Builder, value: Value) -> Value:
    return _narrow_to_byte(builder, value, mantissa_bits=3, bias=7, largest_code=0x7E)


def _narrow_to_byte(
    builder: Builder, value: Value, mantissa_bits: int, bias: int, largest_code: int
) -> Value:
    """Saturates, infinities too."""
    word = partial(constant, shaped_like(value, I32))
    bits = builder.bitcast(value, shaped_like(value, I32))
    magnitude = builder.and_(bits, word(0x7FFFFFFF))
    code = _round_magnitude(builder, magnitude, mantissa_bits, bias)
    code = builder.select(builder.icmp_signed(">", code, word(largest_code)), word(largest_code), code)
    code = builder.select(builder.icmp_signed(">", magnitude, word(_INFINITY)), word(0x7F), code)
    sign = builder.lshr(builder.xor(bits, magnitude), word(24))
    return builder.trunc(builder.or_(code, sign), shaped_like(value, I8))


def _round_magnitude(builder: Builder, magnitude: Value, mantissa_bits: int, bias: int) -> Value:
    """The bits of a positive float32, in a smaller type whose exponent has no upper limit."""
    word, floats, dropped = partial(constant, magnitude.type), shaped_like(magnitude, F32), 23 - mantissa_bits
    rebiased = builder.sub(magnitude, word((127 - bias) << 23))
    normal = _shift_to_nearest_even(builder, rebiased, dropped)
    # Beside this power of two, a float32 is spaced as the subnormals are, so the addition does the rounding.
    aligned = builder.fadd(builder.bitcast(magnitude, floats), constant(floats, 2.0 ** (dropped + 1 - bias)))
    subnormal = builder.and_(builder.bitcast(aligned, magnitude.type), word((2 << mantissa_bits) - 1))
    return builder.select(builder.icmp_signed("<", rebiased, word(1 << 23)), subnormal, normal)


def _shift_to_nearest_even(builder: Builder, bits: Value, places: int) -> Value:
    word = partial(constant, bits.type)
    odd = builder.and_(builder.lshr(bits, word(places)), word(1))
    return builder.lshr(builder.add(builder.add(bits, word((1 << places - 1) - 1)), odd), word(places))
