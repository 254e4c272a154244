"""The tile decoder of FP8 weights, which serves every layout on every card."""

from functools import cache

import triton
import triton.language as tl

from engine.kernels.fp8 import HALF_MASK, HALF_RATIO, Fp8Layout
from engine.kernels.gpu.launch import IS_INTERPRETED
from engine.kernels.gpu.tile_decoder import TileDecoder

_MASK, _RATIO = tl.constexpr(HALF_MASK), tl.constexpr(HALF_RATIO)


@cache
def fp8_decoder(layout: Fp8Layout) -> TileDecoder:
    """For the tensors `codes` and `scales`."""
    sizes = layout.rows, layout.stored_columns, layout.group_rows, layout.group_columns, layout.num_groups
    return TileDecoder(_decode, layout.rows, sizes, most_fused_tokens=256)


@triton.jit
def _decode(
    tensors: tl.tuple,
    slot: tl.tensor,
    rows: tl.tensor,
    first_column: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    GROUP_ROWS: tl.constexpr,
    GROUP_COLUMNS: tl.constexpr,
    GROUPS: tl.constexpr,
) -> tl.tensor:
    rows += slot * ROWS
    HEIGHT: tl.constexpr = rows.shape[0]
    # The columns of a span are sure to share a group.
    SPAN: tl.constexpr = min(GROUP_COLUMNS & -GROUP_COLUMNS, WIDTH) if GROUPS > 1 else WIDTH
    groups = (first_column + tl.arange(0, WIDTH // SPAN)[None, :] * SPAN) // GROUP_COLUMNS
    scales = tl.load(tensors[1] + rows // GROUP_ROWS * GROUPS + tl.minimum(groups, GROUPS - 1)) * _RATIO

    places = first_column // 2 + tl.arange(0, WIDTH // 2)[None, :]
    inside = (places < COLUMNS // 2) | (COLUMNS % WIDTH == 0)
    words = tl.load(tensors[0] + rows * (COLUMNS // 2) + places, inside, 0)
    runs = tl.join(_widen(words, 0), _widen(words, 1)).reshape(HEIGHT, WIDTH // 16, 8, 2)
    spans = runs.permute(0, 1, 3, 2).reshape(HEIGHT, WIDTH // SPAN, SPAN)
    return (spans.to(tl.float32) * scales[:, :, None]).reshape(HEIGHT, WIDTH)


@triton.jit
def _widen(words: tl.tensor, BYTE: tl.constexpr) -> tl.tensor:
    """One byte of each word, in the place of a float16's bits."""
    if IS_INTERPRETED:
        halves = (words << 8 - 8 * BYTE >> 1 & _MASK).to(tl.float16, bitcast=True)
    else:
        assembly: tl.constexpr = _in_both_halves(BYTE)
        halves = tl.inline_asm_elementwise(assembly, "=r,r", [words], tl.float16, is_pure=True, pack=2)
    return halves


@triton.constexpr_function
def _in_both_halves(byte: int) -> str:
    """For two words at once, where Triton would take them one by one. `prmt` extends the bytes' signs."""
    return f"prmt.b32 $0, $1, 0, {0xA280 + 0x1111 * byte}; shl.b32 $0, $0, 7; and.b32 $0, $0, 0xbf80bf80;"
