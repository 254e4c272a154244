"""AQLM for the toolkit's matmuls: any scheme, any type, any number of tokens."""

from functools import cache

import triton
import triton.language as tl

from engine.kernels.gpu import TileDecoder
from engine_aqlm.layout import Layout


@cache
def decoder_of(layout: Layout) -> TileDecoder:
    """It reads the codes, the codebooks and the scales, in that order."""
    scheme, ends = layout.scheme, layout.part_ends
    sizes = layout.num_groups, scheme.group_size, scheme.num_codebooks, 1 << scheme.code_bits
    most_fused_tokens = 128 if scheme.num_codebooks <= 2 else 32
    return TileDecoder(_decode, layout.rows, (*sizes, len(ends), ends), most_fused_tokens)


@triton.jit
def _decode(
    tensors: tl.tuple,
    slot: tl.tensor,
    rows: tl.tensor,
    first_column: tl.tensor,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BOOKS: tl.constexpr,
    ENTRIES: tl.constexpr,
    PARTS: tl.constexpr,
    PART_ENDS: tl.constexpr,
) -> tl.tensor:
    codes, codebooks, scales = tensors
    parts = tl.zeros(rows.shape, tl.int32)
    for part in tl.static_range(PARTS - 1):
        parts += rows >= PART_ENDS[part]
    rows += slot * PART_ENDS[PARTS - 1]
    groups = first_column // GROUP_SIZE + tl.arange(0, WIDTH // GROUP_SIZE)[None, :]
    inside = (groups < GROUPS) | (GROUPS * GROUP_SIZE % WIDTH == 0)
    codes += (rows * GROUPS + groups) * BOOKS
    codebooks += slot * (PARTS * BOOKS * ENTRIES * GROUP_SIZE) + tl.arange(0, GROUP_SIZE)[None, :]

    # A row for each group: with a third axis, Triton would spread a warp's lanes down the matrix's rows.
    sums, book = tl.full([codes.numel, GROUP_SIZE], -0.0, tl.float32), 0
    # Triton would pipeline the gathers of a `for` loop through shared memory, which bypasses the L1 cache.
    while book < BOOKS:
        entries = (parts * BOOKS + book) * ENTRIES + (tl.load(codes + book, inside, 0).to(tl.int32) & 0xFFFF)
        sums += tl.load(codebooks + entries.reshape(codes.numel, 1) * GROUP_SIZE).to(tl.float32)
        book += 1
    sums *= tl.load((scales + rows).broadcast_to(codes.shape)).reshape(codes.numel, 1)
    return sums.reshape(rows.shape[0], WIDTH)
