"""A panel of codes times what `round_activations` gives, in the terms of `rounding.py`.

It serves any format whose weights are `code * scale + offset`, with unsigned codes of up to 6 bits or signed
ones of 8. Its decoder has the fields `rows` and `columns`, the `Constant`s `bits` and `span` (16, 32, 64 or
128), and the methods below, which count rows through the whole stack.
"""

from typing import NamedTuple

from engine.kernels.cpu.codegen import inlined
from engine.kernels.cpu.decoders import Decoder, decoder_method
from engine.kernels.cpu.integer_products import multiply_bytes, multiply_signed_bytes, multiply_words
from engine.kernels.cpu.panels import Panel, even_share
from engine.kernels.cpu.pointers import Floats
from engine.kernels.cpu.rounding import RUN, UNIT, WORDS, RoundedRow, rounded_row
from engine.kernels.cpu.target import CACHE_LINE
from engine.kernels.cpu.vectors import (
    Vector,
    add_lanes,
    fma,
    load,
    load_spread,
    splat,
    store,
    to_floats,
)

_CELLS = 4  # of a tile
_STRIP_SPANS = 256  # for each of up to 16 tokens: one waits on their scales, and many reuse them
_CHUNK_BYTES = 16 << 10  # of a tile's activations at a time, which fit the first-level cache
_UNITS_AHEAD = 64


@decoder_method(inline=True)
def read_codes(self: Decoder, row: int, unit: int) -> tuple[Vector, Vector]:
    """A unit's codes as bytes, in the order of the activations."""
    raise NotImplementedError


@decoder_method()
def read_scales(self: Decoder, scales: Floats, offsets: Floats, row: int, rows: int) -> None:
    """Write one of each for every span of some rows."""


@decoder_method(inline=True)
def prefetch(self: Decoder, row: int, unit: int) -> None:
    """Prefetch a unit's codes. It may lie past the end of its row, or of the stack."""


class _Shape(NamedTuple):
    """Of a tile."""

    rows: int
    tokens: int


class _Strip(NamedTuple):
    """Rows of a panel whose scales have been read."""

    first_row: int
    rows: int
    scales: Floats
    offsets: Floats
    out: Floats


class _Cell(NamedTuple):
    """One row times one token."""

    row: int
    scales: Floats
    offsets: Floats
    x: RoundedRow
    out: Floats


@inlined
def read_token(decoder: Decoder, panel: Panel, token: int) -> RoundedRow:
    return rounded_row(panel.x.start + token * panel.x.stride, panel.columns, decoder.columns, decoder.span)


@inlined
def line_units(decoder: Decoder) -> int:
    """How many have their codes in a cache line."""
    units: int = 8 * CACHE_LINE // (UNIT * decoder.bits)
    return units


@inlined
def _find_cell(decoder: Decoder, panel: Panel, strip: _Strip, row: int, token: int) -> _Cell:
    """A tile that overhangs the strip repeats its last row."""
    row = min(row, strip.rows - 1)
    at = row * (decoder.columns // decoder.span)
    x, out = read_token(decoder, panel, token), strip.out + token * panel.out.stride + row
    return _Cell(strip.first_row + row, strip.scales + at, strip.offsets + at, x, out)


@inlined
def _multiply_unit(decoder: Decoder, cell: _Cell, unit: int) -> tuple[Vector, Vector]:
    (first, second), values = decoder.read_codes(cell.row, unit), cell.x.values + unit * UNIT
    x_first, x_second = load(values, RUN), load(values + RUN, RUN)
    if decoder.bits == 8:
        return multiply_signed_bytes(first, x_first), multiply_signed_bytes(second, x_second)
    return multiply_bytes(first, x_first), multiply_bytes(second, x_second)


@inlined
def _widen_pair(decoder: Decoder, first: Vector, second: Vector, multipliers: Vector) -> Vector:
    if decoder.bits == 8:
        return to_floats(multiply_words(first, multipliers)) + to_floats(multiply_words(second, multipliers))
    return to_floats(multiply_words(first + second, multipliers))


@inlined
def _multiply_step(decoder: Decoder, cell: _Cell, step: int) -> Vector:
    multipliers = load(cell.x.multipliers + step * 2 * WORDS, 16)
    if decoder.span <= UNIT:
        a, b = _multiply_unit(decoder, cell, step)
        return _widen_pair(decoder, a, b, multipliers)
    (a, b), (c, d) = _multiply_unit(decoder, cell, 2 * step), _multiply_unit(decoder, cell, 2 * step + 1)
    if decoder.bits <= 5:
        return _widen_pair(decoder, a + b, c + d, multipliers)
    return _widen_pair(decoder, a, b, multipliers) + _widen_pair(decoder, c, d, multipliers)


@inlined
def _add_step(decoder: Decoder, cell: _Cell, step: int, sums: Vector) -> Vector:
    products = _multiply_step(decoder, cell, step)
    if decoder.span > RUN:
        return fma(products, cell.scales[step], sums)
    if decoder.span == RUN:
        return fma(products, load_spread(cell.scales + 2 * step, 2), sums)
    return fma(products, load_spread(cell.scales + 4 * step, 4), sums)


@inlined
def _add_offsets(cell: _Cell, span: int, sums: Vector) -> Vector:
    return fma(load(cell.offsets + span, WORDS), load(cell.x.sums + span, WORDS), sums)


@inlined
def _total(cell: _Cell, sums: Vector, is_first: bool) -> float:
    """The cell's result so far."""
    total: float = add_lanes(sums) * cell.x.scale[0]
    if not is_first:
        total += cell.out[0]
    return total


@inlined
def _multiply_tiles(decoder: Decoder, panel: Panel, strip: _Strip, token: int, shape: _Shape) -> int:
    """A strip times a tile's tokens, whose number it returns.

    LLVM finds what the cells share: the codes of a row, or the activations of a token.
    """
    size, (height, tokens) = max(decoder.span, UNIT), shape
    steps, step_spans, tile_units = decoder.columns // size, size // decoder.span, height * size // UNIT
    chunk = even_share(steps, _CHUNK_BYTES // (tokens * size), WORDS)
    for first in range(0, steps, chunk):
        end = min(first + chunk, steps)
        for row in range(0, strip.rows, height):
            a = _find_cell(decoder, panel, strip, row, token)
            b = _find_cell(decoder, panel, strip, row + 1 % height, token + 1 // height)
            c = _find_cell(decoder, panel, strip, row + 2 % height, token + 2 // height)
            d = _find_cell(decoder, panel, strip, row + 3 % height, token + 3 // height)
            of_a = of_b = of_c = of_d = splat(0.0, WORDS)
            for step in range(first, end):
                # The next tile's rows, in the order of memory.
                for unit in range(0, tile_units, line_units(decoder)):
                    decoder.prefetch(a.row + height, _UNITS_AHEAD + step * tile_units + unit)
                of_a, of_b = _add_step(decoder, a, step, of_a), _add_step(decoder, b, step, of_b)
                of_c, of_d = _add_step(decoder, c, step, of_c), _add_step(decoder, d, step, of_d)
            for span in range(first * step_spans, end * step_spans, WORDS):
                of_a, of_b = _add_offsets(a, span, of_a), _add_offsets(b, span, of_b)
                of_c, of_d = _add_offsets(c, span, of_c), _add_offsets(d, span, of_d)
            # All are read before any is written, since cells may repeat.
            a.out[0], b.out[0], c.out[0], d.out[0] = (
                _total(a, of_a, first == 0),
                _total(b, of_b, first == 0),
                _total(c, of_c, first == 0),
                _total(d, of_d, first == 0),
            )
    return tokens


@inlined
def multiply_rounded(decoder: Decoder, panel: Panel) -> None:
    spans, first_row = decoder.columns // decoder.span, panel.slot * decoder.rows + panel.first_row
    height = -(-_STRIP_SPANS * min(panel.tokens, 16) // (_CELLS * spans)) * _CELLS
    scales, offsets = panel.scratch, panel.scratch + height * spans
    for start in range(0, panel.rows, height):
        strip = _Strip(
            first_row + start, min(height, panel.rows - start), scales, offsets, panel.out.start + start
        )
        decoder.read_scales(scales, offsets, strip.first_row, strip.rows)
        # A row's last vector of offsets overhangs it, to meet zeros.
        store(offsets + strip.rows * spans, splat(0.0, WORDS))
        left = panel.tokens
        while left > 0:
            # Three calls, so that LLVM compiles each shape of tile.
            if left >= 4:
                left -= _multiply_tiles(decoder, panel, strip, panel.tokens - left, _Shape(rows=1, tokens=4))
            elif left >= 2:
                left -= _multiply_tiles(decoder, panel, strip, panel.tokens - left, _Shape(rows=2, tokens=2))
            else:
                left -= _multiply_tiles(decoder, panel, strip, panel.tokens - 1, _Shape(rows=4, tokens=1))
