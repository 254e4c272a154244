"""A panel of small unsigned codes times activations that `round_activations` has rounded.

It serves any format whose weights are `code * scale + offset`, with codes of up to 5 bits. Its decoder has
the fields `steps`, of a row, and `step_blocks`, a `Constant`, and the methods below, for which rows are
counted through the whole stack.
"""

from typing import NamedTuple

import numpy as np

from engine.kernels.cpu.byte_tiles import (
    SUMS,
    add_byte_products,
    add_float_products,
    add_scaled,
    store_totals,
    zeros,
)
from engine.kernels.cpu.codegen import inlined
from engine.kernels.cpu.decoders import Decoder, decoder_method
from engine.kernels.cpu.panels import Panel, even_share
from engine.kernels.cpu.pointers import Floats
from engine.kernels.cpu.products import Matrix, corner
from engine.kernels.cpu.rounding import split_row
from engine.kernels.cpu.vectors import Vector, load, splat, store

_TILE_TOKENS = 4
_STRIP_SCALES = 2048
_CHUNK_VECTORS = 640  # of a tile's activations at a time, which fit the first-level cache


@decoder_method(inline=True)
def read_codes(self: Decoder, row: int, block: int) -> Vector:
    """A block's 32 codes, as bytes."""


@decoder_method()
def read_scales(self: Decoder, scales: Floats, offsets: Floats, row: int, rows: int) -> None:
    """Write one of each for every step of some rows."""


@decoder_method(inline=True)
def prefetch(self: Decoder, row: int, block: int) -> None:
    """Called once a step, to fetch the codes that lie some way beyond this block."""


class _Strip(NamedTuple):
    """Rows whose scales have been read."""

    first_row: int
    rows: int
    scales: Floats
    offsets: Floats


@inlined
def _multiply_tile(decoder: Decoder, strip: _Strip, out: Matrix, x: Matrix, tokens: int) -> None:
    """`tokens` is a constant."""
    steps, blocks = decoder.steps, decoder.step_blocks
    x_scales, x_sums = split_row(x.start, steps, blocks)
    chunk = even_share(steps, _CHUNK_VECTORS // (tokens * (blocks + 1)), SUMS)
    for first in range(0, steps, chunk):
        end = min(first + chunk, steps)
        for index in range(strip.rows):
            row, scales, offsets = (
                strip.first_row + index,
                strip.scales + index * steps,
                strip.offsets + index * steps,
            )
            sums = zeros(tokens, np.float32)
            for step in range(first, end, SUMS):
                sums = add_float_products(sums, load(offsets + step, SUMS), x_sums + step, x.stride)
            for step in range(first, end):
                decoder.prefetch(row, step * blocks)
                products = zeros(tokens, np.int16)
                for part in range(blocks):
                    block = step * blocks + part
                    codes = decoder.read_codes(row, block)
                    products = add_byte_products(products, codes, x.start + block * SUMS, x.stride)
                sums = add_scaled(sums, products, scales[step], x_scales + step * SUMS, x.stride)
            store_totals(sums, out.start + index, out.stride, first > 0)


@inlined
def multiply_rounded(decoder: Decoder, panel: Panel, first_row: int) -> None:
    height = max(1, _STRIP_SCALES // decoder.steps)
    scales, offsets = panel.scratch, panel.scratch + height * decoder.steps
    for row in range(0, panel.rows, height):
        strip = _Strip(first_row + row, min(height, panel.rows - row), scales, offsets)
        decoder.read_scales(scales, offsets, strip.first_row, strip.rows)
        # A row's last vector of offsets overhangs it, to meet zeros.
        store(offsets + strip.rows * decoder.steps, splat(0.0, SUMS))
        token = 0
        while token < panel.tokens:
            out, x = corner(panel.out, token, row), corner(panel.x, token, 0)
            if panel.tokens - token >= _TILE_TOKENS:
                _multiply_tile(decoder, strip, out, x, _TILE_TOKENS)
                token += _TILE_TOKENS
            elif panel.tokens - token >= 2:
                _multiply_tile(decoder, strip, out, x, 2)
                token += 2
            else:
                _multiply_tile(decoder, strip, out, x, 1)
                token += 1
