"""The tile decoder of grouped integers, which serves every layout on every card."""

from functools import cache

import torch
import triton
import triton.language as tl

from engine.kernels.gpu.planes import base_bits, read_plane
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
    codes = read_plane(words, first_column, WIDTH, 2 if BITS == 3 else BITS, COLUMNS, HALF)
    zeros = (zeros.to(tl.int16) | base_bits(HALF)).to(HALF, bitcast=True)
    centred = codes.reshape(rows.shape[0], WIDTH // SPAN, SPAN) - zeros
    if BITS == 3:
        high = read_plane(words + COLUMNS // 8, first_column, WIDTH, 1, COLUMNS, HALF)
        centred += 4 * (high - 2**HALF.fp_mantissa_width).reshape(centred.shape)
    return (centred * (scales if IN_PAIRS else scales.to(tl.float32))).reshape(codes.shape)
