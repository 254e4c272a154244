"""The scaled types for the toolkit's Triton kernels: any scheme, any type, any number of tokens."""

from functools import cache

import torch
import triton
import triton.language as tl

from engine.kernels.gpu import TileDecoder
from engine.kernels.gpu.launch import IS_INTERPRETED
from engine.kernels.gpu.planes import read_plane, split_words
from engine_gguf.scaled.gpu.constants import constants_of
from engine_gguf.scaled.layout import Layout

_BASE = tl.constexpr(1024)  # what `read_plane` adds in float16


@cache
def decoder_of(layout: Layout, dtype: torch.dtype) -> TileDecoder:
    """It reads the codes, high codes, scales and factors, in that order. For float32 it rounds nothing."""
    scheme = layout.scheme
    # Pairs of float16 take half the instructions.
    in_pairs = dtype == torch.float16 and scheme.scale_type == "float16"
    return TileDecoder(_decode, layout.rows, (layout.rows, layout.columns, in_pairs, *constants_of(scheme)))


@triton.jit
def _decode(
    tensors: tl.tuple,
    slot: tl.tensor,
    rows: tl.tensor,
    first_column: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    IN_PAIRS: tl.constexpr,
    BITS: tl.constexpr,
    LOW_BITS: tl.constexpr,
    ZERO: tl.constexpr,
    BLOCK: tl.constexpr,
    SPAN: tl.constexpr,
    HAS_OFFSETS: tl.constexpr,
    SCALE_MANTISSA: tl.constexpr,
    LOW_TABLE: tl.constexpr,
    HIGH_TABLE: tl.constexpr,
    IS_LOW_NEGATIVE: tl.constexpr,
) -> tl.tensor:
    codes, high_codes, all_scales, all_factors = tensors
    rows += slot * ROWS
    # With offsets, codes count from their middle, so that no large terms cancel after they are rounded.
    MIDDLE: tl.constexpr = 2 ** (BITS - 1) if HAS_OFFSETS else 0
    SIGN: tl.constexpr = 128 if BITS == 8 else 0
    words = codes + rows * (COLUMNS * LOW_BITS // 16)
    values = read_plane(words, first_column, WIDTH, LOW_BITS, COLUMNS, tl.float16, True, SIGN)
    if LOW_TABLE:
        values = _look_up(values, LOW_TABLE, HIGH_TABLE, IS_LOW_NEGATIVE)
    else:
        values -= _BASE + ZERO + MIDDLE + SIGN
    if BITS > LOW_BITS:
        high = _read_high_codes(high_codes, rows, first_column, WIDTH, COLUMNS, BITS - LOW_BITS)
        values += (high - _BASE) * 2**LOW_BITS

    stored = _load_shared(all_scales, rows, first_column, WIDTH, COLUMNS, BLOCK, HAS_OFFSETS)
    scales = _widen(stored.to(tl.int16) if HAS_OFFSETS else stored, SCALE_MANTISSA)
    if HAS_OFFSETS:
        offsets = _widen((stored >> 16).to(tl.int16), SCALE_MANTISSA)
    if SPAN < BLOCK:
        factors = _load_shared(
            all_factors, rows, first_column, WIDTH, COLUMNS, SPAN, HAS_OFFSETS and BITS > 2
        )
        scales = _times(scales, factors & 15 if BITS == 2 else factors.to(tl.int8))
        if HAS_OFFSETS:
            offsets = _times(offsets, factors >> (4 if BITS == 2 else 8))

    PRECISION: tl.constexpr = tl.float16 if IN_PAIRS else tl.float32
    weights = values.reshape(rows.shape[0], scales.shape[1], WIDTH // scales.shape[1]).to(PRECISION)
    weights *= scales.to(PRECISION)[:, :, None]
    if HAS_OFFSETS:
        weights += (offsets + scales * MIDDLE).to(PRECISION)[:, :, None]
    return weights.reshape(values.shape)


@triton.jit
def _read_high_codes(
    high_codes: tl.tensor,
    rows: tl.tensor,
    first_column: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    BITS: tl.constexpr,
) -> tl.tensor:
    words = high_codes.to(tl.pointer_type(tl.int16)) + rows * (COLUMNS * BITS // 16)
    if BITS == 2:
        fields = read_plane(words, first_column, WIDTH, BITS, COLUMNS, tl.float16, True)
    else:
        places = first_column // 16 + tl.arange(0, WIDTH // 16)[None, :]
        halves = tl.load(words + places, (places < COLUMNS // 16) | (COLUMNS % WIDTH == 0), 0)
        fields = split_words(halves, 0, 1, 16, 1, tl.float16)
        # In the terms of `layout.py`, from the order (i % 2, h, g, i // 2) to (g, h, i // 2, i % 2).
        fields = fields.reshape(rows.shape[0], WIDTH // 32, 2, 2, 2, 4).permute(0, 1, 4, 3, 5, 2)
    return fields.reshape(rows.shape[0], WIDTH)


@triton.jit
def _look_up(
    codes: tl.tensor, LOW: tl.constexpr, HIGH: tl.constexpr, IS_LOW_NEGATIVE: tl.constexpr
) -> tl.tensor:
    low, high = _magnitudes(codes, LOW, 0), _magnitudes(codes, HIGH, 8)
    return high - low if IS_LOW_NEGATIVE else low - high


@triton.jit
def _magnitudes(codes: tl.tensor, TABLE: tl.constexpr, FIRST: tl.constexpr) -> tl.tensor:
    """The base, plus a byte of `TABLE` for the eight codes from `FIRST`."""
    if IS_INTERPRETED:
        places = (codes - _BASE).to(tl.int64) ^ FIRST
        found = tl.full(codes.shape, TABLE, tl.int64) >> 8 * (places & 7) & 255
        magnitudes = (tl.where(places < 8, found, 0) + _BASE).to(tl.float16)
    else:
        assembly: tl.constexpr = _permutation(TABLE, FIRST)
        magnitudes = tl.inline_asm_elementwise(assembly, "=r,r", [codes], tl.float16, is_pure=True, pack=2)
    return magnitudes


@triton.constexpr_function
def _permutation(table: int, first: int) -> str:
    """For a selector from 8 up, `prmt` gives the sign of a byte, which is 0 throughout the table."""
    return (
        f"prmt.b32 $0, $1, 0, 0x20; xor.b32 $0, $0, {first * 0x101};"
        f"prmt.b32 $0, {table % 2**32}, {table >> 32}, $0; lop3.b32 $0, $0, 0x00ff00ff, 0x64006400, 0xea;"
    )


@triton.jit
def _load_shared(
    tensor: tl.tensor,
    rows: tl.tensor,
    first_column: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    SHARERS: tl.constexpr,
    IS_PAIRED: tl.constexpr,
) -> tl.tensor:
    """The entries that every `SHARERS` columns of a tile have in common. A pair comes as one integer."""
    if IS_PAIRED:
        tensor = tensor.to(tl.pointer_type(tl.int32 if tensor.dtype.element_ty == tl.float16 else tl.int16))
    places = first_column // SHARERS + tl.arange(0, max(WIDTH // SHARERS, 1))[None, :]
    inside = (places < COLUMNS // SHARERS) | (COLUMNS % WIDTH == 0)
    return tl.load(tensor + rows * (COLUMNS // SHARERS) + places, inside, 0)


@triton.jit
def _widen(scales: tl.tensor, MANTISSA: tl.constexpr) -> tl.tensor:
    if MANTISSA == 0:
        exponents = scales.to(tl.int32)
        wide = tl.where(exponents < 2, exponents + 1 << 21, exponents - 1 << 23).to(tl.float32, bitcast=True)
    elif MANTISSA == 3:
        halves = ((scales.to(tl.int16) & 0x7F) << 7).to(tl.float16, bitcast=True)
        wide = tl.where(scales == 0x7F, 0.0, halves.to(tl.float32) * 128)
    else:
        wide = scales.to(tl.float16, bitcast=True).to(tl.float32)
    return wide


@triton.jit
def _times(scales: tl.tensor, factors: tl.tensor) -> tl.tensor:
    """Each span's factor times the scale of its block."""
    blocks = factors.to(tl.float32).reshape(scales.shape[0], scales.shape[1], factors.numel // scales.numel)
    return (blocks * scales[:, :, None]).reshape(factors.shape)
