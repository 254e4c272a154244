"""One thread's part of a linear layer: a block of tokens times a *panel* of the weight's rows.

`multiply_decoded` adds a result's terms in one order, so a token does not depend on the rest of its batch.
"""

from typing import NamedTuple

from engine.kernels.cpu.codegen import inlined, routine
from engine.kernels.cpu.decoders import Decoder, decoder_method
from engine.kernels.cpu.pointers import Floats, Pointer
from engine.kernels.cpu.products import (
    ROW_PADDING,
    TILE_COLUMNS,
    TILE_ROWS,
    Matrix,
    corner,
    multiply_transposed,
)
from engine.kernels.cpu.vector_math import copy

PANEL_ROWS = 512
PRODUCTS_PER_WORKER = 1 << 15
ROWS_AHEAD = 2 * TILE_COLUMNS
CHUNK = 1024  # the most columns at a time: a tile's decoded weights then fit the first-level cache
_CHUNK_MULTIPLE = 256  # which every format's blocks divide
_BLOCK_FLOATS = 1 << 16  # of activations at a time, which fit the second


class Panel(NamedTuple):
    """Asks for `out = x @ weights[slot, first_row : first_row + rows].T`."""

    out: Matrix
    x: Matrix
    tokens: int
    columns: int  # of x
    slot: int
    first_row: int
    rows: int
    scratch: Floats  # panel_scratch(columns)


def panel_scratch(columns: int) -> int:
    """Room for a block and a tile's weights, rounded up and padded, or for the scales of a strip of rows.

    Those take up to ten floats for each of the `columns` that `round_activations` gives.
    """
    return 2 * _BLOCK_FLOATS + 10 * columns


@decoder_method()
def decode(self: Decoder, out: Floats, slot: int, row: int, first: int, count: int) -> None: ...


@decoder_method(optional=True)
def multiply(self: Decoder, panel: Panel) -> None:
    multiply_decoded(self, panel)


@inlined
def decode_row(decoder: Decoder, out: Pointer, row: int, columns: int, scratch: Floats) -> None:
    """Through `CHUNK` floats of scratch, since a decoder may write past the end of a row."""
    for first in range(0, columns, CHUNK):
        count = min(CHUNK, columns - first)
        decoder.decode(scratch, 0, row, first, count)
        copy(out + first, scratch, count)


@inlined
def even_share(total: int, most: int, multiple: int) -> int:
    """The size of the fewest equal parts of up to `most`, rounded up to a multiple."""
    parts = -(-total // most)
    return -(-total // (parts * multiple)) * multiple


@inlined
def chunk_columns(columns: int) -> int:
    return min(even_share(columns, CHUNK, _CHUNK_MULTIPLE), columns)


@inlined
def block_tokens(tokens: int, columns: int) -> int:
    """The most tokens that a panel may have."""
    return even_share(tokens, _BLOCK_FLOATS // chunk_columns(columns), TILE_ROWS)


@inlined
def multiply_decoded(decoder: Decoder, panel: Panel) -> None:
    """Decode a tile's weights once for all tokens."""
    multiply_prefetching(decoder, panel, Matrix(panel.scratch, 0))


@routine
def multiply_prefetching(decoder: Decoder, panel: Panel, source: Matrix) -> None:
    """`multiply_decoded` for a panel that lies in `source`, too bulky for `decode` to prefetch in one go."""
    out, x, tokens, columns, slot, first_row, rows, scratch = panel
    chunk, tile = chunk_columns(columns), Matrix(scratch, CHUNK + ROW_PADDING)
    for first in range(0, columns, chunk):
        count, left = min(chunk, columns - first), corner(x, 0, first)
        if columns > chunk:
            # Pieces of long rows would evict each other from the cache.
            left = Matrix(corner(tile, TILE_COLUMNS, 0).start, chunk + ROW_PADDING)
            for token in range(tokens):
                copy(corner(left, token, 0).start, corner(x, token, first).start, count)
        for row in range(0, rows, TILE_COLUMNS):
            height = min(TILE_COLUMNS, rows - row)
            for index in range(height):
                decoder.decode(corner(tile, index, 0).start, slot, first_row + row + index, first, count)
            ahead = corner(source, row + TILE_COLUMNS, first)
            multiply_transposed(corner(out, 0, row), left, tile, tokens, height, count, first > 0, ahead)
