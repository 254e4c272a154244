"""These types for the toolkit's Triton kernels."""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels import Routing, Tensors
from engine.kernels.gpu import TileDecoder, decoded_grouped_linear, decoded_linear, decoded_lookup
from engine_gguf.grids import layout as layouts
from engine_gguf.grids.layout import Layout
from engine_gguf.grids.tables import grid_on

_BLOCK = tl.constexpr(layouts.BLOCK)


def linear(x: Tensor, layout: Layout, tensors: Tensors, exact: bool) -> Tensor:
    return decoded_linear(x, decoder_of(layout), _in_order(layout, tensors))


def grouped_linear(
    x: Tensor, layout: Layout, tensors: Tensors, slots: Tensor | None, routing: Routing, exact: bool
) -> Tensor:
    return decoded_grouped_linear(x, decoder_of(layout), _in_order(layout, tensors), slots, routing)


def lookup(token_ids: Tensor, layout: Layout, tensors: Tensors, dtype: torch.dtype) -> Tensor:
    return decoded_lookup(token_ids, decoder_of(layout), _in_order(layout, tensors), layout.columns, dtype)


@cache
def decoder_of(layout: Layout) -> TileDecoder:
    scheme = layout.scheme
    sizes = layout.rows, layout.columns // layouts.BLOCK, scheme.block_bytes, scheme.divisor
    # Beside tensor cores, its gathers are staged in shared memory, which is slower than decoding first.
    return TileDecoder(_decode, layout.rows, (*sizes, *map(tuple, scheme.fields)), most_fused_tokens=1)


def _in_order(layout: Layout, tensors: Tensors) -> tuple[Tensor, ...]:
    grid = grid_on(tensors["fields"].device, layout.scheme.grid)
    return tensors["fields"], tensors["scales"], grid.view(torch.int32)


@triton.jit
def _decode(
    tensors: tl.tuple,
    slot: tl.tensor,
    rows: tl.tensor,
    first_column: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK_BYTES: tl.constexpr,
    DIVISOR: tl.constexpr,
    LOW_INDICES: tl.constexpr,
    HIGH_INDICES: tl.constexpr,
    SIGNS: tl.constexpr,
    FACTORS: tl.constexpr,
    SHIFTS: tl.constexpr,
) -> tl.tensor:
    fields, all_scales, grid = tensors
    rows += slot * ROWS
    fields += rows * (BLOCKS * BLOCK_BYTES)
    indices = _read(fields, first_column, WIDTH, BLOCKS, BLOCK_BYTES, LOW_INDICES)
    if HIGH_INDICES[1]:
        indices |= _read(fields, first_column, WIDTH, BLOCKS, BLOCK_BYTES, HIGH_INDICES) << 8
    WORDS: tl.constexpr = LOW_INDICES[2] // 4
    words = tl.load(grid + indices[:, :, None] * WORDS + tl.arange(0, WORDS)).reshape(
        rows.shape[0], WIDTH // 4
    )
    values = _split(words, 8, 4).to(tl.int8).to(tl.float32)
    if SIGNS[1]:
        signs = _read(fields, first_column, WIDTH, BLOCKS, BLOCK_BYTES, SIGNS)
        if SIGNS[1] == 7:
            # Bit i of this constant is the parity of i.
            signs |= (0x6996 >> ((signs ^ signs >> 4) & 15) & 1) << 7
        values = tl.where(_split(signs, 1, 8) & 1 == 1, -values, values)
    if SHIFTS[1]:
        shifts = _read(fields, first_column, WIDTH, BLOCKS, BLOCK_BYTES, SHIFTS)
        values += _repeat(0.125 - 0.25 * shifts, WIDTH)

    blocks = first_column // _BLOCK + tl.arange(0, max(WIDTH // _BLOCK, 1))[None, :]
    scales = tl.load(all_scales + rows * BLOCKS + blocks, blocks < BLOCKS, 0.0).to(tl.float32) / DIVISOR
    if FACTORS[1]:
        factors = _read(fields, first_column, WIDTH, BLOCKS, BLOCK_BYTES, FACTORS)
        scales = _repeat(scales, factors.shape[1]) * (1 + 2 * factors)
    return values * _repeat(scales, WIDTH)


@triton.jit
def _read(
    row_starts: tl.tensor,
    first_column: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK_BYTES: tl.constexpr,
    FIELD: tl.constexpr,
) -> tl.tensor:
    """A tile's items of one field, in int32."""
    BITS: tl.constexpr = FIELD[1]
    COLUMNS: tl.constexpr = FIELD[2]
    places = first_column // COLUMNS + tl.arange(0, WIDTH // COLUMNS)[None, :]
    blocks, items = places // (_BLOCK // COLUMNS), places % (_BLOCK // COLUMNS)
    bits = blocks * (8 * BLOCK_BYTES) + FIELD[0] + items * FIELD[3] + items // 4 * FIELD[4]
    found = tl.load(row_starts + bits // 8, blocks < BLOCKS, 0).to(tl.int32)
    # Fields of the other widths never cross into the next byte.
    if 8 % BITS:
        found |= tl.load(row_starts + (bits + BITS - 1) // 8, blocks < BLOCKS, 0).to(tl.int32) << 8
    return found >> bits % 8 & 2**BITS - 1


@triton.jit
def _split(words: tl.tensor, BITS: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """Each word `COUNT` times, with another field at its low end."""
    fields = words[:, :, None] >> BITS * tl.arange(0, COUNT)
    return fields.reshape(words.shape[0], words.shape[1] * COUNT)


@triton.jit
def _repeat(items: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    repeated = items[:, :, None].broadcast_to(items.shape[0], items.shape[1], WIDTH // items.shape[1])
    return repeated.reshape(items.shape[0], WIDTH)
