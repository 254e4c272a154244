"""Keys and values in FP8. They are converted bit by bit, so that one path serves every card.

A type is known by its `MANTISSA` bits, which are None for a cache in the model's own dtype.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.gpu.launch import IS_INTERPRETED
from engine.kernels.layout import PagedCache

_MANTISSA_BITS = {torch.float8_e4m3fn: 3, torch.float8_e5m2: 2}
_NAN = tl.constexpr(0x7F)


def open_cache(cache: PagedCache, integers: torch.dtype) -> tuple[Tensor, Tensor, int | None]:
    """The keys and values, seen as `integers` if they are FP8, and their `MANTISSA`."""
    if mantissa := _MANTISSA_BITS.get(cache.keys.dtype):
        return cache.keys.view(integers), cache.values.view(integers), mantissa
    return cache.keys, cache.values, None


@triton.jit
def narrow(x: tl.tensor, MANTISSA: tl.constexpr) -> tl.tensor:
    """The bytes nearest to float32 numbers, even ones at a tie. Infinities saturate."""
    BIAS: tl.constexpr = 7 if MANTISSA == 3 else 15
    DROPPED: tl.constexpr = 23 - MANTISSA
    size = tl.minimum(tl.abs(x), 448.0 if MANTISSA == 3 else 57344.0)
    bits = size.to(tl.int32, bitcast=True) - (127 - BIAS << 23)
    normal = (bits + (bits >> DROPPED & 1) + ((1 << DROPPED - 1) - 1)) >> DROPPED
    # Beside this power of two, a float32 is spaced as the subnormals are, so the addition does the rounding.
    subnormal = (size + (1 << DROPPED + 1 - BIAS)).to(tl.int32, bitcast=True) & 0xF
    code = tl.where(x == x, tl.where(bits < 1 << 23, subnormal, normal), _NAN)
    return (code | x.to(tl.int32, bitcast=True) >> 24 & 0x80).to(tl.uint8)


@triton.constexpr_function
def shrinkage(mantissa: int | None) -> float:
    """What `widen` divides by: it leaves the bits of an exponent as they are."""
    return 256.0 if mantissa == 3 else 1.0


@triton.jit
def widen(words: tl.tensor, BYTE: tl.constexpr, MANTISSA: tl.constexpr) -> tl.tensor:
    """One byte of each int16, as float16.

    An e4m3 code has one bit of exponent less. Adding its sign bit moves that bit up and leaves a zero. Taken
    from `code + 1`, the bit differs for NaN alone, which so gets a one and is NaN again.
    """
    if IS_INTERPRETED:
        codes = words >> 8 * BYTE & 0xFF
        bits = codes + (codes + 1 & 0x80) << 7 if MANTISSA == 3 else codes << 8
        halves = bits.to(tl.float16, bitcast=True)
    else:
        halves = tl.inline_asm_elementwise(
            _widen_two(BYTE, MANTISSA), "=r,r", [words], tl.float16, is_pure=True, pack=2
        )
    return halves


@triton.constexpr_function
def _widen_two(byte: int, mantissa: int) -> str:
    """The same for the two words of a register, which Triton would take one by one."""
    if mantissa == 2:
        return f"prmt.b32 $0, $1, 0, {0x2404 + 0x1010 * byte};"
    return f"""{{
        .reg .b32 codes, signs;
        prmt.b32 codes, $1, 0, {0x4240 + 0x0101 * byte};
        mad.lo.u32 signs, codes, 128, 0x00800080;
        and.b32 signs, signs, 0x40004000;
        mad.lo.u32 $0, codes, 128, signs;
    }}"""
