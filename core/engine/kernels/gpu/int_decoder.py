"""The tile decoder of grouped integers, which serves every layout on every card."""

from functools import cache

import torch
import triton
import triton.language as tl

from engine.kernels.gpu.launch import IS_INTERPRETED
from engine.kernels.gpu.tile_decoder import TileDecoder
from engine.kernels.integers import IntLayout


@cache
def int_decoder(layout: IntLayout, scales: torch.dtype, activations: torch.dtype) -> TileDecoder:
    """For the tensors `codes`, `scales`, `zeros` and, if ragged, `groups`. It gives the stored columns."""
    # Pairs of 16-bit floats take half the instructions, where they lose no precision that would be kept.
    if scales == torch.bfloat16:
        in_pairs = activations == torch.bfloat16 and layout.bits < 8
    else:
        in_pairs = scales == torch.float16 and activations != torch.float32
    sizes = layout.bits, layout.rows, layout.stored_columns, layout.group_size or 0, layout.num_groups
    return TileDecoder(_decode, layout.rows, (*sizes, in_pairs), most_fused_tokens=256)


@triton.jit
def _decode(
    tensors: tl.tuple,
    slot: tl.tensor,
    rows: tl.tensor,
    first_column: tl.tensor,
    WIDTH: tl.constexpr,
    BITS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    IN_PAIRS: tl.constexpr,
) -> tl.tensor:
    rows += slot * ROWS
    # The columns of a span are sure to share a group.
    SPAN: tl.constexpr = min(GROUP_SIZE & -GROUP_SIZE, WIDTH) if GROUP_SIZE else 8
    spans = first_column // SPAN + tl.arange(0, WIDTH // SPAN)[None, :]
    inside = (spans < (COLUMNS + SPAN - 1) // SPAN) | (COLUMNS % WIDTH == 0)
    if GROUP_SIZE:
        groups = spans // (GROUP_SIZE // SPAN)
    else:
        groups = tl.load(tensors[3] + slot * (COLUMNS // 8) + spans, inside, 0)
    scales = tl.load(tensors[1] + rows * GROUPS + groups, inside, 0.0)[:, :, None]
    zeros = tl.load(tensors[2] + rows * GROUPS + groups, inside, 0)[:, :, None]

    HALF: tl.constexpr = scales.dtype if IN_PAIRS else tl.float16
    words = tensors[0] + rows * (COLUMNS * BITS // 16)
    codes = _read_plane(words, first_column, WIDTH, 2 if BITS == 3 else BITS, COLUMNS, HALF)
    zeros = (zeros.to(tl.int16) | _base(HALF)).to(HALF, bitcast=True)
    centred = codes.reshape(rows.shape[0], WIDTH // SPAN, SPAN) - zeros
    if BITS == 3:
        high = _read_plane(words + COLUMNS // 8, first_column, WIDTH, 1, COLUMNS, HALF)
        centred += 4 * (high - 2**HALF.fp_mantissa_width).reshape(centred.shape)
    return (centred * (scales if IN_PAIRS else scales.to(tl.float32))).reshape(codes.shape)


@triton.constexpr_function
def _base(half: tl.dtype) -> int:
    """The bits of 1024, or of 128. The last is worth one, so a code is added by setting bits."""
    return 0x6400 if half == tl.float16 else 0x4300


@triton.jit
def _read_plane(
    words: tl.tensor,
    first_column: tl.tensor,
    WIDTH: tl.constexpr,
    BITS: tl.constexpr,
    COLUMNS: tl.constexpr,
    HALF: tl.constexpr,
) -> tl.tensor:
    """A tile of fields, each plus the base."""
    RUN_COLUMNS: tl.constexpr = 128 // BITS
    RUNS: tl.constexpr = max(WIDTH // RUN_COLUMNS, 1)
    FIELDS: tl.constexpr = WIDTH // RUNS // 8
    places = first_column // RUN_COLUMNS * 8 + tl.arange(0, 8 * RUNS)[None, :]
    runs = tl.load(words + places, (places < COLUMNS * BITS // 16) | (COLUMNS % WIDTH == 0), 0)
    if WIDTH < RUN_COLUMNS:
        runs >>= (first_column % RUN_COLUMNS // 8 * BITS).to(tl.int16)
    fields = _split_words(runs, 0, BITS, FIELDS, BITS, HALF).reshape(words.shape[0], RUNS, 8, FIELDS)
    return fields.permute(0, 1, 3, 2).reshape(words.shape[0], WIDTH)


@triton.jit
def _split_words(
    words: tl.tensor,
    SHIFT: tl.constexpr,
    STRIDE: tl.constexpr,
    COUNT: tl.constexpr,
    BITS: tl.constexpr,
    HALF: tl.constexpr,
) -> tl.tensor:
    """`COUNT` fields of each word, `STRIDE` bits apart, along new axes. Joins keep them in registers."""
    if COUNT > 1:
        evens = _split_words(words, SHIFT, 2 * STRIDE, COUNT // 2, BITS, HALF)
        fields = tl.join(evens, _split_words(words, SHIFT + STRIDE, 2 * STRIDE, COUNT // 2, BITS, HALF))
    elif IS_INTERPRETED:
        fields = (words >> SHIFT & 2**BITS - 1 | _base(HALF)).to(HALF, bitcast=True)
    else:
        assembly: tl.constexpr = _in_both_halves(SHIFT, 2**BITS - 1, _base(HALF))
        fields = tl.inline_asm_elementwise(assembly, "=r,r", [words], HALF.value, is_pure=True, pack=2)
    return fields


@triton.constexpr_function
def _in_both_halves(shift: int, mask: int, base: int) -> str:
    """`word >> shift & mask | base` for two words at once, where Triton would take them one by one."""
    return f"shr.b32 $0, $1, {shift}; lop3.b32 $0, $0, {mask * 0x10001}, {base * 0x10001}, 0xea;"
