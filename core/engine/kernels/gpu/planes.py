"""For tile decoders: planes of small fields, in runs of eight 16-bit words with a column in each."""

import triton
import triton.language as tl

from engine.kernels.gpu.launch import IS_INTERPRETED

__all__ = ["read_plane", "split_words"]


@triton.constexpr_function
def base_bits(half: tl.dtype) -> int:
    """The bits of 1024, or of 128. The last is worth one, so a field is added by setting bits."""
    return 0x6400 if half == tl.float16 else 0x4300


@triton.jit
def read_plane(
    words: tl.tensor,
    first_column: tl.tensor,
    WIDTH: tl.constexpr,
    BITS: tl.constexpr,
    COLUMNS: tl.constexpr,
    HALF: tl.constexpr,
    ALTERNATES: tl.constexpr = False,
    FLIPS: tl.constexpr = 0,
) -> tl.tensor:
    """A tile of fields, each with the bits of `FLIPS` inverted, and plus the base.

    A word's fields are in order from its low end, unless the plane `ALTERNATES` between the word's bytes.
    """
    RUN_COLUMNS: tl.constexpr = 128 // BITS
    RUNS: tl.constexpr = max(WIDTH // RUN_COLUMNS, 1)
    FIELDS: tl.constexpr = WIDTH // RUNS // 8
    places = first_column // RUN_COLUMNS * 8 + tl.arange(0, 8 * RUNS)[None, :]
    runs = tl.load(words + places, (places < COLUMNS * BITS // 16) | (COLUMNS % WIDTH == 0), 0)
    if WIDTH < RUN_COLUMNS:
        runs >>= (first_column % RUN_COLUMNS // (16 if ALTERNATES else 8) * BITS).to(tl.int16)
    if ALTERNATES:
        low = split_words(runs, 0, BITS, FIELDS // 2, BITS, HALF, FLIPS)
        fields = tl.join(low, split_words(runs, 8, BITS, FIELDS // 2, BITS, HALF, FLIPS))
    else:
        fields = split_words(runs, 0, BITS, FIELDS, BITS, HALF, FLIPS)
    return fields.reshape(words.shape[0], RUNS, 8, FIELDS).permute(0, 1, 3, 2).reshape(words.shape[0], WIDTH)


@triton.jit
def split_words(
    words: tl.tensor,
    SHIFT: tl.constexpr,
    STRIDE: tl.constexpr,
    COUNT: tl.constexpr,
    BITS: tl.constexpr,
    HALF: tl.constexpr,
    FLIPS: tl.constexpr = 0,
) -> tl.tensor:
    """`COUNT` fields of each word, `STRIDE` bits apart, along new axes. Joins keep them in registers."""
    if COUNT > 1:
        evens = split_words(words, SHIFT, 2 * STRIDE, COUNT // 2, BITS, HALF, FLIPS)
        fields = tl.join(evens, split_words(words, SHIFT + STRIDE, 2 * STRIDE, COUNT // 2, BITS, HALF, FLIPS))
    elif IS_INTERPRETED:
        fields = (words >> SHIFT & 2**BITS - 1 ^ base_bits(HALF) + FLIPS).to(HALF, bitcast=True)
    else:
        assembly: tl.constexpr = _in_both_halves(SHIFT, 2**BITS - 1, base_bits(HALF) + FLIPS)
        fields = tl.inline_asm_elementwise(assembly, "=r,r", [words], HALF.value, is_pure=True, pack=2)
    return fields


@triton.constexpr_function
def _in_both_halves(shift: int, mask: int, flips: int) -> str:
    """`word >> shift & mask ^ flips` for two words at once, where Triton would take them one by one."""
    return f"shr.b32 $0, $1, {shift}; lop3.b32 $0, $0, {mask * 0x10001}, {flips * 0x10001}, 0x6a;"
